"""How arrays are cut into launches, programs and blocks. Plain Python."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from pallas_kernels.tasks.task import Task


class Run(NamedTuple):
    """Consecutive programs of a launch, each of which takes one tile of one array."""

    member: int
    first_program: int
    first_element: int


class Pass(NamedTuple):
    """The programs from `start` up to `stop`, which all take tiles of one size."""

    tile: int
    start: int
    stop: int
    runs: tuple[Run, ...]


def cover(sizes: Sequence[int], tiles: Sequence[int]) -> list[Pass]:
    """Covers flat arrays exactly once: with the first tile size while it fits, then the next."""
    passes, program = [], 0
    covered = [0] * len(sizes)
    for tile in tiles:
        start, runs = program, []
        for member, size in enumerate(sizes):
            if count := (size - covered[member]) // tile:
                runs.append(Run(member, program, covered[member]))
                program += count
                covered[member] += count * tile
        if runs:
            passes.append(Pass(tile, start, program, tuple(runs)))
    if covered != list(sizes):
        raise ValueError(f"Tiles of {tiles} elements cannot cover arrays of {sizes}.")
    return passes


def by_kind(tasks: Sequence[Task]) -> list[list[int]]:
    """The positions of the tasks of each kind."""
    kinds: dict[Hashable, list[int]] = {}
    for position, task in enumerate(tasks):
        kinds.setdefault(task.kind, []).append(position)
    return list(kinds.values())


def launches(tasks: Sequence[Task], most: Callable[[Task], int]) -> list[list[int]]:
    """The positions of tasks of one kind, in groups of at most `most(task)`."""
    groups = []
    for positions in by_kind(tasks):
        by_size: dict[int, list[int]] = {}
        for position in positions:
            by_size.setdefault(tasks[position].size, []).append(position)
        groups += _deal([by_size[size] for size in sorted(by_size)], most(tasks[positions[0]]))
    return groups


def _deal(alike: Sequence[list[int]], limit: int) -> list[list[int]]:
    """Deals equal shares of each list into groups, which can then share one compiled kernel."""
    count = -(-sum(map(len, alike)) // limit)
    dealt = [each[: len(each) // count * count] for each in alike]
    rest = [position for each in alike for position in each[len(each) // count * count :]]
    if len(rest) > limit:  # Too few are alike for this to be worth further launches.
        dealt, rest = [], [position for each in alike for position in each]
    groups = [[position for each in dealt for position in each[i::count]] for i in range(count)]
    groups += [rest[start : start + limit] for start in range(0, len(rest), limit)]
    return [group for group in groups if group]


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def block_shape(shape: Sequence[int], multiples: Sequence[int], budget: int) -> tuple[int, ...]:
    """A block of at most `budget` padded elements, as long as possible along the minor axes.

    Each side is the whole axis or a multiple of that axis's entry in `multiples`.
    """
    block: list[int] = []
    for axis in reversed(range(len(shape))):
        size, multiple = shape[axis], multiples[axis]
        longest = max(budget // math.prod(multiples[:axis]) // multiple, 1) * multiple
        pieces = -(-size // longest)
        side = size if pieces == 1 else round_up(-(-size // pieces), multiple)
        block.insert(0, side)
        budget //= round_up(side, multiple)
    return tuple(block)


def index_jumps(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """Pairs (period, jump): a shard's flat index `i` is `i + sum(i // period * jump)` overall."""
    pairs = [
        (math.prod(shape[axis:]), strides[axis - 1] - shape[axis] * strides[axis])
        for axis in range(1, len(shape))
    ]
    return [(period, jump) for period, jump in pairs if jump]
