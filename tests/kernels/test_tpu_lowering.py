"""What can be known of the TPU kernel without its compiler: Pallas lowers it, or it declines."""

import functools
import types

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AbstractMesh

import optax_ext
from benchmarks.storage import EIGHT_BYTES, FIVE_BYTES, THREE_BYTES, TORCH_STORAGE
from pallas_kernels.backends.tpu import backend as tpu
from pallas_kernels.tasks.task import Task
from pallas_kernels.tracing.target import Target
from tests.optimizers.test_fuse import EVERY_OPERATION

ADAMW = functools.partial(optax_ext.adamw, 0.1)
MODES = {
    "float32": (ADAMW, "float32"),
    "master": (ADAMW, "bfloat16"),
    "no master": (functools.partial(ADAMW, master_weights=None), "bfloat16"),
    "torch": (functools.partial(ADAMW, **TORCH_STORAGE), "bfloat16"),
    "8 bytes": (functools.partial(optax_ext.adadelta, **EIGHT_BYTES), "bfloat16"),
    "5 bytes": (functools.partial(ADAMW, amsgrad=True, clip_norm=1.0, **FIVE_BYTES), "bfloat16"),
    "3 bytes": (functools.partial(ADAMW, **THREE_BYTES), "bfloat16"),
    "accumulate": (lambda **how: optax_ext.accumulate(ADAMW(**how), 2), "bfloat16"),
    "fused": (
        functools.partial(optax_ext.fuse, optax.radam(0.1), skip_nonfinite=True, **EIGHT_BYTES),
        "bfloat16",
    ),
    "8-bit fuse": (
        functools.partial(optax_ext.fuse, optax.lion(0.1), state_dtype="int8"),
        "bfloat16",
    ),
    "narrow sum": (
        lambda **how: optax_ext.accumulate(ADAMW(**how), 2, sum_dtype="bfloat16"),
        "float32",
    ),
    "every operation": (functools.partial(optax_ext.fuse, EVERY_OPERATION), "bfloat16"),
}


def lowered_for_tpu(function, *args):
    return jax.export.export(jax.jit(function), platforms=["tpu"])(*args).mlir_module()


@pytest.mark.parametrize(
    ("mode", "shape"),
    [*((mode, (65, 257)) for mode in MODES), ("5 bytes", (40, 5120, 13824))],
    ids=str,
)
def test_pallas_lowers_the_kernel(mode, shape):
    factory, dtype = MODES[mode]
    tx, params = factory(backend="tpu"), jax.ShapeDtypeStruct(shape, dtype)
    state = jax.eval_shape(tx.init, params)
    step = functools.partial(optax_ext.step, tx)
    assert "tpu_custom_call" in lowered_for_tpu(step, params, state, params)


def test_it_lowers_for_one_layer_of_a_stack():
    tx = ADAMW(lr_scale=jnp.ones((3, 1, 1)), backend="tpu", **FIVE_BYTES)
    params = jax.ShapeDtypeStruct((3, 65, 257), "bfloat16")
    step = functools.partial(optax_ext.step, tx)
    assert "tpu_custom_call" in lowered_for_tpu(
        step, params, jax.eval_shape(tx.init, params), params
    )


def test_it_lowers_beside_an_automatic_axis_of_size_1():
    mesh, tx = AbstractMesh((4, 1), ("data", "model")), ADAMW(backend="tpu")
    step = jax.shard_map(
        lambda p: optax_ext.step(tx, p, tx.init(p), p)[0],
        mesh=mesh,
        in_specs=jax.P("data"),
        out_specs=jax.P("data"),
        axis_names={"data"},
    )
    params = jax.ShapeDtypeStruct(
        (128, 256), "float32", sharding=jax.NamedSharding(mesh, jax.P("data"))
    )
    assert "tpu_custom_call" in lowered_for_tpu(step, params)


def test_it_declines_an_old_chip():
    def why_not_on_target(kind):
        return tpu.why_not_on_target(Target("tpu", types.SimpleNamespace(device_kind=kind)))

    assert "v4 or newer" in why_not_on_target("TPU v3")
    assert why_not_on_target("TPU v4") is None


def _through_float16(operands, scalars, tile):
    return {"x": operands["x"].astype(jnp.float16).astype(jnp.float32)}


def _holding(count):
    def body(operands, scalars, tile):
        held = [operands["x"] * number for number in range(count)]
        return {"x": functools.reduce(jnp.maximum, held)}

    return body


@pytest.mark.parametrize(
    ("body", "reason"),
    [(_through_float16, "float16"), (_holding(1100), "VMEM"), (_holding(99), "")],
)
def test_it_declines_a_body_that_it_cannot_run(body, reason):
    task = Task({"x": jnp.ones((256, 256))}, {}, body)
    objection = tpu.why_not_for_task(task, {}, Target("tpu"))
    assert reason in objection if reason else objection is None


def test_a_long_body_gets_smaller_tiles():
    tasks = [Task({"x": jnp.ones((256, 256))}, {}, _holding(count)) for count in (2, 99)]
    short, long = (tpu._elements_that_fit(x, x.on_one_element({}), 2**20) for x in tasks)
    assert (short, long) == (2**20 // (16 + 48), 2**20 // (16 + 4 * 99))
