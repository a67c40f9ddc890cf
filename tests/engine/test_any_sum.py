"""However a caller chains and adds our updates, 16-bit weights cover float32's distance."""

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_ext
from benchmarks.storage import FIVE_BYTES
from optax_ext import adam, scale_by_adam
from tests.helpers import assert_close, random_tree, wide
from tests.sums import SUMS

pytestmark = [pytest.mark.every_version, pytest.mark.usefixtures("on_cpu")]
ONES = jnp.ones((64, 64), "bfloat16")


def _direction():
    return optax.chain(scale_by_adam(), optax.scale(-5e-4))


def _every_fourth(count):
    return (count % 4 == 0).astype("float32")


# In float32, each takes steps of 5e-4 on average.
CHAINS = {
    "adam": lambda: adam(5e-4),
    "5 bytes": lambda: adam(5e-4, **FIVE_BYTES),
    "no master": lambda: adam(5e-4, master_weights=None),
    "fuse": lambda: optax_ext.fuse(optax.sgd(5e-4)),
    "accumulate": lambda: optax_ext.accumulate(adam(1e-3), 2),
    "nonnegative": lambda: optax.chain(adam(5e-4), optax.keep_params_nonnegative()),
    "scaled": lambda: optax.chain(adam(1e-3), optax.scale(0.5)),
    "scaled twice": lambda: optax.chain(adam(1e-4), optax.scale(-20.0), optax.scale(-0.25)),
    "scaled window": lambda: optax.chain(optax_ext.accumulate(adam(2e-3), 2), optax.scale(0.5)),
    "sometimes 1": lambda: optax.chain(adam(2e-3), optax.scale_by_schedule(_every_fourth)),
    "decayed and scaled": lambda: optax.chain(
        adam(1e-3), optax.add_decayed_weights(1e-6), optax.scale(0.5)
    ),
    "direction": _direction,
    "direction in MultiSteps": lambda: optax.MultiSteps(_direction(), 1),
    "direction in apply_if_finite": lambda: optax.apply_if_finite(_direction(), 3),
}


def trained(tx, advance, start=ONES, steps=400):
    def once(_, carry):
        return advance(tx, jnp.ones_like(start), carry[1], carry[0])

    return jax.lax.fori_loop(0, steps, once, (start, tx.init(start)))


def through_update(add):
    def advance(tx, grads, state, params):
        updates, state = tx.update(grads, state, params)
        return add(params, updates), state

    return advance


@pytest.mark.parametrize("add", SUMS)
def test_any_sum_keeps_the_master(add):
    tx = adam(5e-4)
    params, state = trained(tx, through_update(SUMS[add]))
    assert_close(optax_ext.get_masters(tx, state, params), jnp.full(ONES.shape, 0.8), atol=1e-4)


@pytest.mark.parametrize("add", ["apply_updates", "jnp.add"])
@pytest.mark.parametrize("chain", CHAINS)
def test_a_chain_covers_the_distance_whether_or_not_its_sum_is_seen(chain, add):
    params, _ = trained(CHAINS[chain](), through_update(SUMS[add]))
    assert wide(params).mean() == pytest.approx(0.8, abs=0.008)


def _projected(tx):
    """It makes the sum itself, and hands on a difference."""

    def update(grads, state, params):
        updates, state = tx.update(grads, state, params)
        return jnp.clip(optax.apply_updates(params, updates), 0, 2) - params, state

    return optax.GradientTransformation(tx.init, update)


def _jitted(tx):
    return optax.GradientTransformation(tx.init, jax.jit(tx.update))


# Only `step` keeps the small steps of these.
FUNCTIONS = {
    "clip": lambda: optax.chain(adam(1e-3), optax.clip(5e-4)),
    "ema": lambda: optax.chain(adam(5e-4), optax.ema(0.5)),
    "momentum": lambda: optax.chain(adam(2.5e-4), optax.trace(0.5)),
    "5 bytes, clipped": lambda: optax.chain(adam(1e-3, **FIVE_BYTES), optax.clip(5e-4)),
    "fuse, clipped": lambda: optax.chain(optax_ext.fuse(optax.sgd(1e-3)), optax.clip(5e-4)),
    "muon, clipped": lambda: optax.chain(optax_ext.muon(1e-3, matrices=False), optax.clip(5e-4)),
    "window, clipped": lambda: optax.chain(optax_ext.accumulate(adam(1), 2), optax.clip(1e-3)),
    "within a window": lambda: optax_ext.accumulate(optax.chain(adam(1), optax.clip(1e-3)), 2),
    "within a loss scale": lambda: optax_ext.dynamic_loss_scale(FUNCTIONS["clip"](), 1, 999),
    "within a cond": lambda: optax.apply_if_finite(FUNCTIONS["ema"](), 3),
    "narrow within a cond": lambda: optax.apply_if_finite(
        optax.chain(adam(5e-4), optax.ema(0.5, accumulator_dtype="bfloat16")), 3
    ),
    "within a jit": lambda: _jitted(FUNCTIONS["clip"]()),
    "projected": lambda: _projected(adam(5e-4)),
    "two optimizers": lambda: optax.chain(adam(1e-6), adam(5e-4, maximize=True, eps=1e-12)),
}
WITHOUT_MASTERS = {
    "direction, clipped": lambda: optax.chain(scale_by_adam(), optax.clip(0.5), optax.scale(-1e-3)),
    "flattened": lambda: optax.flatten(CHAINS["scaled"]()),
    **{k: x for k, x in CHAINS.items() if k.startswith(("direction", "no master"))},
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("chain", CHAINS | FUNCTIONS | WITHOUT_MASTERS)
def test_step_covers_the_distance_whatever_follows_the_optimizer(chain):
    tx = (CHAINS | FUNCTIONS | WITHOUT_MASTERS)[chain]()
    params, state = trained(tx, optax_ext.step)
    assert wide(params).mean() == pytest.approx(0.8, abs=0.008)
    if chain not in WITHOUT_MASTERS:
        assert_close(optax_ext.get_masters(tx, state, params), 0.8 * wide(ONES), atol=0.008)


def test_a_jitted_update_that_has_run_before_is_heard_again():
    tx = FUNCTIONS["within a jit"]()
    for _ in range(2):
        assert wide(trained(tx, optax_ext.step)[0]).mean() == pytest.approx(0.8, abs=0.008)


def test_a_bound_that_the_chain_keeps_holds_for_the_master_too():
    tx = CHAINS["nonnegative"]()
    start = jnp.abs(random_tree({"w": ONES.shape}, "bfloat16", scale=0.005)["w"])
    params, state = trained(tx, optax_ext.step, start, steps=10)
    assert optax_ext.get_masters(tx, state, params).min() == params.min() == 0


def test_a_sum_with_a_copy_of_the_weight_is_scaled_as_a_plain_array():
    tx, params = adam(1e-2), random_tree({"w": ONES.shape}, "bfloat16")["w"]

    @jax.jit
    def share(params):
        new = jax.lax.stop_gradient(params) + tx.update(ONES, tx.init(params), params)[0]
        return new, new * 2.0**-7

    new, scaled = share(params)
    assert_close(scaled, wide(new) * 2.0**-7, rtol=2**-6)


def test_a_product_with_another_array_is_that_of_plain_arrays():
    tx, grads = adam(1e-2), random_tree({"w": ONES.shape}, "bfloat16")["w"]

    @jax.jit
    def products(params):
        updates, _ = tx.update(grads, tx.init(params), params)
        by_function = jnp.multiply(updates, grads), jnp.square(updates), jnp.square(updates)
        return (updates * grads, updates * updates, updates**2), by_function

    assert_close(*products(ONES), atol=0)
