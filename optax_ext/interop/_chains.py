"""Carries over the state of the other transformations in a chain."""

import collections
import re
import warnings
from collections.abc import Callable, Collection, Mapping

import jax
import jax.numpy as jnp
import optax

from optax_ext._frontend.places import placed_like
from optax_ext._frontend.trees import Leaf, PyTree, Tree, is_variable, unwrapped
from optax_ext._step.parts import find, is_own, is_window
from optax_ext.interop._history import Run, check_shape
from optax_ext.wrappers.accumulate import AccumulateState
from optax_ext.wrappers.fuse import FuseState

_WRAPPER = "(wrapper)"
_OF = " of "
_BUILD_ALIKE = "Build both chains alike."
_NO_PARAMETERS = Tree.of({})

Entries = dict[str, list[PyTree]]


def is_optax(node: PyTree) -> bool:
    kinds = optax.ScaleByAdamState, optax.ScaleByAmsgradState, optax.ScaleByAdaDeltaState
    return isinstance(node, kinds)


def is_clock(node: PyTree) -> bool:
    """Whether this is a schedule's state, which holds only its position."""
    return isinstance(node, tuple) and getattr(node, "_fields", None) == ("count",)


def _label(path: jax.tree_util.KeyPath, params: Tree) -> str:
    """Leaves out wrappers, and positions in chains, which differ between libraries.

    The entry of a parameter ends in its whole path, since there a position tells two leaves apart.
    """
    owner = params.owner(path)
    own = () if owner is None else params.keys[owner]
    keys = (k for k in path[: len(path) - len(own)] if not isinstance(k, jax.tree_util.SequenceKey))
    field = "".join(key for key in map(str, keys) if key != ".inner_state")
    return f"{field}{_OF}{jax.tree_util.keystr(own)}" if own else field


def map_entries(
    function: Callable[[str, PyTree], PyTree],
    state: PyTree,
    params: Tree = _NO_PARAMETERS,
    prefix: str = "",
) -> PyTree:
    """Calls `function(label, entry)` on each optimizer, schedule and other array of a state."""

    def is_whole(node: PyTree) -> bool:
        return any(kind(node) for kind in (is_own, is_window, is_optax, is_clock))

    def visit(path: jax.tree_util.KeyPath, node: PyTree) -> PyTree:
        label = prefix + _label(path, _NO_PARAMETERS if is_whole(node) else params)
        if isinstance(node, AccumulateState | FuseState):
            own = {
                k: x
                for k, x in node._asdict().items()
                if k not in ("inner_state", "master", "tags")
            }
            inner = map_entries(function, node.inner_state, params, label)
            own = map_entries(function, own, params, label + _WRAPPER)
            return node._replace(inner_state=inner, **own)
        label += type(node).__name__ * (is_clock(node) or is_optax(node))
        return function(label + (str(Tree.of(node[-1]).names) if is_optax(node) else ""), node)

    return jax.tree.map_with_path(visit, state, is_leaf=lambda x: is_whole(x) or is_variable(x))


def entries(state: PyTree, params: Tree = _NO_PARAMETERS) -> Entries:
    found = collections.defaultdict(list)
    map_entries(lambda label, node: found[label].append(unwrapped(node)), state, params)
    return found


def warn_of_lost(names: Collection[object]) -> None:
    if names:
        warnings.warn(
            f"The state of {len(names)} leaves, such as {min(map(str, names))}, is dropped, since "
            "the new transformation does not train them. To keep it, pass None as their gradients.",
            stacklevel=2,
        )


def _is_optional(label: str, node: PyTree) -> bool:
    return (
        is_own(node)
        or is_optax(node)
        or is_clock(node)
        or ".hyperparams" in label
        or _WRAPPER in label
    )


def _ungrouped(label: str) -> str:
    """The label without its groups of `optax.partition`."""
    return re.sub(r"\.inner_states\[.*?\]", "", label)


def _regroup(offered: Entries, wanted: Entries) -> None:
    """Relabels the entries that have moved into, out of or between groups, where that is clear."""
    moves = collections.defaultdict[str, tuple[list[str], list[str]]](lambda: ([], []))
    for label in offered.keys() ^ wanted.keys():
        moves[_ungrouped(label)][label in wanted].append(label)
    for old, new in moves.values():
        if len(old) == len(new) == 1:
            offered[new[0]] = offered.pop(old[0])


def _common_fields(offered: Entries, wanted: Entries) -> tuple[str, ...]:
    """The trees of an entry for each parameter that both states have, whatever leaves they hold."""
    fields = {_ungrouped(label).partition(_OF)[0] for label in wanted if _OF in label}
    labels = list(map(_ungrouped, offered))
    return tuple(field for field in fields if any(x.startswith(field) for x in labels))


def carry_over(
    source: PyTree, target: PyTree, run: Run, params: PyTree = None, *, same_leaves: bool = True
) -> PyTree:
    """`target`, with what `source` holds beside the run. With no source, schedules move."""
    steps, tree = max((x.steps for x in run.values()), default=0), Tree.of(unwrapped(params))
    offered, wanted = entries(source, tree), entries(target, tree)
    _regroup(offered, wanted)
    common = () if same_leaves else _common_fields(offered, wanted)
    # fuse keeps the moments of 16-bit weights wider than plain Optax does.
    casts = bool(find(lambda node: isinstance(node, FuseState), (source, target)))

    def copied(label: str, x: Leaf, like: Leaf) -> jax.Array:
        check_shape(f"The entry {label}", jnp.shape(x), jnp.shape(like), _BUILD_ALIKE)
        return placed_like(jnp.array(x, jax.typeof(like).dtype if casts else None), like)

    def take(label: str, node: PyTree) -> PyTree:
        if offered[label] and not is_own(node):
            old, (new, structure) = jax.tree.leaves(offered[label].pop(0)), jax.tree.flatten(node)
            return jax.tree.unflatten(
                structure, [copied(label, *x) for x in zip(old, new, strict=True)]
            )
        is_of_new_leaf = _ungrouped(label).startswith(common)
        if not (source is None or _is_optional(label, node) or is_of_new_leaf):
            raise ValueError(
                f"The old state lacks {label}, which the new chain needs. {_BUILD_ALIKE}"
            )
        if label.endswith(f"{_WRAPPER}['windows']"):
            return jax.tree.map(lambda count: count + steps, node)
        return node._replace(count=jnp.int32(steps)) if is_clock(node) else node

    result = map_entries(take, target, tree)
    _report_left_over({label: nodes[0] for label, nodes in offered.items() if nodes}, common)
    return result


def _report_left_over(left: Mapping[str, PyTree], common: tuple[str, ...]) -> None:
    for label, node in left.items():
        if label.endswith(f"{_WRAPPER}['micro_step']") and node:
            raise ValueError(
                f"The old state holds {node} gradients of an unfinished window, which would be "
                "lost. Finish the window before you leave accumulate or move it."
            )
    lost = [label for label, node in left.items() if not _is_optional(label, node)]
    if extra := [label for label in lost if not _ungrouped(label).startswith(common)]:
        raise ValueError(
            f"The old state has the extra {extra[0]}, which would be lost. {_BUILD_ALIKE}"
        )
    warn_of_lost({label.rpartition(_OF)[2] for label in lost})
