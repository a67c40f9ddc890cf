"""Reads and writes the master weights in the state of any chain."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optax_ext._src.formats.weight import WeightFormat, read_exact
from optax_ext._src.inputs.boxes import is_filler
from optax_ext._src.inputs.trees import Name, PyTree, Tree, float_leaves
from optax_ext._src.state.fields import by_name
from optax_ext._src.state.search import MasterKeeper, State, find, replace
from optax_ext.states import RuleState
from pallas_kernels.tasks.memory import in_device_memory
from pallas_kernels.tasks.placing import placed_like

_beside = jax.jit(WeightFormat.master_beside, static_argnums=0)


def stored_masters(state: PyTree) -> dict[Name, jax.Array]:
    """If several transformations keep a leaf's master, the last one's counts."""
    return {k: x for own in find(MasterKeeper, state) for k, x in by_name(own.master).items()}


def check_one_keeper(state: PyTree) -> None:
    """The later of two masters of a leaf would silently undo the earlier."""
    states = find(MasterKeeper, state)
    for fused in (own for own in states if not isinstance(own, RuleState)):
        others = stored_masters([own for own in states if own is not fused])
        if twice := stored_masters(fused).keys() & others.keys():
            raise ValueError(
                f"Two layers of tx keep master weights for {min(twice)}. Wrap the whole chain in "
                "one optax_ext.fuse, or pass master_weights=None to all but the last."
            )


def read_masters(state: PyTree, params: PyTree) -> dict[Name, jax.Array]:
    """The exact weight of each leaf that has a master."""
    weights = float_leaves(params)
    exact = {}
    for name, master in stored_masters(state).items():
        if name in weights and jnp.shape(weights[name]) == master.shape:
            weight, master = in_device_memory((weights[name], master))
            format = WeightFormat.of(weight.dtype, master.dtype)
            exact[name] = read_exact(format, placed_like(weight, master), master)
    return exact


def _mapped(function: Callable[[Name, jax.Array], jax.Array], state: PyTree) -> PyTree:
    def master(name: Name, old: jax.Array | None) -> jax.Array | None:
        return old if old is None or is_filler(old) else function(name, old)

    def replaced(own: State) -> State:
        tree = Tree.of(own.master)
        return own._replace(master=tree.build(map(master, tree.names, tree.leaves)))

    return replace(MasterKeeper, replaced, state)


def with_stored_masters(state: PyTree, stored: Mapping[Name, jax.Array]) -> PyTree:
    """The state with other arrays in place of those that `stored_masters` finds."""
    old = stored_masters(state)
    return _mapped(lambda name, x: stored.get(name, x) if x is old[name] else x, state)


def with_masters(state: PyTree, params: PyTree, exact: Mapping[Name, ArrayLike]) -> PyTree:
    """The state with these masters, as far as the parameters are their roundings."""
    weights = float_leaves(params)

    def master(name: Name, old: jax.Array) -> jax.Array:
        if name not in exact:
            return old
        param = in_device_memory(jnp.asarray(weights[name]))
        format = WeightFormat.of(param.dtype, old.dtype)
        return placed_like(_beside(format, param, placed_like(exact[name], param)), old)

    return _mapped(master, state)
