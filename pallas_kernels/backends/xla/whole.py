"""Runs a body on whole arrays."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.task import (
    BLOCK,
    ENABLED,
    LAYER,
    Arrays,
    Scalars,
    Task,
    Tile,
    blocks_shape,
    strided_index,
    wrap_int32,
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


def _evaluate(task: Task, scalars: Scalars, tile: Tile) -> Arrays:
    operands = task.operands
    results = task.body(operands, scalars | task.broadcasts, tile)
    if ENABLED not in scalars:
        return results
    enabled = scalars[ENABLED]
    return {
        name: jnp.where(enabled, new, operands[name]) if name in operands else new
        for name, new in results.items()
    }


def evaluate(task: Task, scalars: Scalars) -> Arrays:
    """The task's results, given its own scalars."""
    tile = whole_tile(task.shape, task.strides)
    if not task.stacked:
        return _evaluate(task, scalars, tile)
    layer, operands = scalars[LAYER], task.operands

    def in_layer(x: jax.Array) -> jax.Array:
        return lax.dynamic_index_in_dim(x, layer) if len(x) > 1 else x

    def index() -> jax.Array:
        return tile.index() + layer * wrap_int32(task.strides[0] if task.strides else 0)

    results = _evaluate(jax.tree.map(in_layer, task), scalars, tile._replace(index=index))
    return {
        k: lax.dynamic_update_index_in_dim(operands[k], x, layer, 0) for k, x in results.items()
    }
