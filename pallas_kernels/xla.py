"""Runs a body as plain array operations, which XLA fuses, vectorises and partitions."""

from collections.abc import Sequence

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
    of_row,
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


def evaluate(task: Task, scalars: Scalars, tile: Tile | None = None) -> Arrays:
    """The task's results, given its own scalars."""
    operands = task.operands
    results = task.body(operands, scalars, tile or whole_tile(task.shape, task.strides))
    if ENABLED not in scalars:
        return results
    enabled = scalars[ENABLED]
    return {
        name: jnp.where(enabled, new, operands[name]) if name in operands else new
        for name, new in results.items()
    }


run_one = jax.jit(evaluate)
"""Equal tasks share one trace."""


def run(tasks: Sequence[Task], scalars: Scalars) -> list[Arrays]:
    return [run_one(task.anonymous(), of_row(scalars, task.row)) for task in tasks]


@jax.jit
def total(task: Task) -> Arrays:
    """The sum of each result over the task's elements."""
    return jax.tree.map(jnp.sum, evaluate(task, {}))
