"""A leaf-by-leaf view of the state, and the checks that a state fits an optimizer."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, NoReturn

import jax
import numpy as np

from optax_ext._frontend.options import Options
from optax_ext._frontend.trees import PyTree, Tree, is_array, is_variable
from optax_ext.formats.storage import Storage, scale_name
from optax_ext.formats.weight import MASTER
from optax_ext.rules.base import State
from pallas_kernels.task import Arrays, Scalars


class Clock(NamedTuple):
    """How far a leaf, or all leaves together, have come."""

    count: jax.Array  # type: ignore[assignment]
    tallies: Scalars


class LeafState(NamedTuple):
    stored: Arrays
    """The slots, their scales and the master. Empty for a leaf that is not trained."""
    clock: Clock | None
    """The leaf's own, under `per_leaf_count`."""


class Unpacked(NamedTuple):
    clock: Clock
    skipped: jax.Array
    leaves: list[LeafState]


def tag_names(tags: Mapping[str, str]) -> list[str]:
    return sorted(f"{option}_is_{value}" for option, value in tags.items())


def _with_fitting_axes(field: PyTree) -> PyTree:
    """NNX shards state by its parameter's axis names, which arrays of other shapes must shed."""

    def fit(variable: PyTree) -> None:
        metadata, array = variable.get_metadata(), variable.get_value()
        mesh = metadata.get("mesh") or jax.sharding.get_abstract_mesh()
        for key in ("out_sharding", "optimizer_sharding"):
            if array is not None and isinstance(names := metadata.get(key), tuple | jax.P):
                fitting = (
                    name if name in mesh.shape and size % mesh.shape[name] == 0 else None
                    for name, size in zip(names[array.ndim - 1 :], array.shape[-1:], strict=False)
                )
                variable.set_metadata(key, (*names[: max(array.ndim - 1, 0)], *fitting))

    for node in filter(is_variable, jax.tree.leaves(field, is_leaf=is_variable)):
        fit(node)
    return field


def pack(options: Options, tree: Tree, state: Unpacked, tags: PyTree, *, has_master: bool) -> State:
    def stored(name: str) -> PyTree:
        return tree.build(leaf.stored.get(name) for leaf in state.leaves)

    def own(read: Callable[[Clock], jax.Array]) -> PyTree:
        return _with_fitting_axes(tree.build(x.clock and read(x.clock) for x in state.leaves))

    rule, tallies = options.rule, state.clock.tallies
    slots = [slot.name for slot in rule.slots]
    fields = dict.fromkeys(rule.state_type._fields) | {slot: stored(slot) for slot in slots}
    fields |= {"count": state.clock.count, "skipped": state.skipped, "tags": tags}
    if has_master:
        fields[MASTER] = stored(MASTER)
    if options.storage.state_dtype == "int8":
        fields["scales"] = {slot: _with_fitting_axes(stored(scale_name(slot))) for slot in slots}
    if options.per_leaf_count:
        fields["leaf_count"] = own(lambda clock: clock.count)
        tallies = {k: own(lambda clock, k=k: clock.tallies[k]) for k in rule.tally_names}  # type: ignore[misc]
    return rule.state_type(**fields | {"tallies": tallies or None})


def by_leaf(tree: Tree, fields: Mapping[str, PyTree]) -> list[Arrays]:
    """For each leaf, what these parameter-shaped fields of a state hold for it."""
    entries: list[Arrays] = [{} for _ in tree.leaves]
    for name, field in fields.items():
        leaves = tree.leaves_of(field, f"The state's {name}", "Call init on these parameters.")
        for entry, leaf in zip(entries, leaves, strict=True):
            if leaf is not None:
                entry[name] = leaf
    return entries


def unpack(options: Options, tree: Tree, state: State) -> Unpacked:
    fields = {slot.name: getattr(state, slot.name) for slot in options.rule.slots}
    fields |= {scale_name(slot): scales for slot, scales in (state.scales or {}).items()}
    stored, tallies = by_leaf(tree, fields | {MASTER: state.master}), dict(state.tallies or {})
    clocks: Sequence[Clock | None] = [None] * len(stored)
    if options.per_leaf_count:
        entries, tallies = by_leaf(tree, tallies | {"leaf_count": state.leaf_count}), {}
        clocks = [Clock(own.pop("leaf_count"), own) if own else None for own in entries]
    return Unpacked(Clock(state.count, tallies), state.skipped, [*map(LeafState, stored, clocks)])


def misfit(option: str, finding: str) -> NoReturn:
    raise ValueError(
        f"The state does not fit this optimizer's {option}: {finding}. Use the options and "
        "parameters that the state was made with, or convert it with optax_ext.interop.convert."
    )


def check_type(state: PyTree, expected: type) -> None:
    if not isinstance(state, expected):
        raise TypeError(
            f"The state is a {type(state).__name__}, but this optimizer's is {expected.__name__}. "
            "Pass what its init returned, restore a checkpoint into that structure, or convert "
            "the state with optax_ext.interop.from_optax or optax_ext.interop.convert."
        )


def check_meaning(state: State, storage: Storage, tags: Mapping[str, str]) -> None:
    if storage.master_weights is None and jax.tree.leaves(state.master):
        misfit("master_weights", "it has masters")
    for tag in sorted(set(state.tags or ()) ^ set(tag_names(tags))):
        option, value = tag.split("_is_")
        misfit(option, f'it was{" not" * (tag in tag_names(tags))} made with {option}="{value}"')


def check_kind(options: Options, state: State) -> None:
    """Checks what does not depend on the parameters."""
    rule, is_own = options.rule, options.per_leaf_count
    check_type(state, rule.state_type)
    # Where no leaf is trained, a tree-shaped field may be None under any options.
    has_leaves = bool(jax.tree.leaves(getattr(state, rule.slots[0].name)))
    for slot, option in rule.optional_slots.items():
        absent = getattr(state, slot) is None
        if has_leaves and absent == getattr(rule, option):
            misfit(option, f"it has {'no' if absent else 'a'} {slot}")
    if (state.scales is None) == (options.storage.state_dtype == "int8"):
        misfit("state_dtype", "it holds floats" if state.scales is None else "it holds int8 codes")
    if (state.leaf_count is None) == is_own and has_leaves:
        misfit("per_leaf_count", "it has one count" if is_own else "each leaf has a count")
    check_meaning(state, options.storage, options.tags)
    if set(state.tallies or ()) != set(rule.tally_names):
        misfit("convention", f"it has the running products {sorted(state.tallies or ())}")


def check_leaf(
    storage: Storage,
    layout: Mapping[str, tuple[tuple[int, ...], np.dtype]],
    stored: Arrays,
    path: str,
) -> None:
    for name in sorted(layout.keys() | stored.keys()):
        found = jax.typeof(stored[name]).dtype if is_array(stored.get(name)) else None
        shape, dtype = layout.get(name, (None, None))
        if found is None or dtype is None or found != dtype:
            own = "state_dtype" + f" or {name}_dtype" * (name in dict(storage.slot_dtypes))
            option = "master_weights" if name == MASTER else own
            misfit(option, f"the {name} of {path} is {found}, not {dtype}")
        if np.shape(stored[name]) != shape:
            raise ValueError(
                f"The state's {name} of {path} has shape {np.shape(stored[name])}, not {shape}. "
                "Call init on these parameters."
            )
