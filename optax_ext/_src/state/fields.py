"""The fields of a state that have an entry for each leaf, such as `mu` or `master`."""

from collections.abc import Iterable, Mapping

import jax

from optax_ext._src.inputs.boxes import fitted, is_box, is_filler
from optax_ext._src.inputs.trees import Leaf, Name, PyTree, Tree
from pallas_kernels.tasks.task import Arrays

CALL_INIT = "Call init on these parameters."


def fresh_field(tree: Tree, entries: Iterable[Leaf]) -> PyTree:
    """An entry of None stands for a leaf that needs none."""
    field, params = tree.build(entries), tree.build(tree.leaves)
    return jax.tree.map(fitted, field, params, is_leaf=lambda x: x is None or is_box(x))


def refilled(field: PyTree, tree: Tree, entries: Iterable[Leaf]) -> PyTree:
    """The field with new entries. It keeps its own boxes, and any filler."""
    if field is None:
        return None
    new = {name: x for name, x in zip(tree.names, entries, strict=True) if x is not None}
    old = Tree.of(field)
    return old.build(map(new.get, old.names, old.leaves))


def by_name(field: PyTree) -> dict[Name, jax.Array]:
    return {k: x for k, x in Tree.of(field).by_name.items() if x is not None and not is_filler(x)}


def by_leaf(tree: Tree, fields: Mapping[str, PyTree]) -> list[Arrays]:
    """For each leaf, what these fields hold for it."""
    entries: list[Arrays] = [{} for _ in tree.leaves]
    for name, field in fields.items():
        leaves = tree.leaves_of(field, f"The state's {name}", CALL_INIT)
        for entry, leaf in zip(entries, leaves, strict=True):
            if leaf is not None and not is_filler(leaf):
                entry[name] = leaf
    return entries
