"""A Pallas TPU kernel that streams one task through VMEM in the order that it lies in memory."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.layout import Layout
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.backends import limits, tiling
from pallas_kernels.backends.scalar_table import ScalarTable
from pallas_kernels.backends.xla import backend as xla
from pallas_kernels.tasks.task import (
    BLOCK,
    Arrays,
    Scalars,
    Source,
    Task,
    Tile,
    strided_index,
    wrap_int32,
)
from pallas_kernels.tracing.graph import Graph, Node
from pallas_kernels.tracing.target import Target

_LANES = 128
_SUBLANES = 32  # The tallest tile, which is int8's.
_BLOCKS_PER_TILE = _SUBLANES  # A block's scale may be an int8.
_LEAST_WORKING_BYTES = 48
_SMALL_VMEM_CHIPS = ("TPU v4", "TPU v5")
_TOO_OLD = ("TPU v2", "TPU v3")  # By JAX's lowering, they have no native 16-bit arithmetic.


def _vmem_bytes(device: Any) -> int:
    """Three quarters of what the compiler grants a kernel by default."""
    small = device is None or device.device_kind.startswith(_SMALL_VMEM_CHIPS)
    return (12 if small else 24) * 2**20


def _working_bytes(body: Graph) -> int:
    """For each element: the most intermediate values at one time, which live in VMEM too."""
    operands = set(body.inputs[0].values())
    uniform: set[Node] = set()
    for operation in body.operations:
        if all(x in uniform or not (x.maker or x in operands) for x in operation.inputs):
            uniform.update(operation.outputs)
    live, most = set(body.outputs.values()), 0
    for operation in reversed(body.operations_for(live)):
        live = live - set(operation.outputs) | {
            x for x in operation.inputs if x.maker and x not in uniform
        }
        most = max(most, len(live))
    return max(4 * most, _LEAST_WORKING_BYTES)


def _elements_that_fit(task: Task, body: Graph, vmem_bytes: int) -> int:
    # Each input and each output has two buffers, so that copies overlap with arithmetic.
    dtypes = [x.dtype for x in task.elements.values()]
    dtypes += [x.aval.dtype for x in body.outputs.values()]
    return vmem_bytes // (2 * sum(dtype.itemsize for dtype in dtypes) + _working_bytes(body))


def axis_orders(task: Task, device: Any) -> set[tuple[int, ...]]:
    """The orders, major to minor, in which XLA stores the axes of the task's arrays."""
    if device is None or len(task.shape) < 2:
        return {tuple(range(len(task.shape)))}
    layouts = (
        device.client.get_default_layout(dtype, shape, device)
        for dtype, shape in {(x.dtype, x.shape) for x in task.elements.values()}
    )
    return {tuple(Layout.from_pjrt_layout(layout).major_to_minor) for layout in layouts}


@dataclasses.dataclass(frozen=True)
class _Blocking:
    """The pieces of arrays whose axes are in memory order."""

    shape: tuple[int, ...]
    piece: tuple[int, ...]
    block_axis: int | None
    """-1 or -2. Per-block arrays always have their blocks on axis -2, where they pack densely."""

    @classmethod
    def fit(cls, shape: tuple[int, ...], block_axis: int | None, budget: int) -> "_Blocking":
        leading = (1,) * (len(shape) - 2)
        if block_axis is None:
            return cls(
                shape, tiling.block_shape(shape, (*leading, _SUBLANES, _LANES), budget), None
            )
        along = BLOCK * _BLOCKS_PER_TILE
        others = tiling.round_up(shape[-3 - block_axis], _LANES)
        (across,) = tiling.block_shape((others,), (_LANES,), budget // along)
        sides = (across, along) if block_axis == -1 else (along, across)
        return cls(shape, (*leading, *sides), block_axis)

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(pl.cdiv(size, side) for size, side in zip(self.shape, self.piece, strict=True))

    def swap(self, x: jax.Array) -> jax.Array:
        """Moves the blocks' axis to -2, or back."""
        return jnp.swapaxes(x, -1, -2) if self.block_axis == -1 else x

    def _swapped(self, values: Sequence[Any]) -> tuple[Any, ...]:
        return (*values[:-2], *(values[:-3:-1] if self.block_axis == -1 else values[-2:]))

    def spec(self, *, per_block: bool, layer: Callable[[Any], Any]) -> pl.BlockSpec:
        """`layer` takes the scalars' words, and gives the array's offset along its first axis."""

        def position(*args: Any) -> tuple[Any, ...]:
            first, *ids, words, _ = args
            ids = [first + layer(words), *ids]
            return self._swapped(ids) if per_block else tuple(ids)

        if self.block_axis is None:
            return pl.BlockSpec(self.piece, position)
        squeezed = (None,) * (len(self.shape) - 2)
        sides = (_BLOCKS_PER_TILE, self._swapped(self.piece)[-1]) if per_block else self.piece[-2:]
        return pl.BlockSpec((*squeezed, *sides), position)

    def tile(self, strides: tuple[int, ...], layer: Any) -> Tile:
        held = self.piece if self.block_axis is None else self.piece[-2:]
        corner = [pl.program_id(axis) * side for axis, side in enumerate(self.piece)]
        corner[0] += layer

        def index() -> jax.Array:
            start = sum(at * wrap_int32(stride) for at, stride in zip(corner, strides, strict=True))
            return strided_index(held, strides[-len(held) :]) + start

        if (axis := self.block_axis) is None:
            return Tile(index)

        def block_max(x: jax.Array) -> jax.Array:
            if self.shape[axis] % BLOCK:  # What lies past the edge of an array is arbitrary.
                position = lax.broadcasted_iota(jnp.int32, held, 2 + axis) + corner[axis]
                x = jnp.where(position < self.shape[axis], x, 0)
            return self.swap(x).reshape(_BLOCKS_PER_TILE, BLOCK, -1).max(axis=1)

        def spread(x: jax.Array) -> jax.Array:
            wide = jnp.broadcast_to(x[:, None, :], (_BLOCKS_PER_TILE, BLOCK, x.shape[-1]))
            return self.swap(wide.reshape(_BLOCKS_PER_TILE * BLOCK, -1))

        return Tile(index, block_max, spread)


@functools.partial(jax.jit, static_argnames=("order", "vmem_bytes", "in_place", "interpret"))
def _update(
    task: Task,
    table: ScalarTable,
    number: jax.Array,
    *,
    order: tuple[int, ...],
    vmem_bytes: int,
    in_place: bool,
    interpret: bool,
) -> Arrays:
    results = task.result_dtypes(table.example())
    padding = (1,) * (2 - len(order))
    order = order if len(order) > 1 else (0, 1)
    shape = tuple((padding + task.shape)[axis] for axis in order)
    strides = tuple((padding + (task.strides or task.shape))[axis] for axis in order)

    budget = _elements_that_fit(task, task.on_one_element(table.example()), vmem_bytes)
    block_axis = order.index(len(order) - 1) - len(order) if task.blocks else None
    blocking = _Blocking.fit(shape, block_axis, budget)

    # In memory order the transpose of an element array is free.
    arrays = {k: x.reshape(padding + x.shape).transpose(order) for k, x in task.operands.items()}
    arrays |= {name: blocking.swap(arrays[name]) for name in task.blocks}
    names = sorted(arrays)

    def kernel(words: Any, number: Any, inputs: Any, outputs: Any) -> None:
        scalars = table.read(words, number[0])
        tile = blocking.tile(strides, table.layer(words) if task.stacked else 0)
        enabled = table.is_enabled(words)

        @pl.when(enabled)
        def _() -> None:
            values = {name: ref[...] for name, ref in inputs.items()}
            for name, new in task.body(values, scalars, tile).items():
                outputs[name][...] = new

        @pl.when(enabled == 0)
        def _() -> None:
            for name in sorted(outputs.keys() & inputs.keys()):
                outputs[name][...] = inputs[name][...]

    def spec(name: str) -> pl.BlockSpec:
        layer = table.layer if name in task.stacked else lambda _: 0
        return blocking.spec(per_block=name in task.blocks, layer=layer)

    shapes = {name: arrays[name].shape if name in arrays else shape for name in results}
    varying = jax.typeof(arrays[names[0]]).manual_axis_type
    written = pl.pallas_call(
        kernel,
        out_shape={
            name: jax.ShapeDtypeStruct(shapes[name], dtype, manual_axis_type=varying)
            for name, dtype in results.items()
        },
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=blocking.grid,
            in_specs=[{name: spec(name) for name in arrays}],
            out_specs={name: spec(name) for name in results},
        ),
        # The interpreter returns an aliased result with its padding still on.
        input_output_aliases={
            2 + names.index(name): position
            for position, name in enumerate(sorted(results))
            if name in arrays and in_place and not interpret
        },
        compiler_params=pltpu.CompilerParams(dimension_semantics=(pltpu.PARALLEL,) * len(shape)),
        interpret=pltpu.InterpretParams() if interpret else False,
        name="update",
    )(table.words, number, arrays)
    if interpret and task.stacked:  # With no alias, the other layers have to be carried over.
        is_own = jnp.arange(task.layers) == table.layer(table.words)
        is_own = is_own.reshape(-1, *[1] * (len(shape) - 1))
        written = {name: jnp.where(is_own, x, arrays[name]) for name, x in written.items()}
    written |= {name: blocking.swap(x) for name, x in written.items() if name in task.blocks}
    restored = {name: x.transpose(np.argsort(order)) for name, x in written.items()}
    return {name: x.reshape(x.shape[len(padding) :]) for name, x in restored.items()}


def why_not_on_target(target: Target) -> str | None:
    if target.platform == "tpu" and (chip := _chip(target)) and chip.device_kind in _TOO_OLD:
        return f"the TPU kernel needs a TPU v4 or newer, not a {chip.device_kind}"
    return limits.other_platform(target, "tpu")


def why_not_for_task(task: Task, scalars: Scalars, target: Target) -> str | None:
    if reason := limits.foreign_dtype(task):
        return reason
    if max(task.shape, default=0) >= 2**31:
        return "a TPU kernel counts along each axis in 32 bits"
    body = task.on_one_element(scalars)
    values = [
        *body.inputs[0].values(),
        *(x for operation in body.operations for x in operation.outputs),
    ]
    if any(x.aval.dtype == jnp.float16 for x in values):
        return "TPU kernels cannot load or convert float16"
    smallest_tile = _LANES * (BLOCK * _BLOCKS_PER_TILE if task.blocks else _SUBLANES)
    if _elements_that_fit(task, body, _vmem_bytes(_chip(target)) * 4 // 3) < smallest_tile:
        return "its intermediate values do not fit the TPU's VMEM"
    order, *others = axis_orders(task, _chip(target))
    if others:
        return "the TPU stores its arrays in different layouts"
    if task.stacked and (len(order) < 3 or order[0] != 0):
        return "the TPU stores several of its layers in one tile"
    if task.blocks and len(task.shape) - 1 not in order[-2:]:
        return "the TPU stores the elements of a block far apart"
    return None


def why_xla_is_faster(task: Task, target: Target) -> str | None:
    if len(task.shape) < 2:
        return "a TPU kernel would need it copied into two dimensions"
    return limits.lost_fusion(task, Source.FUSIBLE, Source.PRODUCT)


def _chip(target: Target) -> Any:
    return None if target.interpret else target.device


def run(tasks: Sequence[Task], scalars: Scalars, target: Target) -> list[Arrays]:
    """Runs each task as one kernel call."""
    run_each = functools.partial(_run_each, target=target)
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.manual_axes and not mesh.are_all_axes_manual:
        # Mosaic wants every axis manual, even those of size 1, which are all that can be left.
        rest = set(mesh.axis_names) - set(mesh.manual_axes)
        whole = jax.P()
        run_each = jax.shard_map(
            run_each, in_specs=whole, out_specs=whole, axis_names=rest, check_vma=False
        )
    return run_each(tasks, scalars)


def _run_each(tasks: Sequence[Task], scalars: Scalars, target: Target) -> list[Arrays]:
    table = ScalarTable.pack(scalars)
    with jax.enable_x64(False):  # Mosaic has no 64-bit types, not even for a constant.
        return [
            _update(
                task.anonymous(),
                table,
                np.array([task.number], np.int32),
                order=min(axis_orders(task, _chip(target))),
                vmem_bytes=_vmem_bytes(_chip(target)),
                in_place=target.in_place,
                interpret=target.interpret,
            )
            for task in tasks
        ]


sums = xla.sums
"""XLA already reads each array once, and launches cost little on a TPU."""
