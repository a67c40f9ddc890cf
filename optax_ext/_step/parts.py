"""Finds our transformations, and their states, within any chain."""

import traceback
from collections.abc import Callable

import jax
import optax

from optax_ext._frontend.trees import PyTree
from optax_ext._step.listener import NOBODY, Listener, Part, current, listening
from optax_ext.rules.base import State

Kind = Callable[[PyTree], bool]


def _having(*fields: str) -> Kind:
    return lambda node: isinstance(node, tuple) and {*fields} <= {*getattr(node, "_fields", ())}


is_own = _having("master", "skipped", "tags")
"""The state of a rule or of `fuse`, both of which can keep masters."""
is_rule_state = _having("master", "leaf_count")
is_window = _having("spoiled", "skipped_windows")


def find(kind: Kind, state: PyTree) -> list[State]:
    """The outermost states of this kind."""
    return list(filter(kind, jax.tree.leaves(state, is_leaf=kind)))


def replace(kind: Kind, function: Callable[[State], State], state: PyTree) -> PyTree:
    return jax.tree.map(lambda x: function(x) if kind(x) else x, state, is_leaf=kind)


class _Parts(Listener):
    def __init__(self) -> None:
        self.by_state: dict[int, Part] = {}

    def initialised(self, part: Part) -> None:
        self.by_state[id(part.state)] = part


def initialise(
    kind: Kind, init: optax.TransformInitFn, params: PyTree
) -> tuple[PyTree, list[Part | None]]:
    """A fresh state, and the part behind each state of this kind, unless a wrapper rebuilt it."""
    with listening(_Parts()) as listener:
        state = init(params)
    return state, [listener.by_state.get(id(own)) for own in find(kind, state)]


def is_mapped_with_masters(owner: object, placeholder: PyTree) -> bool:
    """Whether `optax.tree.map_params` is asking which fields are shaped like the parameters, about
    a state in which `master` is one.

    It asks by calling `init` on a placeholder. The answer depends on the dtypes of the real
    parameters, and only the state among its own arguments shows those.
    """
    frames = (frame for frame, _ in traceback.walk_stack(None))
    asking = next(
        (x for x in frames if x.f_code is optax.tree_utils.tree_map_params.__code__), None
    )
    if asking is None or current.get() is not NOBODY:
        return False
    tx, states = asking.f_locals["initable"], find(is_own, asking.f_locals["state"])
    _, parts = initialise(is_own, getattr(tx, "init", tx), placeholder)
    # optax.inject_hyperparams builds a new owner each time, and then any state will have to do.
    mine = [x for x, part in zip(states, parts, strict=False) if part and part.owner is owner]
    return any(state.master is not None for state in mine or states)
