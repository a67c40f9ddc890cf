"""The numbers that a training loop logs, taken from the work that a step does anyway."""

import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import get_opaque_trace_state

from optax_ext._frontend.checks import Number
from optax_ext._frontend.options import Guards
from optax_ext._frontend.origin import origin_of
from optax_ext._frontend.plan import checked_gradient, placement_of, values_of
from optax_ext._frontend.row_grad import RowGrad
from optax_ext._frontend.trees import PyTree, Tree, is_array, is_inexact
from optax_ext._step.listener import Call
from optax_ext._step.parts import find, is_own, is_rule_state, is_window
from optax_ext._step.rehearsal import Application
from optax_ext._update.guards import reading, sum_of_squares
from pallas_kernels.dispatch import Request

Metrics = dict[str, jax.Array | tuple[jax.Array, ...]]


def _is_at_hand(call: Call) -> bool:
    """Whether the call's values can be used here, rather than only within a `cond` or a `jit`."""
    return call.trace == get_opaque_trace_state()


def gradient_norm(application: Application, calls: Sequence[Call]) -> jax.Array:
    """The unscaled norm. Only gradients whose norm no call took are read."""
    given, norms = Tree.of(application.grads), []
    left = {
        path: x
        for path, x in zip(given.paths, given.leaves, strict=True)
        if is_inexact(values_of(x))
    }
    for call in filter(_is_at_hand, calls):
        read = [move for move in call.moves if is_inexact(values_of(move.grad))]
        is_whole = read and all(left.get(move.path) is move.grad for move in read)
        if call.norm is not None and (is_whole or call.is_window):
            norms.append(call.norm)
            left = {path: left[path] for path in left.keys() - {move.path for move in read}}

    request, readings = calls[0].request if calls else Request(), []
    params = dict(zip(application.params.paths, application.params.leaves, strict=True))
    for path, grad in sorted(left.items()):
        like = params[path] if isinstance(grad, RowGrad) else jnp.asarray(grad)
        grad = checked_gradient(grad, like.shape, like.dtype, path)
        grad = origin_of(grad, request, is_read_twice=True).array
        placement = placement_of(like, application.shardings.get(path), path)
        readings.append(reading(grad, like.shape, placement))
    if readings or not norms:
        scale = Guards().for_call(application.extra).grad_scale
        norms.append(sum_of_squares(readings, request).unscaled_norm(1 if scale is None else scale))
    return functools.reduce(jnp.hypot, norms)


def _injected_rates(state: PyTree, *, ours_are_known: bool) -> Iterator[jax.Array | None]:
    """In the chain's order, each rate of `optax.inject_hyperparams`, and None for one of ours.

    `jax.tree` would sort the groups of `optax.partition`, which run in the order of their dict.
    """
    rate = getattr(state, "hyperparams", {}).get("learning_rate")
    if ours_are_known and (is_own(state) or is_window(state)):
        yield None
    elif is_array(rate) and not (ours_are_known and find(is_own, state)):
        yield rate
    elif isinstance(state, tuple | dict):
        for child in state.values() if isinstance(state, dict) else state:
            yield from _injected_rates(child, ours_are_known=ours_are_known)


def rates_used(old: PyTree, new: PyTree, calls: Sequence[Call]) -> tuple[jax.Array, ...]:
    """The learning rates that can be known, in the order of the calls."""
    leaves = [tuple(move.path for move in call.moves) for call in calls]
    # optax.MultiSteps traces its optimizer once for the shapes alone.
    last_trace = {own: call.trace for own, call in zip(leaves, calls, strict=True)}
    rates, states = list[Number](), find(is_rule_state, old)
    for own, call in zip(leaves, calls, strict=True):
        if call.trace != last_trace[own]:
            continue
        if _is_at_hand(call) or not any(isinstance(x, jax.core.Tracer) for x in call.rates):
            rates += call.rates
        elif call.schedule and len(states) == 1:
            rates.append(call.schedule(states[0].count))
    for position, rate in enumerate(_injected_rates(new, ours_are_known=bool(rates))):
        if rate is not None:
            rates.insert(position, rate)
    return tuple(jnp.asarray(rate, jnp.result_type(rate, "float32")) for rate in rates)


def _any(flags: Sequence[jax.Array]) -> jax.Array:
    return functools.reduce(jnp.logical_or, flags, jnp.array(False))


def has_skipped(old: PyTree, new: PyTree) -> jax.Array:
    """Whether any guard held this step back. States show that through any wrapper."""
    olds, news = (find(lambda x: isinstance(x, optax.ApplyIfFiniteState), x) for x in (old, new))
    flags = [a.total_notfinite != b.total_notfinite for a, b in zip(olds, news, strict=True)]
    for kind in (is_own, is_rule_state):
        flags += [
            a.skipped != b.skipped for a, b in zip(find(kind, old), find(kind, new), strict=True)
        ]
    for a, b in zip(find(is_window, old), find(is_window, new), strict=True):
        flags += [b.spoiled, a.skipped_windows != b.skipped_windows]
    return _any(flags)


def measure(application: Application, new: PyTree, calls: Sequence[Call]) -> Metrics:
    old, metrics = application.state, Metrics()
    metrics["grad_norm"], metrics["skipped"] = (
        gradient_norm(application, calls),
        has_skipped(old, new),
    )
    if rates := rates_used(old, new, calls):
        metrics["learning_rate"] = rates if len(rates) > 1 else rates[0]
    if windows := list(zip(find(is_window, old), find(is_window, new), strict=True)):
        metrics["applied"] = _any(
            [a.windows + a.skipped_windows != b.windows + b.skipped_windows for a, b in windows]
        )
    return metrics
