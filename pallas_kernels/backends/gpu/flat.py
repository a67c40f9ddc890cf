"""Mosaic GPU kernels that take many flat arrays in one launch.

Each program takes one tile of one array. It branches on the array only to load and to store, so
the body is compiled once for each tile size rather than once for each array.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.backends import tiling
from pallas_kernels.backends.gpu import approximate, memory
from pallas_kernels.backends.gpu.config import Config
from pallas_kernels.backends.gpu.memory import THREADS
from pallas_kernels.backends.scalar_table import ScalarTable
from pallas_kernels.tasks.task import BLOCK, Arrays, Source, Task, Tile, row_major_strides

T = TypeVar("T")

LOAD_BYTES = 16
_MOST_POINTERS = 500  # CUDA gives a kernel 4096 bytes of arguments.


@dataclasses.dataclass(frozen=True)
class _Cut:
    """One tile size: which memory a program addresses, and how its threads share that."""

    size: int
    vector: int
    blockwise: bool

    @property
    def layout(self) -> Any:
        if self.blockwise:
            return memory.blocks_layout(self.vector)
        if self.size == 1:
            return None
        return memory.flat_layout(self.vector)

    def window(self, ref: Any, start: jax.Array) -> Any:
        if self.blockwise:
            return ref.at[pl.ds(lax.div(start, start.dtype.type(BLOCK)), self.size // BLOCK)]
        return ref.at[start if self.size == 1 else pl.ds(start, self.size)]

    def load(self, ref: Any, start: jax.Array) -> jax.Array:
        per_block = self.blockwise and len(ref.shape) == 1
        layout = self.layout.reduce(1) if per_block else self.layout
        return memory.load(self.window(ref, start), layout)

    def index(self, task: Task, start: jax.Array) -> jax.Array:
        if self.blockwise:
            shape = (self.size // BLOCK, BLOCK)
            within = memory.iota(shape, 0, self.layout) * BLOCK + memory.iota(shape, 1, self.layout)
        elif self.size > 1:
            within = memory.iota((self.size,), 0, self.layout)
        else:
            return memory.strided(task, start)
        return memory.strided(task, start + within.astype(start.dtype))

    def tile(self, index: jax.Array) -> Tile:
        if self.blockwise:
            return memory.blocks_tile(self.size // BLOCK, self.layout, lambda: index)
        return Tile(lambda: index)


def _in_one_load(task: Task) -> int:
    """The elements of the narrowest operand that the widest load brings."""
    return LOAD_BYTES // min(x.dtype.itemsize for x in task.elements.values())


def _plan(tasks: Sequence[Task], *, share: int) -> list[tuple[_Cut, tiling.Pass]]:
    """`share` is the number of elements that a thread takes in a whole tile."""
    blockwise, vector = bool(tasks[0].blocks), min(share, _in_one_load(tasks[0]))
    # Mosaic GPU has no masked access, so a ragged end takes one program for each element.
    vectors = {THREADS * share: vector, THREADS: 1, 1: 1}
    passes = tiling.cover([task.size for task in tasks], list(vectors))
    return [(_Cut(each.tile, vectors[each.tile], blockwise), each) for each in passes]


def _plan_of_sum(tasks: Sequence[Task], config: Config) -> list[tuple[_Cut, tiling.Pass]]:
    return _plan(tasks, share=config.loads_per_thread_in_a_sum * _in_one_load(tasks[0]))


def _programs(plan: Sequence[tuple[_Cut, tiling.Pass]]) -> int:
    return plan[-1][1].stop


def _flat_shape(task: Task) -> tuple[int, ...]:
    return (task.size // BLOCK, BLOCK) if task.blocks else (task.size,)


def _flatten(task: Task) -> Arrays:
    elements = {name: x.reshape(-1, *_flat_shape(task)[1:]) for name, x in task.elements.items()}
    return elements | {name: x.ravel() for name, x in task.blocks.items()}


class _OwnArray:
    """The one array of a launch that a program works on."""

    def __init__(self, program: jax.Array, tiles: tiling.Pass, dtype: np.dtype) -> None:
        self._program, self._tiles, self._dtype = program, tiles, dtype
        passed = (lax.ge(program, np.int32(run.first_program)) for run in tiles.runs[1:])
        self.run = functools.reduce(lax.add, (x.astype(jnp.int32) for x in passed), jnp.int32(0))

    def apply(self, action: Callable[[int, jax.Array], T]) -> T:
        """Calls `action(member, first element)` for this program's tile."""

        def branch(run: tiling.Run) -> T:
            start = (self._program - run.first_program).astype(self._dtype) * self._tiles.tile
            return action(run.member, start + run.first_element if run.first_element else start)

        return lax.switch(self.run, [functools.partial(branch, run) for run in self._tiles.runs])


def _for_each_cut(
    program: jax.Array,
    plan: Sequence[tuple[_Cut, tiling.Pass]],
    work: Callable[[_Cut, tiling.Pass], None],
) -> None:
    for cut, tiles in plan:
        within = (program >= tiles.start) & (program < tiles.stop)
        pl.when(within)(functools.partial(work, cut, tiles))


def _shapeless(task: Task) -> Task:
    """The task with flat arrays if its index allows, so that more launches share a kernel."""
    if tiling.index_jumps(task.shape, task.strides or row_major_strides(task.shape)):
        return task.anonymous()
    strides = None if task.strides is None else row_major_strides(_flat_shape(task))
    return dataclasses.replace(task.anonymous().with_operands(_flatten(task)), strides=strides)


def update(
    tasks: Sequence[Task], table: ScalarTable, numbers: np.ndarray, **mode: Any
) -> list[Arrays]:
    written = _update([_shapeless(task) for task in tasks], table, numbers, **mode)
    return [
        {name: x.reshape(task.result_shape(name)) for name, x in results.items()}
        for task, results in zip(tasks, written, strict=True)
    ]


@functools.partial(jax.jit, static_argnames=("config", "in_place", "interpret"))
def _update(
    tasks: list[Task],
    table: ScalarTable,
    numbers: jax.Array,
    *,
    config: Config,
    in_place: bool,
    interpret: bool,
) -> list[Arrays]:
    first, plan = tasks[0], _plan(tasks, share=config.elements_per_thread)
    results = first.result_dtypes(table.example())
    position_dtype = memory.position_dtype(tasks)
    places = [
        memory.places(_flatten(task), results, _flat_shape(task), in_place=in_place)
        for task in tasks
    ]
    overwritten, read_only, fresh = map(list, zip(*places, strict=True))

    def kernel(program: jax.Array, words: Any, numbers: Any, inputs: Any, *outputs: Any) -> None:
        enabled = table.is_enabled(words)

        layer = table.layer(words).astype(position_dtype) if first.stacked else None

        def in_stack(member: int, start: jax.Array) -> jax.Array:
            return start if layer is None else start + layer * tasks[member].size

        def work(cut: _Cut, tiles: tiling.Pass) -> None:
            def load(member: int, start: jax.Array) -> tuple[Arrays, jax.Array, jax.Array]:
                refs = inputs[member] | overwritten[member]
                overall = in_stack(member, start)
                index = start if first.strides is None else cut.index(tasks[member], overall)
                values = {
                    name: cut.load(ref, overall if name in first.stacked else start)
                    for name, ref in refs.items()
                }
                return values, index, jnp.int32(member)

            own = _OwnArray(program, tiles, position_dtype)
            values, index, member = own.apply(load)
            number = numbers[member]
            scalars = table.read(words, number)
            tile = cut.tile(index)
            if not interpret:
                memory.finish_loads()
            if cut.vector > 1 and not interpret:
                tile = approximate.quickened(tile, cut.layout, has_blocks=cut.blockwise)

            def store(new: Arrays, member: int, start: jax.Array) -> None:
                for name, ref in (overwritten[member] | outputs[member]).items():
                    memory.store(cut.window(ref, in_stack(member, start)), new[name])

            # It is always true. Without a branch, ptxas lifts arithmetic above the later loads.
            @pl.when(number >= 0)
            def _() -> None:
                new = first.body(values, scalars, tile)
                new = new if in_place else memory.unless_skipped(enabled, new, values)
                own.apply(functools.partial(store, new))

        pl.when(enabled if in_place else True)(lambda: _for_each_cut(program, plan, work))

    run = memory.launch(
        kernel, _programs(plan), fresh, name="update", interpret=interpret, has_own_barriers=True
    )
    with memory.allowing(position_dtype):
        written = run(table.words, numbers, read_only)
    return [
        outputs | {name: jax.freeze(ref) for name, ref in refs.items()}
        for refs, outputs in zip(overwritten, written, strict=True)
    ]


@functools.partial(jax.jit, static_argnames=("config", "interpret"))
def _add_up(
    tasks: list[Task], sums: Arrays, first: jax.Array, *, config: Config, interpret: bool
) -> Arrays:
    """Writes each program's sums into `sums`, from position `first` on."""
    plan = _plan_of_sum(tasks, config)
    position_dtype = memory.position_dtype(tasks)
    refs = {name: jax.new_ref(x) for name, x in sums.items()}

    def kernel(program: jax.Array, first: Any, inputs: Any) -> None:
        def work(cut: _Cut, tiles: tiling.Pass) -> None:
            def load(member: int, start: jax.Array) -> Arrays:
                return {name: cut.load(ref, start) for name, ref in inputs[member].items()}

            values = _OwnArray(program, tiles, position_dtype).apply(load)
            for name, x in tasks[0].body(values, {}, cut.tile(program)).items():
                refs[name][first[0] + program] = x.sum() if x.ndim else x

        _for_each_cut(program, plan, work)

    run = memory.launch(kernel, _programs(plan), (), name="total", interpret=interpret)
    flat = [_flatten(task) for task in tasks]
    with memory.allowing(position_dtype):
        run(first, flat)
    return {name: jax.freeze(ref) for name, ref in refs.items()}


def launches(tasks: Sequence[Task], config: Config) -> list[list[int]]:
    """The positions of the tasks that share each launch."""
    are_arguments = all(task.source == Source.ARGUMENT for task in tasks)
    most = config.most_tasks if are_arguments else config.most_tasks_after_backward_pass
    # An array that is updated in place is both an argument and a result.
    return tiling.launches(
        tasks, lambda task: min(most, _MOST_POINTERS // (2 * len(task.operands) + 1))
    )


def total(tasks: Sequence[Task], *, config: Config, interpret: bool) -> Arrays:
    """The sum of each result over all elements of all tasks."""
    groups = [
        [_shapeless(tasks[position]) for position in group] for group in launches(tasks, config)
    ]
    starts = np.cumsum([0, *(_programs(_plan_of_sum(group, config)) for group in groups)])
    # All launches fill one array, which one more launch then adds up.
    sums = {
        name: lax.empty((int(starts[-1]),), dtype)
        for name, dtype in tasks[0].result_dtypes({}).items()
    }
    for group, start in zip(groups, starts, strict=False):
        sums = _add_up(group, sums, np.array([start], np.int32), config=config, interpret=interpret)
    return jax.tree.map(jnp.sum, sums)
