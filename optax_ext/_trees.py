"""Lines other trees up with the parameters', and says where they differ."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._rows import RowGrad

GRADIENT_REMEDY = "Pass one gradient or None for each leaf."


def _is_leaf(x: Any) -> bool:
    return x is None or isinstance(x, RowGrad)


def type_of(x: Any) -> Any:
    """The shape and dtype of an array, a number or a `ShapeDtypeStruct`; None for anything else."""
    if isinstance(x, jax.ShapeDtypeStruct):
        return x
    if isinstance(x, np.ndarray) and x.dtype == jax.dtypes.float0:
        return None
    is_array = isinstance(x, jax.Array | np.ndarray | np.generic | int | float | complex)
    return jax.typeof(x) if is_array else None


def is_inexact(x: Any) -> bool:
    kind = type_of(x)
    return kind is not None and jnp.issubdtype(kind.dtype, jnp.inexact)


@dataclasses.dataclass(frozen=True)
class Tree:
    """The structure of the parameters, in which None counts as a leaf."""

    structure: Any
    keys: list[Any]
    leaves: list[Any]

    @classmethod
    def of(cls, tree: Any) -> "Tree":
        pairs, structure = jax.tree.flatten_with_path(tree, is_leaf=_is_leaf)
        leaves = [leaf[...] if isinstance(leaf, jax.Ref) else leaf for _, leaf in pairs]
        return cls(structure, [key for key, _ in pairs], leaves)

    @property
    def paths(self) -> list[str]:
        return [jax.tree_util.keystr(key) or "(the root)" for key in self.keys]

    def build(self, leaves: Any) -> Any:
        return self.structure.unflatten(leaves)

    def leaves_of(self, other: Any, name: str, remedy: str) -> list[Any]:
        """The leaves of a tree of this structure, in which None may stand for a whole subtree."""
        given = Tree.of(other)
        if given.structure == self.structure:
            return given.leaves
        values = self.spread(other, name, remedy)
        stumps = set(given.paths) - set(self.paths)
        for path, leaf in zip(given.paths, given.leaves, strict=True):
            if path in stumps and leaf is not None:
                raise ValueError(
                    f"{name} has one leaf at {path}, where params has a subtree. {remedy}"
                )
        return values

    def spread(self, prefix: Any, name: str, remedy: str) -> list[Any]:
        """For each leaf, the value above it in a tree prefix."""
        given = Tree.of(prefix)
        try:
            subtrees = given.structure.flatten_up_to(self.build(self.leaves))
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{name} does not match params: {self._difference(given)}. {remedy}"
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


def resolved(option: Any, params: Any) -> Any:
    """A tree option, which may be a function of the parameters. An Equinox module is both."""
    is_function = callable(option) and all(map(callable, jax.tree.leaves(option)))
    return option(params) if is_function else option
