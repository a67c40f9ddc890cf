"""Brax's unpatched `gradient_update_fn` under `pmap`. It passes no parameters to `update`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext
from benchmarks.storage import EIGHT_BYTES, FIVE_BYTES
from tests.helpers import assert_identical, random_tree

gradients = pytest.importorskip("brax.training.gradients")
X = random_tree({"x": (4, 8, 64)})["x"]
OPTIMIZERS = {
    "float32": (optax_ext.adam(1e-3), "float32", 1e-4),
    "8 bytes": (optax_ext.adam(1e-3, **EIGHT_BYTES), "float32", 0.01),
    "5 bytes": (optax_ext.adam(1e-3, **FIVE_BYTES), "float32", 0.01),
    "fuse": (optax_ext.fuse(optax.adam(1e-3), state_dtype="int8"), "float32", 0.01),
    "accumulate": (optax_ext.accumulate(optax_ext.adam(1e-3), 1), "float32", 1e-4),
}


def train(tx, dtype="float32"):
    def loss(params, x):
        return jnp.mean((x @ params["w"] - x) ** 2)

    update = gradients.gradient_update_fn(loss, tx, pmap_axis_name="i")
    step = jax.pmap(
        lambda params, state, x: update(params, x, optimizer_state=state), axis_name="i"
    )
    params = optax.tree.cast(random_tree({"w": (64, 64)}, "bfloat16", scale=0.01), dtype)
    params, state = jax.tree.map(lambda x: np.stack([x] * 4), (params, tx.init(params)))
    losses = []
    for _ in range(20):
        value, params, state = step(params, state, X)
        losses.append(value.mean())
    assert_identical(*(np.asarray(params["w"])[i] for i in (0, 3)))
    return losses


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_loss_is_optaxs(name):
    tx, dtype, tolerance = OPTIMIZERS[name]
    np.testing.assert_allclose(train(tx, dtype), train(optax.adam(1e-3)), rtol=tolerance)


def test_16_bit_weights_are_refused_since_brax_passes_no_parameters():
    with pytest.raises(ValueError, match="needs the parameters"):
        train(optax_ext.adam(1e-3), "bfloat16")


def test_muon_learns():
    losses = train(optax_ext.with_shardings(optax_ext.muon(0.02, matrices=True), jax.P()))
    assert losses[-1] < 0.8 * losses[0]


def test_the_remedy_for_clipping_under_pmap_works():
    tx = optax_ext.adam(1e-3, eps=0.01, clip_norm=0.1)
    with pytest.raises(ValueError, match=r"with_shardings\(tx, jax\.P\(\)\)"):
        train(tx)
    theirs = optax.chain(optax.clip_by_global_norm(0.1), optax.adam(1e-3, eps=0.01))
    np.testing.assert_allclose(train(optax_ext.with_shardings(tx, jax.P())), train(theirs), 1e-4)


@pytest.mark.parametrize(
    "tx", [optax_ext.adamw(1e-3), optax_ext.adam(1e-3, **FIVE_BYTES)], ids=["decay", "master bits"]
)
def test_what_needs_the_parameters_says_so(tx):
    with pytest.raises(ValueError, match="needs the parameters"):
        train(tx, "bfloat16")
