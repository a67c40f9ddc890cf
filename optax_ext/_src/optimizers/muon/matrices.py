"""Which leaves are matrices, and along which axes."""

import math
from typing import NamedTuple

import jax
import numpy as np
import optax

from optax_ext._src.inputs.trees import Leaf, PyTree, Tree, is_inexact

EXAMPLE = (
    'For example: matrices={"embedding": False, "layers": {"kernel": True, "bias": False}}, or '
    'matrices=lambda params: jax.tree.map_with_path(lambda path, _: "kernel" in str(path), params).'
)


class Axes(NamedTuple):
    """All axes of a leaf, by what they are to its matrices."""

    stack: tuple[int, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def order(self) -> tuple[int, ...]:
        return (*self.stack, *self.inputs, *self.outputs)

    def sides(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """How many matrices a leaf of this shape holds, and their inputs and outputs."""
        return tuple(math.prod(shape[axis] for axis in group) for group in self)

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
    given = mark if isinstance(mark, optax.contrib.MuonDimensionNumbers) else (-2, -1)
    inputs, outputs = (np.ravel(axes).tolist() for axes in given)
    named = [axis % rank for axis in (*inputs, *outputs) if -rank <= axis < rank]
    if not inputs or not outputs or len(set(named)) < len(inputs) + len(outputs):
        raise ValueError(
            f"matrices has {mark} for {path}, whose shape is {shape}. Name axes that it has, each "
            "once, with at least one for the inputs and one for the outputs."
        )
    stack = tuple(axis for axis in range(rank) if axis not in named)
    return Axes(stack, tuple(named[: len(inputs)]), tuple(named[len(inputs) :]))


def matrix_axes(matrices: PyTree, params: PyTree) -> dict[int, Axes]:
    """By the position of each leaf that the argument `matrices` marks."""
    tree = Tree.of(params)
    found = {}
    for position, mark in enumerate(tree.option("matrices", matrices, params)):
        leaf, path = tree.leaves[position], tree.paths[position]
        if not is_inexact(leaf):
            continue
        if not isinstance(mark, (bool, np.bool_, type(None), optax.contrib.MuonDimensionNumbers)):
            raise TypeError(
                f"matrices has {mark!r} for {path}. Pass a Python bool, or an "
                f"optax.contrib.MuonDimensionNumbers. {EXAMPLE}"
            )
        if mark:
            found[position] = _axes(mark, leaf, path)
    return found
