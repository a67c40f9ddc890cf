"""Frozen weights cost no work, and do not count in a norm."""

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_ext
from optax_ext import accumulate, fuse, step_with_metrics
from tests.helpers import assert_close, assert_identical, train

PARAMS = {"t": jnp.ones(4), "f": jnp.ones(4)}
GRADS = {"t": jnp.full(4, 0.25), "f": jnp.full(4, 500.0)}
SGD = optax.sgd(1.0)

pytestmark = pytest.mark.filterwarnings("ignore:.*state for frozen weights")


def lora(tx):
    return optax.partition({"t": tx, "f": optax.set_to_zero()}, {"t": "t", "f": "f"})


ORDERS = {
    "bare": lora(SGD),
    "clipped": fuse(lora(SGD), clip_norm=1.0),
    "skip_above": fuse(lora(SGD), skip_above=1.0, skip_nonfinite=True),
    "partition outermost": lora(fuse(SGD, clip_norm=1.0)),
    "accumulate": accumulate(lora(SGD), 1),
    "all three": accumulate(fuse(lora(SGD), clip_norm=1.0), 1),
    "in a chain": optax.chain(optax.identity(), fuse(lora(SGD), clip_norm=1.0)),
    "as optax.freeze does it": fuse(
        optax.chain(optax.masked(optax.set_to_zero(), {"t": False, "f": True}), SGD), clip_norm=1.0
    ),
}


@pytest.mark.parametrize("name", ORDERS)
def test_a_frozen_gradient_neither_counts_nor_is_computed(name, route):
    tx = ORDERS[name]
    assert_close(train(tx, PARAMS, [GRADS], route)[0], PARAMS | {"t": jnp.full(4, 0.75)})

    @jax.jit
    def step(grads, params):
        grads = grads | {"f": jnp.tan(grads["f"])}
        return step_with_metrics(tx, grads, tx.init(params), params)

    assert_close(step(GRADS, PARAMS)[2]["grad_norm"], 0.5)
    assert "stablehlo.tan" not in step.lower(GRADS, PARAMS).as_text()


@pytest.mark.parametrize("name", ["bare", "clipped", "all three"])
def test_a_frozen_float8_base_may_have_gradients(name):
    base = jnp.ones(4, jnp.float8_e4m3fn)
    new, _ = train(ORDERS[name], PARAMS | {"f": base}, [GRADS | {"f": base}])
    assert_identical(new, {"t": jnp.full(4, 0.75), "f": base})


@pytest.mark.parametrize("wrap", [fuse, lambda tx: accumulate(tx, 2)], ids=["fuse", "accumulate"])
def test_state_for_a_frozen_base_gets_a_warning_with_the_order_that_saves_it(wrap):
    params = optax.tree.cast(PARAMS, "bfloat16")
    with pytest.warns(UserWarning, match="16 bytes of state for frozen.*partition outermost"):
        train(wrap(lora(SGD)), params, [params])
    assert [x.nbytes for x in jax.tree.leaves(lora(wrap(SGD)).init(params)) if x.ndim] == [16]


def test_a_weight_that_only_decays_still_moves(route):
    decay = optax.chain(optax.set_to_zero(), optax.add_decayed_weights(-0.5))
    tx = optax.partition({"t": SGD, "f": decay}, {"t": "t", "f": "f"})
    new, _ = train(accumulate(fuse(tx, clip_norm=1.0), 1), PARAMS, [GRADS], route)
    assert_close(new, {"t": jnp.full(4, 0.75), "f": jnp.full(4, 0.5)})


@pytest.mark.parametrize("wrap", [fuse, lambda tx: accumulate(tx, 1)], ids=["fuse", "accumulate"])
def test_a_hyperparameter_is_not_frozen_with_a_parameter_of_its_name(wrap):
    schedule = optax.linear_schedule(0.5, 0.9, 4)
    tx = wrap(optax.inject_hyperparams(optax.adam)(0.1, b1=schedule))
    params = {"w": jnp.ones(2), "b1": jnp.ones(())}
    _, state = train(tx, params, [{"w": jnp.ones(2), "b1": None}] * 3)
    assert_close(state.inner_state.hyperparams["b1"], 0.7)
    assert optax_ext.explain(tx, params).leaves[0].path == "['b1']"
