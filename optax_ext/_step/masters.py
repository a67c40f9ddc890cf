"""Reads and writes the master weights of any chain."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optax_ext._frontend.trees import Name, PyTree, Tree, float_leaves, placed_like
from optax_ext._step.parts import map_own, own_states
from optax_ext.formats.weight import WeightFormat
from optax_ext.rules.base import State


def stored_masters(state: PyTree) -> dict[Name, jax.Array]:
    """If several transformations keep a leaf's master, the last one's counts."""
    trees = (Tree.of(own.master) for own in own_states(state))
    return {k: x for tree in trees for k, x in tree.by_name.items() if x is not None}


@functools.partial(jax.jit, static_argnums=0)
def _read(format: WeightFormat, param: jax.Array, stored: jax.Array) -> jax.Array:
    return format.read(param, stored)


@functools.partial(jax.jit, static_argnums=0)
def _beside(format: WeightFormat, param: jax.Array, exact: jax.Array) -> jax.Array:
    return format.master_beside(param, exact)


def read_masters(state: PyTree, params: PyTree) -> dict[Name, jax.Array]:
    """The exact weight of each leaf that has a master."""
    weights = float_leaves(params)
    return {
        name: _read(WeightFormat.of(weights[name].dtype, stored.dtype), weights[name], stored)
        for name, stored in stored_masters(state).items()
    }


def with_masters(state: PyTree, params: PyTree, exact: Mapping[Name, ArrayLike]) -> PyTree:
    """The state with these masters, as far as the parameters are their roundings."""
    weights = float_leaves(params)

    def master(name: Name, old: jax.Array | None) -> jax.Array | None:
        if old is None or name not in exact:
            return old
        param = jnp.asarray(weights[name])
        new = _beside(
            WeightFormat.of(param.dtype, old.dtype), param, placed_like(exact[name], param)
        )
        return placed_like(new, old)

    def replaced(own: State) -> State:
        tree = Tree.of(own.master)
        return own._replace(master=tree.build(map(master, tree.names, tree.leaves)))

    return map_own(replaced, state)
