"""Carries over the state of the other transformations in a chain."""

import collections
import warnings
from collections.abc import Callable, Collection, Container, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ext._src.inputs.boxes import is_box, unwrapped
from optax_ext._src.inputs.trees import Leaf, Name, PyTree, Tree, float_leaves
from optax_ext._src.state.search import MasterKeeper, WindowState, WrapperState, find
from optax_ext.interop._history import Run, check_shape
from optax_ext.interop._reshaping import fields_to_seed, grown
from optax_ext.states import FuseState, MomentumState, WeightedAccumulateState
from pallas_kernels.tasks.placing import placed_like

_BUILD_ALIKE = "Build both chains alike."

Field = tuple[str, ...]


class Label(NamedTuple):
    """Where an entry lies, without wrappers and positions in chains, which differ by library."""

    groups: tuple[str, ...] = ()
    """Those of `optax.partition`."""
    field: Field = ()
    leaf: str | None = None
    """The parameter's path, in a field that has an entry for each."""
    kind: tuple[object, ...] = ()
    """For an optimizer or a schedule, what tells it from others."""
    is_of_wrapper: bool = False

    def __str__(self) -> str:
        return "".join((*self.groups, *self.field, self.leaf or ""))

    def below(self, path: jax.tree_util.KeyPath, per_leaf: Container[Field] = ()) -> "Label":
        label = self
        for depth, key in enumerate(path):
            if label.field in per_leaf:
                return label._replace(leaf=jax.tree_util.keystr(path[depth:]))
            if depth and str(path[depth - 1]) == ".inner_states":
                label = label._replace(groups=(*label.groups, str(key)))
            elif not isinstance(key, jax.tree_util.SequenceKey) and str(key) not in _WRAPPING:
                label = label._replace(field=(*label.field, str(key)))
        return label


_WRAPPING = (".inner_state", ".inner_states")
_ROOT = Label()
Entries = dict[Label, list[PyTree]]


def is_optax(node: PyTree) -> bool:
    """Whether this is an optimizer's state that holds its moments as plain trees of floats."""
    kinds = optax.ScaleByAdamState, optax.ScaleByAmsgradState, optax.ScaleByAdaDeltaState
    return isinstance(node, (*kinds, optax.contrib.MuonState, MomentumState))


def slots_of(node: PyTree) -> dict[str, PyTree]:
    return {k: tree for k, tree in node._asdict().items() if k not in ("count", "ns_coeffs")}


def moment_names(node: PyTree) -> list[Name]:
    """The leaves for which such a state holds moments."""
    return list(float_leaves(next(iter(slots_of(node).values()))))


def is_clock(node: PyTree) -> bool:
    """Whether this is a schedule's state, which holds only its position."""
    return isinstance(node, tuple) and getattr(node, "_fields", None) == ("count",)


def _fields_per_leaf(state: PyTree, params: PyTree) -> set[Field]:
    """The fields of a state of these parameters that have an entry for each."""
    state, tree = unwrapped(state), Tree.of(unwrapped(params))
    pairs = zip(jax.tree.leaves_with_path(state), tree.owners(state), strict=True)
    owned = ((path, tree.keys[owner]) for (path, _), owner in pairs if owner is not None)
    return {_ROOT.below(path[: -len(key)]).field for path, key in owned if key}


def map_entries(
    function: Callable[[Label, PyTree], PyTree],
    state: PyTree,
    per_leaf: Container[Field] = (),
    start: Label = _ROOT,
) -> PyTree:
    """Calls `function(label, entry)` on each optimizer, schedule and other array of a state."""

    def is_whole(node: PyTree) -> bool:
        is_ours = isinstance(node, MasterKeeper | WrapperState)
        return is_ours or is_optax(node) or is_clock(node)

    def visit(path: jax.tree_util.KeyPath, node: PyTree) -> PyTree:
        label = start.below(path, () if is_whole(node) else per_leaf)
        if isinstance(node, WrapperState | FuseState):
            fields = {"inner_state": map_entries(function, node.inner_state, per_leaf, label)}
            for name in set(node._fields) - {"inner_state", "master", "tags"}:
                inside = label._replace(field=(*label.field, f".{name}"), is_of_wrapper=True)
                fields[name] = map_entries(function, getattr(node, name), per_leaf, inside)
            return node._replace(**fields)
        if is_optax(node):
            label = label._replace(kind=(type(node), *moment_names(node)))
        return function(label._replace(kind=(type(node),)) if is_clock(node) else label, node)

    return jax.tree.map_with_path(visit, state, is_leaf=lambda x: is_whole(x) or is_box(x))


def entries(state: PyTree, per_leaf: Container[Field] = ()) -> Entries:
    found = collections.defaultdict(list)
    map_entries(lambda label, node: found[label].append(unwrapped(node)), state, per_leaf)
    return found


def warn_of_lost(names: Collection[object]) -> None:
    if names:
        warnings.warn(
            f"The state of {len(names)} leaves, such as {min(map(str, names))}, is dropped, since "
            "the new transformation does not train them. To keep it, pass None as their gradients.",
            stacklevel=2,
        )


def _is_optional(label: Label, node: PyTree) -> bool:
    is_injected = any(name.startswith(".hyperparams") for name in label.field)
    return isinstance(node, MasterKeeper) or bool(label.kind) or label.is_of_wrapper or is_injected


def _regroup(offered: Entries, wanted: Entries) -> None:
    """Relabels the entries that have moved into, out of or between groups, where that is clear."""
    moves = collections.defaultdict[Label, tuple[list[Label], list[Label]]](lambda: ([], []))
    for label in offered.keys() ^ wanted.keys():
        moves[label._replace(groups=())][label in wanted].append(label)
    for old, new in moves.values():
        if len(old) == len(new) == 1:
            offered[new[0]] = offered.pop(old[0])


def _check_same_weighting(source: PyTree, target: PyTree) -> None:
    for old, new in zip(find(WindowState, source), find(WindowState, target), strict=False):
        if isinstance(old, WeightedAccumulateState) != isinstance(
            new, WeightedAccumulateState
        ) and unwrapped(old.micro_step):
            raise ValueError(
                "The old state holds an unfinished window, whose sum would change its meaning. "
                "Finish the window before you change weighted=."
            )


def carry_over(
    source: PyTree, target: PyTree, run: Run, params: PyTree = None, *, same_leaves: bool = True
) -> PyTree:
    """`target`, with what `source` holds beside the run. With no source, schedules move."""
    steps = max((x.steps for x in run.values()), default=0)
    _check_same_weighting(source, target)
    per_leaf = _fields_per_leaf(target, params)
    offered = entries(source, per_leaf)
    _regroup(offered, entries(target, per_leaf))
    # The fields that both states have, whatever leaves they hold.
    common = set() if same_leaves else per_leaf & {label.field for label in offered}
    seeded = fields_to_seed(source)
    # fuse keeps the moments of 16-bit weights wider than plain Optax does.
    casts = bool(find(FuseState, (source, target)))

    def copied(label: Label, path: jax.tree_util.KeyPath, x: Leaf, like: Leaf) -> jax.Array:
        where = f"{label}{jax.tree_util.keystr(path)}"
        field = jax.tree_util.keystr(path[:1]) or "".join(label.field[-1:])
        x = x if same_leaves else grown(x, like, is_seeded=field.removeprefix(".") in seeded)
        check_shape(f"The entry {where}", jnp.shape(x), jnp.shape(like), _BUILD_ALIKE)
        dtype = jax.typeof(like).dtype if casts or label.is_of_wrapper else None
        return placed_like(jnp.array(x, dtype), like)

    def take(label: Label, node: PyTree) -> PyTree:
        if offered[label] and not isinstance(node, MasterKeeper):
            old = jax.tree.leaves_with_path(offered[label].pop(0))
            new, structure = jax.tree.flatten(node)
            copies = [copied(label, *entry, like) for entry, like in zip(old, new, strict=True)]
            return jax.tree.unflatten(structure, copies)
        if not (source is None or _is_optional(label, node) or label.field in common):
            raise ValueError(
                f"The old state lacks {label}, which the new chain needs. {_BUILD_ALIKE}"
            )
        if label.is_of_wrapper and label.field[-1] == ".windows":
            return jax.tree.map(lambda count: count + steps, node)
        return node._replace(count=jnp.int32(steps)) if is_clock(node) else node

    result = map_entries(take, target, per_leaf)
    _report_left_over({label: nodes[0] for label, nodes in offered.items() if nodes}, common)
    return result


def _report_left_over(left: Mapping[Label, PyTree], common: Container[Field]) -> None:
    for label, node in left.items():
        if label.is_of_wrapper and label.field[-1] == ".micro_step" and node:
            raise ValueError(
                f"The old state holds {node} gradients of an unfinished window, which would be "
                "lost. Finish the window before you leave accumulate or move it."
            )
    lost = [label for label, node in left.items() if not _is_optional(label, node)]
    if extra := [label for label in lost if label.field not in common]:
        raise ValueError(
            f"The old state has the extra {extra[0]}, which would be lost. {_BUILD_ALIKE}"
        )
    warn_of_lost({label.leaf for label in lost})
