"""Runs bodies as XLA code whose loops come in an order that suits the CPU.

On CPU, XLA gives each result its own loop, and copies an operand that one loop reads and another
overwrites unless their order is certain. It drops optimisation barriers too early to help, so two
other things steer it: data dependencies that are always true, and divisions by one, since XLA
stores a quotient rather than divide twice.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import xla
from pallas_kernels.task import Arrays, Scalars, Task, of_row

FEWEST_TO_ORDER = 2**16
"""Smaller arrays stay in the cache, where a copy costs less than compiling an order does."""


def _true_after(arrays: Iterable[jax.Array]) -> jax.Array:
    """True, which XLA cannot compute before the arrays exist."""
    corners = [x[(0,) * x.ndim] for x in arrays]
    bits = [(x != jnp.zeros_like(x)).astype(jnp.int32) for x in corners]
    return functools.reduce(jnp.bitwise_or, bits) | 2 != 0


def _waiting_for(true: jax.Array, scalars: Scalars) -> Scalars:
    return {name: jnp.where(true, x, jnp.zeros((), x.dtype)) for name, x in scalars.items()}


def _any_operand(task: Task) -> jax.Array:
    return next(iter(task.elements.values()))


@jax.jit
def _run_in_stages(task: Task, scalars: Scalars) -> Arrays:
    def hold(x: jax.Array) -> jax.Array:
        # A divisor that XLA knew to be uniform would become a factor.
        operand = _any_operand(task)
        return x / jnp.where(_true_after([operand]), 1, operand.astype(x.dtype))

    tile = xla.whole_tile(task.shape, task.strides)._replace(hold=hold)
    finished: Arrays = {}
    for stage in task.body.stages:
        results = xla.evaluate(task, scalars, tile)
        finished |= {name: results[name] for name in stage}
        scalars = _waiting_for(_true_after(results[name] for name in stage), scalars)
    return xla.evaluate(task, scalars, tile) | finished


@jax.jit
def _run_in_turn(task: Task, scalars: Scalars, turn: jax.Array) -> tuple[Arrays, jax.Array]:
    results = _run_in_stages(task, _waiting_for(turn, scalars))
    # XLA would compute a corner of the codes all over again, but never a block's reduction.
    return results, _true_after(results[name] for name in task.blocks or results)


@jax.jit
def stored(scalar: jax.Array, unknown: jax.Array) -> jax.Array:
    """The scalar, computed once, not in each loop that reads it. `unknown` must be no constant."""
    return lax.div(scalar, _true_after([unknown]).astype(scalar.dtype))


def _own_scalars(tasks: Sequence[Task], scalars: Scalars) -> Iterator[Scalars]:
    """XLA compiles equal loops once, unless it has fused a different constant row into each.

    So an indexed task, which has a scalar like no other task's, reads its row from memory.
    """
    row, last = jnp.int32(0), 0
    for task in tasks:
        if task.strides is None or not task.size:
            yield of_row(scalars, task.row)
        else:
            row, last = stored(row + (task.row - last), _any_operand(task)), task.row
            yield of_row(scalars, row)


def run(tasks: Sequence[Task], scalars: Scalars) -> list[Arrays]:
    """Large tasks that need temporaries take turns, so that they can share that memory."""
    results, turn = [], jnp.array(True)
    for task, own in zip(tasks, _own_scalars(tasks, scalars), strict=True):
        if isinstance(task.size, int) and task.size < FEWEST_TO_ORDER:
            result = xla.run_one(task.anonymous(), own)
        elif task.body.needs_temporaries:
            result, turn = _run_in_turn(task.anonymous(), own, turn)
        else:
            result = _run_in_stages(task.anonymous(), own)
        results.append(result)
    return results
