"""Carries over the state of the other transformations in a chain."""

import collections
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from optax_ext._frontend.trees import PyTree, Tree, is_variable, placed_like, unwrapped
from optax_ext._step.parts import is_own
from optax_ext.interop._history import Run, check_shape


def is_optax(node: PyTree) -> bool:
    kinds = optax.ScaleByAdamState, optax.ScaleByAmsgradState, optax.ScaleByAdaDeltaState
    return isinstance(node, kinds)


def is_clock(node: PyTree) -> bool:
    """Whether this is a schedule's state, which holds only its position."""
    return isinstance(node, tuple) and getattr(node, "_fields", None) == ("count",)


def map_entries(function: Callable[[str, PyTree], PyTree], state: PyTree) -> PyTree:
    """Calls `function(label, entry)` on each optimizer, schedule and other array of a state.

    Labels leave out positions in chains, which differ between libraries.
    """

    def is_entry(node: PyTree) -> bool:
        return is_own(node) or is_optax(node) or is_clock(node) or is_variable(node)

    def visit(path: jax.tree_util.KeyPath, node: PyTree) -> PyTree:
        label = "".join(str(k) for k in path if not isinstance(k, jax.tree_util.SequenceKey))
        label += type(node).__name__ * (is_clock(node) or is_optax(node))
        return function(label + (str(Tree.of(node[-1]).names) if is_optax(node) else ""), node)

    return jax.tree.map_with_path(visit, state, is_leaf=is_entry)


def entries(state: PyTree) -> dict[str, list[PyTree]]:
    found = collections.defaultdict(list)
    map_entries(lambda label, node: found[label].append(unwrapped(node)), state)
    return found


def _is_optional(label: str, node: PyTree) -> bool:
    return is_own(node) or is_optax(node) or is_clock(node) or ".hyperparams" in label


def carry_over(source: PyTree, target: PyTree, run: Run) -> PyTree:
    """`target`, with what `source` holds beside the run. With no source, schedules move."""
    steps = max((history.steps for history in run.values()), default=0)
    remedy, offered = "Build both chains alike.", entries(source)
    offered |= {label: [x for x in nodes if not is_own(x)] for label, nodes in offered.items()}

    def take(label: str, node: PyTree) -> PyTree:
        if offered[label] and not is_own(node):
            old, (new, structure) = jax.tree.leaves(offered[label].pop(0)), jax.tree.flatten(node)
            for x, like in zip(old, new, strict=True):
                check_shape(f"The entry {label}", jnp.shape(x), jnp.shape(like), remedy)
            return jax.tree.unflatten(structure, map(placed_like, map(jnp.array, old), new))
        if source is not None and not _is_optional(label, node):
            raise ValueError(f"The old state lacks {label}, which the new chain needs. {remedy}")
        return node._replace(count=jnp.int32(steps)) if is_clock(node) else node

    result = map_entries(take, target)
    for label, nodes in offered.items():
        if nodes and not _is_optional(label, nodes[0]):
            raise ValueError(f"The old state has the extra {label}, which would be lost. {remedy}")
    return result
