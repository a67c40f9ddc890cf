"""Loss scaling, skipped steps and clipping."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext
from benchmarks.storage import FIVE_BYTES
from tests.helpers import assert_close, assert_identical, random_tree, repeat, train

SHAPES = {"a": (129,), "b": ()}


@pytest.mark.parametrize(("route", "name"), [("step", "skip_update"), ("update", "found_inf")])
def test_a_flagged_step_changes_nothing(name, backend, route):
    params = random_tree(SHAPES | {"coded": (4, 1024)}, "bfloat16") | {"b": jnp.float32(-0.0)}
    tx = optax_ext.adamw(
        0.1, amsgrad=True, convention="paddle", per_leaf_count=True, **FIVE_BYTES, **backend
    )
    _, state = train(
        optax_ext.adamw(0.1, amsgrad=True, convention="paddle", per_leaf_count=True, **FIVE_BYTES),
        params,
        [params],
    )
    new, skipped = train(
        tx, params, [optax.tree.full_like(params, np.nan)], route, state, **{name: jnp.ones(1)}
    )
    assert_identical((new, skipped), (params, state._replace(skipped=jnp.int32(1))))


def test_the_guard_never_gives_up(backend, route):
    params, tx = jnp.ones(128), optax_ext.adamw(0.1, skip_nonfinite=True, **backend)
    new, state = repeat(tx, params, params.at[77].set(np.inf), 100, route)
    assert_identical((new, state), (params, tx.init(params)._replace(skipped=jnp.int32(100))))


def test_a_skipped_step_holds_the_schedule_still(route):
    tx, one = optax_ext.adam(lambda count: 10.0**-count, skip_nonfinite=True), jnp.ones(1)
    new, state = train(tx, 0 * one, [one, np.nan * one, -np.inf * one, one], route)
    assert_close(new, -1.1 * one)
    assert (state.count, state.skipped) == (2, 2)


@pytest.mark.parametrize("limit", [0.5, 1000.0])
def test_unscaling_comes_before_clipping_and_decay_after(limit, backend, route):
    params, steps = random_tree(SHAPES), [random_tree(SHAPES, seed=seed) for seed in (1, 2)]
    ours = optax_ext.adam(0.1, eps=0.1, weight_decay=0.1, maximize=True, clip_norm=limit, **backend)
    theirs = optax.chain(
        optax.clip_by_global_norm(limit),
        optax.scale(-1),
        optax.add_decayed_weights(0.1),
        optax.adam(0.1, eps=0.1),
    )
    new, _ = train(ours, params, optax.tree.scale(96.0, steps), route, grad_scale=96.0)
    assert_close(new, train(theirs, params, steps, "update")[0])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_the_norm_of_the_largest_gradients_does_not_overflow(dtype, backend):
    tx = optax_ext.adam(0.1, b1=0.0, clip_norm=8.0, skip_nonfinite=True, **backend)
    _, state = train(tx, jnp.zeros(256), [jnp.full(256, jnp.finfo(dtype).max, dtype)])
    assert_close(state.mu, np.full(256, 0.5))


def test_the_norm_covers_complex_and_row_gradients_and_not_missing_ones():
    params = dict(complex=jnp.zeros(1, "complex64"), table=jnp.zeros((3, 1)), idle=jnp.zeros(1))
    rows = optax_ext.RowGrad(jnp.array([1, 1, 9]), jnp.array([[5.0], [7.0], [np.nan]]))
    grads = dict(complex=jnp.array([3 + 4j]), table=rows, idle=None)
    _, state = train(
        optax_ext.adam(0.1, b1=0.0, clip_norm=1.0, skip_nonfinite=True), params, [grads]
    )
    expected = dict(complex=np.array([3 + 4j]), table=np.array([[0], [12], [0]]), idle=np.zeros(1))
    assert_close(state.mu, jax.tree.map(lambda x: x / 13, expected))


def test_a_huge_gradient_overflows_no_sooner_than_in_pytorch(backend, route):
    one = jnp.ones(2)
    params, state = train(optax_ext.adam(0.1, **backend), one, [1e20 * one, one], route)
    # mu is 0.09e20 / 0.19, and nu is 0.000999e40 / 0.001999.
    assert_close(params, (0.9 - 0.1 * (0.09 / 0.19) / (0.999 / 1.999) ** 0.5) * one)
    assert_close(state.nu, 0.999e37 * one)


@pytest.mark.parametrize(
    ("options", "huge"), [({}, 1e30), (dict(amsgrad=True), 1e20), (dict(mu_dtype="float16"), 1e6)]
)
def test_the_guard_skips_what_could_overflow_a_moment(options, huge, backend, route):
    one, tx = jnp.ones(2), optax_ext.adam(0.1, skip_nonfinite=True, **options, **backend)
    params, state = train(tx, one, [huge * one, one], route)
    assert_close(params, 0.9 * one)
    assert state.skipped == 1


@pytest.mark.parametrize("clip_norm", [None, 1.0])
def test_the_guard_checks_the_scale(clip_norm, backend, route):
    one, tx = jnp.ones(2), optax_ext.adam(0.1, clip_norm=clip_norm, skip_nonfinite=True, **backend)
    for scale in (0, jnp.nan, jnp.inf):
        params, state = train(tx, one, [one], route, grad_scale=jnp.float32(scale))
        assert_identical(params, one)
        assert (state.count, state.skipped) == (0, 1)
