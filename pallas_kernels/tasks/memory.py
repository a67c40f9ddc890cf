"""Moves arrays between host memory and the device, and finds where a fetched one is stored."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from pallas_kernels.tracing.tracers import producer

Leaf = Any
PyTree = Any


def is_concrete(x: Leaf) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)


def is_on_host(x: Leaf) -> bool:
    """For an array or its type."""
    kind = jax.typeof(x) if isinstance(x, jax.Array | jax.ShapeDtypeStruct) else x
    return getattr(kind, "memory_space", None) == jax.memory.Space.Host


def any_on_host(tree: PyTree) -> bool:
    return any(map(is_on_host, jax.tree.leaves(tree)))


def mapped(function: Callable[[Leaf], Leaf], tree: PyTree) -> PyTree:
    """`jax.tree.map`, which returns the very same tree if no leaf changes."""
    leaves, structure = jax.tree.flatten(tree)
    results = list(map(function, leaves))
    return (
        tree if all(map(operator.is_, results, leaves)) else jax.tree.unflatten(structure, results)
    )


@jax.named_scope("optax_ext_fetch")
def _to_device(x: jax.Array) -> jax.Array:
    return jax.device_put(x, jax.memory.Space.Device)


def fetched(x: Leaf) -> Leaf:
    if not isinstance(x, jax.Array) or not is_on_host(x):
        return x
    # Under jit, since on CPU an eager transfer refuses the host arrays that a program returns.
    return jax.jit(_to_device)(x) if is_concrete(x) else _to_device(x)


def in_device_memory(tree: PyTree) -> PyTree:
    return mapped(fetched, tree)


def before_fetch(x: Leaf) -> Leaf:
    """The array in host memory that a caller has fetched `x` from, or else `x` itself."""
    operation = producer(x) if isinstance(x, jax.core.Tracer) else None
    if operation and operation.name == "device_put":
        source = operation.input(operation.position)
        return source if is_on_host(source) else x
    return x


def on_host_like(sharding: jax.sharding.Sharding) -> jax.sharding.Sharding:
    """A named one, from which JAX can tell that a restored or abstract array is on the host."""
    if len(sharding.device_set) == 1 and not isinstance(sharding, jax.NamedSharding):
        (device,) = sharding.device_set
        sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(device), ()), jax.P())
    return sharding.with_memory_kind("pinned_host")


def in_memory_of(x: Leaf, like: Leaf) -> Leaf:
    if not isinstance(x, jax.Array) or not is_on_host(like):
        return fetched(x)
    if is_concrete(x):
        return jax.device_put(x, on_host_like(x.sharding))
    home = before_fetch(x)
    return home if is_on_host(home) else jax.device_put(x, jax.memory.Space.Host)


def back_in_memory_of(tree: PyTree, like: PyTree) -> PyTree:
    """Each leaf in host memory if its namesake in `like` lies there, and else on the device."""
    if not any_on_host((tree, like)):
        return tree
    homes = dict(jax.tree.leaves_with_path(like))
    return jax.tree.map_with_path(lambda path, x: in_memory_of(x, homes.get(path)), tree)
