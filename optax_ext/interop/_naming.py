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
Names = Mapping[Key, str | int] | None
Transposed = Collection[Key] | Mapping[Key, Sequence[int]]


def to_numpy(x: Leaf) -> np.ndarray:
    """A copy, since the framework goes on writing to its own."""
    if hasattr(x, "detach"):
        x = x.detach().cpu()
        if "bfloat16" in str(x.dtype):  # NumPy has no such type.
            x = x.float()
    return np.array(np.asarray(x))


class Naming:
    def __init__(
        self, params: PyTree, leaves: Collection[Name], names: Names, transposed: Transposed
    ) -> None:
        self._params, self._by_text = float_leaves(params), collections.defaultdict(list)
        for leaf in self._params:
            self._by_text[str(leaf)].append(leaf)
        given = {self._leaf("names", key): name for key, name in (names or {}).items()}
        self.foreign = {leaf: given.get(leaf, str(leaf).replace("/", ".")) for leaf in leaves}
        for name, uses in collections.Counter(self.foreign.values()).items():
            if uses > 1:
                raise ValueError(f"names gives {name} to {uses} leaves. Give each its own.")
        orders = transposed if isinstance(transposed, Mapping) else dict.fromkeys(transposed)
        self._orders = {self._leaf("transposed", key): order for key, order in orders.items()}

    def _leaf(self, argument: str, key: Key) -> Name:
        found = [Name(map(str, key))] if isinstance(key, tuple) else self._by_text.get(key, [])
        if len(found) > 1:
            raise ValueError(f"{argument} has {key!r}, which may mean {found}. Pass that tuple.")
        if not found or found[0] not in self._params:
            raise ValueError(f"{argument} has {[key]}, but the leaves are {list(self._by_text)}.")
        return found[0]

    def _axes(self, leaf: Name) -> Sequence[int]:
        axes = range(np.ndim(self._params[leaf]))
        order = axes[::-1] if (order := self._orders.get(leaf, axes)) is None else order
        if sorted(order) != list(axes):
            raise ValueError(
                f"transposed has {order} for {leaf}. Pass an order of its {len(axes)} axes."
            )
        return order

    def zeros(self, leaf: Name) -> np.ndarray:
        return np.zeros(np.shape(self._params[leaf]), self._params[leaf].dtype)

    def inward(self, leaf: Name, entry: str, x: Leaf) -> np.ndarray:
        array, axes = to_numpy(x), self._axes(leaf)
        if not jnp.issubdtype(array.dtype, jnp.inexact):
            raise TypeError(f"{entry} is {array.dtype}. Convert it to floats first.")
        expected = tuple(np.shape(self._params[leaf])[axis] for axis in np.argsort(axes))
        check_shape(f"{entry}, for {leaf},", array.shape, expected, "Check names and transposed.")
        return array.transpose(axes)

    def outward(self, leaf: Name, x: Leaf) -> np.ndarray:
        return np.asarray(x).transpose(np.argsort(self._axes(leaf))).copy()
