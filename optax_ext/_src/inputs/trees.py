"""Lines other trees up with the parameters', and says where they differ."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ext._src.inputs.boxes import is_flax_box, unwrapped
from optax_ext._src.inputs.dtypes import is_half
from optax_ext._src.inputs.optax_internals import as_given
from optax_ext._src.inputs.row_grad import RowGrad

PyTree = Any
Leaf = Any
"""Whatever the user put in a tree: an array, a number, None or any other object."""


class Mismatch(ValueError):
    """A tree is unlike the parameters, in a way that some transformations expect."""


def _is_leaf(x: PyTree) -> bool:
    return x is None or isinstance(x, (RowGrad, optax.contrib.MuonDimensionNumbers))


def _is_absent(x: PyTree) -> bool:
    return x is None or isinstance(x, optax.MaskedNode)


def is_array(x: Leaf) -> bool:
    """Numbers and `ShapeDtypeStruct`s count, and gradients of dtype float0 do not."""
    if isinstance(x, np.ndarray):
        return bool(x.dtype != jax.dtypes.float0)
    return isinstance(x, jax.Array | jax.ShapeDtypeStruct | np.generic | int | float | complex)


def is_inexact(x: Leaf) -> bool:
    return is_array(x) and jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)


def is_numeric(x: Leaf) -> bool:
    """Whether this is an array, and not one of random keys."""
    return is_array(x) and not jnp.issubdtype(jax.typeof(x).dtype, jax.dtypes.extended)


_BOXED = (jax.tree_util.GetAttrKey("value"),)
"""The key that one of Flax's boxes adds to a path."""


class Name(tuple[str, ...]):
    """A leaf's keys, whatever containers hold it. It prints as "dense/kernel"."""

    @classmethod
    def of(cls, path: jax.tree_util.KeyPath) -> "Name":
        return cls(jax.tree_util.keystr((key,), simple=True) for key in path)

    def __str__(self) -> str:
        return "/".join(self)


@dataclasses.dataclass(frozen=True)
class Tree:
    """The structure of the parameters, in which None counts as a leaf."""

    structure: jax.tree_util.PyTreeDef
    keys: list[jax.tree_util.KeyPath]
    leaves: list[Leaf]

    @classmethod
    def of(cls, tree: PyTree) -> "Tree":
        pairs, structure = jax.tree.flatten_with_path(tree, is_leaf=_is_leaf)
        leaves = [leaf[...] if isinstance(leaf, jax.Ref) else leaf for _, leaf in pairs]
        return cls(structure, [key for key, _ in pairs], leaves)

    @functools.cached_property
    def names(self) -> list[Name]:
        boxes = set()
        if any(key[-1:] == _BOXED for key in self.keys):  # It may also be a field of the user's.
            nodes = jax.tree.leaves_with_path(self.build(self.leaves), is_leaf=is_flax_box)
            boxes = {path + _BOXED for path, node in nodes if is_flax_box(node)}
        return [Name.of(key[:-1] if key in boxes else key) for key in self.keys]

    @property
    def by_name(self) -> dict[Name, Leaf]:
        return dict(zip(self.names, self.leaves, strict=True))

    @functools.cached_property
    def paths(self) -> list[str]:
        return [jax.tree_util.keystr(key) or "(the root)" for key in self.keys]

    def owners(self, state: PyTree) -> list[int | None]:
        """For each array of a state, the position of the leaf that it belongs to, if any.

        It belongs to one if it lies in a tree of this structure, of which parts may be absent.
        """
        positions = unwrapped(self.build(range(len(self.leaves))))

        def mirrored(node: PyTree) -> list[int | None] | None:
            arrays, structure = jax.tree.flatten(node, is_leaf=_is_absent)
            try:
                pairs = zip(arrays, structure.flatten_up_to(positions), strict=True)  # type: ignore[attr-defined]
            except (TypeError, ValueError):
                return None
            found = [position for x, position in pairs if not _is_absent(x)]
            return found if all(isinstance(position, int) for position in found) else None

        owners: list[int | None] = []
        for node in jax.tree.leaves(unwrapped(state), is_leaf=lambda x: mirrored(x) is not None):
            owners += [None] if (found := mirrored(node)) is None else found
        return owners

    def with_state_where(self, condition: Callable[[Leaf], bool], state: PyTree) -> list[Leaf]:
        """The leaves, each replaced by any array of its state that has its shape and qualifies."""
        leaves = list(self.leaves)
        arrays = jax.tree.leaves(state)
        if any(map(condition, arrays)):
            for x, owner in zip(arrays, self.owners(state), strict=True):
                if owner is not None and condition(x) and x.shape == np.shape(leaves[owner]):
                    leaves[owner] = x
        return leaves

    def with_entries(
        self, old: PyTree, new: PyTree, choose: Callable[[int, Leaf, Leaf], Leaf]
    ) -> PyTree:
        """The new state, with `choose(position, old, new)` in each entry that belongs to a leaf."""
        pairs = zip(jax.tree.leaves_with_path(old), self.owners(old), strict=True)
        owned = {path: (owner, x) for (path, x), owner in pairs if owner is not None}
        return jax.tree.map_with_path(
            lambda path, x: choose(*owned[path], x) if path in owned else x, new
        )

    def build(self, leaves: Iterable[Leaf]) -> PyTree:
        return self.structure.unflatten(leaves)

    def filled(self, leaves: Mapping[int, Leaf]) -> PyTree:
        """The tree, with these leaves at these positions."""
        return self.build(leaves.get(position, x) for position, x in enumerate(self.leaves))

    def option(self, name: str, option: PyTree, params: PyTree) -> list[Leaf]:
        """Each leaf's value in a tree prefix, or in the one that a function of `params` gives."""
        option = as_given(option)
        # An Equinox module can be called, but here it is a tree.
        if callable(option) and all(map(callable, Tree.of(option).leaves)):
            option = option(params)
        remedy = "Pass a prefix of the parameters' tree, or a function that returns one."
        return self.spread(option, name, remedy)

    def leaves_of(self, other: PyTree, name: str, remedy: str) -> list[Leaf]:
        """The leaves of a tree of this structure, in which None may stand for a whole subtree."""
        given = Tree.of(other)
        if given.structure == self.structure:
            return given.leaves
        values = self.spread(other, name, remedy)
        stumps = set(given.names) - set(self.names)
        for path, own, leaf in zip(given.paths, given.names, given.leaves, strict=True):
            if own in stumps and leaf is not None:
                raise Mismatch(
                    f"{name} has one leaf at {path}, where params has a subtree. {remedy}"
                )
        return values

    def spread(self, prefix: PyTree, name: str, remedy: str) -> list[Leaf]:
        """For each leaf, the value above it in a tree prefix."""
        given = Tree.of(unwrapped(prefix))
        own = Tree.of(unwrapped(self.build(self.leaves)))
        try:
            subtrees = given.structure.flatten_up_to(own.build(own.leaves))
        except (TypeError, ValueError) as error:
            raise Mismatch(
                f"{name} does not match params: {own._difference(given)}. {remedy}"
            ) from error
        return [
            value
            for value, subtree in zip(given.leaves, subtrees, strict=True)
            for _ in jax.tree.leaves(subtree, is_leaf=_is_leaf)
        ]

    def _difference(self, given: "Tree") -> str:
        own_starts = {key[:n] for key in self.keys for n in range(len(key) + 1)}
        given_keys = set(given.keys)
        extra = [p for p, key in zip(given.paths, given.keys, strict=True) if key not in own_starts]
        missing = [
            path
            for path, key in zip(self.paths, self.keys, strict=True)
            if not any(key[:n] in given_keys for n in range(len(key) + 1))
        ]
        findings = [
            f"it {verb} {', '.join(paths[:5])}"
            for verb, paths in (("lacks", missing), ("has the extra", extra))
            if paths
        ]
        return (
            " and ".join(findings) or f"its containers are {given.structure}, not {self.structure}"
        )


def float_leaves(tree: PyTree) -> dict[Name, Leaf]:
    return {name: x for name, x in Tree.of(tree).by_name.items() if is_inexact(x)}


def is_trainable(x: Leaf) -> bool:
    return is_inexact(x) and jax.typeof(x).dtype.itemsize > 1


def is_half_array(x: Leaf) -> bool:
    return is_array(x) and is_half(jax.typeof(x).dtype)
