"""Tells our transformations, within any Optax wrapper, how each leaf is split."""

import contextlib
from typing import Any

import jax
from jax.sharding import PartitionSpec, Sharding

from optax_ext._src.inputs.trees import PyTree, Tree
from pallas_kernels.tasks.sharding import Placement

Shardings = dict[str, Sharding | PartitionSpec]
"""By the leaf's path."""

_told = jax.make_user_context(frozenset())
"""Pairs of a path and a sharding. They change what is traced, so they key the cache of `jit`."""


def told() -> Shardings:
    return dict(_told.value)


def check_split_is_known(placement: Placement, arrays: PyTree, *, what: str, path: str) -> None:
    if placement.may_hide_a_split(arrays):
        raise ValueError(
            f"{what} needs to know which gradients are shards, and within shard_map or pmap it "
            f"cannot see that for {path}. If the devices hold shards of one model, write "
            "optax_ext.with_shardings(tx, specs) with the parameters' in_specs. If each holds "
            "whole parameters, as copies or as a run of its own, write "
            "optax_ext.with_shardings(tx, jax.P())."
        )


def telling(shardings: PyTree, params: PyTree) -> contextlib.AbstractContextManager[Any]:
    """`shardings` is a prefix of the parameters' tree, or a function that returns one."""
    if shardings is None:
        return contextlib.nullcontext()
    tree = Tree.of(params)
    try:
        by_leaf = tree.option("shardings", shardings, params)
    except AttributeError as error:
        raise TypeError(
            "The function in shardings is called within the step, where arrays have no sharding "
            f"and no Flax variable around them ({error}). Pass the tree that it returns instead."
        ) from error
    by_path = {}
    for path, sharding in zip(tree.paths, by_leaf, strict=True):
        if isinstance(sharding, Sharding | PartitionSpec):
            by_path[path] = sharding
        elif sharding is not None:
            raise TypeError(
                f"shardings has {sharding!r} for {path}. Pass a NamedSharding or a PartitionSpec."
            )
    return telling_by_path(by_path)


def telling_by_path(shardings: Shardings) -> contextlib.AbstractContextManager[Any]:
    return _told(frozenset({**told(), **shardings}.items()))
