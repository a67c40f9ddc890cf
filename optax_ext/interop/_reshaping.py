"""Follows parameters that have grown, and keeps a state where it was."""

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._src.inputs.trees import Leaf, Name, PyTree, Tree, is_inexact
from optax_ext.interop._history import MOST_HARMLESS_STEPS
from pallas_kernels.tasks.memory import in_device_memory, is_concrete
from pallas_kernels.tasks.placing import placed_like


def has_grown(old: tuple[int, ...], new: tuple[int, ...]) -> bool:
    return old != new and len(old) == len(new) and all(map(int.__le__, old, new))


def fields_to_seed(state: PyTree) -> tuple[str, ...]:
    """Late in a run, a second moment of zero would make the steps up to six times too long."""
    counts = (x for name, x in Tree.of(state).by_name.items() if name[-1:] == ("count",))
    return ("nu", "nu_max") if any(np.any(x > MOST_HARMLESS_STEPS) for x in counts) else ()


def grown(old: Leaf, fresh: Leaf, *, is_seeded: bool = False) -> Leaf:
    """`fresh` with `old` at its start, if it is larger. Otherwise `old` as it is.

    If it `is_seeded`, the new part takes the largest of the old values.
    """
    if not has_grown(np.shape(old), np.shape(fresh)):
        return old
    whole = np.array(fresh, jax.typeof(old).dtype)
    if is_seeded:
        values = np.asarray(old)
        whole[...] = values[np.isfinite(values)].max(initial=0)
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
