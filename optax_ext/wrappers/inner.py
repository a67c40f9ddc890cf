"""What a wrapped transformation gets to see. Many of Optax's can take only arrays of numbers."""

import warnings
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import optax

from optax_ext._driver.driver import Usage
from optax_ext._driver.fresh import as_array
from optax_ext._driver.listener import current
from optax_ext._driver.plan import Leaves, is_trainable
from optax_ext._frontend.options import Extra
from optax_ext._frontend.trees import Leaf, PyTree, Tree, is_inexact, is_numeric
from optax_ext._step.application import Application
from pallas_kernels.task import Arrays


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


def application_within(
    tx: optax.GradientTransformation, grads: PyTree, state: PyTree, params: PyTree, extra: Extra
) -> Application:
    """A call of a wrapped transformation, which is asked for what the wrapper was asked for."""
    listener = current.get()
    paths = Tree.of(grads if params is None else params).paths
    return Application(
        tx=tx,
        grads=grads,
        state=state,
        params=params,
        shardings={path: listener.sharding(path) for path in paths},
        extra=extra,
        measures=listener.measures,
        per_leaf=listener.per_leaf,
    )


def with_old_entries(
    tree: Tree, old: PyTree, new: PyTree, choose: Callable[[int, Leaf, Leaf], Leaf]
) -> PyTree:
    """The new state, with `choose(position, old, new)` in each entry that belongs to a leaf."""
    pairs = zip(jax.tree.leaves_with_path(old), tree.owners(old), strict=True)
    owned = {path: (owner, x) for (path, x), owner in pairs if owner is not None}
    return jax.tree.map_with_path(
        lambda path, x: choose(*owned[path], x) if path in owned else x, new
    )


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
