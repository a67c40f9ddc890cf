"""How another framework's arrays correspond to the leaves of the parameters."""

import collections
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from optax_ext._src.inputs.trees import Leaf, Name, PyTree, float_leaves
from optax_ext.interop._history import check_shape

StateDict = Mapping[str, Any]
Key = str | tuple[str | int, ...]
"""A leaf's keys, joined by slashes or as a tuple."""
Names = Mapping[Key, str | int | Sequence[Any]] | None
Transposed = Collection[Key] | Mapping[Key, Sequence[int]]


def to_numpy(x: Leaf) -> np.ndarray:
    """A copy, since the framework goes on writing to its own."""
    if hasattr(x, "full_tensor"):  # Of a DTensor, this process may hold only a shard.
        x = x.full_tensor()
    if hasattr(x, "detach"):
        x = x.detach().cpu()
        if "bfloat16" in str(x.dtype):  # NumPy has no such type.
            x = x.float()
    return np.array(np.asarray(x))


def _as_array(leaf: Name, given: object) -> np.ndarray:
    """With no axis for one name, one for a list, and one more for each list within it."""
    names = np.array(given, object)
    if not names.size or not all(isinstance(x, str | int | np.integer) for x in names.flat):
        raise TypeError(
            f"names has {given!r} for {leaf}. Pass a name, an index, or a list of them."
        )
    return names


class Naming:
    def __init__(
        self, params: PyTree, leaves: Collection[Name], names: Names, transposed: Transposed
    ) -> None:
        self._params, self._by_text = float_leaves(params), collections.defaultdict(list)
        for leaf in self._params:
            self._by_text[str(leaf)].append(leaf)
        given = {self._leaf("names", key): name for key, name in (names or {}).items()}
        self._names = {x: _as_array(x, given.get(x, str(x).replace("/", "."))) for x in leaves}
        for leaf, own in self._names.items():
            check_shape(
                f"The list in names for {leaf}",
                own.shape,
                np.shape(self._params[leaf])[: own.ndim],
                "Name one parameter for each layer along the leaf's first axis.",
            )
        orders = transposed if isinstance(transposed, Mapping) else dict.fromkeys(transposed)
        self._orders = {self._leaf("transposed", key): order for key, order in orders.items()}

    @property
    def foreign(self) -> dict[Name, list[str | int]]:
        """Each leaf's one parameter, or one for each of its layers."""
        return {leaf: list(names.flat) for leaf, names in self._names.items()}

    def is_stack(self, leaf: Name) -> bool:
        return self._names[leaf].ndim > 0

    def _leaf(self, argument: str, key: Key) -> Name:
        found = [Name(map(str, key))] if isinstance(key, tuple) else self._by_text.get(key, [])
        if len(found) > 1:
            raise ValueError(f"{argument} has {key!r}, which may mean {found}. Pass that tuple.")
        if not found or found[0] not in self._params:
            raise ValueError(f"{argument} has {[key]}, but the leaves are {list(self._by_text)}.")
        return found[0]

    def _layer_shape(self, leaf: Name) -> tuple[int, ...]:
        return np.shape(self._params[leaf])[self._names[leaf].ndim :]

    def _axes(self, leaf: Name) -> Sequence[int]:
        axes = range(len(self._layer_shape(leaf)))
        order = axes[::-1] if (order := self._orders.get(leaf, axes)) is None else order
        if sorted(order) != list(axes):
            whose = "one layer's" if self.is_stack(leaf) else "its"
            raise ValueError(
                f"transposed has {order} for {leaf}. Pass an order of {whose} {len(axes)} axes."
            )
        return order

    def zeros(self, leaf: Name) -> np.ndarray:
        """For one layer."""
        return np.zeros(self._layer_shape(leaf), self._params[leaf].dtype)

    def inward(self, leaf: Name, entry: str, x: Leaf) -> np.ndarray:
        """One layer's array, with the leaf's order of axes."""
        array, axes = to_numpy(x), self._axes(leaf)
        if not jnp.issubdtype(array.dtype, jnp.inexact):
            raise TypeError(f"{entry} is {array.dtype}. Convert it to floats first.")
        expected = tuple(self._layer_shape(leaf)[axis] for axis in np.argsort(axes))
        check_shape(f"{entry}, for {leaf},", array.shape, expected, "Check names and transposed.")
        return array.transpose(axes)

    def stacked(self, leaf: Name, layers: Sequence[np.ndarray]) -> np.ndarray:
        return np.reshape(layers, np.shape(self._params[leaf]))

    def outward(self, leaf: Name, x: Leaf) -> list[np.ndarray]:
        """Each layer's array, with the other framework's order of axes."""
        layers = np.asarray(x).reshape(self._names[leaf].size, *self._layer_shape(leaf))
        return [np.array(layer).transpose(np.argsort(self._axes(leaf))).copy() for layer in layers]
