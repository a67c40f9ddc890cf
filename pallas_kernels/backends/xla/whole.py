"""Runs a body on whole arrays."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.tasks.barriers import fenced
from pallas_kernels.tasks.task import (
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
from pallas_kernels.tracing.graph import Graph, no_call


def block_max(x: jax.Array) -> jax.Array:
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % BLOCK)])
    return padded.reshape(*blocks_shape(x.shape), BLOCK).max(-1)


def whole_tile(shape: tuple[int, ...], strides: tuple[int, ...] | None = None) -> Tile:
    """The tile that is an entire array."""

    def spread(x: jax.Array) -> jax.Array:
        wide = jnp.broadcast_to(x[..., None], (*x.shape, BLOCK))
        return wide.reshape(*x.shape[:-1], x.shape[-1] * BLOCK)[..., : shape[-1]]

    return Tile(lambda: strided_index(shape, strides or ()), block_max, spread)


def _body(task: Task, scalars: Scalars, tile: Tile, operands: Arrays) -> Arrays:
    results = task.body(operands, scalars | task.broadcasts, tile)
    if ENABLED not in scalars:
        return results
    enabled = scalars[ENABLED]
    return {
        name: jnp.where(enabled, new, operands[name]) if name in operands else new
        for name, new in results.items()
    }


def _in_passes(task: Task, scalars: Scalars, tile: Tile) -> Arrays:
    """Takes the blocks' maxima in passes of their own, each from the operands as they are stored.

    A block's maximum and its codes read the same values, which XLA would store in float32 for the
    whole leaf rather than compute twice. Behind a barrier, it cannot tell that they are the same.
    """
    body = functools.partial(_body, task, scalars, tile._replace(block_max=jax.jit(block_max)))
    graph = Graph(body, task.operands, opens=no_call)
    known = {node: node.value for node in graph.inputs[0].values()}
    waiting = [
        x.outputs[0] for x in graph.operations if x.equation.params.get("name") == "block_max"
    ]
    while waiting:
        ready = [x for x in waiting if graph.read_by(x.inputs).isdisjoint(waiting)]
        waiting = [x for x in waiting if x not in ready]
        known.update(zip(ready, graph.evaluate(ready, known), strict=True))
        known = dict(zip(known, fenced(list(known.values())), strict=True))
    return graph.evaluate(graph.outputs, known)


def evaluate(task: Task, scalars: Scalars, *, platform: str | None = None) -> Arrays:
    """The task's results, given its own scalars. With no platform, XLA is not steered."""
    tile = whole_tile(task.shape, task.strides)

    def results_of(task: Task, tile: Tile) -> Arrays:
        if task.blocks and platform not in (None, "cpu"):
            return _in_passes(task, scalars, tile)
        return _body(task, scalars, tile, task.operands)

    if not task.stacked:
        return results_of(task, tile)
    layer = scalars[LAYER]

    def in_layer(x: jax.Array) -> jax.Array:
        return lax.dynamic_index_in_dim(x, layer) if len(x) > 1 else x

    def index() -> jax.Array:
        return tile.index() + layer * wrap_int32(task.strides[0] if task.strides else 0)

    def compute() -> Arrays:
        return results_of(jax.tree.map(in_layer, task), tile._replace(index=index))

    stacks, names = task.operands, jax.eval_shape(compute).keys()
    if names.isdisjoint(stacks):  # It only reads its layer.
        return compute()
    if platform == "cpu":
        # It is always true. XLA fuses nothing across it, or else it would copy the whole stacks.
        old = {name: stacks[name] for name in names}
        results = lax.cond(layer >= 0, compute, lambda: jax.tree.map(in_layer, old))
    else:
        results = compute()
    return {k: lax.dynamic_update_index_in_dim(stacks[k], x, layer, 0) for k, x in results.items()}
