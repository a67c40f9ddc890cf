"""A Mosaic GPU kernel for one task whose blocks do not line up with its flat memory.

A program takes one block of each of several rows. Mosaic GPU has no masked access, so a ragged
edge is a full window moved back to fit. The program that owns the tile which that window overlaps
takes it too, afterwards, and writes the overlap back unchanged.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import gpu_memory
from pallas_kernels.gpu_memory import WARPS
from pallas_kernels.scalar_table import ScalarTable
from pallas_kernels.task import BLOCK, Arrays, Task

_ROWS = 32


def _select(keep: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    # Mosaic GPU cannot select among 8-bit values.
    dtype = jnp.int32 if new.dtype == jnp.int8 else new.dtype
    return lax.select(keep, new.astype(dtype), old.astype(dtype)).astype(new.dtype)


@functools.partial(jax.jit, static_argnames="interpret")
def update(task: Task, table: ScalarTable, row: jax.Array, *, interpret: bool) -> Arrays:
    """Runs a task of at least `WARPS` rows and `BLOCK` columns."""
    width = task.shape[-1]
    height = task.size // width
    tall = min(_ROWS, height // WARPS * WARPS)
    down, across = height // tall, width // BLOCK
    layout = gpu_memory.blocks_layout(vector=1)

    results = task.result_dtypes(table.example())
    arrays = {name: x.reshape(height, -1) for name, x in task.operands.items()}
    in_place = {name: jax.new_ref(x) for name, x in arrays.items() if name in results}
    read_only = {name: x for name, x in arrays.items() if name not in results}
    fresh = {
        name: jax.ShapeDtypeStruct((height, width), dtype)
        for name, dtype in results.items()
        if name not in arrays
    }

    def update_window(i: jax.Array, j: jax.Array, refs: dict[str, Any], scalars: Arrays) -> None:
        top, left = jnp.minimum(i * tall, height - tall), jnp.minimum(j * BLOCK, width - BLOCK)
        rows = top + gpu_memory.iota((tall, BLOCK), 0, layout)
        columns = left + gpu_memory.iota((tall, BLOCK), 1, layout)
        own = (rows >= i * tall) & (columns >= j * BLOCK)
        windows = {
            name: ref.at[pl.ds(top, tall), j if name in task.blocks else pl.ds(left, BLOCK)]
            for name, ref in refs.items()
        }
        old = {
            name: gpu_memory.load(window, layout.reduce(1) if name in task.blocks else layout)
            for name, window in windows.items()
        }

        flat = rows * width + columns
        whole = gpu_memory.blocks_tile(tall, layout, lambda: gpu_memory.strided(task, flat))
        tile = whole._replace(block_max=lambda x: whole.block_max(jnp.where(own, x, 0)))
        own_block = whole.block_max(own.astype(jnp.int32)) > 0
        for name, new in task.body({name: old[name] for name in arrays}, scalars, tile).items():
            keep = own_block if name in task.blocks else own
            gpu_memory.store(windows[name], _select(keep, new, old[name]))

    def kernel(program: jax.Array, words: Any, row: Any, inputs: Any, outputs: Any) -> None:
        scalars = table.read(words, row[0])
        i, j = lax.div(program, jnp.int32(across)), lax.rem(program, jnp.int32(across))
        deep = 1 + (i == down - 1).astype(jnp.int32) * int(height % tall > 0)
        wide = 1 + (j == across - 1).astype(jnp.int32) * int(width % BLOCK > 0)

        @pl.when(table.is_enabled(words))
        def _() -> None:
            @pl.loop(jnp.int32(0), deep * wide)
            def _(n: jax.Array) -> None:
                refs = inputs | in_place | outputs
                update_window(i + lax.div(n, wide), j + lax.rem(n, wide), refs, scalars)

    run = gpu_memory.launch(kernel, down * across, fresh, name="update_rows", interpret=interpret)
    written = run(table.words, row, read_only)
    written |= {name: jax.freeze(ref) for name, ref in in_place.items()}
    return {name: x.reshape(*task.shape[:-1], -1) for name, x in written.items()}
