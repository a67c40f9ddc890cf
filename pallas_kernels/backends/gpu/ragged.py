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

from pallas_kernels.backends.gpu import memory
from pallas_kernels.backends.gpu.config import Config
from pallas_kernels.backends.gpu.memory import WARPS
from pallas_kernels.backends.scalar_table import ScalarTable
from pallas_kernels.tasks.task import BLOCK, LAYER, Arrays, Task


@functools.partial(jax.jit, static_argnames=("config", "in_place", "interpret"))
def update(
    task: Task,
    table: ScalarTable,
    number: jax.Array,
    *,
    config: Config,
    in_place: bool,
    interpret: bool,
) -> Arrays:
    """Runs a task of at least `WARPS` rows and `BLOCK` columns."""
    width = task.shape[-1]
    height = task.size // width
    tall = min(config.ragged_rows, height // WARPS * WARPS)
    down, across = height // tall, width // BLOCK
    layout = memory.blocks_layout(vector=1)
    position_dtype = memory.position_dtype([task])

    results = task.result_dtypes(table.example())
    arrays = {name: x.reshape(-1, x.shape[-1]) for name, x in task.operands.items()}
    overwritten, read_only, fresh = memory.places(
        arrays, results, (height, width), in_place=in_place
    )

    def update_window(
        i: jax.Array, j: jax.Array, sources: Any, targets: Any, scalars: Arrays, enabled: Any
    ) -> None:
        top, left = jnp.minimum(i * tall, height - tall), jnp.minimum(j * BLOCK, width - BLOCK)
        rows = top + memory.iota((tall, BLOCK), 0, layout)
        columns = left + memory.iota((tall, BLOCK), 1, layout)
        own = (rows >= i * tall) & (columns >= j * BLOCK)

        above = scalars[LAYER] * height if task.stacked else 0

        def window(name: str, ref: Any) -> Any:
            first_row = top + above if name in task.stacked else top
            return ref.at[pl.ds(first_row, tall), j if name in task.blocks else pl.ds(left, BLOCK)]

        def load(name: str, ref: Any) -> jax.Array:
            return memory.load(
                window(name, ref), layout.reduce(1) if name in task.blocks else layout
            )

        old = {name: load(name, ref) for name, ref in sources.items()}

        def index() -> jax.Array:
            return memory.strided(task, (rows + above).astype(position_dtype) * width + columns)

        whole = memory.blocks_tile(tall, layout, index)
        tile = whole._replace(block_max=lambda x: whole.block_max(jnp.where(own, x, 0)))
        own_block = whole.block_max(own.astype(jnp.int32)) > 0
        new = task.body(old, scalars, tile)
        new = new if in_place else memory.unless_skipped(enabled, new, old)
        for name, ref in targets.items():
            keep = own_block if name in task.blocks else own
            present = old[name] if name in overwritten else load(name, ref)
            memory.store(window(name, ref), memory.select(keep, new[name], present))

    def kernel(program: jax.Array, words: Any, number: Any, inputs: Any, outputs: Any) -> None:
        scalars, enabled = table.read(words, number[0]), table.is_enabled(words)
        i, j = lax.div(program, jnp.int32(across)), lax.rem(program, jnp.int32(across))
        deep = 1 + (i == down - 1).astype(jnp.int32) * int(height % tall > 0)
        wide = 1 + (j == across - 1).astype(jnp.int32) * int(width % BLOCK > 0)

        @pl.when(enabled if in_place else True)
        def _() -> None:
            @pl.loop(jnp.int32(0), deep * wide)
            def _(n: jax.Array) -> None:
                refs = inputs | overwritten, outputs | overwritten
                update_window(i + lax.div(n, wide), j + lax.rem(n, wide), *refs, scalars, enabled)

    run = memory.launch(kernel, down * across, fresh, name="update_rows", interpret=interpret)
    with memory.allowing(position_dtype):
        written = run(table.words, number, read_only)
    written |= {name: jax.freeze(ref) for name, ref in overwritten.items()}
    return {name: x.reshape(task.result_shape(name)) for name, x in written.items()}
