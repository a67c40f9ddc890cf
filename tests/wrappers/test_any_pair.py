"""A wrapper needs to know nothing of the optimizer within it."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_ext
from optax_ext import dynamic_loss_scale, with_shardings
from optax_ext._src.engine.work import Summing
from pallas_kernels.running import primitive
from pallas_kernels.tracing.graph import Graph, no_call
from tests.helpers import assert_close, assert_identical, train
from tests.steps import scanned_models as models
from tests.steps.scanned_models import X
from tests.wrappers.waiting import waiting

MARKS = {"layers": {"up": True, "down": True, "gain": False}, "head": False}
OPTIMIZERS = {
    "adamw": lambda: optax_ext.adamw(0.01, eps=1e-3, clip_norm=0.1),
    "fuse": lambda: optax_ext.fuse(optax.sgd(0.01, 0.9), clip_norm=0.1),
    "muon": lambda: optax_ext.muon(0.01, matrices=MARKS, compute_dtype="float32", clip_norm=0.1),
    "muon with sgd": lambda: optax_ext.muon(0.01, matrices=MARKS, others=optax.sgd(0.01)),
}


@pytest.mark.parametrize("is_told", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_loss_scale_updates_early_with_one_norm_and_no_cond(name, is_told):
    inner, params = OPTIMIZERS[name](), models.parameters()
    tx = dynamic_loss_scale(with_shardings(inner, None) if is_told else inner)
    report = optax_ext.explain(tx, params, loss_of=lambda params: models.plain(params, X))
    assert [x.path for x in report.timings if not x.is_early] in ([], ["['head']"])

    step = functools.partial(optax_ext.step, tx)
    equations = list(Graph(step, params, tx.init(params), params, opens=no_call).equations())
    works = [
        primitive.read(x.params, x.input_avals, x.avals).work
        for x in equations
        if x.name == primitive.NAME
    ]
    assert [len(x.jobs) for x in works if isinstance(x, Summing)] == [4]
    assert "cond" not in {x.name for x in equations}

    train_step = jax.jit(optax_ext.value_and_step(models.plain, tx))
    _, held, state = train_step(params, tx.init(params), X * jnp.inf)
    assert_identical((held, state.inner_state), (params, inner.init(params)))
    expected, _ = train(inner, params, [jax.grad(models.plain)(params, X)])
    assert_close(train_step(held, state, X)[1], expected, atol=1e-4)


@pytest.mark.parametrize(
    "build",
    [
        *OPTIMIZERS.values(),
        lambda: optax.sgd(0.01, 0.9),
        lambda: optax_ext.accumulate(optax_ext.adam(0.01), 1),
        lambda: dynamic_loss_scale(optax_ext.adam(0.01), 1),
    ],
)
def test_the_manuals_wrapper_works_around_any_optimizer(build, route):
    inner, params = build(), models.parameters()
    assert_identical(train(waiting(inner, 2), params, [params] * 2, route)[0], params)
    expected, _ = train(inner, params, [params], route)
    assert_close(train(waiting(inner, 2), params, [params] * 3, route)[0], expected)
