"""The state of `fuse`, and the way between its stored arrays and those that `tx` sees."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._frontend.trees import Leaf, PyTree, Tree, is_array, is_inexact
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
    """A 16-bit array as float32, and anything else as it is."""
    is_narrow = is_inexact(x) and jax.typeof(x).dtype.itemsize < 4
    return jnp.asarray(x, widened(x.dtype)) if is_narrow else x


def owner(params: Tree, path: jax.tree_util.KeyPath, x: Leaf) -> int | None:
    """The leaf that an entry of the inner state belongs to, if it has that leaf's shape."""
    position = params.owner(path) if is_array(x) and np.ndim(x) else None
    fits = position is not None and np.shape(params.leaves[position]) == np.shape(x)
    return position if fits else None


def narrowed(params: Tree, inner: PyTree) -> PyTree:
    def narrow(path: jax.tree_util.KeyPath, x: Leaf) -> Leaf:
        is_stored_narrow = owner(params, path, x) is not None and x.dtype == jnp.float32
        return x.astype(jnp.bfloat16) if is_stored_narrow else x

    return jax.tree.map_with_path(narrow, inner)


def restored(params: Tree, stored: PyTree, fresh: PyTree) -> PyTree:
    """Undoes `narrowed`. Only a `fresh` state shows which entries are bfloat16 of their own."""
    dtypes = {name: getattr(x, "dtype", None) for name, x in Tree.of(fresh).by_name.items()}
    tree = Tree.of(stored)
    return tree.build(
        wide(x) if owner(params, path, x) is not None and dtypes.get(name) == jnp.float32 else x
        for path, name, x in zip(tree.keys, tree.names, tree.leaves, strict=True)
    )
