"""How another framework's arrays correspond to the leaves of the parameters."""

import collections
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from optax_ext.interop._history import check_shape, float_leaves

Names = Mapping[str, str | int] | None
Transposed = Collection[str] | Mapping[str, Sequence[int]]


def to_numpy(x: Any) -> np.ndarray:
    """A copy, since the framework goes on writing to its own."""
    if hasattr(x, "detach"):
        x = x.detach().cpu()
        if "bfloat16" in str(x.dtype):  # NumPy has no such type.
            x = x.float()
    return np.array(np.asarray(x))


class Naming:
    def __init__(
        self, params: Any, leaves: Collection[str], names: Names, transposed: Transposed
    ) -> None:
        self._params, names = float_leaves(params), names or {}
        for argument, given in (("names", names), ("transposed", transposed)):
            if unknown := [name for name in given if name not in self._params]:
                raise ValueError(
                    f"{argument} has {unknown}, but the leaves are {list(self._params)}."
                )
        self.foreign = {leaf: str(names.get(leaf, leaf.replace("/", "."))) for leaf in leaves}
        for name, uses in collections.Counter(self.foreign.values()).items():
            if uses > 1:
                raise ValueError(f"names gives {name} to {uses} leaves. Give each its own.")
        self._transposed = transposed

    def _axes(self, leaf: str) -> Sequence[int]:
        axes = range(np.ndim(self._params[leaf]))
        if leaf not in self._transposed:
            return axes
        order = self._transposed[leaf] if isinstance(self._transposed, Mapping) else axes[::-1]
        if sorted(order) != list(axes):
            raise ValueError(
                f"transposed has {order} for {leaf}. Pass an order of its {len(axes)} axes."
            )
        return order

    def zeros(self, leaf: str) -> np.ndarray:
        return np.zeros(np.shape(self._params[leaf]), self._params[leaf].dtype)

    def inward(self, leaf: str, entry: str, x: Any) -> np.ndarray:
        array, axes = to_numpy(x), self._axes(leaf)
        if not jnp.issubdtype(array.dtype, jnp.inexact):
            raise TypeError(f"{entry} is {array.dtype}. Convert it to floats first.")
        expected = tuple(np.shape(self._params[leaf])[axis] for axis in np.argsort(axes))
        check_shape(f"{entry}, for {leaf},", array.shape, expected, "Check names and transposed.")
        return array.transpose(axes)

    def outward(self, leaf: str, x: Any) -> np.ndarray:
        return np.asarray(x).transpose(np.argsort(self._axes(leaf))).copy()
