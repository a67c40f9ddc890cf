"""Runs a body on whole arrays."""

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


def evaluate(task: Task, scalars: Scalars) -> Arrays:
    """The task's results, given its own scalars."""
    operands = task.operands
    results = task.body(operands, scalars, whole_tile(task.shape, task.strides))
    if ENABLED not in scalars:
        return results
    enabled = scalars[ENABLED]
    return {
        name: jnp.where(enabled, new, operands[name]) if name in operands else new
        for name, new in results.items()
    }
