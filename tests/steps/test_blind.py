"""With any reader of JAX's traces broken, `step` and `value_and_step` give the same numbers."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_ext
from optax_ext import adam
from tests.blindness import BREAKS, LOUD, blind_to
from tests.helpers import assert_close, assert_same_up_to_ties, random_tree

pytestmark = [pytest.mark.every_version, pytest.mark.usefixtures("on_cpu")]

_FROZEN = optax.partition(
    {0: optax.sgd(1e-3), 1: optax.set_to_zero()},
    lambda tree: jax.tree.map(lambda x: int(x.shape[1] == 32), tree),
)
PARTS = {
    "alone": adam(5e-4),
    "scaled": optax.chain(optax.clip_by_global_norm(1.0), adam(1e-3), optax.scale(0.5)),
    "window": optax_ext.accumulate(optax.chain(adam(1.0), optax.clip(5e-4)), 1),
    "copies": optax_ext.fuse(optax.contrib.schedule_free_sgd(1e-3), state_dtype="bfloat16"),
    "frozen": optax_ext.fuse(_FROZEN, clip_norm=1.0),
}
TX = optax.partition(PARTS, {name: name for name in PARTS})


def loss(params):
    def layer(total, weights):
        return total + sum(jnp.sum(x.astype("float32") ** 2) for x in weights), None

    return jax.lax.scan(layer, 0.0, jax.tree.leaves(params))[0]


def by_step(params, state):
    return optax_ext.step_with_metrics(TX, jax.grad(loss)(params), state, params, grad_scale=2.0)


def by_value_and_step(params, state):
    train_step = optax_ext.value_and_step(loss, TX, with_metrics=True)
    return train_step(params, state, grad_scale=2.0)[1:]


def trained(train_step):
    params = random_tree(dict.fromkeys(PARTS, (2, 64)), "bfloat16")
    params["frozen"] = [params["frozen"], 2 * params["frozen"][:, :32]]
    state, jitted = TX.init(params), jax.jit(lambda *args: train_step(*args))
    for _ in range(20):
        params, state, metrics = jitted(params, state)
    return optax_ext.get_masters(TX, state, params), state, metrics["grad_norm"]


sighted = functools.cache(trained)


@pytest.mark.filterwarnings("ignore:.*frozen weights")
@pytest.mark.parametrize("name", BREAKS)
def test_a_jax_that_has_changed_decides_no_number(name):
    masters, state, norm = sighted(by_step)
    with blind_to(name) as caught:
        results = [trained(train_step) for train_step in (by_step, by_value_and_step)]
    for found in results:
        assert_close((found[0], found[2]), (masters, norm))
        assert_same_up_to_ties(found[1], state)
    messages = [str(x.message) for x in caught if "frozen weights" not in str(x.message)]
    if name in LOUD:
        assert [x.partition(",")[0] for x in messages] == ["optax_ext runs on XLA"]


@pytest.mark.parametrize("name", ["the DCE rule", "name stacks"])
def test_the_switch_silences_that_warning(name, monkeypatch):
    monkeypatch.setenv("OPTAX_EXT_BACKEND", "xla")
    tx, params = adam(0.1), jnp.ones(2)
    with blind_to(name) as caught:
        assert_close(optax_ext.step(tx, params, tx.init(params), params)[0], 0.9 * params)
    assert not caught
