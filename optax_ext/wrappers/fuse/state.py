"""The state of `fuse`, and which of the wrapped transformation's arrays it stores narrow."""

import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ext._frontend.trees import Leaf, Name, PyTree, Tree, is_inexact
from optax_ext._step.masters import FreshEntries
from optax_ext.formats.floats import widened


class FuseState(NamedTuple):
    inner_state: PyTree
    master: PyTree
    steps: jax.Array
    """The steps taken, which seed the noise."""
    skipped: jax.Array
    tags: dict[str, jax.Array] | None


jax.export.register_namedtuple_serialization(FuseState, serialized_name="optax_ext.FuseState")


def wide(x: Leaf) -> Leaf:
    """A narrow float array as float32, and anything else as it is."""
    is_narrow = is_inexact(x) and jax.typeof(x).dtype.itemsize < 4
    return jnp.asarray(x, widened(x.dtype)) if is_narrow else x


def _narrowable(fresh: FreshEntries) -> set[Name]:
    """The float32 entries that are shaped like their parameter."""
    return {k for k, x in fresh.like_parameter.items() if x.ndim and x.dtype == jnp.float32}


def narrowed(tx: optax.GradientTransformation, params: PyTree, inner: PyTree) -> PyTree:
    """A copy of the weights is left as it is, since steps far below its last place add up in it."""
    fresh = FreshEntries(tx, params)
    names = _narrowable(fresh) - fresh.copies.keys()
    tree = Tree.of(inner)
    return tree.build(x.astype(jnp.bfloat16) if k in names else x for k, x in tree.by_name.items())


def restored(tx: optax.GradientTransformation, params: PyTree, inner: PyTree) -> PyTree:
    """Undoes `narrowed`. Only a fresh state shows which entries are bfloat16 of their own."""
    fresh = FreshEntries(tx, params)
    names = _narrowable(fresh)
    tree = Tree.of(inner)
    stored = tree.by_name
    if copies := [k for k in names & fresh.copies.keys() if stored[k].dtype == jnp.bfloat16]:
        warnings.warn(
            f"The state's {min(copies)} copies the weights, but is stored in bfloat16, which "
            "loses small steps. Widen it with optax_ext.interop.convert(state, tx, tx, params).",
            stacklevel=2,
        )
    return tree.build(wide(x) if name in names else x for name, x in stored.items())
