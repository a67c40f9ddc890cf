"""16-bit training: faults that users have met in other optimizers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext
from benchmarks.storage import EIGHT_BYTES, FIVE_BYTES, TORCH_STORAGE
from tests.helpers import assert_close, assert_identical, random_tree, repeat, train, types, wide

HALVES = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])


def full(value, dtype="bfloat16", shape=128):
    return jnp.full(shape, value, dtype)


def long_run(tx, params, grads, steps, route, backend):
    """An interpreter takes the last 20 steps, after XLA has taken the rest."""
    late = 20 if backend["interpret"] else steps
    params, state = repeat(tx({}), params, grads, steps - late, route)
    return repeat(tx(backend), params, grads, late, route, state)


def test_epsilon_does_not_underflow_in_float16(backend, route):
    params = full(1, "float16")
    assert_identical(train(optax_ext.adam(1e-3, **backend), params, [0 * params], route)[0], params)


def test_small_steps_add_up(backend, route):
    params, state = long_run(
        lambda b: optax_ext.adam(1e-3, **b), full(1), full(1), 500, route, backend
    )
    assert_identical(params, full(0.5))
    assert_close(state.master, full(0.5, "float32"), atol=2e-5)


def test_decay_is_not_lost(backend, route):
    def tx(backend):
        return optax_ext.adamw(1e-3, weight_decay=0.1, **backend)

    _, state = long_run(tx, full(1), full(0), 1000, route, backend)
    assert_close(state.master, full(0.9999**1000, "float32"), atol=2e-5)


def test_the_second_moment_does_not_stall(backend, route):
    _, state = long_run(lambda b: optax_ext.adam(1e-3, **b), full(1), full(1), 3000, route, backend)
    assert_close(state.nu, full(1 - 0.999**3000, "float32"), atol=5e-5)


@HALVES
@pytest.mark.parametrize("grad_dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("factory", [optax_ext.adamw, optax_ext.adadelta])
def test_the_weight_is_always_the_rounding_of_its_master(factory, dtype, grad_dtype, route):
    # Steps as large as the weights, so that many pass close to zero.
    params, tx = (
        random_tree({"w": (4096,)}, dtype, scale=0.003),
        factory(0.003 if factory is optax_ext.adamw else 1.0),
    )
    steps = [random_tree({"w": (4096,)}, grad_dtype, seed) for seed in range(1, 6)]
    new, state = train(tx, params, steps, route)
    np.testing.assert_array_equal(wide(new["w"]), wide(state.master["w"].astype(dtype)))
    exact, _ = train(tx, optax.tree.cast(params, "float32"), steps)
    assert_close(state.master, exact, atol=1e-8 if route == "step" else 1e-4)


@pytest.mark.parametrize("master", ["float32", "int16", "int8"])
def test_overwritten_weights_win_over_a_stale_master(master, backend, route):
    tx, grads = optax_ext.adam(1e-3, master_weights=master, **backend), full(1)
    _, state = train(tx, full(1), [grads], route)
    loaded = jnp.tile(jnp.array([5, 0, -0.0, -np.inf], "bfloat16"), 32)
    new, _ = train(tx, loaded, [grads], route, state)
    assert_close(new, wide(loaded) - 1e-3, rtol=2**-8)


def test_a_mixed_tree_gets_masters_only_where_it_needs_them(backend, route):
    params = {dtype: full(1, dtype) for dtype in ("bfloat16", "float16", "float32")}
    tx, grads = optax_ext.adam(np.float32(0.25), **backend), optax.tree.cast(params, "float32")
    new, state = repeat(tx, params, grads, 2, route)
    assert_close(new, optax.tree.full_like(params, 0.5))
    assert types((new, state)) == types((params, tx.init(params)))
    assert state.master["float32"] is None
    assert {x.dtype.name for x in jax.tree.leaves((state.mu, state.nu, state.master))} == {
        "float32"
    }


@pytest.mark.parametrize("factory", [optax_ext.adam, optax_ext.adadelta, optax_ext.scale_by_adam])
@pytest.mark.parametrize("grad_dtype", ["bfloat16", "float32"])
def test_updates_have_the_gradients_dtype(factory, grad_dtype):
    tx = factory(np.float32(0.1))
    assert tx.update(full(1, grad_dtype), tx.init(full(1)), full(1))[0].dtype == grad_dtype


def test_an_injected_beta_needs_float32(route):
    with pytest.raises(ValueError, match="hyperparam_dtype"):
        optax.inject_hyperparams(optax_ext.adam)(0.25).init(full(1))
    tx = optax.inject_hyperparams(optax_ext.adam, hyperparam_dtype=jnp.float32)(0.25)
    assert_identical(train(tx, full(1), [full(1)] * 2, route)[0], full(0.5))


@pytest.mark.parametrize("storage", [{}, TORCH_STORAGE, EIGHT_BYTES, FIVE_BYTES], ids=str)
def test_wrappers_take_mixed_dtypes(storage, route):
    inner, ones = optax_ext.adam(0.25, **storage), full(1, shape=4096)
    guarded, _ = repeat(optax.apply_if_finite(inner, 3), ones, ones, 2, route)
    accumulating = optax.MultiSteps(inner, 2, accumulator_dtype=jnp.bfloat16)
    assert_close(guarded, ones / 2, atol=0.01)
    assert_close(repeat(accumulating, ones, ones, 4, route)[0], ones / 2, atol=0.01)


def test_pytorch_storage_rounds_once_and_steps_with_unrounded_moments(backend, route):
    params, grads = (random_tree({"w": (256,)}, "bfloat16", seed)["w"] for seed in (0, 1))
    new, state = train(
        optax_ext.adam(2.0**-6, eps=0.0, **TORCH_STORAGE, **backend), params + 8, [grads], route
    )
    assert state.master is None
    assert_identical(state.mu, (0.1 * grads.astype("float32")).astype("bfloat16"))
    assert_close(state.nu, 0.001 * wide(grads) ** 2, rtol=2**-8, atol=0)
    assert_close(new, wide(params + 8) - np.sign(wide(grads)) / 64, rtol=2**-8, atol=0)


def test_mu_dtype_narrows_only_the_first_moment():
    state = optax_ext.adam(0.1, mu_dtype=jnp.bfloat16).init(jnp.ones(3))
    assert (state.mu.dtype, state.nu.dtype) == ("bfloat16", "float32")


@HALVES
def test_stochastic_weights_need_no_master(dtype, route):
    ones = full(1, dtype, 4096)
    noisy, _ = repeat(optax_ext.adam(1e-4, master_weights=None), ones, ones, 1000, route)
    stuck, _ = repeat(
        optax_ext.adam(1e-4, master_weights=None, rounding="nearest"), ones, ones, 1000, route
    )
    assert wide(noisy).mean() == pytest.approx(0.9, abs=1e-3)
    assert_identical(stuck, ones)


def test_noise_goes_on_at_the_largest_count(route):
    tx, params = optax_ext.adam(1e-4, master_weights=None), jnp.ones(4096, "bfloat16")
    state = tx.init(params)._replace(count=jnp.int32(2**31 - 1))
    new, state = repeat(tx, params, params, 300, route, state)
    assert np.mean(new != 1) > 0.99
    assert state.count > 2**30


def test_an_update_that_could_underflow_float16_warns():
    tx, params, grads = optax_ext.adam(2e-8), jnp.zeros(2), jnp.ones(2, "float16")
    assert_close(optax_ext.step(tx, grads, tx.init(params), params)[0] / -2e-8, jnp.ones(2))
    with pytest.warns(UserWarning, match="float16.*underflows"):
        tx.update(grads, tx.init(params), params)


def test_int8_with_nearest_rounding_warns():
    with pytest.warns(UserWarning, match='rounding="stochastic"'):
        optax_ext.adam(0.1, state_dtype="int8", rounding="nearest")


@pytest.mark.parametrize("convention", ["torch", "optax"])
def test_a_complex_mu_dtype_is_used_for_complex_leaves(convention, route):
    with jax.enable_x64():
        tx = optax_ext.adam(0.1, mu_dtype="complex64", convention=convention)
        params = [jnp.ones(2, "complex128"), jnp.ones(2)]
        new, state = train(tx, params, [params], route)
        assert [x.dtype for x in state.mu] == [jnp.complex64, jnp.float32]
        assert_close(new, [0.9 * x for x in params])
