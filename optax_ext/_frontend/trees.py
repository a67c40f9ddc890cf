"""Lines other trees up with the parameters', and says where they differ."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._frontend.row_grad import RowGrad

PyTree = Any
Leaf = Any
"""Whatever the user put in a tree: an array, a number, None or any other object."""

GRADIENT_REMEDY = "Pass one gradient or None for each leaf."


def _is_leaf(x: PyTree) -> bool:
    return x is None or isinstance(x, RowGrad)


def is_variable(x: PyTree) -> bool:
    """Whether this is one of Flax NNX's wrappers around an array."""
    return hasattr(x, "get_metadata") and hasattr(x, "get_value")


def unwrapped(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.get_value() if is_variable(x) else x, tree, is_leaf=is_variable)


def is_array(x: Leaf) -> bool:
    """Numbers and `ShapeDtypeStruct`s count, and gradients of dtype float0 do not."""
    if isinstance(x, np.ndarray):
        return bool(x.dtype != jax.dtypes.float0)
    return isinstance(x, jax.Array | jax.ShapeDtypeStruct | np.generic | int | float | complex)


def is_inexact(x: Leaf) -> bool:
    return is_array(x) and jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)


def _bare(path: jax.tree_util.KeyPath) -> jax.tree_util.KeyPath:
    """The path without the key that one of NNX's variables adds."""
    return path[:-1] if path[-1:] == (jax.tree_util.GetAttrKey("value"),) else path


class Name(tuple[str, ...]):
    """A leaf's keys, whatever containers hold it. It prints as "dense/kernel"."""

    @classmethod
    def of(cls, path: jax.tree_util.KeyPath) -> "Name":
        return cls(jax.tree_util.keystr((key,), simple=True) for key in _bare(path))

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
        return [Name.of(key) for key in self.keys]

    @property
    def by_name(self) -> dict[Name, Leaf]:
        return dict(zip(self.names, self.leaves, strict=True))

    @functools.cached_property
    def paths(self) -> list[str]:
        return [jax.tree_util.keystr(key) or "(the root)" for key in self.keys]

    @functools.cached_property
    def _positions(self) -> dict[jax.tree_util.KeyPath, int]:
        return {_bare(key): position for position, key in enumerate(self.keys)}

    def owner(self, path: jax.tree_util.KeyPath) -> int | None:
        """The position of the leaf to which the entry of a state at this path belongs."""
        ends = (_bare(path)[start:] for start in range(len(path) + 1))
        return next((self._positions[end] for end in ends if end in self._positions), None)

    def build(self, leaves: Iterable[Leaf]) -> PyTree:
        return self.structure.unflatten(leaves)

    def leaves_of(self, other: PyTree, name: str, remedy: str) -> list[Leaf]:
        """The leaves of a tree of this structure, in which None may stand for a whole subtree."""
        given = Tree.of(other)
        if given.structure == self.structure:
            return given.leaves
        values = self.spread(other, name, remedy)
        stumps = set(given.names) - set(self.names)
        for path, own, leaf in zip(given.paths, given.names, given.leaves, strict=True):
            if own in stumps and leaf is not None:
                raise ValueError(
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
            raise ValueError(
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
