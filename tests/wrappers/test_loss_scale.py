"""`dynamic_loss_scale`, around every kind of transformation."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext
from benchmarks.compiled import kernels, lower
from optax_ext import accumulate, dynamic_loss_scale, fuse, interop
from tests.helpers import assert_close, assert_identical, random_tree, repeat, train

GUARDED = optax_ext.adam(0.1, eps=0.1, skip_nonfinite=True, clip_norm=9.0)
INNER = {
    "guarded": GUARDED,
    "unguarded": optax_ext.adam(0.1, eps=0.1),
    "fuse": fuse(optax.sgd(0.1, momentum=0.9)),
    "optax": optax.adam(optax.linear_schedule(0.1, 0.01, 5), eps=0.1),
    "chain": optax.chain(
        optax.clip_by_global_norm(9.0), optax.ema(0.5), optax_ext.adam(0.1, eps=0.1)
    ),
    "partition": optax.partition({"a": GUARDED, "b": GUARDED}, {"a": "a", "b": "b"}),
    "accumulate": accumulate(GUARDED, 2),
}
SHAPES = {"a": (4, 3), "b": (5,)}


@pytest.mark.parametrize("name", INNER)
def test_it_unscales_and_an_overflow_leaves_everything_as_it_was(name, route):
    inner, params = INNER[name], random_tree(SHAPES)
    tx = dynamic_loss_scale(inner, initial_scale=1024, growth_interval=2)
    new, state, scales = params, tx.init(params), []
    gradients = [random_tree(SHAPES, seed=seed) for seed in range(1, 5)]
    for grads in (gradients[0], None, *gradients[1:]):
        scaled = optax.tree.scale(state.loss_scale, grads or params | {"b": jnp.full(5, jnp.inf)})
        before = new, state.inner_state
        new, state = train(tx, new, [scaled], route, state)
        scales.append(state.loss_scale)
        if grads is None:
            assert_identical((new, state.inner_state), before)
    assert scales == [1024, 512, 512, 1024, 1024]
    assert state.overflows == 1
    assert_close((new, state.inner_state), train(inner, params, gradients, route))


@pytest.mark.parametrize("name", ["guarded", "fuse", "partition", "accumulate"])
def test_float16_gradients_are_unscaled_in_float32(name):
    params = random_tree(SHAPES, "float16")
    tx = dynamic_loss_scale(INNER[name], initial_scale=2.0**30)
    wide = optax.tree.scale(2.0**-30, optax.tree.cast(params, "float32"))
    new, state = train(tx, params, [params] * 2)
    expected, inner = train(INNER[name], params, [wide] * 2)
    assert_identical(new, expected)
    assert_close(
        optax.tree.cast(state.inner_state, "float32"), optax.tree.cast(inner, "float32"), atol=0
    )


@pytest.mark.parametrize(("grad", "limit"), [(0.0, 2.0**126), (np.nan, 2.0**-126)])
def test_the_scale_reaches_neither_zero_nor_infinity(grad, limit):
    tx, params = dynamic_loss_scale(GUARDED, growth_interval=1), jnp.ones(2)
    new, state = repeat(tx, params, jnp.full(2, grad), 300)
    assert state.loss_scale == limit
    assert_identical(new, params)


def test_a_guard_that_skips_a_finite_spike_does_not_lower_the_scale():
    tx = dynamic_loss_scale(optax_ext.adam(0.1, skip_above=1.0), initial_scale=4)
    _, state = train(tx, jnp.ones(1), [jnp.full(1, 3.0), jnp.full(1, 5.0)])
    assert (state.loss_scale, state.inner_state.count, state.inner_state.skipped) == (4, 1, 1)


@pytest.mark.parametrize(
    "inner", [GUARDED, fuse(optax.lion(0.1), clip_norm=1.0)], ids=["adam", "fuse"]
)
def test_around_a_guarded_optimizer_the_gradients_are_read_once_before_the_update(inner, on_cpu):
    sharding = jax.sharding.make_single_device_sharding(jax.devices("cpu")[0])
    params = [jax.ShapeDtypeStruct((512, 512), "float16", sharding=sharding)]
    compiled = lower(optax_ext.step, dynamic_loss_scale(inner), params).compile()
    readers = [x for x in compiled.as_text().partition("ENTRY")[2].splitlines() if "%grads" in x]
    assert len(kernels(compiled)) == 2
    assert [x for x in readers if "parameter(" not in x] == kernels(compiled)


@pytest.mark.parametrize("name", INNER)
def test_the_metrics_are_unscaled_and_a_skip_of_the_callers_is_kept(name):
    tx, params = dynamic_loss_scale(INNER[name], initial_scale=8), random_tree(SHAPES)
    grads = optax.tree.scale(8, params)

    @jax.jit
    def measured(grads, skip):
        return optax_ext.step_with_metrics(
            tx, grads, tx.init(params), params, per_leaf=True, skip_update=skip
        )

    metrics = measured(grads, False)[2]
    assert_close(metrics["grad_norm"], optax.tree.norm(params))
    assert_close(metrics["grad_norms"], jax.tree.map(jnp.linalg.norm, params))
    assert not metrics["skipped"]
    assert measured(optax.tree.scale(jnp.inf, grads), False)[2]["skipped"]
    new, state, _ = measured(grads, True)
    assert_identical(new, params)
    assert state.loss_scale == 8


def test_a_frozen_overflow_does_not_count_and_rows_and_missing_gradients_pass():
    labels = {"a": "train", "b": "frozen"}
    inner = optax.partition(
        {"train": optax_ext.adam(0.1, lazy=True), "frozen": optax.set_to_zero()}, labels
    )
    params = optax.tree.zeros_like(random_tree(SHAPES))
    grads = {"a": optax_ext.RowGrad(jnp.array([1]), jnp.ones((1, 3))), "b": jnp.full(5, jnp.inf)}
    new, _ = train(dynamic_loss_scale(inner, 2), params, [grads])
    assert_close(new["a"][:, 0], jnp.array([0, -0.1, 0, 0]))
    new, _ = train(dynamic_loss_scale(INNER["accumulate"], 2), params, [grads | {"b": None}] * 2)
    assert new["a"][1, 0] < 0 == new["b"][0]


def test_it_converts_explains_and_keeps_masters(on_cpu):
    params, inner = random_tree(SHAPES, "float16"), INNER["accumulate"]
    tx = dynamic_loss_scale(inner, 4, growth_interval=1)
    new, state = train(tx, params, [params] * 2)
    assert_identical(interop.convert(state, tx, inner, new), state.inner_state)
    assert_identical(interop.convert(state, tx, tx, new), state)
    assert_identical(optax_ext.get_masters(tx, state, new), state.inner_state.inner_state.master)
    assert {leaf.backend for leaf in optax_ext.explain(tx, params).leaves} == {"cpu"}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dynamic_loss_scale(GUARDED, 0), "initial_scale=0 is out of range"),
        (lambda: dynamic_loss_scale(GUARDED, np.inf), "initial_scale=inf"),
        (lambda: dynamic_loss_scale(GUARDED, growth_interval=0), "growth_interval=0"),
        (
            lambda: train(dynamic_loss_scale(GUARDED), jnp.ones(1), [jnp.ones(1)], grad_scale=2.0),
            "Drop grad_scale",
        ),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("wrap", [lambda tx: tx, optax.chain], ids=["directly", "in a chain"])
def test_a_call_of_no_weight_leaves_the_scale_alone(wrap, route):
    tx = dynamic_loss_scale(wrap(accumulate(optax.sgd(1.0), 2, weighted=True)), 4, 2)
    params, state = train(tx, jnp.zeros(1), [jnp.full(1, 4.0)], route, batch_weight=1)
    params, state = train(tx, params, [jnp.full(1, jnp.nan)], route, state, batch_weight=0)
    assert (params[0], state.loss_scale, state.finite_calls, state.overflows) == (-1, 4, 1, 0)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("wrap", [lambda tx: tx, optax.chain], ids=["directly", "behind a gate"])
def test_an_overflow_in_the_call_that_closes_a_window_ends_it_as_a_skip(wrap, weighted, route):
    window = optax_ext.accumulate(optax.sgd(1.0), 4, weighted=weighted)
    tx, extra = (
        optax_ext.dynamic_loss_scale(wrap(window), 1.0),
        {"batch_weight": 2} if weighted else {},
    )
    params, state = jnp.zeros(1), None
    for grad, closes in ((1.0, False), (jnp.inf, True), (4.0, True)):
        grads = [jnp.full(1, grad)]
        params, state = train(tx, params, grads, route, state, close_window=closes, **extra)
    assert params == -8
    counts = [optax.tree.get(state, k) for k in ("micro_step", "windows", "skipped_windows")]
    assert counts == [0, 1, 1]
