"""The norms of a step's gradients and updates. One that the step has taken already is reused."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from optax_ext._driver.body import squared_change
from optax_ext._driver.driver import trained_plans
from optax_ext._driver.guards import sum_of_squares
from optax_ext._driver.listener import Call, Move, listening
from optax_ext._driver.plan import Leaves, Plan, is_trainable, plan_leaves
from optax_ext._frontend.options import Guards
from optax_ext._frontend.trees import Mismatch
from optax_ext._step.application import Application, Outcome
from optax_ext._step.masters import read_masters
from optax_ext._step.parts import find, is_scaler
from optax_ext._step.rates import is_at_hand
from optax_ext._step.rehearsal import Rehearsal
from optax_ext.formats.weight import WeightFormat

Norms = dict[str, jax.Array]
"""By the leaf's path."""


def gradients_of(application: Application) -> Leaves:
    with listening(application.recorder()):
        try:
            return plan_leaves(application.grads, application.params, template=application.grads)
        except Mismatch:  # tx has taken them, so they are meant to differ from the parameters.
            return plan_leaves(application.grads, None, template=application.grads)


def read_gradients(leaves: Leaves, rehearsal: Rehearsal) -> dict[str, Plan]:
    """The plans of the gradients that `tx` reads, by their paths."""
    plans = trained_plans(leaves, rehearsal.usage, rehearsal.request, normed=True)
    return {leaves.tree.paths[plan.position]: plan for plan in plans if plan.grad is not None}


def _unscaled_norm(
    plans: Sequence[Plan], application: Application, rehearsal: Rehearsal
) -> jax.Array:
    scale = Guards().for_call(application.extra).grad_scale
    for scaler in find(is_scaler, application.state):
        scale = scaler.loss_scale
    return sum_of_squares(plans, rehearsal.request).unscaled_norm(1 if scale is None else scale)


def gradient_norm(
    application: Application, rehearsal: Rehearsal, calls: Sequence[Call]
) -> jax.Array:
    """The unscaled norm of the gradients that `tx` reads."""
    leaves = gradients_of(application)
    left = read_gradients(leaves, rehearsal)
    norms = []
    for call in filter(is_at_hand, calls):
        moves = [move for move in call.moves if move.path in left]
        is_unaltered = all(move.grad is leaves.grads[left[move.path].position] for move in moves)
        if call.norm is not None and moves and (is_unaltered or call.is_window):
            norms.append(call.norm)
            for move in moves:
                del left[move.path]
    if left or not norms:
        norms.append(_unscaled_norm(list(left.values()), application, rehearsal))
    return functools.reduce(jnp.hypot, norms)


def _moves(calls: Sequence[Call]) -> list[Move]:
    return [move for call in filter(is_at_hand, calls) for move in call.moves]


def gradient_norms(application: Application, rehearsal: Rehearsal, calls: Sequence[Call]) -> Norms:
    known = {move.path: move.grad_norm for move in _moves(calls) if move.grad_norm is not None}
    plans = read_gradients(gradients_of(application), rehearsal)
    return {
        path: known[path] if path in known else _unscaled_norm([plan], application, rehearsal)
        for path, plan in plans.items()
    }


def update_norms(application: Application, outcome: Outcome) -> Norms:
    """How far each master has moved, or each weight that has none.

    A leaf that one of our jobs writes reports that itself, since XLA would have to copy it.
    """
    tree = application.tree
    known = {id(move.new_param): move.update_norm for move in _moves(outcome.calls)}
    masters_before = read_masters(application.state, application.params)
    masters_after = read_masters(outcome.state, tree.build(outcome.leaves))
    norms = {}
    for position, (old, new) in enumerate(zip(tree.leaves, outcome.leaves, strict=True)):
        name, path = tree.names[position], tree.paths[position]
        if (norm := known.get(id(new))) is not None:
            norms[path] = norm
        elif is_trainable(old) and new is not old:
            format = WeightFormat(jax.typeof(old).dtype)
            before = masters_before.get(name, format.as_stored(jnp.asarray(old), None))
            after = masters_after.get(name, format.as_stored(new, None))
            norms[path] = jnp.sqrt(squared_change(before, after).sum())
    return norms
