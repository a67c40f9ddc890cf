"""The types that a kernel is generated for, and its body as a graph over one tile."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.graph import Graph
from pallas_kernels.jax_internals import new_operation
from pallas_kernels.task import BLOCK, Arrays, Body, Scalars, Task, Tile

_block_max = new_operation("block_max", lambda x: x.update(shape=(x.size // BLOCK,)))
_spread = new_operation("spread", lambda x: x.update(shape=(x.size * BLOCK,)))


class Array(NamedTuple):
    name: str
    dtype: np.dtype
    per_block: bool = False


class Scalar(NamedTuple):
    name: str
    dtype: np.dtype
    per_task: bool


@dataclasses.dataclass(frozen=True)
class Signature:
    """Everything that the generated code depends on. Shapes are not part of it."""

    body: Body
    operands: tuple[Array, ...]
    scalars: tuple[Scalar, ...]
    adds_up: bool
    """Whether the results are summed over all elements, rather than stored."""
    wide: bool
    """Whether the processor has 512-bit vectors."""

    @classmethod
    def of(cls, task: Task, scalars: Scalars, *, wide: bool, adds_up: bool = False) -> "Signature":
        operands = (Array(name, x.dtype, name in task.blocks) for name, x in task.operands.items())
        numbers = (Scalar(name, x.dtype, x.ndim > 0) for name, x in scalars.items())
        return cls(task.body, tuple(sorted(operands)), tuple(sorted(numbers)), adds_up, wide)

    @property
    def tile(self) -> int:
        """The elements in one round of the loop: four vectors, whose latencies then overlap.

        More would not fit the registers. Only the long wait for a block's maximum is worth that.
        """
        return BLOCK * (2 if self.wide or any(x.per_block for x in self.operands) else 1)

    @property
    def graph(self) -> Graph:
        """Takes the operands, the scalars, and each lane's index and whether it is real."""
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


@functools.lru_cache(maxsize=256)
def _trace(signature: Signature) -> tuple[Graph, tuple[Array, ...]]:
    def on_tile(operands: Arrays, scalars: Scalars, index: jax.Array, real: jax.Array) -> Arrays:
        def block_max(x: jax.Array) -> jax.Array:
            return _block_max(jnp.where(real, x, np.int32(0)))

        return signature.body(operands, scalars, Tile(lambda: index, block_max, _spread))

    kind = jax.ShapeDtypeStruct
    operands = {x.name: kind((signature.lanes(x),), x.dtype) for x in signature.operands}
    scalars = {x.name: kind((), x.dtype) for x in signature.scalars}
    index, real = kind((signature.tile,), np.int32), kind((signature.tile,), bool)
    graph = Graph(on_tile, operands, scalars, index, real)
    per_block = {x.name for x in signature.operands if x.per_block}
    results = (Array(name, x.aval.dtype, name in per_block) for name, x in graph.outputs.items())
    return graph, tuple(results)
