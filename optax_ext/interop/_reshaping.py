"""Follows parameters that have grown, and keeps a state where it was."""

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._frontend.trees import Leaf, Name, PyTree, Tree, is_inexact
from pallas_kernels.places import in_device_memory, is_concrete, placed_like


def has_grown(old: tuple[int, ...], new: tuple[int, ...]) -> bool:
    return old != new and len(old) == len(new) and all(map(int.__le__, old, new))


def grown(old: Leaf, fresh: Leaf) -> Leaf:
    """`fresh` with `old` at its start, if it is larger. Otherwise `old` as it is."""
    if not has_grown(np.shape(old), np.shape(fresh)):
        return old
    whole = np.array(fresh, jax.typeof(old).dtype)
    whole[tuple(map(slice, np.shape(old)))] = old
    return placed_like(whole, in_device_memory(fresh))


def cropped(x: Leaf, shape: tuple[int, ...]) -> Leaf:
    if not has_grown(shape, np.shape(x)):
        return x
    return jnp.asarray(np.asarray(x)[tuple(map(slice, shape))])


def where_the_state_is(params: PyTree, state: PyTree) -> PyTree:
    """The parameters, each moved to where its state lies, so that a fresh state is made there."""
    tree = Tree.of(params)
    homes = tree.with_state_where(lambda x: is_concrete(x) and x.committed, state)
    pairs = zip(tree.leaves, homes, strict=True)
    return tree.build(
        placed_like(x, home) if is_inexact(x) and home is not x else x for x, home in pairs
    )


def placed_as_before(new: PyTree, old: PyTree) -> PyTree:
    """Puts each array where its namesake of the same shape lay."""
    homes = Tree.of(old).by_name

    def place(name: Name, x: Leaf) -> Leaf:
        home = homes.get(name)
        is_alike = (
            is_concrete(x) and is_concrete(home) and np.shape(x) == getattr(home, "shape", None)
        )
        return placed_like(x, home) if is_alike else x

    tree = Tree.of(new)
    return tree.build(map(place, tree.names, tree.leaves))
