"""A step that is compiled together with its backward pass moves and holds no more than Optax's."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_ext
from benchmarks.compiled import (
    bytes_moved,
    kernels,
    launches,
    parameters,
    peak_bytes,
    update_and_apply,
    whole_step,
)
from benchmarks.models import MODELS
from benchmarks.optax_factories import clipped
from benchmarks.storage import COMPACT
from pallas_kernels.running import trust
from pallas_kernels.tasks import origin
from tests.helpers import EACH_CHIP, assert_close, random_tree

OURS = {
    "plain": optax_ext.adamw(0.1),
    "clip_norm": optax_ext.adamw(0.1, clip_norm=1.0),
    "Optax's clipping": clipped(optax_ext.adamw(0.1)),
}


@functools.cache
def optaxs(model, chip, *, clips):
    tx = clipped(optax.adamw(0.1)) if clips else optax.adamw(0.1)
    compiled = whole_step(update_and_apply, tx, MODELS[model], "float32", chip)
    return bytes_moved(compiled), peak_bytes(compiled), len(launches(compiled))


@EACH_CHIP
@pytest.mark.parametrize(
    ("model", "case"),
    [
        *(("matrices", case) for case in OURS),
        ("transformer", "clip_norm"),
        ("scanned transformer", "plain"),
    ],
)
def test_auto_never_loses(chip, model, case, compiler):
    ours = whole_step(optax_ext.step, OURS[case], MODELS[model], "float32", chip)
    moved, peak, started = optaxs(model, chip, clips=case != "plain")
    assert bytes_moved(ours) <= 1.01 * moved
    assert peak_bytes(ours) <= 1.01 * peak
    assert kernels(ours) or (chip != "h100" and case != "clip_norm")
    assert len(launches(ours)) <= started - 100 or (chip, model) != ("h100", "transformer")


@EACH_CHIP
@pytest.mark.parametrize("mode", COMPACT)
def test_the_compact_modes_move_less_than_float32(chip, mode, compiler):
    tx = optax_ext.adamw(0.1, **COMPACT[mode])
    ours = whole_step(optax_ext.step, tx, MODELS["matrices"], "bfloat16", chip)
    assert bytes_moved(ours) < optaxs("matrices", chip, clips=False)[0]


@pytest.mark.parametrize(
    ("chip", "leaf", "reason"),
    [
        ("h100", "tokens", "operation that makes"),
        ("v5e:2x2", "qkv", "backward product"),
    ],
)
def test_explain_says_where_xla_fuses_the_update_into_the_gradient(chip, leaf, reason, compiler):
    model = MODELS["transformer"]
    gradient_of = functools.partial(
        jax.grad(model.loss), tokens=jnp.zeros(model.batch.shape, "int32")
    )
    report = optax_ext.explain(
        OURS["plain"], parameters(model, "float32", chip), gradient_of=gradient_of
    )
    entry = next(x for x in report.leaves if x.path.endswith(f"['{leaf}']"))
    assert (entry.backend, reason in entry.reason) == ("xla", True)


def loss(params, x):
    half = optax.tree.cast(params, "bfloat16")
    return jnp.sum(jnp.sin(x @ half["a"] @ half["b"].T).astype("float32")) + jnp.sum(
        params["c"] ** 2
    )


GRADIENTS = {
    "direct": jax.grad(loss),
    "jitted": jax.jit(jax.grad(loss)),
    "of a jitted loss": jax.grad(jax.jit(loss)),
    "rematerialised": jax.grad(jax.checkpoint(loss)),
    "unscaled": lambda *args: jax.tree.map(
        lambda g: 3 * g / args[1][0, 0].astype("float32"), jax.grad(loss)(*args)
    ),
    "reciprocal": lambda *args: jax.tree.map(lambda g: 1 / (1 + g * g), jax.grad(loss)(*args)),
}


@pytest.mark.parametrize("name", GRADIENTS)
@pytest.mark.parametrize("limit", [None, 0.1, 1e3])
def test_a_gradient_taken_at_its_origin_has_the_same_value(name, limit, monkeypatch):
    params = random_tree(dict(a=(8, 16), b=(8, 16), c=(5,)))
    x = random_tree({"x": (4, 8)}, "bfloat16")["x"]

    def run(backend):
        tx = optax_ext.adam(0.1, eps=1.0, maximize=True, backend=backend)
        tx = optax.chain(optax.clip_by_global_norm(limit), tx) if limit else tx
        step = jax.jit(lambda p, x: optax_ext.step(tx, GRADIENTS[name](p, x), tx.init(p), p))
        return step.lower(params, x).compile({"xla_allow_excess_precision": False})(params, x)

    found = run("auto"), run("xla")
    monkeypatch.setattr(origin, "producer", lambda x: None)
    assert_close(found, (run("xla"),) * 2)


@pytest.mark.parametrize("name", [name for name in GRADIENTS if name != "reciprocal"])
@pytest.mark.every_version
def test_the_kernel_reads_a_gradient_in_the_dtype_that_it_was_made_in(name, on_cpu):
    params, tx = random_tree(dict(a=(8, 16), b=(8, 16), c=(5,))), optax_ext.adam(0.1)
    step = jax.jit(lambda p, x: optax_ext.step(tx, GRADIENTS[name](p, x), tx.init(p), p))
    calls = [
        x
        for x in step.lower(params, jnp.ones((4, 8), "bfloat16")).as_text().splitlines()
        if "@pallas_kernels" in x
    ]
    assert "".join(calls).count("tensor<8x16xbf16>") == 2


@pytest.mark.parametrize(
    "tx",
    [
        optax_ext.accumulate(optax_ext.adam(0.1, eps=0.0, backend="xla"), 1),
        optax_ext.fuse(optax.sgd(0.05), backend="xla"),
    ],
    ids=["accumulate", "fuse"],
)
def test_forced_xla_never_tries_a_kernel(tx, monkeypatch):
    monkeypatch.setattr(trust, "prove", None)
    step = jax.jit(lambda p: optax_ext.step_with_metrics(tx, 2 * p, tx.init(p), p))
    params, _, metrics = step(jnp.ones(4))
    assert_close((params, metrics["grad_norm"]), (jnp.full(4, 0.9), 4.0))
