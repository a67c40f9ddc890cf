"""A leaf-by-leaf view of a rule's state, and the check that it was made with these options."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax

from optax_ext._src.engine.scalars import scalar_dtype
from optax_ext._src.formats.storage import BY_LEAF, CODES, Storage, scale_name
from optax_ext._src.formats.weight import MASTER
from optax_ext._src.inputs.trees import Leaf, PyTree, Tree, is_trainable
from optax_ext._src.optimizers.rules.options import Options
from optax_ext._src.state.counts import zero
from optax_ext._src.state.fields import by_leaf, fresh_field, refilled
from optax_ext._src.state.fit import check_meaning, check_type, misfit
from optax_ext._src.state.fresh import as_array, fresh_leaf, fresh_tags
from optax_ext._src.state.search import State
from pallas_kernels.tasks.task import Arrays, Scalars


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


def fresh(options: Options, tree: Tree, storages: Sequence[Storage]) -> Unpacked:
    params = {i: as_array(x) for i, x in enumerate(tree.leaves) if is_trainable(x)}
    dtype = scalar_dtype(param.dtype for param in params.values())

    def clock() -> Clock:
        return Clock(zero(), {name: zero(dtype.name) for name in options.rule.tally_names})

    leaves = [LeafState({}, None)] * len(tree.leaves)
    for i, param in params.items():
        formats = storages[i].formats(options.rule, param.shape, param.dtype, tree.paths[i])
        leaves[i] = LeafState(
            fresh_leaf(formats, param), clock() if options.per_leaf_count else None
        )
    return Unpacked(Clock(zero(), {}) if options.per_leaf_count else clock(), zero(), leaves)


def pack(options: Options, tree: Tree, state: Unpacked, like: State) -> State:
    """The state in the fields and boxes of `like`, in which `...` asks for a fresh field."""

    def field(old: PyTree, entries: Iterable[Leaf]) -> PyTree:
        return fresh_field(tree, entries) if old is ... else refilled(old, tree, entries)

    def stored(old: PyTree, name: str) -> PyTree:
        return field(old, (leaf.stored.get(name) for leaf in state.leaves))

    slots = [slot.name for slot in options.rule.slots]
    fields = {name: stored(getattr(like, name), name) for name in (*slots, MASTER)}
    if like.scales is not None:
        fields["scales"] = {slot: stored(like.scales[slot], scale_name(slot)) for slot in slots}
    tallies = state.clock.tallies
    if options.per_leaf_count:
        clocks = [leaf.clock for leaf in state.leaves]
        fields["leaf_count"] = field(like.leaf_count, (x and x.count for x in clocks))
        tallies = {
            name: field(like.tallies[name], (x and x.tallies[name] for x in clocks))
            for name in options.rule.tally_names
        }
    fields |= {"count": state.clock.count, "skipped": state.skipped, "tallies": tallies or None}
    return like._replace(**fields)


def blank(options: Options, *, has_master: bool, has_scales: bool) -> State:
    """What `pack` takes to make a fresh state."""
    rule = options.rule
    slots = dict.fromkeys((slot.name for slot in rule.slots), ...)
    return rule.state_type(**dict.fromkeys(rule.state_type._fields))._replace(
        **slots,
        master=... if has_master else None,
        scales=slots if has_scales else None,
        leaf_count=... if options.per_leaf_count else None,
        tallies=dict.fromkeys(rule.tally_names, ...),
        tags=fresh_tags(options.tags),
    )


def unpack(options: Options, tree: Tree, state: State) -> Unpacked:
    fields = {slot.name: getattr(state, slot.name) for slot in options.rule.slots}
    fields |= {scale_name(slot): scales for slot, scales in (state.scales or {}).items()}
    stored = by_leaf(tree, fields | {MASTER: state.master})
    tallies = dict(state.tallies or {})
    clocks: Sequence[Clock | None] = [None] * len(stored)
    if options.per_leaf_count:
        entries = by_leaf(tree, tallies | {"leaf_count": state.leaf_count})
        clocks = [Clock(entry.pop("leaf_count"), entry) if entry else None for entry in entries]
        tallies = {}
    return Unpacked(Clock(state.count, tallies), state.skipped, [*map(LeafState, stored, clocks)])


def check_kind(options: Options, state: State) -> None:
    """Checks what does not depend on the parameters."""
    rule = options.rule
    check_type(state, rule.state_type)
    # Where no leaf is trained, a tree-shaped field may be None under any options.
    has_leaves = bool(jax.tree.leaves(getattr(state, rule.slots[0].name)))
    for slot, option in rule.optional_slots.items():
        absent = getattr(state, slot) is None
        if has_leaves and absent == getattr(rule, option):
            misfit(option, f"it has {'no' if absent else 'a'} {slot}")
    check_meaning(state, options.storage, options.tags)
    state_dtype = options.storage.state_dtype
    if state_dtype != BY_LEAF and (state.scales is None) == (state_dtype in CODES):
        misfit(
            "state_dtype",
            "it holds floats" if state.scales is None else "it holds int8 or int4 codes",
        )
    if (state.leaf_count is None) == options.per_leaf_count and has_leaves:
        finding = "it has one count" if options.per_leaf_count else "each leaf has a count"
        misfit("per_leaf_count", finding)
    if set(state.tallies or ()) != set(rule.tally_names):
        misfit("convention", f"it has the running products {sorted(state.tallies or ())}")
