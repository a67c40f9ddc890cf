"""How a call's arrays are cut into chunks, as a table that the generated code reads.

An array is a stack of lines of equal width. Within a line, blocks start at multiples of `BLOCK`
and indices are consecutive, so most arrays are one long line. A line is cut into tiles, of which
the last may be short. A chunk is a fixed number of tiles, and is what a thread takes at a time.
Chunks depend on shapes alone, so the number of threads cannot change a result.
"""

from collections.abc import Sequence
from ctypes import Structure, c_int64

import numpy as np

from pallas_kernels.backends import tiling
from pallas_kernels.tasks.task import BLOCK, Task

CHUNK = 2**16
"""Elements in a chunk: enough to hide the cost of taking it, and few enough to share out evenly."""


class Header(Structure):
    """The start of the table. One `Geometry` for each task follows, and then the jumps."""

    _fields_ = [(name, c_int64) for name in ("chunks", "threads_wanted")]


class Geometry(Structure):
    _fields_ = [
        (name, c_int64)
        for name in (
            "first_chunk",
            "end_chunk",
            "tiles",
            "width",
            "number",
            "first_jump",
            "end_jump",
        )
    ]


def _width(task: Task, jumps: Sequence[tuple[int, int]]) -> int:
    if task.blocks and task.shape[-1] % BLOCK:
        return task.shape[-1]
    return min((period for period, _ in jumps), default=task.size)


def geometry_table(tasks: Sequence[Task], tile: int) -> np.ndarray:
    entries: list[int] = []
    jump_words: list[int] = []
    chunks, after_entries = 0, len(Header._fields_) + len(tasks) * len(Geometry._fields_)
    for task in tasks:
        jumps = tiling.index_jumps(task.shape, task.strides) if task.strides else []
        width = _width(task, jumps)
        tiles = task.size // width * -(-width // tile)
        first_chunk, first_jump = chunks, after_entries + len(jump_words)
        chunks += -(-tiles // (CHUNK // tile))
        jump_words += [word for jump in jumps for word in jump]
        end_jump = after_entries + len(jump_words)
        entries += [first_chunk, chunks, tiles, width, task.number, first_jump, end_jump]
    # Waking a thread costs about as much as a chunk.
    threads_wanted = max(sum(task.size for task in tasks) // CHUNK, 1)
    # JAX has no int64 unless it is switched on, so the words travel as pairs.
    return np.array([chunks, threads_wanted, *entries, *jump_words], np.int64).view(np.int32)
