"""Runs a body as plain array operations, which XLA fuses, vectorises and partitions."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from pallas_kernels.backends.xla import ordering
from pallas_kernels.backends.xla.whole import evaluate
from pallas_kernels.tasks.task import Arrays, Scalars, Task, add, of_task
from pallas_kernels.tracing.target import Target

_evaluate = jax.jit(evaluate, static_argnames="platform")  # Equal tasks share one trace.


@jax.jit
def _add_up(task: Task) -> Arrays:
    return jax.tree.map(jnp.sum, evaluate(task, {}))


def why_not_on_target(target: Target) -> None:
    """XLA runs everywhere."""


def why_not_for_task(task: Task, scalars: Scalars, target: Target) -> None:
    """XLA takes every task."""


def why_xla_is_faster(task: Task, target: Target) -> None:
    """XLA is what the kernels are measured against."""


def after(target: Target, scalar: jax.Array, arrays: Sequence[jax.Array]) -> jax.Array:
    """The scalar, which on one CPU is not known before the arrays are. Elsewhere, use a barrier."""
    whole = [x for x in arrays if x.size]
    if target.platform != "cpu" or target.partitioned or not whole:
        return scalar
    return jnp.where(ordering.true_after(whole), scalar, jnp.zeros_like(scalar))


def run(tasks: Sequence[Task], scalars: Scalars, target: Target) -> list[Arrays]:
    def run_one(task: Task, own: Scalars) -> Arrays:
        is_large = isinstance(task.size, int) and task.size >= ordering.FEWEST_TO_ORDER
        if target.platform == "cpu" and is_large and not task.stacked:
            return ordering.evaluate_in_order(task, own, partitioned=target.partitioned)
        return _evaluate(task, own, platform=target.platform)

    return [run_one(task.anonymous(), of_task(scalars, task.number)) for task in tasks]


def sums(tasks: Sequence[Task], target: Target) -> list[Arrays]:
    terms = [_add_up(task) for task in tasks]
    if target.platform == "cpu":  # Or each leaf's loop would add up all leaves' terms again.
        return [jax.tree.map(ordering.computed_once, add(terms))]
    return terms
