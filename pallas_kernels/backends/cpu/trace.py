"""The types that a kernel is generated for, and its body as a graph over one block."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import numpy as np

from pallas_kernels.tasks.task import BLOCK, Arrays, Body, Scalars, Task, Tile
from pallas_kernels.tracing.graph import Graph
from pallas_kernels.tracing.jaxprs import Equation, new_operation

_block_max = new_operation("block_max", lambda x: x.update(shape=(1,)))
_spread = new_operation("spread", lambda x: x.update(shape=(BLOCK,)))


class Array(NamedTuple):
    name: str
    dtype: np.dtype
    per_block: bool = False
    is_stacked: bool = False


class Scalar(NamedTuple):
    name: str
    dtype: np.dtype
    per_task: bool


class Tuning(NamedTuple):
    """What the code takes from the processor."""

    lanes: int
    """The float32 values in one vector."""
    prefetch_bytes: int


@dataclasses.dataclass(frozen=True)
class Signature:
    """Everything that the generated code depends on. Shapes are not part of it."""

    body: Body
    operands: tuple[Array, ...]
    scalars: tuple[Scalar, ...]
    adds_up: bool
    """Whether the results are summed over all elements, rather than stored."""
    tuning: Tuning

    @classmethod
    def of(
        cls, task: Task, scalars: Scalars, tuning: Tuning, *, adds_up: bool = False
    ) -> "Signature":
        operands = (
            Array(name, x.dtype, name in task.blocks, name in task.stacked)
            for name, x in task.operands.items()
        )
        numbers = (Scalar(name, x.dtype, x.ndim > 0) for name, x in scalars.items())
        return cls(task.body, tuple(sorted(operands)), tuple(sorted(numbers)), adds_up, tuning)

    @property
    def has_blocks(self) -> bool:
        return any(x.per_block for x in self.operands)

    @property
    def span(self) -> int:
        """The elements in one round of a loop. More vectors hide latency, but need registers."""
        if self.has_blocks:
            return BLOCK
        return max(BLOCK, 4 * self.tuning.lanes) if self.adds_up else 2 * self.tuning.lanes

    @property
    def tile(self) -> int:
        """The elements that go through all stages together. Their scales fill one vector."""
        return BLOCK * self.tuning.lanes if self.has_blocks else self.span

    @property
    def graph(self) -> Graph:
        """Takes the operands, the scalars, and each element's index."""
        return _trace(self)[0]

    @property
    def results(self) -> tuple[Array, ...]:
        return _trace(self)[1]

    @property
    def overwritten(self) -> list[tuple[int, int]]:
        """The positions of each operand and the result that replaces it."""
        results = self.results
        return [(i, results.index(x)) for i, x in enumerate(self.operands) if x in results]

    def lanes(self, array: Array) -> int:
        return self.tile // BLOCK if array.per_block else self.tile


def _is_integer_work(equation: Equation) -> bool:
    """LLVM would share repeated work too, but not between stages."""
    return equation.name in ("add", "mul", "and") and equation.avals[0].dtype.kind == "i"


@functools.lru_cache(maxsize=256)
def _trace(signature: Signature) -> tuple[Graph, tuple[Array, ...]]:
    def on_block(operands: Arrays, scalars: Scalars, index: jax.Array) -> Arrays:
        return signature.body(operands, scalars, Tile(lambda: index, _block_max, _spread))

    kind = jax.ShapeDtypeStruct
    operands = {x.name: kind((1 if x.per_block else BLOCK,), x.dtype) for x in signature.operands}
    scalars = {x.name: kind((), x.dtype) for x in signature.scalars}
    graph = Graph(on_block, operands, scalars, kind((BLOCK,), np.int32), shares=_is_integer_work)
    replaced = {x.name: x for x in signature.operands}
    results = (
        replaced.get(name, Array(name, x.aval.dtype))._replace(dtype=x.aval.dtype)
        for name, x in graph.outputs.items()
    )
    return graph, tuple(results)
