"""The boxes in which Flax and Haliax keep an array with the names of its axes.

Trainers split an optimizer's state by those names, so a box has to fit what the state puts in it.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

PyTree = Any


def is_variable(x: PyTree) -> bool:
    """Whether this is one of Flax NNX's boxes."""
    return hasattr(x, "get_metadata") and hasattr(x, "get_value")


def _is_partitioned(x: PyTree) -> bool:
    return hasattr(x, "names") and hasattr(x, "replace_boxed")


def _is_named_array(x: PyTree) -> bool:
    return hasattr(x, "axis_names") and hasattr(x, "array")


def is_flax_box(x: PyTree) -> bool:
    return is_variable(x) or hasattr(x, "replace_boxed")


def is_box(x: PyTree) -> bool:
    return is_variable(x) or _is_partitioned(x) or _is_named_array(x)


def _content(x: PyTree) -> PyTree:
    if is_variable(x):
        return x.get_value()
    return x.value if _is_partitioned(x) else x.array if _is_named_array(x) else x


def unwrapped(tree: PyTree) -> PyTree:
    return jax.tree.map(_content, tree, is_leaf=is_box)


def is_filler(x: PyTree) -> bool:
    """Whether an entry in one of our own fields stands for None."""
    return getattr(x, "dtype", None) == jnp.bool_


def _splits_alike(side: int, own_side: int) -> bool:
    """Whether every number of devices that can split the parameter's axis can split this one."""
    devices = jax.sharding.get_abstract_mesh().size or jax.device_count()
    return own_side % math.gcd(side, devices) == 0


def fitted(box: PyTree, like: PyTree) -> PyTree:
    """A box of the state that was copied from a parameter's, made fit for its own content.

    Scales have a shorter last axis, and counts have none. Trainers cannot take a variable without
    an array, and without the variable, Orbax would refuse older checkpoints. So it gets a filler.
    """
    if not is_box(box):
        return box
    if _content(box) is None and is_variable(box):
        box = box.replace(jnp.zeros((), bool))
    shape: tuple[int, ...] | None = getattr(_content(like), "shape", None)
    own: tuple[int, ...] | None = getattr(_content(box), "shape", None)
    if own is None or own == shape:  # Optax's mark for a masked leaf has to stay as it is.
        return box
    kept = len(own) - 1 if own and shape and not _splits_alike(shape[-1], own[-1]) else len(own)

    def cut(names: Any) -> tuple[Any, ...]:
        return (*names[:kept], *[None] * (min(len(names), len(own)) - kept))

    if _is_partitioned(box):
        return dataclasses.replace(box, names=cut(box.names))
    if _is_named_array(box):
        unsplit = (f"{name}_blocks" for name in box.axis_names[kept : len(own)])
        return type(box)(box.array, (*box.axis_names[:kept], *unsplit))
    for key in ("out_sharding", "optimizer_sharding"):
        if isinstance(names := box.get_metadata().get(key), tuple | list | jax.P):
            box.set_metadata(key, cut(names))
    return box
