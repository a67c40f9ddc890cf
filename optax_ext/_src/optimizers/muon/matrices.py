"""Which leaves are matrices, and along which axes."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
import optax

from optax_ext._src.inputs.trees import Leaf, PyTree, Tree, is_inexact

EXAMPLE = (
    "Let them be found from the model: muon(2e-2, matrices=optax_ext.matrices_of(loss_fn, params, "
    "batch), others=optax_ext.adamw(3e-4)). Or mark them by name: "
    'matrices=optax_ext.by_path({"layers/*/kernel": optax_ext.Matrix()}).'
)


def _integers(name: str, given: int | Sequence[int]) -> int | tuple[int, ...]:
    try:
        return tuple(map(operator.index, given)) if np.ndim(given) else operator.index(given)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise TypeError(
            f"Matrix has {name}={given!r}. Pass an integer, or a tuple of integers."
        ) from None


@dataclasses.dataclass(frozen=True, repr=False)
class Matrix:
    """Marks a leaf for `muon`. Any axes that it does not name stack separate matrices.

    Args:
        inputs: The axis, or the tuple of axes, that a product contracts.
        outputs: The axis, or the tuple of axes, that a product keeps.
        sections: Cuts the outputs into matrices of their own, as for a fused query, key and value.
            It is their number, or a tuple of their sizes. Several output axes count as one, which
            they are flattened into in the order given.

    Examples:
        >>> import optax_ext
        >>> optax_ext.Matrix(inputs=1, outputs=2, sections=(4096, 1024, 1024))
        Matrix(inputs=1, outputs=2, sections=(4096, 1024, 1024))
    """

    inputs: int | tuple[int, ...] = -2
    outputs: int | tuple[int, ...] = -1
    sections: int | tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        for name, given in dataclasses.asdict(self).items():
            if name != "sections" or given is not None:
                object.__setattr__(self, name, _integers(name, given))

    def __repr__(self) -> str:
        sections = "" if self.sections is None else f", sections={self.sections}"
        return f"Matrix(inputs={self.inputs}, outputs={self.outputs}{sections})"


class Axes(NamedTuple):
    """All axes of a leaf, by what they are to its matrices."""

    stack: tuple[int, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    sections: int | tuple[int, ...] = 1

    @property
    def groups(self) -> tuple[tuple[int, ...], ...]:
        return self.stack, self.inputs, self.outputs

    @property
    def order(self) -> tuple[int, ...]:
        return (*self.stack, *self.inputs, *self.outputs)

    def sides(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """How many matrices a leaf of this shape holds, and their inputs and outputs."""
        return tuple(math.prod(shape[axis] for axis in group) for group in self.groups)

    def section_sizes(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if isinstance(self.sections, tuple):
            return self.sections
        return (self.sides(shape)[2] // max(self.sections, 1),) * self.sections

    def check_sections(self, shape: tuple[int, ...], path: str) -> None:
        sizes, outputs = self.section_sizes(shape), self.sides(shape)[2]
        if self.sections != 1 and (sum(sizes) != outputs or min(sizes, default=0) < 1):
            raise ValueError(
                f"matrices has sections={self.sections} for {path}, which has {outputs} outputs. "
                "Give a count that divides them, or positive sizes that add up to them."
            )

    def as_stack(self, leaf: jax.Array) -> jax.Array:
        return leaf.transpose(self.order).reshape(self.sides(leaf.shape))

    def as_leaf(self, stack: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        ordered = stack.reshape([shape[axis] for axis in self.order])
        return ordered.transpose(np.argsort(self.order))


def _axes(mark: Leaf, leaf: Leaf, path: str) -> Axes:
    shape = np.shape(leaf)
    rank = len(shape)
    if rank < 2 or jax.typeof(leaf).dtype.kind == "c":
        raise ValueError(
            f"matrices marks {path}, which is {jax.typeof(leaf).dtype} and has shape {shape}. "
            "Muon needs a real leaf with at least two axes, so mark this one False."
        )
    matrix = mark if isinstance(mark, Matrix) else Matrix()
    if isinstance(mark, optax.contrib.MuonDimensionNumbers):
        matrix = Matrix(inputs=mark.reduction_axis, outputs=mark.output_axis)
    inputs, outputs = (np.ravel(axes).tolist() for axes in (matrix.inputs, matrix.outputs))
    named = [axis % rank for axis in (*inputs, *outputs) if -rank <= axis < rank]
    if not inputs or not outputs or len(set(named)) < len(inputs) + len(outputs):
        raise ValueError(
            f"matrices has {mark} for {path}, whose shape is {shape}. Name axes that it has, each "
            "once, with at least one for the inputs and one for the outputs."
        )
    axes = Axes(
        stack=tuple(axis for axis in range(rank) if axis not in named),
        inputs=tuple(named[: len(inputs)]),
        outputs=tuple(named[len(inputs) :]),
        sections=1 if matrix.sections is None else matrix.sections,
    )
    if not jax.sharding.get_abstract_mesh().manual_axes:  # There the leaf may be a shard.
        axes.check_sections(shape, path)
    return axes


def matrix_axes(matrices: PyTree, params: PyTree, *, name: str = "matrices") -> dict[int, Axes]:
    """By the position of each leaf that the argument of that name marks."""
    tree = Tree.of(params)
    kinds = bool, np.bool_, type(None), Matrix, optax.contrib.MuonDimensionNumbers
    found = {}
    for position, mark in enumerate(tree.option(name, matrices, params)):
        leaf, path = tree.leaves[position], tree.paths[position]
        if not is_inexact(leaf):
            continue
        if not isinstance(mark, kinds):
            raise TypeError(
                f"{name} has {mark!r} for {path}, which is no Matrix and no Python bool. {EXAMPLE}"
            )
        if mark:
            found[position] = _axes(mark, leaf, path)
    return found
