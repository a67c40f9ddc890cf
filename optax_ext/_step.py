"""`step`: update and apply in one pass over memory."""

import functools
from collections.abc import Container
from typing import Any

import jax
import numpy as np
import optax

from optax_ext._listener import Listener, Move, listening
from optax_ext._transformation import Optimizer
from optax_ext._trees import GRADIENT_REMEDY, Tree


class Collector(Listener):
    """Asks some calls of our transformations, by their turn, for new parameters, and keeps them."""

    def __init__(self, shardings: dict[str, Any], turns: Container[int] | None = None) -> None:
        self._shardings, self._turns = shardings, turns
        self.calls: list[tuple[Optimizer, list[Move]]] = []

    def wants_params(self) -> bool:
        return self._turns is None or len(self.calls) in self._turns

    def sharding(self, path: str) -> Any:
        return self._shardings.get(path)

    def updated(self, optimizer: Optimizer, moves: list[Move]) -> None:
        self.calls.append((optimizer, moves))


def shardings_by_path(tree: Tree, shardings: Any) -> dict[str, Any]:
    values = tree.spread(shardings, "shardings", "Pass a prefix of the parameters' tree.")
    return dict(zip(tree.paths, values, strict=True))


def _update(
    tx: Any, collector: Collector, grads: Any, state: Any, tree: Tree, extra: Any
) -> tuple[list[Any], Any]:
    with listening(collector):
        params = tree.build(tree.leaves)
        updates, state = optax.with_extra_args_support(tx).update(grads, state, params, **extra)
    return tree.leaves_of(updates, "The gradient tree", GRADIENT_REMEDY), state


def rehearse(
    tx: Any, grads: Any, state: Any, tree: Tree, shardings: dict[str, Any], extra: Any
) -> tuple[Collector, set[int]]:
    """Runs the update, to find the calls whose updates come out of `tx` untouched.

    Only those may write parameters: for any other, that would add a pass over memory.
    """
    collector = Collector(shardings)
    updates, _ = _update(tx, collector, grads, state, tree, extra)
    final = {(id(p), id(u)) for p, u in zip(tree.leaves, updates, strict=True)}
    return collector, {
        turn
        for turn, (_, moves) in enumerate(collector.calls)
        if all((id(move.param), id(move.update)) in final for move in moves)
    }


def _step(
    tx: Any, grads: Any, state: Any, params: Any, shardings: Any, extra: Any
) -> tuple[Any, Any]:
    tree = Tree.of(params)
    by_path, turns = shardings_by_path(tree, shardings), set[int]()
    jax.eval_shape(lambda: turns.update(rehearse(tx, grads, state, tree, by_path, extra)[1]))
    collector = Collector(by_path, turns)
    updates, state = _update(tx, collector, grads, state, tree, extra)
    written = {
        (id(move.param), id(move.update)): move.new_param
        for _, moves in collector.calls
        for move in moves
    }

    def apply(param: Any, update: Any) -> Any:
        new = written.get((id(param), id(update)))
        if new is not None:
            return new
        return param if update is None else optax.apply_updates(param, update)

    return tree.build(map(apply, tree.leaves, updates)), state


def _is_operand(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return bool(leaf.dtype != jax.dtypes.float0)
    return isinstance(leaf, jax.Array | jax.Ref | np.generic | int | float | complex)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _compiled_step(tx: Any, structure: Any, constants: tuple[Any, ...], operands: list[Any]) -> Any:
    leaves = [c if x is None else x for c, x in zip(constants, operands, strict=True)]
    return jax.tree.map(
        lambda x: x if _is_operand(x) else None, _step(tx, *structure.unflatten(leaves))
    )


def _own_sharding(param: Any) -> Any:
    sharding = getattr(param, "sharding", None)
    return sharding if isinstance(sharding, jax.sharding.NamedSharding) else None


def step(
    tx: optax.GradientTransformation,
    grads: Any,
    state: Any,
    params: Any,
    *,
    shardings: Any = None,
    **extra: Any,
) -> tuple[Any, Any]:
    """`tx.update` and then `optax.apply_updates`, in one pass over memory where that is possible.

    It is possible for a leaf whose last transformation in `tx` is one of this library's. Call it
    under `jax.jit` and donate `params` and `state`, so that they are updated in place.

    Args:
        tx: Any Optax transformation.
        grads: The gradients. A leaf may be None, to leave it alone, or a `RowGrad`.
        state: The state of `tx`.
        params: The parameters.
        shardings: How the parameters are split, where their types do not show it, as on an
            automatic mesh: a tree prefix of `NamedSharding`s or `PartitionSpec`s.
        **extra: Passed on to `tx.update`, such as `grad_scale` and `skip_update`.

    Returns:
        The new parameters and the new state.
    """
    leaves, _ = jax.tree.flatten((grads, state, params, extra))
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        return _step(tx, grads, state, params, shardings, extra)

    if shardings is None:
        shardings = jax.tree.map(_own_sharding, params)
    leaves, structure = jax.tree.flatten((grads, state, params, shardings, extra))
    operands = [leaf if _is_operand(leaf) else None for leaf in leaves]
    # A float0 gradient, the one array that is no operand, means the same as None.
    constants = tuple(None if _is_operand(x) or isinstance(x, np.ndarray) else x for x in leaves)
    new_params, state = _compiled_step(tx, structure, constants, operands)
    return jax.tree.map(lambda old, new: old if new is None else new, params, new_params), state
