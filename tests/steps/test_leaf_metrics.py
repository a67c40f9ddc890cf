"""`step_with_metrics(..., per_leaf=True)`."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext
from benchmarks.compiled import abstract, lower, temporary_bytes_per_parameter
from benchmarks.storage import FIVE_BYTES
from optax_ext import accumulate, fuse
from tests.helpers import assert_close, assert_same_up_to_ties, random_tree, train, wide

ADAMW = optax_ext.adamw(1e-4)
CASES = {
    "adamw": ADAMW,
    "5 bytes": optax_ext.adamw(1e-3, **FIVE_BYTES),
    "fuse": fuse(optax.lion(1e-4)),
    "accumulate": accumulate(ADAMW, 1),
    "optax": optax.sgd(0.1),
    "frozen": optax.partition(
        {"w": ADAMW, "gain": optax.set_to_zero()}, {"w": "w", "gain": "gain"}
    ),
}
measured = functools.partial(optax_ext.step_with_metrics, per_leaf=True)


def test_the_norm_of_a_gains_update_is_that_of_its_master():
    gain = jnp.ones(64, "bfloat16")
    new, _, metrics = measured(ADAMW, gain, ADAMW.init(gain), gain)
    assert (new == 1).all()
    assert_close(metrics["update_norms"], 0.0008, rtol=1e-3)


@pytest.mark.parametrize("name", CASES)
def test_each_leaf_has_its_norms_and_the_step_is_the_same(name):
    tx, params = CASES[name], random_tree({"w": (64, 77), "gain": (9,)}, "bfloat16")
    params, state = train(tx, params, [params])
    *new, metrics = measured(tx, params, state, params)
    assert_same_up_to_ties(tuple(new), train(tx, params, [params], state=state))
    before, after = (optax_ext.get_masters(tx, s, p) for p, s in ((params, state), new))
    moved = {k: np.linalg.norm(wide(after[k]) - wide(before[k])) for k in params}
    assert_close(metrics["update_norms"], moved, rtol=1e-4, atol=0)
    read = {k: np.linalg.norm(wide(x)) * (moved[k] > 0) for k, x in params.items()}
    assert_close(metrics["grad_norms"], read)


def test_a_skip_moves_nothing_and_other_leaves_have_a_norm_of_zero():
    params = {"w": jnp.ones(4), "missing": jnp.ones(2), "count": jnp.int32(1)}
    grads = {"w": jnp.full(4, 6.0), "missing": None, "count": None}
    metrics = measured(ADAMW, grads, ADAMW.init(params), params, skip_update=True, grad_scale=2)[2]
    assert metrics["grad_norms"] == {"w": 6, "missing": 0, "count": 0}
    assert metrics["update_norms"] == dict.fromkeys(params, 0)


def test_the_norms_of_shards_are_added_up(on_cpu):
    mesh = jax.make_mesh(
        (2,), ("x",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2]
    )
    params = jax.device_put(jnp.zeros(16), jax.NamedSharding(mesh, jax.P("x")))
    metrics = measured(ADAMW, params + 1, ADAMW.init(params), params)[2]
    assert_close((metrics["grad_norms"], metrics["update_norms"]), (4, 4e-4), atol=0)


@pytest.mark.parametrize(
    ("name", "chip"),
    [*itertools.product(["5 bytes", "fuse", "accumulate"], ["cpu", "h100"]), ("optax", "h100")],
)
def test_it_costs_no_copy_of_the_model(name, chip, compiler):
    params = abstract([(512, 1024)] * 16, "bfloat16", chip)
    compiled = lower(measured, CASES[name], params).compile()
    assert temporary_bytes_per_parameter(compiled, params) < 1
