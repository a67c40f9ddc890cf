import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import optax_ext
from benchmarks.compiled import (
    abstract,
    bytes_moved,
    kernels,
    launches,
    lower,
    temporary_bytes_per_parameter,
)
from benchmarks.storage import FIVE_BYTES
from optax_ext import RowGrad, accumulate
from tests.helpers import (
    advance,
    assert_close,
    assert_identical,
    random_tree,
    repeat,
    train,
    types,
)

SHAPES = {"w": (8, 136), "b": (3,)}
ONE = jnp.ones(2)


def gradients(count, dtype="float32"):
    return [random_tree(SHAPES, dtype, seed) for seed in range(1, count + 1)]


def mean(trees):
    return jax.tree.map(lambda *x: jnp.mean(jnp.stack(x).astype("float32"), 0), *trees)


def test_four_micro_batches_of_8_equal_one_batch_of_32(backend, route):
    params, x = random_tree(SHAPES), random_tree({"x": (32, 8)}, seed=5)["x"]
    grad = jax.grad(lambda p, x: jnp.mean(jnp.tanh(x @ p["w"]) ** 2) * jnp.sum(p["b"]))
    tx = optax_ext.adamw(0.1, eps=1e-3, clip_norm=0.1, **backend)
    micro = [grad(params, part) for part in jnp.split(x, 4)]
    assert_identical(train(accumulate(tx, 4), params, micro[:3], route)[0], params)
    new, state = train(accumulate(tx, 4), params, micro, route)
    assert_close((new, state.inner_state), train(tx, params, [grad(params, x)], route))


@pytest.mark.parametrize(
    "tx",
    [
        optax.sgd(0.1, momentum=0.9),
        optax.chain(optax.clip(0.5), optax.adamw(0.1)),
        optax_ext.fuse(optax.lion(0.1)),
    ],
    ids=["sgd", "chain", "fused"],
)
@pytest.mark.parametrize("jitted", [True, False])
def test_any_transformation_steps_on_the_means(tx, jitted, route):
    params, grads, wrapped = random_tree(SHAPES), gradients(4), accumulate(tx, 2)
    new, state = train(wrapped, params, grads, route) if jitted else (params, wrapped.init(params))
    for each in [] if jitted else grads:
        new, state = advance(wrapped, route, each, state, new)
    assert_close(
        (new, state.inner_state), train(tx, params, [mean(grads[:2]), mean(grads[2:])], route)
    )
    assert types(state) == types(wrapped.init(params))


@pytest.mark.parametrize("bad", [jnp.inf, jnp.nan])
def test_a_bad_micro_batch_costs_one_window(bad, backend, route):
    tx = accumulate(optax_ext.adam(0.01, skip_nonfinite=True, **backend), 4)
    params, state = train(tx, ONE, [ONE, bad * ONE] + [ONE] * 38, route)
    assert_close(params, 0.91 * ONE)
    assert (optax.tree.get(state, "count"), optax.tree.get(state, "skipped")) == (9, 1)
    assert (state.windows, state.skipped_windows) == (9, 1)


@pytest.mark.parametrize("inner", [optax_ext.adam(0.1), optax.adam(0.1)], ids=["ours", "Optax's"])
@pytest.mark.parametrize("flagged", [{0}, {2}, {0, 1, 2}], ids=str)
def test_a_flagged_window_counts_as_one_skip(inner, flagged, route):
    tx, params = accumulate(inner, 3), ONE
    state = tx.init(params)
    for number in range(6):
        grad = jnp.nan * ONE if number in flagged else ONE
        params, state = train(tx, params, [grad], route, state, skip_update=number in flagged)
    assert_close(params, 0.9 * ONE)
    assert (state.windows, state.skipped_windows, optax.tree.get(state, "skipped", 1)) == (1, 1, 1)


def test_the_scale_may_change_within_a_window(backend, route):
    tx, params = accumulate(optax_ext.adam(1.0, eps=3.0, skip_nonfinite=True, **backend), 2), ONE
    state = tx.init(params)
    for grad, scale in [(1, jnp.inf), (1, 1), (1024, 1024), (8, 8)]:
        params, state = train(tx, params, [grad * ONE], route, state, grad_scale=jnp.float32(scale))
    assert_close(params, 0.75 * ONE)


def test_the_sum_is_float32_and_16_bit_weights_keep_their_masters(route):
    tx, params = accumulate(optax_ext.adam(1e-3, eps=1.0), 500), ONE.astype("bfloat16")
    new, state = repeat(tx, params, params, 499, route)
    assert_identical(state.total, 499 * ONE)
    new, state = repeat(tx, new, params, 1, route, state)
    assert_close(optax_ext.get_masters(tx, state, new), 0.9995 * ONE, rtol=1e-7)


def test_every_may_follow_the_count_of_updates_or_be_injected():
    tx = accumulate(optax.sgd(1.0), lambda count: 1 + count)
    assert [float(train(tx, 0 * ONE, [ONE] * n)[0][0]) for n in (1, 2, 3, 5, 6)] == [
        -1,
        -1,
        -2,
        -2,
        -3,
    ]
    injected = optax.inject_hyperparams(functools.partial(accumulate, optax.sgd(1.0)))(every=2)
    assert_close(train(injected, 0 * ONE, [ONE] * 5)[0], -2 * ONE)


def test_a_checkpoint_within_a_window_resumes_bit_for_bit():
    tx = accumulate(optax_ext.adamw(0.1, **FIVE_BYTES), 4)
    params, grads = random_tree(SHAPES, "bfloat16"), gradients(8, "bfloat16")
    saved = serialization.to_bytes(train(tx, params, grads[:6]))
    loaded, state = serialization.from_bytes((params, tx.init(params)), saved)
    assert_identical(train(tx, loaded, grads[6:], state=state), train(tx, params, grads))


@pytest.mark.parametrize("present", [(), (0,), (1,)], ids=["never", "first", "last"])
def test_a_missing_gradient_is_zero_unless_it_is_missing_throughout(present, backend, route):
    inner = optax_ext.adamw(0.1, eps=1.0, weight_decay=0.5, per_leaf_count=True, **backend)
    params, (before, other, grads) = random_tree(SHAPES), gradients(3)
    window = [grads | {"b": grads["b"] if i in present else None} for i in range(2)]
    new, state = train(accumulate(inner, 2), params, [before, other, *window], route)
    last = grads | {"b": grads["b"] / 2 if present else None}
    assert_close(
        (new, state.inner_state), train(inner, params, [mean([before, other]), last], route)
    )


@pytest.mark.parametrize("lazy", [False, True])
def test_row_gradients_add_up(lazy, backend, route):
    inner = optax_ext.adamw(0.1, eps=1.0, weight_decay=0.5, lazy=lazy, **backend)
    table = random_tree({"t": (9, 4)})["t"]
    ids = jnp.array([[1, 1], [3, -1], [5, 8], [5, 0]])
    rows = random_tree({"r": (4, 2, 4)}, seed=1)["r"].at[3, 1].set(-0.0)
    new, state = train(accumulate(inner, 2), table, list(map(RowGrad, ids, rows)), route)
    merged = [RowGrad(ids[i : i + 2], rows[i : i + 2] / 2) for i in (0, 2)]
    assert_close((new, state.inner_state), train(inner, table, merged, route))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: optax.chain(optax.clip(9.0), tx),
        lambda tx: optax.chain(tx, optax.scale(1.0)),
        lambda tx: optax.masked(tx, {"w": True, "b": True}),
        lambda tx: optax.apply_if_finite(tx, 3),
        lambda tx: accumulate(tx, 1),
    ],
)
def test_works_inside_other_wrappers(wrap, route):
    tx, params = accumulate(optax_ext.adam(0.1), 2), random_tree(SHAPES)
    assert_close(
        train(wrap(tx), params, gradients(4), route)[0], train(tx, params, gradients(4))[0]
    )


def test_works_without_parameters_under_vmap_and_with_other_leaves():
    tx = accumulate(optax_ext.adam(0.1), 1)
    assert_close(tx.update(ONE, tx.init(ONE))[0], -0.1 * ONE)
    batched = jax.vmap(lambda p: repeat(accumulate(optax.sgd(1.0), 2), p, p, 2)[0])
    assert_close(batched(jnp.ones((3, 2))), jnp.zeros((3, 2)))
    params = {"ids": jnp.arange(2), "z": ONE * 1j}
    new, _ = train(tx, params, [{"ids": None, "z": ONE * 1j}])
    assert_close(new, {"ids": np.arange(2), "z": ONE * 0.9j})


def test_leaks_no_tracer(route):
    with jax.checking_leaks():
        assert (
            train(accumulate(optax_ext.fuse(optax.sgd(0.1)), 1), ONE, [ONE], route)[1].windows == 1
        )


def test_explain_counts_the_sum():
    for inner, size, reason in (
        (optax_ext.adam(0.1), 24, "in place"),
        (optax.adam(0.1), 8, "the sum of its gradients"),
    ):
        (leaf,) = optax_ext.explain(accumulate(inner, 4), jnp.ones((1, 2))).leaves
        assert (leaf.state_bytes, reason in leaf.reason) == (size, True)


@pytest.mark.parametrize("every", [0, -1, 1.5, lambda count: count])
def test_a_bad_window_length_is_refused(every):
    with pytest.raises(ValueError, match=r"every=.*at least 1"):
        accumulate(optax.sgd(0.1), every).init(ONE)


def test_another_optimizers_state_is_refused(route):
    with pytest.raises(TypeError, match=r"AdamState.*AccumulateState"):
        advance(accumulate(optax.sgd(0.1), 2), route, ONE, optax_ext.adam(0.1).init(ONE), ONE)


@pytest.mark.parametrize("chip", ["cpu", "h100", "v5e:2x2"])
def test_a_micro_step_moves_12_bytes_and_nothing_is_copied(chip, compiler):
    params = abstract([(4096, 4096), (1024, 768)], "float32", chip)
    compiled = lower(
        optax_ext.step,
        accumulate(
            optax_ext.adamw(0.1, clip_norm=1.0, backend="cpu" if chip == "cpu" else "auto"), 4
        ),
        params,
    ).compile()
    size = sum(x.size for x in params)
    assert not re.search(
        r"\[(4096,4096|16777216|1024,768|786432)\]\S* copy(-start)?\(", compiled.as_text()
    )
    assert temporary_bytes_per_parameter(compiled, params) < 0.1
    outside = [line for line in launches(compiled) if "/cond/" not in line]
    assert set(outside) & set(kernels(compiled))
    assert 12 <= bytes_moved(compiled, outside) / size < 12.01
