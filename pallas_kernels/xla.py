"""Runs a body as plain array operations, which XLA fuses, vectorises and partitions."""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels.task import (
    BLOCK,
    ENABLED,
    Arrays,
    Scalars,
    Task,
    Tile,
    blocks_shape,
    strided_index,
)


def block_max(x: jax.Array) -> jax.Array:
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % BLOCK)])
    return padded.reshape(*blocks_shape(x.shape), BLOCK).max(-1)


def whole_tile(shape: tuple[int, ...], strides: tuple[int, ...] | None = None) -> Tile:
    """The tile that is an entire array."""

    def spread(x: jax.Array) -> jax.Array:
        wide = jnp.broadcast_to(x[..., None], (*x.shape, BLOCK))
        return wide.reshape(*x.shape[:-1], x.shape[-1] * BLOCK)[..., : shape[-1]]

    return Tile(lambda: strided_index(shape, strides or ()), block_max, spread)


def _evaluate(task: Task, scalars: Scalars, *, staged: bool = False) -> Arrays:
    operands, tile = task.operands, whole_tile(task.shape, task.strides)
    if staged:
        tile = tile._replace(hold=jax.lax.optimization_barrier)
    results = task.body(operands, scalars, tile)
    if ENABLED not in scalars:
        return results
    enabled = scalars[ENABLED]
    return {
        name: jnp.where(enabled, new, operands[name]) if name in operands else new
        for name, new in results.items()
    }


def _after(result: jax.Array, scalars: Scalars) -> Scalars:
    """The same scalars, in a form that XLA cannot compute before `result` exists."""
    corner = result[(0,) * result.ndim]
    # XLA cannot tell that this is always true.
    true = (corner != jnp.zeros_like(corner)).astype(jnp.int32) | 2 != 0
    return {name: jnp.where(true, x, jnp.zeros((), x.dtype)) for name, x in scalars.items()}


@functools.partial(jax.jit, static_argnames="staged")
def _run(task: Task, scalars: Scalars, *, staged: bool) -> Arrays:
    finished: Arrays = {}
    for stage in task.body.stages if staged and task.size else ():
        results = _evaluate(task, scalars, staged=True)
        finished |= {name: results[name] for name in stage}
        for name in stage:
            scalars = _after(results[name], scalars)
    return _evaluate(task, scalars, staged=staged) | finished


def run(task: Task, scalars: Scalars, *, staged: bool = False) -> Arrays:
    """Runs one task.

    On CPU, XLA gives each result its own loop, and copies an operand that one loop reads and
    another overwrites unless their order is certain. `staged` makes it certain.
    """
    own = {name: x[task.row] if x.ndim else x for name, x in scalars.items()}
    return _run(task.anonymous(), own, staged=staged)


@jax.jit
def total(task: Task) -> Arrays:
    """The sum of each result over the task's elements."""
    return jax.tree.map(jnp.sum, _evaluate(task, {}))
