"""The kernels give XLA's values on every shape that takes another path through them."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_ext
from benchmarks.storage import EIGHT_BYTES, FIVE_BYTES
from pallas_kernels.backends import interface
from pallas_kernels.running import dispatch
from pallas_kernels.running.dispatch import Request
from pallas_kernels.tasks.task import Source, Task
from pallas_kernels.tracing.target import Target
from tests.helpers import (
    HAS_GPU_KERNEL,
    assert_close,
    assert_identical,
    assert_same_up_to_ties,
    backend_options,
    random_tree,
    train,
)

pytestmark = pytest.mark.crosses_interpreters


def against_xla(factory, kernel, shapes, dtype, route="step"):
    params, grads = random_tree(shapes, dtype), random_tree(shapes, dtype, 1)
    xla = factory(backend="xla")
    params, state = train(xla, params, [params], route)
    assert_same_up_to_ties(
        *(train(tx, params, [grads], route, state) for tx in (factory(**kernel), xla))
    )


def test_the_arithmetic_happens_inside_the_kernel(kernel, monkeypatch):
    module = interface.load(kernel["backend"])
    run, params = module.run, jnp.ones((8, 136))
    train(optax_ext.adam(0.5, **kernel), params[:1], [params[:1]])  # It passes its self-check.

    def marked(*args):
        return [{**results, "param": results["param"] + 7} for results in run(*args)]

    monkeypatch.setattr(module, "run", marked)
    assert_close(train(optax_ext.adam(0.5, **kernel), params, [params])[0], 7.5 * params)


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="needs an accelerator")
def test_auto_runs_the_kernel_on_this_accelerator():
    tx, shapes = optax_ext.adamw(0.1), {"w": (1001, 777), "x": (50257, 768)}
    params = random_tree(shapes)
    text = (
        jax.jit(functools.partial(optax_ext.step, tx))
        .lower(params, tx.init(params), params)
        .as_text()
    )
    assert "mosaic_gpu" in text or "tpu_custom_call" in text
    for dtype, options in (("float32", {}), ("bfloat16", EIGHT_BYTES), ("bfloat16", FIVE_BYTES)):
        against_xla(
            functools.partial(optax_ext.adamw, 0.1, clip_norm=1.0, **options), {}, shapes, dtype
        )


@pytest.mark.parametrize(
    ("dtype", "options"),
    [("float32", dict(clip_norm=1.0)), ("bfloat16", EIGHT_BYTES), ("float16", {})],
    ids=str,
)
def test_every_tile_size_in_one_launch(dtype, options, kernel):
    shapes = dict(a=(), b=(2, 3, 1, 1, 1), c=(4227,), d=(2, 8, 128), e=(0,))
    scales = dict(zip(shapes, (1.0, 2.0, 3.0, 4.0, 5.0), strict=True))
    factory = functools.partial(
        optax_ext.adamw,
        0.01,
        eps=1e-3,
        lr_scale=scales,
        mask=dict.fromkeys(shapes, True) | dict(d=False),
        **options,
    )
    against_xla(factory, kernel, shapes, dtype)


@pytest.mark.parametrize("shape", [(66, 64), (67, 77), (2, 3, 700), (4224,)], ids=str)
def test_block_codes_on_whole_and_ragged_rows(shape, kernel, route):
    factory = functools.partial(optax_ext.adamw, 0.01, amsgrad=True, **FIVE_BYTES)
    against_xla(factory, kernel, {"w": shape}, "bfloat16", route)


@pytest.mark.parametrize("in_place", [True, False])
def test_steps_and_skips_with_and_without_donation(in_place, kernel, monkeypatch):
    run = dispatch.run
    monkeypatch.setattr(
        dispatch,
        "run",
        lambda *args: run(*args[:-1], dataclasses.replace(args[-1], in_place=in_place)),
    )
    # Other shapes in each case, or JAX would reuse the first one's trace.
    params = random_tree(dict(flat=(66, 64), ragged=(67, 77 + in_place), small=(130,)), "bfloat16")
    factory = functools.partial(optax_ext.adamw, 0.01, **FIVE_BYTES)
    xla = factory(backend="xla")
    params, state = train(xla, params, [params])
    step = functools.partial(train, factory(**kernel), params, [params], state=state)
    assert_identical(step(skip_update=True), (params, state._replace(skipped=jnp.int32(1))))
    assert_same_up_to_ties(step(skip_update=False), train(xla, params, [params], state=state))


def test_more_leaves_than_one_launch_takes():
    shapes = {f"{i:02}": (1 + i % 2,) for i in range(45)}
    scales = {name: float(name) for name in shapes}
    factory = functools.partial(optax_ext.adam, 0.01, eps=0.1, lr_scale=scales, clip_norm=1.0)
    against_xla(factory, backend_options("gpu"), shapes, "float32")


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_tpu_blocks_in_any_memory_order(order, monkeypatch):
    from pallas_kernels.backends.tpu import backend as tpu

    monkeypatch.setattr(tpu, "axis_orders", lambda task, device: {order})
    monkeypatch.setattr(tpu, "_elements_that_fit", lambda *_: 2**17 if order[0] != 2 else 2**13)
    jax.clear_caches()
    storage = EIGHT_BYTES if order[0] == 2 else FIVE_BYTES
    shape = (2, 40, 1050) if order[0] == 0 else (130, 2, 40) if order[0] == 1 else (130, 2, 3)
    against_xla(
        functools.partial(optax_ext.adamw, 0.01, **storage),
        backend_options("tpu") | dict(interpret=True),
        {"w": shape},
        "bfloat16",
    )


@pytest.mark.parametrize("blocks", [False, True])
def test_a_shards_indices_are_those_of_the_whole_array(blocks, backend):
    def body(values, scalars, tile):
        return {"x": tile.index()}

    shape, strides = (2, 2, 33 if blocks else 64), (2**31 + 5, 1000, 1)
    task = Task(
        {"x": jnp.zeros(shape, "int32")},
        {"s": jnp.zeros((2, 2, 2), "int16")} if blocks else {},
        body,
        strides,
    )
    target = Target.of_device(jax.devices()[0], partitioned=False, interpret=backend["interpret"])
    (result,) = jax.jit(lambda task: dispatch.run([task], {}, Request(**backend), target))(task)
    assert_identical(result["x"], np.tensordot(strides, np.indices(shape), 1).astype(np.int32))


@pytest.mark.parametrize(
    ("source", "on_gpu", "on_tpu"),
    [(Source.STORED, "gpu", "tpu"), (Source.PRODUCT, "gpu", "xla"), (Source.FUSIBLE, "xla", "xla")],
)
def test_xla_keeps_what_it_can_fuse_into_the_gradient(source, on_gpu, on_tpu):
    task = Task({"x": jax.ShapeDtypeStruct((512, 512), "float32")}, {}, None, source=source)
    for name, expected in ("gpu", on_gpu), ("tpu", on_tpu):
        if name == "tpu" or HAS_GPU_KERNEL:
            assert bool(interface.load(name).why_xla_is_faster(task, None)) == (expected == "xla")
