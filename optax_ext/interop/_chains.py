"""Carries over the state of the other transformations in a chain."""

import collections
import warnings
from collections.abc import Callable, Collection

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


def is_optax(node: PyTree) -> bool:
    kinds = optax.ScaleByAdamState, optax.ScaleByAmsgradState, optax.ScaleByAdaDeltaState
    return isinstance(node, kinds)


def is_clock(node: PyTree) -> bool:
    """Whether this is a schedule's state, which holds only its position."""
    return isinstance(node, tuple) and getattr(node, "_fields", None) == ("count",)


def map_entries(
    function: Callable[[str, PyTree], PyTree], state: PyTree, prefix: str = ""
) -> PyTree:
    """Calls `function(label, entry)` on each optimizer, schedule and other array of a state.

    Labels leave out positions in chains, which differ between libraries, and wrappers.
    """

    def is_entry(node: PyTree) -> bool:
        return any(kind(node) for kind in (is_own, is_window, is_optax, is_clock, is_variable))

    def visit(path: jax.tree_util.KeyPath, node: PyTree) -> PyTree:
        keys = (str(k) for k in path if not isinstance(k, jax.tree_util.SequenceKey))
        label = prefix + "".join(key for key in keys if key != ".inner_state")
        if isinstance(node, AccumulateState | FuseState):
            own = {
                k: x
                for k, x in node._asdict().items()
                if k not in ("inner_state", "master", "tags")
            }
            inner = map_entries(function, node.inner_state, label)
            return node._replace(inner_state=inner, **map_entries(function, own, label + _WRAPPER))
        label += type(node).__name__ * (is_clock(node) or is_optax(node))
        return function(label + (str(Tree.of(node[-1]).names) if is_optax(node) else ""), node)

    return jax.tree.map_with_path(visit, state, is_leaf=is_entry)


def entries(state: PyTree) -> dict[str, list[PyTree]]:
    found = collections.defaultdict(list)
    map_entries(lambda label, node: found[label].append(unwrapped(node)), state)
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


def _field(label: str, params: PyTree) -> str | None:
    """For an entry of a tree that is shaped like the parameters, the label of that tree."""
    keys = (key for key in Tree.of(unwrapped(params)).keys if key)
    ends = (
        "".join(str(k) for k in key if not isinstance(k, jax.tree_util.SequenceKey)) for key in keys
    )
    return min(
        (label.removesuffix(end) for end in ends if label.endswith(end)), key=len, default=None
    )


def carry_over(source: PyTree, target: PyTree, run: Run, changed: PyTree = None) -> PyTree:
    """`target`, with what `source` holds beside the run. With no source, schedules move.

    `changed` are the parameters, if the two states may hold different ones of them.
    """
    steps = max((history.steps for history in run.values()), default=0)
    offered, wanted, lost = entries(source), entries(target), []
    if f"{_WRAPPER}['micro_step']" not in "".join(wanted):
        _check_between_windows(source)
    # fuse keeps the moments of 16-bit weights wider than plain Optax does.
    casts = bool(find(lambda node: isinstance(node, FuseState), (source, target)))
    remedy, known = "Build both chains alike.", list(offered)

    def is_of_another_leaf(label: str, others: Collection[str]) -> bool:
        field = _field(label, changed)
        return field is not None and any(other.startswith(field) for other in others)

    def copied(label: str, x: Leaf, like: Leaf) -> jax.Array:
        check_shape(f"The entry {label}", jnp.shape(x), jnp.shape(like), remedy)
        return placed_like(jnp.array(x, jax.typeof(like).dtype if casts else None), like)

    def take(label: str, node: PyTree) -> PyTree:
        if offered[label] and not is_own(node):
            old, (new, structure) = jax.tree.leaves(offered[label].pop(0)), jax.tree.flatten(node)
            return jax.tree.unflatten(
                structure, [copied(label, *x) for x in zip(old, new, strict=True)]
            )
        if not (source is None or _is_optional(label, node) or is_of_another_leaf(label, known)):
            raise ValueError(f"The old state lacks {label}, which the new chain needs. {remedy}")
        if label.endswith(f"{_WRAPPER}['windows']"):
            return jax.tree.map(lambda count: count + steps, node)
        return node._replace(count=jnp.int32(steps)) if is_clock(node) else node

    result = map_entries(take, target)
    for label, nodes in offered.items():
        if nodes and not _is_optional(label, nodes[0]):
            if not is_of_another_leaf(label, wanted):
                raise ValueError(
                    f"The old state has the extra {label}, which would be lost. {remedy}"
                )
            lost.append(label)
    warn_of_lost(lost)
    return result


def _check_between_windows(state: PyTree) -> None:
    for window in find(is_window, unwrapped(state)):
        if window.micro_step:
            raise ValueError(
                f"The old state holds {window.micro_step} gradients of an unfinished window, which "
                "would be lost. Finish the window before you leave accumulate."
            )
