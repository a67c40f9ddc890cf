"""`clip_in_one_pass` is exact where it can be, and else follows its forecast in one pass."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import optax_ext
from benchmarks.storage import FIVE_BYTES
from optax_ext import clip_in_one_pass, interop, value_and_step
from tests.helpers import (
    assert_close,
    assert_identical,
    assert_same_up_to_ties,
    on_host,
    random_tree,
    train,
)
from tests.steps.scanned_models import X
from tests.steps.test_model_layouts import LAYOUTS, model_of, muon, report_of
from tests.steps.test_value_and_step import ADAMW

pytestmark = pytest.mark.filterwarnings("error:value_and_step updates no leaf")

SGD = optax_ext.fuse(optax.sgd(1.0))
CLIPPED = clip_in_one_pass(SGD, 1.0)


def scanned(weights, slopes):
    return lax.scan(lambda total, x: (total + jnp.sum(x[0] * x[1]), None), 0.0, (weights, slopes))[
        0
    ]


def looped(weights, slopes):
    return sum(jnp.sum(weight * slope) for weight, slope in zip(weights, slopes, strict=True))


def layers(sizes, seed=0):
    return random_tree({"x": (len(sizes), 8, 16)}, seed=seed)["x"] * np.reshape(sizes, (-1, 1, 1))


def by_the_formula(gradients):
    """The clipped gradients of each step. The backward pass meets the last layer first."""
    shares = np.full(len(gradients[0]), 1 / len(gradients[0]))
    for grads in map(np.float64, gradients):
        squares = (grads**2).sum((1, 2))[::-1]
        forecast = np.sqrt(np.cumsum(squares) / np.cumsum(shares))
        yield grads / np.maximum(1, forecast)[::-1, None, None]
        shares = 0.9 * shares + 0.1 * squares / squares.sum()


def clipped_gradients(loss, gradients, *, tx=CLIPPED, place=lambda x: x):
    form = list if loss is looped else jnp.asarray
    zeros = place(form(jnp.zeros_like(gradients[0])))
    step, state, clipped = jax.jit(value_and_step(loss, tx, with_metrics=True)), tx.init(zeros), []
    for grads in gradients:
        _, moved, state, metrics = step(zeros, state, form(grads))
        assert_close(metrics["grad_norm"], jnp.linalg.norm(grads))
        clipped.append(-np.stack(jax.device_get(moved)))
    return clipped, state


GRADIENTS = [
    layers([1, 5, 0.1, 2]),
    layers([9, 0, 1, 0], 1),
    layers([0.01] * 4, 2),
    layers([3] * 4),
]


@pytest.mark.every_version
@pytest.mark.parametrize("loss", [scanned, looped])
def test_each_stage_is_clipped_by_the_forecast(loss):
    found, _ = clipped_gradients(loss, GRADIENTS)
    assert_close(found, list(by_the_formula(GRADIENTS)))
    assert np.linalg.norm(found, axis=(2, 3)).max() <= 1


def test_from_host_memory():
    found, _ = clipped_gradients(scanned, GRADIENTS, place=on_host)
    assert_close(found, list(by_the_formula(GRADIENTS)))


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
def test_on_a_mesh(kind, on_cpu):
    axis_type = getattr(jax.sharding.AxisType, kind.replace("Manual", "Auto"))
    mesh, spec = (
        jax.make_mesh((2,), ("x",), (axis_type,), devices=jax.devices("cpu")),
        jax.P(None, "x"),
    )
    tx = optax_ext.with_shardings(CLIPPED, spec)
    step = value_and_step(scanned, tx)
    if kind == "Manual":
        step = value_and_step(on_shards, tx)
        step = jax.shard_map(
            step, in_specs=(spec, jax.P(), spec), out_specs=(jax.P(), spec, jax.P())
        )
    with jax.set_mesh(mesh):
        zeros, grads = jax.device_put(
            (0 * GRADIENTS[0], GRADIENTS[0]), jax.NamedSharding(mesh, spec)
        )
        _, moved, _ = jax.jit(step)(zeros, tx.init(zeros), grads)
    assert_close(-moved, next(by_the_formula(GRADIENTS)))


def on_shards(weights, slopes):
    return lax.psum(lax.map(lambda x: jnp.sum(x[0] * x[1]), (weights, slopes)).sum(), "x")


def test_gradients_that_keep_their_proportions_come_to_get_the_exact_clip():
    grads = GRADIENTS[0]
    found, _ = clipped_gradients(scanned, [grads] * 150 + [40 * grads])
    assert_close(found[-1], grads / jnp.linalg.norm(grads), rtol=1e-4)


def test_more_places_than_shares_and_then_another_loss():
    grads = jnp.ones((600, 1, 2))
    found, state = clipped_gradients(scanned, [grads] * 2)
    assert_close(found[-1], grads / jnp.linalg.norm(grads), rtol=1e-4)
    assert_close(state.shares.sum(), 1.0)
    zeros = 0 * GRADIENTS[0]
    state = CLIPPED.init(zeros)._replace(shares=state.shares)
    moved = jax.jit(value_and_step(scanned, CLIPPED))(zeros, state, GRADIENTS[0])[1]
    assert_close(-moved, next(by_the_formula(GRADIENTS)))


@pytest.mark.parametrize(
    ("factor", "skips"), [(np.nan, False), (np.inf, False), (0, False), (1, True)]
)
def test_a_step_that_is_not_finite_or_is_skipped_leaves_the_shares_alone(factor, skips):
    _, state = clipped_gradients(scanned, GRADIENTS[:1])
    step = jax.jit(value_and_step(scanned, CLIPPED))
    _, _, new = step(GRADIENTS[1], state, factor * GRADIENTS[3], skip_update=skips)
    assert_identical(new.shares, state.shares)


def test_squares_that_overflow_are_clipped_too():
    zeros, grads = 0 * GRADIENTS[0], GRADIENTS[0]
    moved = jax.jit(value_and_step(scanned, CLIPPED))(zeros, CLIPPED.init(zeros), 1e30 * grads)[1]
    assert_close(-moved, next(by_the_formula([1e30 * np.float64(grads)])))


@pytest.mark.parametrize("inner", [ADAMW(**FIVE_BYTES), optax.sgd(0.1), ADAMW(clip_norm=9.0)])
def test_it_is_the_exact_clip_through_update_and_step(inner, route):
    params = random_tree({"w": (64, 64), "b": (3,)})
    tx, exact = clip_in_one_pass(inner, 0.5), optax.chain(optax.clip_by_global_norm(0.5), inner)
    found, state = train(tx, params, [params] * 2, route)
    assert_close(found, train(exact, params, [params] * 2, route)[0], atol=1e-4)
    assert not state.shares.any()


@pytest.mark.parametrize(
    ("tx", "passes"),
    [
        (optax_ext.accumulate(clip_in_one_pass(ADAMW(), 0.1), 2), 1),
        (clip_in_one_pass(ADAMW(skip_nonfinite=True), 0.1), 2),
        (optax_ext.dynamic_loss_scale(clip_in_one_pass(ADAMW(), 0.1), 4), 2),
    ],
)
def test_it_is_exact_where_the_norm_is_known_anyway(tx, passes):
    loss, params = model_of("scan")
    assert report_of(loss, tx, params).backward_passes == passes
    scale = 4 if isinstance(tx.init(params), optax_ext.states.LossScaleState) else 1
    state, grads = tx.init(params), optax.tree.scale(scale, jax.grad(loss)(params, X))
    found = jax.jit(value_and_step(loss, tx))(params, state, X)[1:]
    assert_same_up_to_ties(found, optax_ext.step(tx, grads, state, params))


@pytest.mark.parametrize(
    ("layout", "inner"),
    [
        *((layout, lambda _: ADAMW(**FIVE_BYTES)) for layout in LAYOUTS),
        ("regrouped", muon),
        ("loop", muon),
        ("scan", lambda _: optax_ext.accumulate(ADAMW(), 2)),
    ],
)
def test_every_layout_is_early_with_the_products_of_one_pass(layout, inner):
    loss, params = model_of(layout, "bfloat16")

    def products(tx):
        step = jax.jit(value_and_step(loss, tx))
        return step.lower(params, tx.init(params), X).as_text().count("dot_general")

    tx = clip_in_one_pass(inner(loss), 0.1)
    report = report_of(loss, tx, params)
    assert all("forecast" in x.reason for x in report.timings if "layers" in x.path)
    assert report.backward_passes == 1
    assert products(tx) == products(inner(loss))


def test_a_limit_that_is_never_reached_changes_nothing():
    loss, params = model_of("mixed")
    tx = clip_in_one_pass(ADAMW(), 1e9)
    _, found, state = jax.jit(value_and_step(loss, tx))(params, tx.init(params), X)
    expected = train(ADAMW(), params, [jax.grad(loss)(params, X)])
    assert_same_up_to_ties((found, state.inner_state), expected)
    assert_close(state.shares.sum(), 1.0)


def test_two_clips_each_forecast_their_own_norm():
    tx = optax.partition({0: CLIPPED, 1: clip_in_one_pass(SGD, 1.0)}, (0, 1))
    zeros = (0 * GRADIENTS[0],) * 2

    def loss(weights):
        return scanned(weights[0], GRADIENTS[0]) + scanned(weights[1], GRADIENTS[1])

    moved = jax.jit(value_and_step(loss, tx))(zeros, tx.init(zeros))[1]
    assert_close(moved, tuple(-next(by_the_formula([x])) for x in GRADIENTS[:2]))


def test_convert_goes_in_and_out_and_keeps_the_shares():
    params, plain = GRADIENTS[0], ADAMW(clip_norm=1.0)
    tx, narrow = (clip_in_one_pass(ADAMW(state_dtype=x), 1.0) for x in (None, "bfloat16"))
    params, state = train(plain, params, [params])
    inside = interop.convert(state, plain, tx, params)
    assert_identical(inside.inner_state, state)
    _, params, inside = jax.jit(value_and_step(scanned, tx))(params, inside, params)
    assert_identical(interop.convert(inside, tx, narrow, params).shares, inside.shares)
    assert_identical(interop.convert(inside, tx, plain, params), inside.inner_state)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((SGD, 0), "max_norm=0 must be above 0"),
        ((SGD, None), "use tx by"),
        ((1.0, SGD), "not an Optax"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        clip_in_one_pass(*arguments)


@pytest.mark.parametrize("wrap", [optax_ext.clip_in_one_pass, optax_ext.dynamic_loss_scale])
def test_a_wrappers_updates_have_the_dtype_that_optaxs_cond_expects(wrap):
    inner = optax.chain(optax_ext.adam(0.1), optax.identity())
    tx = optax.apply_if_finite(wrap(inner, 1.0), 3)
    params = jnp.ones(4, "bfloat16")
    updates, _ = jax.jit(tx.update)(params, tx.init(params), params)
    assert updates.dtype == params.dtype
    assert_close(updates, np.full(4, -0.1), atol=0.004)
