"""The PTX that the GPU's compiler makes of the kernels, run on the CPU, gives XLA's values."""

import functools
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext
from benchmarks.compiled import devices
from benchmarks.storage import EIGHT_BYTES, FIVE_BYTES, THREE_BYTES, TORCH_STORAGE
from pallas_kernels.backends.gpu import config
from pallas_kernels.running import dispatch
from pallas_kernels.tasks.task import Task, blocks_shape, row_major_strides
from pallas_kernels.tracing.target import Target
from tests.helpers import assert_identical, assert_same_up_to_ties, random_tree, train
from tests.kernels.ptx.memory import Fault
from tests.kernels.ptx.program import Program
from tests.steps import scanned_models

CHIP = os.environ.get("PTX_CHIP", "h100")
pytestmark = pytest.mark.usefixtures("compiler", "on_cpu")

# Whole tiles, and then ends of 128 elements and of one.
FLAT = {"w": (8, 273), "b": (3,)}
BLOCKS = {"whole": (33, 128), "ragged": (67, 77)}
ADAMW = functools.partial(optax_ext.adamw, 0.01)
CASES = {
    "float32, clipped": (functools.partial(ADAMW, clip_norm=1.0), FLAT, "float32"),
    "float16": (ADAMW, FLAT, "float16"),
    "master": (ADAMW, FLAT, "bfloat16"),
    "torch": (functools.partial(ADAMW, **TORCH_STORAGE), FLAT, "bfloat16"),
    "8 bytes": (functools.partial(ADAMW, **EIGHT_BYTES), FLAT, "bfloat16"),
    "5 bytes": (functools.partial(ADAMW, **FIVE_BYTES), BLOCKS, "bfloat16"),
    "3 bytes": (functools.partial(ADAMW, **THREE_BYTES), BLOCKS, "bfloat16"),
    "accumulate": (lambda **how: optax_ext.accumulate(ADAMW(**how), 2), FLAT, "float32"),
    "8-bit fuse": (
        functools.partial(optax_ext.fuse, optax.lion(0.01), state_dtype="int8"),
        BLOCKS,
        "float32",
    ),
    "by layer": (
        functools.partial(ADAMW, lr_scale=np.array([1, 0.5]).reshape(2, 1, 1), **FIVE_BYTES),
        {"whole": (2, 17, 128), "ragged": (2, 37, 77), "floats": (2, 8, 18)},
        "bfloat16",
    ),
    "fuse": (
        functools.partial(optax_ext.fuse, optax.lion(0.01), **EIGHT_BYTES),
        FLAT,
        "bfloat16",
    ),
}


def arrays_of(state):
    return [x for x in jax.tree.leaves(state) if x.ndim]


def prepared(name, *, donates=True):
    """A case's program, its arguments after one step, and XLA's results for them."""
    factory, shapes, dtype = CASES[name]
    tx, xla = factory(backend="gpu"), factory(backend="xla")
    start, grads = random_tree(shapes, dtype), random_tree(shapes, dtype, 1)
    params, state = train(xla, start, [start], skip_update=False)

    def step(params, state, grads, skip):
        return optax_ext.step(tx, grads, state, params, skip_update=skip)

    args = params, state, grads, np.False_
    program = Program(step, args, devices(CHIP)[0], donate_argnums=(0, 1) if donates else ())
    assert program.kernels
    return program, args, train(xla, params, [grads], state=state, skip_update=False)


@pytest.mark.parametrize(
    ("name", "donates"), [*((name, True) for name in CASES), ("5 bytes", False)]
)
def test_a_step_gives_xlas_values_and_a_skip_changes_nothing(name, donates):
    program, args, expected = prepared(name, donates=donates)
    run = program.compile()
    assert_same_up_to_ties(run(*args), expected)
    params, state = run(*args[:3], np.True_)
    assert_identical(params, args[0])
    assert optax.tree.get(state, "skipped") == 1
    assert_identical(*(arrays_of(getattr(x, "inner_state", x)) for x in (state, args[1])))


def test_a_layer_is_updated_inside_the_backward_scan():
    params = scanned_models.parameters("bfloat16")
    del params["layers"]["gain"]
    gain = {"gain": np.ones((scanned_models.LAYERS, scanned_models.WIDTH), "float32")}

    def loss(params):
        return scanned_models.plain(params | {"layers": params["layers"] | gain}, scanned_models.X)

    tx, xla = (ADAMW(eps=1e-3, backend=name, **FIVE_BYTES) for name in ("gpu", "xla"))
    args = params, tx.init(params)
    program = Program(
        optax_ext.value_and_step(loss, tx), args, devices(CHIP)[0], donate_argnums=(0, 1)
    )
    assert len(program.kernels) >= 3
    assert_same_up_to_ties(
        program.compile()(*args)[1:], train(xla, params, [jax.grad(loss)(params)])
    )


@pytest.mark.parametrize(
    ("pattern", "replacement", "error"),
    [
        (r"\bsqrt\.\S*f32", "abs.f32", AssertionError),
        (r"(st\.\S*v4\S*\s+\[%\w+)[^\]]*", r"\1+4", Fault),
    ],
    ids=["arithmetic", "address"],
)
def test_one_corrupted_instruction_is_noticed(pattern, replacement, error):
    program, args, expected = prepared("master")
    kernel = program.kernels[-1]
    ptx, edits = re.subn(pattern, replacement, kernel.ptx, count=1)
    assert edits == 1
    program.kernels[-1] = kernel._replace(ptx=ptx)
    run = program.compile()
    with pytest.raises(error):
        assert_same_up_to_ties(run(*args), expected)


def on_the_gpu():
    target = Target.of_device(devices(CHIP)[0], partitioned=False)
    return dict(request=dispatch.Request("gpu"), target=target)


def _write_index(operands, scalars, tile):
    scales = {"scale": operands["scale"] + 1} if "scale" in operands else {}
    return {"x": operands["x"] + tile.index()} | scales


@pytest.mark.parametrize(
    ("shape", "has_blocks", "is_shard"),
    [
        ((2**31 + 4096 + 129,), False, False),
        ((2**20 + 1, 4096), False, True),
        ((2**20 + 1, 4096), True, False),
        ((2**20, 4101), True, True),
    ],
    ids=["flat", "shard", "blocks", "ragged shard"],
)
def test_the_last_programs_of_a_huge_leaf_reach_its_end(shape, has_blocks, is_shard):
    strides = row_major_strides((*shape[:-1], shape[-1] * (3 if is_shard else 1)))
    blocks = {"scale": jax.ShapeDtypeStruct(blocks_shape(shape), "int16")} if has_blocks else {}
    task = Task({"x": jax.ShapeDtypeStruct(shape, "int32")}, blocks, _write_index, strides)
    update = functools.partial(dispatch.run, scalars={}, **on_the_gpu())
    (kernel,) = Program(update, ([task],), devices(CHIP)[0], donate_argnums=0).kernels
    memory = kernel.memory()
    kernel.run(memory, range(kernel.blocks - 8, kernel.blocks))

    for number, kind in enumerate(kernel.buffers):
        if number in kernel.homes:
            assert memory.offsets(number, written=True)[-1] == len(memory.buffer(number)) - 1
        if kind.size == task.size:
            positions = memory.offsets(number, written=True)[::4] // 4
            expected = np.dot(strides, np.unravel_index(positions, shape)).astype(np.int32)
            # Every position that is checked lies past 32 bits, but for the one tile that crosses.
            assert positions[-1] > 2**31
            assert np.sum(positions >= 2**31) >= min(len(positions), 4096 + 129)
            assert_identical(memory.buffer(number).view(np.int32)[positions], expected)


def test_the_last_program_of_a_huge_sum_reads_the_end():
    task = Task({"x": jax.ShapeDtypeStruct((2**32 + 8192,), "bfloat16")}, {}, _widen)
    total = functools.partial(dispatch.total, **on_the_gpu())
    (kernel,) = Program(total, ([task],), devices(CHIP)[0]).kernels
    memory = kernel.memory()
    source = [kind.size for kind in kernel.buffers].index(task.size)
    memory.buffer(source).view(jnp.bfloat16)[-3:] = 2
    kernel.run(memory, [kernel.blocks - 1])
    assert memory.buffer(kernel.homes[0]).view(np.float32)[-1] == 6


def _widen(operands, scalars, tile):
    return {"x": operands["x"].astype(jnp.float32)}


@pytest.mark.skipif(CHIP != "h100", reason="this is that run")
def test_flat_ragged_and_stacked_steps_hold_on_an_a100():
    # Mosaic GPU serves one GPU generation in a process.
    chosen = "a_step_gives and (clipped or float16 or layer)"
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", chosen]
    result = subprocess.run(
        command, env=os.environ | {"PTX_CHIP": "a100"}, capture_output=True, text=True
    )
    assert "3 passed" in result.stdout, result.stdout


@pytest.mark.parametrize(("name", "share"), [("3 bytes", 16), ("float32, clipped", 2)])
def test_another_config_gives_other_programs_and_the_same_values(name, share):
    usual = [kernel.blocks for kernel in prepared(name)[0].kernels]
    with config.using(config.Config(elements_per_thread=share, ragged_rows=8, most_tasks=1)):
        program, args, expected = prepared(name)
    assert sum(kernel.blocks for kernel in program.kernels) != sum(usual)
    assert_same_up_to_ties(program.compile()(*args), expected)
