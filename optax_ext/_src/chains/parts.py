"""Finds our transformations, and their states, within any chain."""

from collections.abc import Callable, Sequence

import jax
import optax

from optax_ext._src.chains.listener import Listener, Part, is_heard, listening
from optax_ext._src.formats.storage import CODES, Storage
from optax_ext._src.formats.weight import MASTER
from optax_ext._src.inputs.optax_internals import being_mapped
from optax_ext._src.inputs.trees import PyTree
from optax_ext._src.optimizers.rules.base import State
from optax_ext._src.optimizers.settings import BY_LEAF
from pallas_kernels.task import Arrays

Kind = Callable[[PyTree], bool]


def _having(*fields: str) -> Kind:
    return lambda node: isinstance(node, tuple) and {*fields} <= {*getattr(node, "_fields", ())}


is_own = _having("master", "skipped", "tags")
"""The state of a rule or of `fuse`, both of which can keep masters."""
is_rule_state = _having("master", "leaf_count")
is_window = _having("spoiled", "skipped_windows")
is_weighted = _having("spoiled", "total_weight")
is_muon = _having("matrices", "others")
is_scaler = _having("loss_scale", "overflows")


def find(kind: Kind, state: PyTree) -> list[State]:
    """The outermost states of this kind."""
    return list(filter(kind, jax.tree.leaves(state, is_leaf=kind)))


def replace(kind: Kind, function: Callable[[State], State], state: PyTree) -> PyTree:
    return jax.tree.map(lambda x: function(x) if kind(x) else x, state, is_leaf=kind)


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
    states = find(is_own, state)
    _, parts = initialise(is_own, init, params)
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
