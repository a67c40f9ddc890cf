"""`value_and_step` on loops, on stacks in other shapes, and with Muon."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import optax_ext
from benchmarks.storage import FIVE_BYTES, THREE_BYTES
from tests.helpers import (
    assert_close,
    assert_identical,
    assert_same_up_to_ties,
    on_host,
    random_tree,
)
from tests.steps import scanned_models as models
from tests.steps.scanned_models import X
from tests.steps.test_value_and_step import ADAMW, MOMENTUM, assert_same_steps

pytestmark = pytest.mark.filterwarnings("error:value_and_step updates no leaf")

SHAPES = {"up": (4, 48, 64), "down": (4, 64, 48), "gain": (4, 48)}
STACKS = random_tree(SHAPES, scale=0.2)
LIST = [jax.tree.map(lambda x, i=i: x[i], STACKS) for i in range(4)]
BLOCK = jax.checkpoint(models.block)


def through_loop(x, layers):
    for layer in layers:
        x, _ = BLOCK(x, layer)
    return x


def through_scan(x, layers):
    return lax.scan(BLOCK, x, layers)[0]


def through_pairs(x, layers):
    pairs = jax.tree.map(lambda w: w.reshape(2, 2, *w.shape[1:]), layers)
    return lax.scan(jax.checkpoint(lambda x, pair: (through_scan(x, pair), None)), x, pairs)[0]


def swapped(layers):
    return {k: w.swapaxes(0, 1) if w.ndim == 3 else w for k, w in layers.items()}


LAYOUTS = {
    "scan": (STACKS, through_scan),
    "loop": (LIST, through_loop),
    "loop under jit": (LIST, jax.jit(through_loop)),
    "first layer again": (LIST, lambda x, layers: through_loop(x, [*layers, layers[0]])),
    "mixed": ((LIST[:3], STACKS), lambda x, both: through_scan(through_loop(x, both[0]), both[1])),
    "regrouped": (STACKS, through_pairs),
    "axis 1": (swapped(STACKS), lambda x, layers: through_scan(x, swapped(layers))),
}


def model_of(layout, dtype="float32"):
    layers, through = LAYOUTS[layout]

    def loss(params, x):
        x = jnp.tanh(x * params["first"][None].astype(x.dtype))
        return models.head(params, through(x, params["layers"]))

    ends = random_tree({"first": (48,), "head": (48,)})
    return loss, optax.tree.cast({"layers": layers, **ends}, dtype)


def muon(loss, **options):
    return optax_ext.muon(
        0.01, matrices=lambda x: optax_ext.matrices_of(loss, x, X), others=ADAMW(), **options
    )


OPTIMIZERS = {
    "5 bytes": lambda _: ADAMW(clip_norm=0.1, **FIVE_BYTES),
    "3 bytes": lambda _: ADAMW(skip_nonfinite=True, **THREE_BYTES),
    "fuse": lambda _: optax_ext.fuse(MOMENTUM, skip_above=1e9),
    "accumulate": lambda _: optax_ext.accumulate(ADAMW(clip_norm=0.1), 2),
    "loss scale": lambda _: optax_ext.dynamic_loss_scale(ADAMW(), 1),
    "muon": functools.partial(muon, clip_norm=0.1, state_dtype="int8"),
}


def report_of(loss, tx, params):
    return optax_ext.explain(tx, params, loss_of=lambda params: loss(params, X))


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        *(("loop", name) for name in OPTIMIZERS),
        *((layout, "5 bytes") for layout in list(LAYOUTS)[2:]),
        *((layout, "muon") for layout in ("scan", "regrouped", "axis 1")),
    ],
)
def test_the_layers_are_early_and_get_the_ordinary_results(layout, name):
    loss, params = model_of(layout, "bfloat16")
    tx = OPTIMIZERS[name](loss)
    report = report_of(loss, tx, params)
    assert all(x.is_early for x in report.timings if "layers" in x.path)
    assert report.saved_bytes >= 0.45 * optax.tree.size(params) * 2
    assert_same_steps(loss, tx, params)


@pytest.mark.every_version
@pytest.mark.parametrize("layout", ["loop", "mixed"])
def test_only_a_guard_takes_a_second_backward_pass(layout):
    loss, params = model_of(layout)
    products = {}
    for passes, tx in ((1, ADAMW()), (2, ADAMW(clip_norm=0.1))):
        assert report_of(loss, tx, params).backward_passes == passes
        step = jax.jit(optax_ext.value_and_step(loss, tx))
        products[passes] = step.lower(params, tx.init(params), X).compile().as_text().count(" dot(")
    assert 1.3 * products[1] < products[2] < 2 * products[1]


def test_a_skip_leaves_every_layer_of_a_loop_as_it_was():
    loss, params = model_of("loop")
    tx = ADAMW(skip_nonfinite=True)
    state = tx.init(params)
    _, *new = jax.jit(optax_ext.value_and_step(loss, tx))(params, state, X * jnp.nan)
    assert_identical(new, [params, state._replace(skipped=state.skipped + 1)])


def test_a_second_pass_that_saves_under_a_tenth_is_not_taken():
    def loss(params, x):
        x = lax.scan(lambda x, gain: (jnp.sin(x * gain[None]), None), x, params["gains"])[0]
        return jnp.mean((x @ params["large"]) ** 2)

    params = random_tree({"gains": (4, 48), "large": (48, 64)})
    assert report_of(loss, ADAMW(), params).saved_bytes == 3 * 48 * 4
    report = report_of(loss, ADAMW(clip_norm=0.1), params)
    assert re.search("0 leaves early and saves 0 bytes, with one backward pass", str(report))
    with pytest.warns(UserWarning, match="would save under a tenth"):
        assert_same_steps(loss, ADAMW(clip_norm=0.1), params, steps=1)


@pytest.mark.parametrize("is_rematerialised", [False, True])
def test_a_side_effect_in_a_loop_is_not_repeated(is_rematerialised, capsys):
    @jax.custom_vjp
    def watched(x):
        return x

    watched.defvjp(lambda x: (x, None), lambda _, g: (jax.debug.print("backward") or g,))

    def loss(layers, x):
        watch = jax.checkpoint(watched) if is_rematerialised else watched
        return jnp.mean(watch(through_loop(x, layers)) ** 2)

    tx = ADAMW(clip_norm=0.1)
    warns = pytest.warns(UserWarning, match="repeat the side effects")
    with warns if is_rematerialised else contextlib.nullcontext():
        jax.block_until_ready(jax.jit(optax_ext.value_and_step(loss, tx))(LIST, tx.init(LIST), X))
    jax.effects_barrier()
    assert capsys.readouterr().out.count("backward") == 1


def test_muon_takes_a_large_stack_a_layer_at_a_time(monkeypatch):
    params, grads = (random_tree({"w": (4, 48, 64)}, "bfloat16", seed=seed) for seed in (0, 1))
    tx = optax_ext.muon(0.01, matrices=True, **FIVE_BYTES)

    def stepped():
        step = jax.jit(lambda *args: optax_ext.step(tx, *args)).lower(
            grads, tx.init(params), params
        )
        return step.compile()(grads, tx.init(params), params), step.as_text()

    expected, whole = stepped()
    monkeypatch.setattr("optax_ext._src.engine.streaming.MOST_IN_A_ROUND", 48 * 64)
    found, by_layer = stepped()
    assert "4x48x48" in whole
    assert "4x48x48" not in by_layer
    np.testing.assert_allclose(*(np.float32(x[0]["w"]) for x in (found, expected)), rtol=2**-7)


@pytest.mark.parametrize(
    ("layout", "name", "place"),
    [
        ("scan", "5 bytes", None),
        ("scan", "5 bytes", on_host),
        ("loop", "fuse", None),
        ("regrouped", "muon", None),
        ("axis 1", "3 bytes", None),
    ],
)
def test_metrics_for_each_leaf_keep_the_updates_early(layout, name, place):
    loss, params = model_of(layout, "bfloat16")
    tx = OPTIMIZERS[name](loss)
    state = tx.init(params)
    grads = jax.grad(loss)(params, X)
    *expected, metrics = optax_ext.step_with_metrics(tx, grads, state, params, per_leaf=True)
    # With no early leaf it would warn, which is an error here.
    step = jax.jit(
        functools.partial(optax_ext.value_and_step(loss, tx, with_metrics=True), per_leaf=True)
    )
    _, *found, own = step(params, place(state) if place else state, X)
    assert_same_up_to_ties(found, expected)
    assert_close(own, metrics, rtol=2e-3)
    assert_close(own["update_norm"], np.linalg.norm(jax.tree.leaves(own["update_norms"])))
