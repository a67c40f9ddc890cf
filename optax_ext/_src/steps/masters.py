"""Reads and writes the master weights of any chain."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ext._src.formats.weight import PARAM, WeightFormat
from optax_ext._src.inputs.boxes import unwrapped
from optax_ext._src.inputs.dtypes import is_half
from optax_ext._src.inputs.trees import Leaf, Name, PyTree, Tree, is_array, is_inexact
from optax_ext._src.state.fields import by_name
from optax_ext._src.state.fresh import unshared
from optax_ext._src.state.fresh_entries import FreshEntries
from optax_ext._src.state.masters import read_masters, stored_masters, with_masters
from pallas_kernels.tasks.memory import in_device_memory
from pallas_kernels.tasks.placing import placed_like

_write = jax.jit(functools.partial(WeightFormat.write, noise=None), static_argnums=0)


def _arrays(params: Tree) -> PyTree:
    is_kept = (isinstance(x, jax.Array | np.ndarray) or is_inexact(x) for x in params.leaves)
    return params.build(x if kept else None for x, kept in zip(params.leaves, is_kept, strict=True))


def _check_belongs(tx: optax.GradientTransformation, state: PyTree, params: Tree) -> None:
    def outline(state: PyTree) -> dict[Name, str]:
        arrays = by_name(state).items()
        shapes = {name: f"of shape {np.shape(x)}" for name, x in arrays if is_array(x)}
        masters = stored_masters(state).items()
        return shapes | {Name(("master", *k)): f"a {x.dtype}{list(x.shape)}" for k, x in masters}

    # An Equinox model's settings are no parameters, and the state shows whether a number is one.
    found = outline(state)
    expected = outline(jax.eval_shape(tx.init, _arrays(params)))
    loose = {k for k, x in params.by_name.items() if not isinstance(x, jax.Array | np.ndarray)}
    for name in sorted(found.keys() | expected.keys()):
        if found.get(name) != expected.get(name) and not any(name[-len(k) :] == k for k in loose):
            raise ValueError(
                f"The state does not belong to tx and these parameters: its {name} is "
                f"{found.get(name, 'missing')}, but should be {expected.get(name, 'missing')}. "
                "Pass the ones that it was made with, or convert it with optax_ext.interop.convert."
            )
    if stored_masters(state).keys() - {*params.names}:
        raise ValueError(
            "A wrapper in tx, such as optax.flatten, rearranges the parameters, so its master "
            "weights cannot be matched to them. Wrap the whole chain in optax_ext.fuse."
        )


def get_masters(tx: optax.GradientTransformation, state: PyTree, params: PyTree) -> PyTree:
    """The weights with all the precision that the state holds, for export or for an average.

    Args:
        tx: Any Optax transformation.
        state: The state of `tx`.
        params: The parameters.

    Returns:
        A tree like `params`, in which each 16-bit leaf is float32. Other leaves are copied.
    """
    tree = Tree.of(params)
    _check_belongs(tx, state, tree)
    masters = read_masters(state, params)

    def exact(name: Name, x: Leaf) -> Leaf:
        if not is_inexact(x) or not is_half(jax.typeof(x).dtype):
            return x
        wide = masters[name] if name in masters else in_device_memory(x).astype("float32")
        return placed_like(wide, x)

    return unshared(tree.build(map(exact, tree.names, tree.leaves)), (params, state))


def _with_moved_copies(
    tx: optax.GradientTransformation, state: PyTree, params: Tree, old: PyTree, new: PyTree
) -> PyTree:
    """Moves each copy of the weights, such as a schedule-free optimizer's, along with them."""
    copies = FreshEntries(tx.init, _arrays(params)).copies
    olds, news = Tree.of(in_device_memory(old)).leaves, Tree.of(in_device_memory(new)).leaves

    def moved(name: Name, x: Leaf) -> Leaf:
        if name not in copies or x is None:
            return x
        before, after = olds[copies[name]], news[copies[name]]
        copy = placed_like(x, before)
        shifted = (after + (copy.astype(before.dtype) - before)).astype(x.dtype)
        return placed_like(jnp.where(after == before, copy, shifted), x)

    tree = Tree.of(state)
    return tree.build(map(moved, tree.names, tree.leaves))


def set_masters(
    tx: optax.GradientTransformation, state: PyTree, params: PyTree, weights: PyTree
) -> tuple[PyTree, PyTree]:
    """Replaces the weights, and keeps as many of their digits as the storage allows.

    Args:
        tx: Any Optax transformation.
        state: The state of `tx`. Its moments stay, and its copies of the weights move along.
        params: The parameters, which give each leaf's dtype and sharding.
        weights: The new weights, usually float32, in a tree like `params`. A leaf that is None
            stays as it is.

    Returns:
        The new parameters and the new state.
    """
    tree = Tree.of(params)
    before = get_masters(tx, state, params)
    masters = stored_masters(state)
    exact = {}
    given = tree.leaves_of(unwrapped(weights), "weights", "Pass a tree like the parameters.")

    def rounded(name: Name, param: Leaf, new: Leaf) -> Leaf:
        if new is None or not is_array(param):
            return param
        if np.shape(new) != np.shape(param):
            raise ValueError(
                f"weights has shape {np.shape(new)} at {name}, but the parameter has shape "
                f"{np.shape(param)}. Pass weights shaped like the parameters."
            )
        new, dtype = placed_like(new, in_device_memory(param)), jax.typeof(param).dtype
        if name in masters:
            exact[name] = new = new.astype(jnp.float32)
            new = _write(WeightFormat.of(dtype, masters[name].dtype), new)[PARAM]
        # A copy, so that donating the parameters cannot delete the caller's weights.
        return placed_like(jnp.array(new, dtype), param)

    params = tree.build(map(rounded, tree.names, tree.leaves, given))
    state = with_masters(state, params, exact)
    moved = _with_moved_copies(tx, state, tree, before, get_masters(tx, state, params))
    return params, with_masters(moved, params, read_masters(state, params))
