"""Puts an array on the devices of another one, split as that is."""

from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.tasks.memory import in_memory_of

Leaf = Any


def split_like(x: Leaf, like: Leaf) -> Leaf:
    """On an explicit mesh, `x` with the sharding of `like`."""
    if not isinstance(x, jax.Array) or not isinstance(like, jax.Array) or x.ndim != like.ndim:
        return x
    wanted = jax.typeof(like).sharding
    differs = wanted.mesh.explicit_axes and jax.typeof(x).sharding.spec != wanted.spec
    if not differs:
        return x
    return jax.reshard(x, wanted if isinstance(like, jax.core.Tracer) else like.sharding)


def placed_like(x: Leaf, like: Leaf) -> jax.Array:
    """`x` on the devices of `like`, in its memory, and split as it is."""
    if isinstance(x, jax.core.Tracer) or isinstance(like, jax.core.Tracer):
        return in_memory_of(split_like(jnp.asarray(x), like), like)
    if isinstance(like, jax.Array) and (like.committed or len(like.sharding.device_set) > 1):
        return jax.device_put(x, like.sharding)
    return jnp.asarray(x)
