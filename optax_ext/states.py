"""Every type of state. Together they are the checkpoint format, which docs/state.md describes."""

import abc
import collections
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

__all__ = [
    "AccumulateState",
    "AdadeltaState",
    "AdamState",
    "ClipState",
    "CodedFuseState",
    "FuseState",
    "LossScaleState",
    "MomentumState",
    "MuonState",
    "WeightedAccumulateState",
]

PyTree = Any


class RuleState(abc.ABC):  # noqa: B024
    """What each rule's named tuple counts as. A field that the options do not need is None.

    It is no real base: Levanter would then not see a named tuple, and would lose the fields' names.
    """


def rule_state_type(name: str, slots: Sequence[str], *, doc: str) -> Any:
    fields = ("count", *slots, "master", "skipped", "scales", "leaf_count", "tallies", "tags")
    state = collections.namedtuple(name, fields, module=__name__)  # type: ignore[misc]
    state.__doc__ = doc
    return RuleState.register(state)


AdamState = rule_state_type(
    "AdamState", ("mu", "nu", "nu_max"), doc="The state of `adam`, `adamw` and `scale_by_adam`."
)
AdadeltaState = rule_state_type(
    "AdadeltaState", ("e_g", "e_x"), doc="The state of `adadelta` and `scale_by_adadelta`."
)


class FuseState(NamedTuple):
    """The state of `fuse`."""

    inner_state: PyTree
    master: PyTree
    steps: jax.Array
    """The steps taken, which seed the noise."""
    skipped: jax.Array
    tags: dict[str, jax.Array] | None


class CodedFuseState(NamedTuple):
    """The state of `fuse` with `state_dtype="int8"`."""

    inner_state: PyTree
    master: PyTree
    steps: jax.Array
    skipped: jax.Array
    tags: dict[str, jax.Array] | None
    scales: dict[str, PyTree]
    """For each field of the inner state that holds codes, such as "0/mu", a tree of scales."""


class MuonState(NamedTuple):
    """The state of `muon`."""

    matrices: PyTree
    """A state of `fuse`, around a `MomentumState`."""
    others: PyTree


class MomentumState(NamedTuple):
    """The momentum of Muon's matrices."""

    count: jax.Array  # type: ignore[assignment]
    mu: PyTree


class AccumulateState(NamedTuple):
    """The state of `accumulate`."""

    inner_state: PyTree
    total: PyTree
    """The sum of the window's gradients. Between windows it is left over, and never read."""
    micro_step: jax.Array
    """How many gradients the window has had."""
    windows: jax.Array
    """How many windows have ended in an update."""
    spoiled: jax.Array
    """Whether the window has had a `skip_update`."""
    skipped_windows: jax.Array


class WeightedAccumulateState(NamedTuple):
    """The state of `accumulate` with `weighted=True`."""

    inner_state: PyTree
    total: PyTree
    micro_step: jax.Array
    windows: jax.Array
    spoiled: jax.Array
    skipped_windows: jax.Array
    total_weight: jax.Array
    """The sum of the window's `batch_weight`s."""


class LossScaleState(NamedTuple):
    """The state of `dynamic_loss_scale`."""

    inner_state: PyTree
    loss_scale: jax.Array
    """What to multiply the next loss by."""
    finite_calls: jax.Array
    """How many calls in a row have had finite gradients, since the scale last changed."""
    overflows: jax.Array
    """How many calls were skipped."""


class ClipState(NamedTuple):
    """The state of `clip_in_one_pass`."""

    inner_state: PyTree
    shares: jax.Array
    """Of the squared norm, by the place in the backward pass. An entry that is not in use is 0."""


for _name in __all__:
    jax.export.register_namedtuple_serialization(
        globals()[_name], serialized_name=f"optax_ext.{_name}"
    )

_IN_STORED_PICKLES = (
    *("rules", "rules.adam", "rules.adadelta"),
    *("_muon", "_muon.momentum"),
    *("wrappers", "wrappers.accumulate", "wrappers.window", "wrappers.loss_scale"),
    *("wrappers.fuse", "wrappers.fuse.state"),
)
"""The modules in which pickles from before 0.2.0 look for these types, and their packages."""
for _name in _IN_STORED_PICKLES:
    sys.modules[f"optax_ext.{_name}"] = sys.modules[__name__]
