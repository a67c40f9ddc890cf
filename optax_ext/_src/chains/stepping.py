"""Tells our transformations, within any Optax wrapper, that a step of ours adds their updates.

Such a step needs no tracer to follow an update. If the chain changes the update of a 16-bit weight,
the step asks for a plain one instead. The chain then sees that weight in float32, our
transformations leave its master alone, and the step adds the final update to the master.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax

from optax_ext._src.formats.weight import PARAM, WeightFormat
from optax_ext._src.inputs.trees import Leaf, PyTree, Tree

PlainLeaves = Mapping[str, WeightFormat]
"""By path, the 16-bit weights whose updates are to be plain steps, with their formats."""

_plain = jax.make_user_context(None)
"""It changes what is traced, so it keys the cache of `jit`."""


def stepping(plain: PlainLeaves) -> contextlib.AbstractContextManager[Any]:
    return _plain(frozenset(plain.items()))


def is_stepping() -> bool:
    return _plain.value is not None


def plain_leaves() -> PlainLeaves:
    return dict(_plain.value or ())


def as_stored(params: PyTree) -> PyTree:
    """The parameters, with the 16-bit weights again where the chain sees float32 ones."""
    if params is None or not (plain := plain_leaves()):
        return params

    def stored(path: str, x: Leaf) -> Leaf:
        if path not in plain or getattr(x, "dtype", None) != "float32":
            return x
        return plain[path].write(x, noise=None)[PARAM]

    tree = Tree.of(params)
    return tree.build(map(stored, tree.paths, tree.leaves))
