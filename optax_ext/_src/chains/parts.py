"""Finds our transformations, and their states, within any chain."""

from collections.abc import Sequence

import jax
import optax

from optax_ext._src.chains.listener import Listener, Part, is_heard, listening
from optax_ext._src.formats.storage import BY_LEAF, CODES, Storage
from optax_ext._src.formats.weight import MASTER
from optax_ext._src.inputs.optax_internals import being_mapped
from optax_ext._src.inputs.trees import PyTree
from optax_ext._src.state.search import Kind, MasterKeeper, State, find
from pallas_kernels.tasks.task import Arrays


def _identity(state: State) -> tuple[int, ...]:
    """A wrapper may rebuild a state's containers, but hands on its arrays."""
    return tuple(map(id, jax.tree.leaves(state)))


def initialise(
    kind: Kind, init: optax.TransformInitFn, params: PyTree
) -> tuple[PyTree, list[Part | None]]:
    """A fresh state, and the part behind each state of this kind, unless a wrapper altered it."""
    with listening(Listener()) as listener:
        state = init(params)
    by_state = {_identity(part.state): part for part in listener.parts}
    return state, [by_state.get(_identity(own)) for own in find(kind, state)]


def mapped_states(owner: object, params: PyTree) -> list[State] | None:
    """If `optax.tree.map_params` calls `init` on its placeholder: the owner's real states."""
    if jax.tree.leaves(params) or is_heard() or (mapped := being_mapped()) is None:
        return None
    init, state = mapped
    states = find(MasterKeeper, state)
    _, parts = initialise(MasterKeeper, init, params)
    # optax.inject_hyperparams builds a new owner each time, and then any state will have to do.
    mine = [x for x, part in zip(states, parts, strict=False) if part and part.owner is owner]
    return mine or states


def has_master_field(
    owner: object, storage: Storage, params: PyTree, stored: Sequence[Arrays]
) -> bool:
    """Whether a fresh state has a tree of masters, which it has if any leaf needs one."""
    if stored or not storage.master_weights:
        return any(MASTER in arrays for arrays in stored)
    if (states := mapped_states(owner, params)) is None:
        return type(params).__module__.startswith("optax")  # This is its placeholder.
    return any(state.master is not None for state in states)


def has_scales_field(
    owner: object, storage: Storage, params: PyTree, by_leaf: Sequence[Storage]
) -> bool:
    """Whether a fresh state has scales, which it has if any leaf asks for codes."""
    if storage.state_dtype == BY_LEAF and (states := mapped_states(owner, params)):
        return any(getattr(state, "scales", None) is not None for state in states)
    return any(each.state_dtype in CODES for each in (storage, *by_leaf))
