"""Carries over the state of the other transformations in a chain."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_ext.interop._history import Run, check_shape
from optax_ext.interop._own import is_own

OPTAX_STATES = (optax.ScaleByAdamState, optax.ScaleByAmsgradState, optax.ScaleByAdaDeltaState)


def is_clock(node: Any) -> bool:
    """Whether this is a schedule's state, which holds only its position."""
    return isinstance(node, tuple) and getattr(node, "_fields", None) == ("count",)


def _is_optimizer(node: Any) -> bool:
    return is_own(node) or isinstance(node, OPTAX_STATES)


def _entries(state: Any) -> tuple[list[tuple[str, Any]], Any]:
    """Each entry, named without its positions in chains, which differ between libraries."""
    pairs, structure = jax.tree.flatten_with_path(
        state, is_leaf=lambda x: _is_optimizer(x) or is_clock(x)
    )
    named = []
    for key, node in pairs:
        name = jax.tree_util.keystr(
            tuple(k for k in key if not isinstance(k, jax.tree_util.SequenceKey))
        )
        named.append((name + type(node).__name__ * is_clock(node), node))
    return named, structure


def carry_over(source: Any, target: Any, run: Run) -> Any:
    """`target`, with what `source` holds beside its optimizers. With no source, schedules move."""
    steps = max((history.steps for history in run.values()), default=0)
    offered = collections.defaultdict(list)
    for name, node in _entries(source)[0]:
        if not _is_optimizer(node):
            offered[name].append(node)

    def is_optional(name: str, node: Any) -> bool:
        return is_clock(node) or ".hyperparams" in name

    def take(name: str, node: Any) -> Any:
        if _is_optimizer(node):
            return node
        if offered[name]:
            old = offered[name].pop(0)
            if not is_clock(node):
                check_shape(
                    f"The entry {name}", jnp.shape(old), jnp.shape(node), "Build both chains alike."
                )
            return jax.tree.map(jnp.array, old)
        if source is not None and not is_optional(name, node):
            raise ValueError(
                f"The old state lacks {name}, which the new chain needs. Build both chains alike."
            )
        return node._replace(count=jnp.int32(steps)) if is_clock(node) else node

    entries, structure = _entries(target)
    result = structure.unflatten([take(name, node) for name, node in entries])
    for name, nodes in offered.items():
        if nodes and not is_optional(name, nodes[0]):
            raise ValueError(
                f"The old state has the extra {name}, which would be lost. Build both chains alike."
            )
    return result
