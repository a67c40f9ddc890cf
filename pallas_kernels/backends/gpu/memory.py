"""What the Mosaic GPU kernels share: global memory access, register layouts and the launch."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backends import tiling
from pallas_kernels.tasks.derivatives import without_derivatives
from pallas_kernels.tasks.task import BLOCK, Arrays, Task, Tile, wrap_int32

THREADS = 128
WARPS = 4


def load(window: Any, layout: Any) -> jax.Array:
    """Reads straight into registers. Without a layout, every thread reads the one element."""
    return window[...] if layout is None else plgpu.load(window, layout=layout, optimized=False)


def store(window: Any, value: jax.Array) -> None:
    # From JAX 0.12 on, a plain assignment refuses narrow transfers.
    if value.ndim and hasattr(plgpu, "store"):
        plgpu.store(window, value, optimized=False)
    else:
        window[...] = value


def finish_loads() -> None:
    """A barrier. The compiler moves no load below it, and no thread stores until all have read."""
    plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()


def select(keep: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    # Mosaic GPU cannot select among 8-bit values.
    dtype = jnp.int32 if new.dtype == jnp.int8 else new.dtype
    return jnp.where(keep, new.astype(dtype), old.astype(dtype)).astype(new.dtype)


def unless_skipped(enabled: Any, new: Arrays, old: Arrays) -> Arrays:
    """What a kernel that is not in place must write, since a skipped step keeps the old values."""
    if enabled is True:
        return new
    return {name: select(enabled, x, old[name]) if name in old else x for name, x in new.items()}


def places(
    arrays: Arrays, results: dict[str, Any], shape: tuple[int, ...], *, in_place: bool
) -> tuple[dict[str, Any], Arrays, dict[str, jax.ShapeDtypeStruct]]:
    """References to the arrays that are overwritten, the other arrays, and the new ones' types."""
    refs = {name: jax.new_ref(x) for name, x in arrays.items() if in_place and name in results}
    fresh = {
        name: jax.ShapeDtypeStruct(arrays[name].shape if name in arrays else shape, dtype)
        for name, dtype in results.items()
        if name not in refs
    }
    return refs, {name: x for name, x in arrays.items() if name not in refs}, fresh


def iota(shape: tuple[int, ...], axis: int, layout: Any) -> jax.Array:
    return plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, shape, axis), layout)


def position_dtype(tasks: Sequence[Task]) -> np.dtype:
    """Positions take 64 bits only where they must, since that costs instructions."""
    sizes = (x.size for task in tasks for x in task.elements.values())
    return np.dtype("int64" if max(sizes) >= 2**31 else "int32")


def allowing(dtype: np.dtype) -> AbstractContextManager[Any]:
    return jax.enable_x64(True) if dtype.itemsize == 8 else nullcontext()


def strided(task: Task, flat: jax.Array) -> jax.Array:
    """Positions under the task's strides, from flat positions in its own arrays."""
    index = flat.astype(jnp.int32)
    for period, jump in tiling.index_jumps(task.shape, task.strides or ()):
        index += lax.div(flat, flat.dtype.type(period)).astype(jnp.int32) * wrap_int32(jump)
    return index


def flat_layout(vector: int) -> Any:
    """Neighbouring threads take neighbouring vectors.

    `WG_STRIDED` says the same, but falls back to 4-byte accesses once a launch has several arrays.
    """
    tiles = plgpu.Tiling(((THREADS * vector,), (THREADS // WARPS * vector,), (vector,)))
    return plgpu.Layout.TILED(tiles, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)


def blocks_layout(vector: int) -> Any:
    """One block to a row and each row within a warp, so that its maximum needs only shuffles."""
    if vector == 1:
        tiles = plgpu.Tiling(((WARPS, BLOCK), (1,)))
        return plgpu.Layout.TILED(tiles, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)
    tiles = plgpu.Tiling(((WARPS * vector, BLOCK), (vector, BLOCK), (vector,)))
    return plgpu.Layout.TILED(tiles, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)


def blocks_tile(rows: int, layout: Any, index: Callable[[], jax.Array]) -> Tile:
    def spread(x: jax.Array) -> jax.Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(x, (rows, BLOCK), (0,)), layout)

    return Tile(index, lambda x: x.max(axis=1), spread)


def launch(
    kernel: Callable[..., None],
    programs: int,
    out_type: Any,
    *,
    name: str,
    interpret: bool,
    has_own_barriers: bool = False,
) -> Any:
    """A callable that runs `kernel(program, *inputs, *outputs)` once for each program.

    Pallas puts barriers around each store, unless the kernel has its own. That is safe if it only
    loads, calls `finish_loads`, and then only stores.
    """
    return plgpu.kernel(
        without_derivatives()(lambda *refs: kernel(lax.axis_index("program"), *refs)),
        out_type=out_type,
        grid=(programs,),
        grid_names=("program",),
        kernel_name=name,
        # Lane semantics skip layout inference, which is slow on a kernel with many arrays.
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            unsafe_no_auto_barriers=has_own_barriers,
        ),
        interpret=plgpu.InterpretGPUParams() if interpret else None,
    )
