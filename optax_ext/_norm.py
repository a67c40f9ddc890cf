"""The global norm and the finite check, from one read of the gradients."""

import collections
import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from optax_ext._leaf import Leaf, by_placement
from optax_ext._rows import RowGrad
from optax_ext.formats.floats import widened
from optax_ext.rules.base import root
from pallas_kernels import dispatch
from pallas_kernels.dispatch import Request
from pallas_kernels.sharding import on_shards
from pallas_kernels.task import Arrays, Scalars, Task, Tile, add

_SHRINK = 2.0**-90
"""After this factor, the squares of 2**50 finite float32 values still have a finite sum."""


@dataclasses.dataclass(frozen=True)
class _Squares:
    with_plain: bool

    def __call__(self, values: Arrays, scalars: Scalars, tile: Tile) -> Arrays:
        grad = values["grad"]
        grad = jnp.abs(grad) if grad.dtype.kind == "c" else grad
        grad = grad.astype(widened(grad.dtype))
        shrunk = grad * _SHRINK
        return {"shrunk": shrunk * shrunk} | ({"plain": grad * grad} if self.with_plain else {})


def _sum_of_shards(leaves: Sequence[Leaf], body: _Squares, request: Request) -> Arrays:
    by_axes = collections.defaultdict(list)
    for leaf in leaves:
        grad = leaf.merged_rows()[1] if isinstance(leaf.grad, RowGrad) else leaf.grad
        if leaf.runs_on.is_blind():
            raise ValueError(
                "clip_norm and skip_nonfinite must know which gradients are shards, which pmap "
                "and shard_map(check_vma=False) hide. Use check_vma=True, or pass shardings= to "
                "optax_ext.step (PartitionSpec() if every device holds whole parameters)."
            )
        axes = tuple(sorted(leaf.runs_on.splitting_axes(grad)))
        by_axes[axes].append(Task({"grad": grad}, {}, body))
    return add([lax.psum(dispatch.total(tasks, request), axes) for axes, tasks in by_axes.items()])


def sums_of_squares(leaves: Sequence[Leaf], request: Request, *, with_plain: bool) -> Arrays:
    """The sum "shrunk", which is finite exactly if all gradients are, and if asked "plain"."""
    local = functools.partial(_sum_of_shards, body=_Squares(with_plain), request=request)
    sums = []
    for placement, rows in by_placement(leaves):
        group = [leaves[row] for row in rows]
        specs = [leaf.specs() for leaf in group]
        sums.append(on_shards(local, placement, [group], [specs], PartitionSpec()))
    return add(sums)


def clipping(sums: Arrays, clip_norm: jax.Array, grad_scale: jax.Array | float) -> Scalars:
    """Two factors that together unscale and clip. One alone could underflow."""
    overflowed = ~jnp.isfinite(sums["plain"])
    shrink = jnp.where(overflowed, _SHRINK, 1).astype(clip_norm.dtype)
    norm = root(jnp.where(overflowed, sums["shrunk"], sums["plain"])).astype(clip_norm.dtype)
    within = norm <= clip_norm * shrink * grad_scale
    factor = jnp.where(within, 1 / (shrink * grad_scale), clip_norm / jnp.where(within, 1, norm))
    return {"grad_shrink": shrink, "grad_factor": factor}
