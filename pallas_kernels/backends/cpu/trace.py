"""The types that a kernel is generated for, and its body as a jaxpr over one tile."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Primitive

from pallas_kernels.task import BLOCK, Arrays, Body, Scalars, Task, Tile

block_max_p, spread_p = Primitive("block_max"), Primitive("spread")
block_max_p.def_abstract_eval(lambda x: x.update(shape=(x.size // BLOCK,)))
spread_p.def_abstract_eval(lambda x: x.update(shape=(x.size * BLOCK,)))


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
    def jaxpr(self) -> ClosedJaxpr:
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
def _trace(signature: Signature) -> tuple[ClosedJaxpr, tuple[Array, ...]]:
    def on_tile(operands: Arrays, scalars: Scalars, index: jax.Array, real: jax.Array) -> Arrays:
        def block_max(x: jax.Array) -> jax.Array:
            return block_max_p.bind(jnp.where(real, x, np.int32(0)))

        return signature.body(operands, scalars, Tile(lambda: index, block_max, spread_p.bind))

    kind = jax.ShapeDtypeStruct
    operands = {x.name: kind((signature.lanes(x),), x.dtype) for x in signature.operands}
    scalars = {x.name: kind((), x.dtype) for x in signature.scalars}
    index, real = kind((signature.tile,), np.int32), kind((signature.tile,), bool)
    jaxpr, results = jax.make_jaxpr(on_tile, return_shape=True)(operands, scalars, index, real)
    per_block = {x.name for x in signature.operands if x.per_block}
    return jaxpr, tuple(Array(name, x.dtype, name in per_block) for name, x in results.items())
