"""Muon for the matrices alone, as a plain transformation in float32 that `fuse` then runs."""

import jax
import jax.numpy as jnp
import optax

from optax_ext._src.engine.plan import needs_params
from optax_ext._src.engine.shardings import check_split_is_known, told
from optax_ext._src.inputs.checks import Number
from optax_ext._src.inputs.trees import PyTree, Tree
from optax_ext._src.optimizers.descent import Descent
from optax_ext._src.optimizers.muon.matrices import Axes
from optax_ext._src.optimizers.muon.sharing import Direction, Method, orthogonalise_all
from optax_ext._src.state.fields import fresh_field, refilled
from optax_ext._src.state.fit import misfit
from optax_ext._src.state.fresh import zeros_from
from optax_ext.states import MomentumState
from pallas_kernels.places import fenced
from pallas_kernels.sharding import Placement


def _placement(x: jax.Array, path: str) -> Placement:
    placement = Placement.of(x, told().get(path))
    check_split_is_known(placement, x, what="Muon", path=path)
    if placement.manual:
        raise ValueError(
            f"Muon cannot gather {path} within a shard_map over only some axes of the mesh. Make "
            "all of its axes manual."
        )
    return placement


def orthogonal_descent(
    *, axes: dict[int, Axes], descent: Descent, momentum: Number, nesterov: bool, method: Method
) -> optax.GradientTransformation:
    """For a tree that holds None wherever `axes` has no entry."""

    def init(params: PyTree) -> MomentumState:
        tree = Tree.of(params)
        zeros = (None if x is None else zeros_from(x, x.dtype) for x in tree.leaves)
        return MomentumState(jnp.zeros((), jnp.int32), fresh_field(tree, zeros))

    def update(grads: PyTree, state: MomentumState, params: PyTree = None) -> tuple[PyTree, PyTree]:
        tree = Tree.of(grads)
        rates = descent.at(state.count, tree, params, list(axes))
        if rates.decay is not None and params is None:
            raise needs_params("Weight decay")
        mu = list(Tree.of(state.mu).leaves)
        directions = {}
        for position, own in axes.items():
            grad = tree.leaves[position]
            if mu[position] is None or mu[position].shape != grad.shape:
                misfit("matrices", f"it has no momentum in the shape of {tree.paths[position]}")
            mu[position] = momentum * mu[position] + (1 - momentum) * grad
            ahead = momentum * mu[position] + (1 - momentum) * grad if nesterov else mu[position]
            directions[position] = Direction(ahead, own, _placement(ahead, tree.paths[position]))
        results = orthogonalise_all(directions, method)

        weights = Tree.of(params).leaves
        updates = {}
        for number, position in enumerate(axes):
            # Behind the barrier the result is stored, so that a kernel can take the rest.
            change = fenced(results[position]).astype(mu[position].dtype)
            if rates.decay is not None:
                share = 1 if rates.mask is None else rates.mask[number]
                change += jnp.asarray(rates.decay * share, change.dtype) * weights[position]
            scale = 1 if rates.lr_scale is None else rates.lr_scale[number]
            change *= jnp.asarray(-rates.rate * scale, change.dtype)
            if position in rates.lr_arrays:
                change *= rates.lr_arrays[position].astype(change.dtype)
            updates[position] = change
        kept = (x if position in axes else None for position, x in enumerate(mu))
        new = MomentumState(optax.safe_increment(state.count), refilled(state.mu, tree, kept))
        return tree.filled(updates), new

    return optax.GradientTransformation(init, update)
