"""Checks the arguments of a fused update, and prepares them as `tx` is meant to see them."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._frontend.places import split_like
from optax_ext._frontend.plan import (
    checked_gradient,
    needs_params,
    placement_of,
    update_dtype,
    values_of,
)
from optax_ext._frontend.row_grad import RowGrad
from optax_ext._frontend.state import by_leaf, check_leaf
from optax_ext._frontend.trees import GRADIENT_REMEDY, Leaf, PyTree, Tree, is_inexact
from optax_ext._update import rows
from optax_ext.formats.floats import is_half
from optax_ext.formats.storage import Storage
from optax_ext.formats.weight import MASTER, PARAM, WeightFormat, read_exact
from optax_ext.wrappers.fuse.state import FuseState, owner
from pallas_kernels.sharding import Placement
from pallas_kernels.task import Arrays


class Weight(NamedTuple):
    """A floating-point leaf."""

    format: WeightFormat
    stored: Arrays
    """The parameter and its master, as far as there are any."""
    home: jax.Array
    """An array of the leaf's shape that is split as the work should be."""
    placement: Placement
    update_dtype: np.dtype

    def exact(self) -> jax.Array:
        param = split_like(self.stored[PARAM], self.home)
        master = split_like(self.stored.get(MASTER), self.home)
        return read_exact(self.format, param, master) if is_half(param.dtype) else param


class Gradient(NamedTuple):
    dense: jax.Array
    placement: Placement


def filled(tree: Tree, arrays: Mapping[int, Leaf]) -> PyTree:
    """The tree, with these arrays at these positions."""
    return tree.build(arrays.get(position, x) for position, x in enumerate(tree.leaves))


class Inputs:
    """The gradients need not have the parameters' structure, so each has positions of its own."""

    def __init__(
        self,
        grads: PyTree,
        state: FuseState,
        params: PyTree,
        storage: Storage,
        sharding: Callable[[str], object],
    ) -> None:
        self.grads, self.has_params = Tree.of(grads), params is not None
        self.tree = Tree.of(params) if self.has_params else self.grads
        given = {name for name, x in self.grads.by_name.items() if x is not None}
        if self.grads.names != self.tree.names and given <= set(self.tree.names):
            # None may stand for a whole subtree.
            self.grads = Tree.of(
                self.tree.build(self.tree.leaves_of(grads, "The gradient tree", GRADIENT_REMEDY))
            )
        self.shardings = {path: sharding(path) for path in (*self.tree.paths, *self.grads.paths)}
        namesakes = {name: position for position, name in enumerate(self.grads.names)}
        self.grad_positions = [namesakes.get(name) for name in self.tree.names]
        self.masters = by_leaf(self.tree, {MASTER: state.master})
        if not self.has_params and any(self.masters):
            raise needs_params("A master weight")

        self._homes = {
            owner(self.tree, path, x): x
            for path, x in jax.tree.leaves_with_path((state.inner_state, state.master))
            if isinstance(x, jax.Array) and any(jax.typeof(x).sharding.spec)
        }
        self.weights = {
            i: self._weight(i, storage) for i, x in enumerate(self.tree.leaves) if is_inexact(x)
        }
        weight_of = {self.grad_positions[i]: weight for i, weight in self.weights.items()}
        self.gradients = {
            i: self._gradient(path, x, weight_of.get(i))
            for i, (path, x) in enumerate(zip(self.grads.paths, self.grads.leaves, strict=True))
            if is_inexact(values_of(x))
        }

    @property
    def frozen(self) -> dict[int, int]:
        """The weights that have no gradient, each with the position at which that is missing."""
        positions = ((i, self.grad_positions[i]) for i in self.weights)
        return {i: own for i, own in positions if own is not None and own not in self.gradients}

    def given_gradient(self, position: int) -> Leaf:
        """What the caller passed for the parameter at this position."""
        own = self.grad_positions[position]
        return None if own is None else self.grads.leaves[own]

    def _weight(self, position: int, storage: Storage) -> Weight:
        param, path = jnp.asarray(self.tree.leaves[position]), self.tree.paths[position]
        format, stored, grad = WeightFormat(param.dtype), {}, self.given_gradient(position)
        if self.has_params:
            format, master = storage.weight(param.dtype, path), self.masters[position]
            layout = {MASTER: (param.shape, format.master.dtype)} if format.master else {}
            check_leaf(storage, layout, master, path)
            stored = {PARAM: param} | master
        home = self._homes.get(position, param)
        dtype = update_dtype(grad, param.dtype) if is_inexact(values_of(grad)) else param.dtype
        return Weight(format, stored, home, placement_of(home, self.shardings[path], path), dtype)

    def _gradient(self, path: str, grad: Leaf, weight: Weight | None) -> Gradient:
        if isinstance(grad, RowGrad):
            if weight is None:
                raise needs_params(f"The RowGrad of {path}")
            checked_gradient(grad, weight.home.shape, weight.format.dtype, path)
            ids, values = rows.merged(RowGrad(*map(jnp.asarray, grad)), len(weight.home), 0)
            grad = jnp.zeros(weight.home.shape, values.dtype).at[ids].set(values, mode="drop")
        # A gradient with more axes may be one for each example. Any other must fit.
        if weight and np.ndim(grad) <= weight.home.ndim:
            checked_gradient(grad, weight.home.shape, weight.format.dtype, path)
            return Gradient(split_like(jnp.asarray(grad), weight.home), weight.placement)
        return Gradient(jnp.asarray(grad), Placement.of(grad))
