"""From and to Optax's states."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_ext._trees import Tree
from optax_ext.interop._chains import OPTAX_STATES, carry_over, is_clock
from optax_ext.interop._history import (
    History,
    Run,
    check_one_count,
    check_same_entries,
    check_same_meaning,
    float_leaves,
    leaf_names,
)
from optax_ext.interop._own import Fresh, placed_like, read


def _is_optax(node: Any) -> bool:
    return isinstance(node, OPTAX_STATES)


def _slots(state: Any) -> list[str]:
    return [field for field in state._fields if field != "count"]


def _read_optax(state: Any) -> Run:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: _is_optax(node) or is_clock(node))
    if not any(map(_is_optax, nodes)):
        raise ValueError(
            "The Optax state holds no Adam, AMSGrad or Adadelta state. Pass one that does."
        )
    # Adadelta keeps no count of its own.
    position = max((int(node.count) for node in nodes if is_clock(node)), default=0)
    run = {}
    for node in filter(_is_optax, nodes):
        count = int(node.count) if "count" in node._fields else position
        slots = {slot: float_leaves(getattr(node, slot)) for slot in _slots(node)}
        for name in set().union(*slots.values()):
            moments = {slot: leaves[name] for slot, leaves in slots.items() if name in leaves}
            run[name] = History(moments, count, count, like_optax=True)
    return run


def from_optax(state: Any, tx: optax.GradientTransformation, params: Any) -> Any:
    """The state of `tx` that continues an Optax run.

    The state of the other transformations in the chain is carried over too.
    """
    run = _read_optax(state)
    return carry_over(state, Fresh(tx, params).filled(run), run)


def to_optax(
    state: Any,
    tx: optax.GradientTransformation,
    optax_tx: optax.GradientTransformation,
    params: Any,
) -> Any:
    """The state of `optax_tx` that continues the run of `tx`.

    Optax has no master weights, and keeps the moments in the parameters' dtype.
    """
    run, fresh, weights = read(state, tx, params), optax_tx.init(params), float_leaves(params)
    wanted = {name: history for name, history in _read_optax(fresh).items() if name in weights}
    check_same_entries("The run", run, wanted, "Give both optimizers the same leaves.")
    for name, history in run.items():
        remedy = "Use the same algorithm and amsgrad."
        check_same_entries(f"The state of {name}", history.moments, wanted[name].moments, remedy)
        check_same_meaning(name, history, weights[name], like_optax=True)

    def fill_slot(slot: str, tree: Tree) -> Any:
        return tree.build(
            placed_like(jnp.array(run[name].moments[slot], zeros.dtype), zeros)
            if name in run
            else zeros
            for name, zeros in zip(leaf_names(tree), tree.leaves, strict=True)
        )

    def fill(node: Any) -> Any:
        if not _is_optax(node):
            return node
        fields = {slot: fill_slot(slot, Tree.of(getattr(node, slot))) for slot in _slots(node)}
        mine = {name: run[name] for name in float_leaves(node[-1]) if name in run}
        if mine and "count" in node._fields:
            check_one_count(mine, "An exact continuation is impossible: Optax has one count.")
            fields["count"] = jnp.int32(max(history.steps for history in mine.values()))
        return node._replace(**fields)

    return carry_over(state, jax.tree.map(fill, fresh, is_leaf=_is_optax), run)
