"""What a wrapped transformation gets to see. Many of Optax's can take only arrays of numbers."""

import warnings
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from optax_ext._src.engine.plan import Leaves, Usage
from optax_ext._src.inputs.dtypes import widened
from optax_ext._src.inputs.trees import Leaf, PyTree, Tree, is_inexact, is_numeric, is_trainable
from optax_ext._src.state.fresh import as_array
from pallas_kernels.tasks.task import Arrays


def wide(x: Leaf) -> Leaf:
    """A narrow float array as float32, and anything else as it is."""
    is_narrow = is_inexact(x) and jax.typeof(x).dtype.itemsize < 4
    return jnp.asarray(x, widened(x.dtype)) if is_narrow else x


def visible(param: Leaf) -> Leaf:
    """Keys and other objects are hidden, and a float8 weight looks like a float32 one."""
    if is_inexact(param) and not is_trainable(param):
        return as_array(param).astype(jnp.float32)
    return param if is_numeric(param) else None


def visible_params(tree: Tree) -> PyTree:
    return tree.build(map(visible, tree.leaves))


def with_zeros(leaves: Leaves, grads: Mapping[int, jax.Array]) -> PyTree:
    """A tree of these gradients, in which any other parameter gets zeros, to no effect."""

    def gradient(position: int) -> Leaf:
        param = visible(leaves.param(position))
        if position in grads or param is None:
            return grads.get(position)
        return jnp.zeros_like(param, jnp.result_type(param, "float32"))

    return leaves.tree.build(map(gradient, range(len(leaves.grads))))


def warn_of_frozen(wrapper: str, tree: Tree, usage: Usage, stored: list[Arrays]) -> None:
    leaves = zip(tree.names, stored, strict=True)
    wasted = sum(
        x.nbytes for name, arrays in leaves if name in usage.frozen for x in arrays.values()
    )
    if wasted:
        warnings.warn(
            f"{wrapper} keeps {wasted:,} bytes of state for frozen weights. To save them, put "
            f'the partition outermost: optax.partition({{"train": optax_ext.{wrapper}(...), '
            '"frozen": optax.set_to_zero()}, labels).',
            stacklevel=2,
        )
