"""The numbers that a training loop logs, taken from the work that a step does anyway."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import optax

from optax_ext._driver.driver import trained_plans
from optax_ext._driver.guards import sum_of_squares
from optax_ext._driver.listener import Call, listening
from optax_ext._driver.plan import Leaves, plan_leaves
from optax_ext._frontend.options import Guards
from optax_ext._frontend.trees import Mismatch, PyTree
from optax_ext._step.application import Application, Outcome
from optax_ext._step.parts import find, is_own, is_rule_state, is_window
from optax_ext._step.rates import is_at_hand, rates_used
from optax_ext._step.rehearsal import Rehearsal

Metrics = dict[str, PyTree]


def _gradients(application: Application) -> Leaves:
    with listening(application.recorder()):
        try:
            return plan_leaves(application.grads, application.params, template=application.grads)
        except Mismatch:  # tx has taken them, so they are meant to differ from the parameters.
            return plan_leaves(application.grads, None, template=application.grads)


def gradient_norm(
    application: Application, rehearsal: Rehearsal, calls: Sequence[Call]
) -> jax.Array:
    """The unscaled norm of the gradients that `tx` reads. A norm that a call took is reused."""
    leaves = _gradients(application)
    plans = trained_plans(leaves, rehearsal.usage, rehearsal.request, normed=True)
    left = {leaves.tree.paths[plan.position]: plan for plan in plans if plan.grad is not None}
    norms = []
    for call in filter(is_at_hand, calls):
        moves = [move for move in call.moves if move.path in left]
        is_unaltered = all(move.grad is leaves.grads[left[move.path].position] for move in moves)
        if call.norm is not None and moves and (is_unaltered or call.is_window):
            norms.append(call.norm)
            for move in moves:
                del left[move.path]
    if left or not norms:
        scale = Guards().for_call(application.extra).grad_scale
        squares = sum_of_squares(list(left.values()), rehearsal.request)
        norms.append(squares.unscaled_norm(1 if scale is None else scale))
    return functools.reduce(jnp.hypot, norms)


def _any(flags: Sequence[jax.Array]) -> jax.Array:
    return functools.reduce(jnp.logical_or, flags, jnp.array(False))


def _pairs(kind: Callable[[PyTree], bool], old: PyTree, new: PyTree) -> list[tuple[PyTree, PyTree]]:
    return list(zip(find(kind, old), find(kind, new), strict=True))


def has_skipped(old: PyTree, new: PyTree) -> jax.Array:
    """Whether any guard held this step back. States show that through any wrapper."""
    flags = []
    for a, b in _pairs(lambda x: isinstance(x, optax.ApplyIfFiniteState), old, new):
        flags.append(a.total_notfinite != b.total_notfinite)
    for a, b in _pairs(is_own, old, new) + _pairs(is_rule_state, old, new):
        flags.append(a.skipped != b.skipped)
    for a, b in _pairs(is_window, old, new):
        flags += [b.spoiled, a.skipped_windows != b.skipped_windows]
    return _any(flags)


def measure(application: Application, rehearsal: Rehearsal, outcome: Outcome) -> Metrics:
    old, new, calls = application.state, outcome.state, outcome.calls
    metrics: Metrics = {
        "grad_norm": gradient_norm(application, rehearsal, calls),
        "skipped": has_skipped(old, new),
    }
    if rates := rates_used(old, new, calls):
        metrics["learning_rate"] = rates if len(rates) > 1 else rates[0]
    if windows := _pairs(is_window, old, new):
        metrics["applied"] = _any(
            [a.windows + a.skipped_windows != b.windows + b.skipped_windows for a, b in windows]
        )
    return metrics
