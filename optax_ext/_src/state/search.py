"""Finds our states within the state of any chain."""

from collections.abc import Callable
from types import UnionType
from typing import Any

import jax

from optax_ext import states
from optax_ext._src.inputs.trees import PyTree

Kind = type | UnionType
State = Any
"""One of the named tuples in `optax_ext.states`."""

FusedState = states.FuseState | states.CodedFuseState
MasterKeeper = states.RuleState | FusedState
WindowState = states.AccumulateState | states.WeightedAccumulateState
WrapperState = WindowState | states.LossScaleState | states.ClipState
OwnState = MasterKeeper | WrapperState | states.MuonState


def find(kind: Kind, state: PyTree) -> list[State]:
    """The outermost states of this kind."""
    nodes = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, kind))
    return [x for x in nodes if isinstance(x, kind)]


def replace(kind: Kind, function: Callable[[State], PyTree], state: PyTree) -> PyTree:
    def replaced(node: PyTree) -> PyTree:
        return function(node) if isinstance(node, kind) else node

    return jax.tree.map(replaced, state, is_leaf=lambda x: isinstance(x, kind))
