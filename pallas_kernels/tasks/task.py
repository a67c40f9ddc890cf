"""What a backend is asked to do: one body over arrays of one shape."""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.tasks import derivatives
from pallas_kernels.tracing.graph import Graph

BLOCK = 32
"""Neighbours along the last axis that share one element of a per-block array."""

ENABLED = "enabled"
"""The boolean scalar that, where present and false, leaves every array as it was."""

LAYER = "layer"
"""The int32 scalar that says which layer of its `stacked` operands a task works on."""

STATIC = {"static": True}
"""The metadata of a dataclass field that is no operand."""

Arrays = dict[str, jax.Array]
Scalars = dict[str, jax.Array]
"""Each entry has shape (), or holds one value for each `Task.number`."""


def of_task(scalars: Scalars, number: jax.Array | int) -> Scalars:
    return {name: x[number] if x.ndim else x for name, x in scalars.items()}


def add(terms: Sequence[Arrays]) -> Arrays:
    """Adds scalars of the same name, in the widest of their dtypes."""

    def add_up(*scalars: jax.Array) -> jax.Array:
        dtype = max((x.dtype for x in scalars), key=lambda dtype: dtype.itemsize)
        return jnp.stack([x.astype(dtype) for x in scalars]).sum()

    return jax.tree.map(add_up, *terms)


def _without_blocks(_: jax.Array) -> jax.Array:
    raise TypeError("This task has no per-block arrays.")


class Tile(NamedTuple):
    """What a body may ask about the piece of the arrays that it holds."""

    index: Callable[[], jax.Array]  # type: ignore[assignment]
    """Each element's position under `Task.strides`, as an int32 that wraps."""
    block_max: Callable[[jax.Array], jax.Array] = _without_blocks
    """The largest of each block of int32 values. A short block may be padded with zeros."""
    spread: Callable[[jax.Array], jax.Array] = _without_blocks
    """Each block's int32 value, repeated for its elements."""
    divide: Callable[[jax.Array, jax.Array], jax.Array] = jnp.divide
    """Division that may take a subnormal divisor for zero, and one above 2**126 for infinity."""
    root: Callable[[jax.Array], jax.Array] = derivatives.root
    """The square root. With blocks it may take a subnormal for zero, as CPUs and TPUs always do."""


Body = Callable[[Arrays, Scalars, Tile], Arrays]
"""A hashable, elementwise function. A result named like an operand overwrites it."""


class Source(enum.Enum):
    """Where a task's gradient comes from."""

    ARGUMENT = enum.auto()
    STORED = enum.auto()
    """From the same program, which writes it to memory in any case."""
    PRODUCT = enum.auto()
    """Straight from a matrix product, to which a TPU can append the body."""
    FUSIBLE = enum.auto()
    """From elementwise work, which XLA would do in the same loop as the body."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Task:
    """A body and its operands."""

    elements: Arrays
    blocks: Arrays
    body: Body = dataclasses.field(metadata=STATIC)
    strides: tuple[int, ...] | None = dataclasses.field(default=None, metadata=STATIC)
    """Strides of the whole array that this is a shard of. None if the body needs no index."""
    number: int = dataclasses.field(default=0, metadata=STATIC)
    """Which of the values of a per-task scalar is this task's."""
    fusible: bool = dataclasses.field(default=False, metadata=STATIC)
    """Whether XLA could fuse the body with what reads its results, and so move fewer bytes."""
    source: Source = dataclasses.field(default=Source.ARGUMENT, metadata=STATIC)
    broadcasts: Arrays = dataclasses.field(default_factory=dict)
    """Arrays of the elements' rank, which the body gets among its scalars."""
    stacked: frozenset[str] = dataclasses.field(default=frozenset(), metadata=STATIC)
    """The operands that hold all layers along their first axis. Each result overwrites one."""
    layers: int = dataclasses.field(default=1, metadata=STATIC)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the elements which are worked on."""
        name, x = max(self.elements.items(), key=lambda item: len(item[1].shape))
        return (x.shape[0] // self.layers, *x.shape[1:]) if name in self.stacked else x.shape

    def result_shape(self, name: str) -> tuple[int, ...]:
        return self.operands[name].shape if name in self.operands else self.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def operands(self) -> Arrays:
        return self.elements | self.blocks

    @property
    def kind(self) -> Hashable:
        """What tasks must have in common to share a kernel."""
        dtypes = frozenset((name, x.dtype) for name, x in self.operands.items())
        return self.body, dtypes, self.strides is None, self.stacked, self.layers

    def with_operands(self, operands: Arrays) -> "Task":
        elements, blocks = ({k: operands[k] for k in own} for own in (self.elements, self.blocks))
        return dataclasses.replace(self, elements=elements, blocks=blocks)

    def anonymous(self) -> "Task":
        """The task without its number and source, so that equal tasks share one trace."""
        return dataclasses.replace(self, number=0, source=Source.ARGUMENT)

    def on_one_element(self, scalars: Scalars) -> Graph:
        """The body's operations, which do not depend on the shapes."""

        def probe(operands: Arrays, scalars: Scalars) -> Arrays:
            tile = Tile(lambda: jnp.int32(0), lambda x: x, lambda x: x)
            return self.body(operands, scalars, tile)

        unit = jax.tree.map(lambda x: jax.ShapeDtypeStruct((), x.dtype), (self.operands, scalars))
        return Graph(probe, *unit)

    def result_dtypes(self, scalars: Scalars) -> dict[str, jnp.dtype]:
        return {name: x.aval.dtype for name, x in self.on_one_element(scalars).outputs.items()}


def blocks_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of a per-block array. The last block of a row may be short."""
    return (*shape[:-1], -(-shape[-1] // BLOCK))


def row_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def wrap_int32(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31


def strided_index(shape: tuple[int, ...], strides: tuple[int, ...]) -> jax.Array:
    """The sum over the axes of position times stride."""
    terms = (
        lax.broadcasted_iota(jnp.int32, shape, axis) * wrap_int32(stride)
        for axis, stride in enumerate(strides)
    )
    return functools.reduce(jnp.add, terms, jnp.zeros(shape, jnp.int32))
