"""Keeps XLA from moving work across a point in the program."""

import collections
from typing import Any

import jax

PyTree = Any


def fenced(tree: PyTree) -> PyTree:
    """The arrays behind a barrier, except for partial sums, which JAX lets through none."""
    leaves, structure = jax.tree.flatten(tree)
    # Under `shard_map`, one barrier for all would make them vary alike.
    alike = collections.defaultdict[object, dict[int, jax.Array]](dict)
    for position, x in enumerate(leaves):
        kind = jax.typeof(x)
        if not kind.sharding.spec.unreduced and not kind.sharding.spec.reduced:
            alike[kind.manual_axis_type][position] = x
    results = dict(enumerate(leaves))
    for arrays in alike.values():
        results |= jax.lax.optimization_barrier(arrays)
    return jax.tree.unflatten(structure, results.values())
