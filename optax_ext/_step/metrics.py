"""The numbers that a training loop logs, taken from the work that a step does anyway."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import optax

from optax_ext._frontend.trees import PyTree, Tree, is_array
from optax_ext._step import norms
from optax_ext._step.application import Application, Outcome
from optax_ext._step.parts import find, is_own, is_rule_state, is_scaler, is_window
from optax_ext._step.rates import rates_used
from optax_ext._step.rehearsal import Rehearsal

Metrics = dict[str, PyTree]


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
    for a, b in _pairs(is_scaler, old, new):
        flags.append(a.overflows != b.overflows)
    return _any(flags)


def _as_tree(params: Tree, by_path: norms.Norms) -> PyTree:
    leaves = zip(params.paths, params.leaves, strict=True)
    return params.build(by_path.get(k, jnp.float32(0)) if is_array(x) else None for k, x in leaves)


def measure(application: Application, rehearsal: Rehearsal, outcome: Outcome) -> Metrics:
    old, new, calls = application.state, outcome.state, outcome.calls
    metrics: Metrics = {
        "grad_norm": norms.gradient_norm(application, rehearsal, calls),
        "skipped": has_skipped(old, new),
    }
    if rates := rates_used(old, new, calls):
        metrics["learning_rate"] = rates if len(rates) > 1 else rates[0]
    if windows := _pairs(is_window, old, new):
        metrics["applied"] = _any(
            [a.windows + a.skipped_windows != b.windows + b.skipped_windows for a, b in windows]
        )
    if application.per_leaf:
        grad_norms = norms.gradient_norms(application, rehearsal, calls)
        metrics["grad_norms"] = _as_tree(application.tree, grad_norms)
        metrics["update_norms"] = _as_tree(
            application.tree, norms.update_norms(application, outcome)
        )
    return metrics
