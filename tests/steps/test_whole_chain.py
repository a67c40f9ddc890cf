"""Under `step`, `grad_scale` and a skip cover every part of a chain, whoever wrote it."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_ext
from benchmarks.compiled import abstract, kernels, launches
from optax_ext import adam
from tests.helpers import assert_close, assert_identical, train, types

pytestmark = pytest.mark.every_version


def _without_extra_arguments(tx):
    return optax.chain(optax.GradientTransformation(tx.init, lambda *args: tx.update(*args)))


# Each takes a first step of 0.1 on a gradient of 1.
CHAINS = {
    "partition": lambda: optax.partition({0: adam(0.1), 1: optax.sgd(0.1, 0.9)}, [0, 1]),
    "Optax alone": lambda: optax.sgd(0.1, 0.9),
    "behind a clip": lambda: optax.chain(optax.clip_by_global_norm(10), adam(0.2, eps=1.0)),
    "scaled": lambda: optax.chain(adam(0.1, eps=1.0), optax.scale_by_schedule(lambda n: n + 2)),
    "in a cond": lambda: optax.apply_if_finite(CHAINS["partition"](), 3),
    "dropped": lambda: _without_extra_arguments(adam(0.2, eps=1.0)),
    "told": lambda: optax_ext.with_shardings(optax.sgd(0.1, 0.9), None),
    "window": lambda: optax.chain(optax_ext.accumulate(adam(0.2, eps=1.0), 1), optax.ema(0.5)),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", CHAINS)
def test_a_scaled_step_and_a_skipped_one(name, dtype):
    tx, params = CHAINS[name](), [jnp.ones(2, dtype)] * 2
    fresh = tx.init(params)
    step = jax.jit(functools.partial(optax_ext.step_with_metrics, tx, grad_scale=1024.0))

    held, state, metrics = step(optax.tree.scale(jnp.inf, params), fresh, params, found_inf=True)
    assert_identical(held, params)
    assert metrics["skipped"]

    new, state, metrics = step(optax.tree.scale(1024, params), state, held, found_inf=False)
    assert_close(new, [jnp.full(2, 0.9)] * 2, rtol=1e-3)
    assert_close((metrics["grad_norm"], metrics["skipped"]), (2, False))
    assert types(state) == types(fresh)


def test_a_skip_is_counted_once_whether_or_not_the_flag_arrives():
    for tx in (optax.chain(adam(0.1)), CHAINS["dropped"]()):
        _, (state,) = train(tx, jnp.ones(2), [jnp.ones(2)], skip_update=True)
        assert (state.count, state.skipped) == (0, 1)


def test_a_loss_scale_within_a_chain_still_refuses_another_scale():
    tx = optax.chain(optax_ext.dynamic_loss_scale(adam(0.1)))
    with pytest.raises(ValueError, match="Drop grad_scale"):
        train(tx, jnp.ones(2), [jnp.ones(2)], grad_scale=2.0)


@pytest.mark.parametrize("chip", ["cpu", "h100"])
def test_a_wrapper_that_only_hands_gradients_on_costs_nothing(chip, compiler):
    def compiled(tx):
        def step(grads, state, params, scale, flag):
            return optax_ext.step(tx, grads, state, params, grad_scale=scale, found_inf=flag)

        params = abstract([(256, 256)], "bfloat16", chip)
        state = jax.eval_shape(tx.init, params)
        jitted = jax.jit(step, donate_argnums=(1, 2))
        return jitted.lower(params, state, params, jnp.float32(2), False).compile()

    tx = adam(0.1, clip_norm=1.0)
    alone, wrapped = compiled(tx), compiled(optax.partition({0: optax.chain(tx)}, [0]))
    assert len(kernels(wrapped)) == len(kernels(alone)) > 0
    assert len(launches(wrapped)) == len(launches(alone))
    sizes = [x.memory_analysis().temp_size_in_bytes for x in (wrapped, alone)]
    assert sizes[0] == sizes[1]


def test_a_sum_that_a_skip_holds_follows_the_loss_scale_within_it():
    tx = optax.MultiSteps(optax_ext.dynamic_loss_scale(optax.sgd(1.0), 4.0), 2)
    params = jnp.zeros(2)
    state = tx.init(params)
    for grad in (1.0, jnp.inf, 1.0):
        scaled = jnp.full(2, grad) * state.inner_opt_state.loss_scale
        params, state = optax_ext.step(tx, scaled, state, params, found_inf=jnp.isinf(grad))
    assert state.inner_opt_state.loss_scale == 2
    assert params.tolist() == [-1, -1]
