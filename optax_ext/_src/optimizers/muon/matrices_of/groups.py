"""Tells experts, which are separate matrices, from heads, which are parts of one.

Both are an axis of a weight beside its inputs and its last output axis, the width. The product
treats them alike, so only what happens to that axis of its result can tell them apart.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

from optax_ext._src.optimizers.muon.matrices_of.values import (
    Operand,
    Origins,
    Sources,
    Track,
    Value,
)

_MEMBERS, _WIDTH = 0, 1


@dataclasses.dataclass(eq=False)
class Group:
    """One such axis, with what has been seen of it."""

    depth: int = 1
    """How many of the weight's output axes come after it. With none, it is the width itself."""
    is_batched: bool = False
    """A weight has a matrix for each member."""
    is_attended: bool = False
    is_mixed: bool = False
    """The members are weighted, chosen, summed, or each passed through the same layer."""
    is_mixed_by_data: bool = False
    """They are weighted by an array that is no gate, and so may as well be the weight's input."""
    is_summed: bool = False
    is_split: bool = False
    is_apart: bool = False
    """In a stored weight, axes of the other role lie between it and the width."""

    @property
    def holds_heads(self) -> bool:
        return self.is_attended and (self.depth < 2 or not self.is_batched)


def is_stack(groups: Sequence[Group]) -> bool | None:
    """For an axis that lines up with these. It is None if the trace cannot tell."""
    if any(x.holds_heads for x in groups):
        return False
    if any(x.is_batched or x.is_mixed or (x.is_split and x.is_apart) for x in groups):
        return True
    return None if any(x.is_apart and x.depth for x in groups) else False


def _label(group: Group, shape: Sequence[int], members: Iterable[int], sides: Origins) -> Track:
    members = set(members)
    return Track(group, sides, tuple((_MEMBERS,) * (axis in members) for axis in range(len(shape))))


def _located(value: Value) -> Iterator[tuple[Group, set[int], set[int]]]:
    """Each group, with the axes of its members, and those of its width if they are others."""
    for track in value.labels:
        if isinstance(track.owner, Group) and (members := track.holding(_MEMBERS)):
            width = track.holding(_WIDTH)
            yield track.owner, members, set() if members & width else width


def on_axis(value: Value, axis: int) -> list[Group]:
    return [group for group, members, _ in _located(value) if axis in members]


def of_result(
    track: Track, weight: Operand, shape: Sequence[int]
) -> Iterator[tuple[int | None, Track]]:
    """Labels for the result of a layer, each with the stored output axis that it stands for."""
    roles, own_shape = weight.roles, weight.value.shape
    for axis in roles.batch:
        if track.long(track.axes[axis]):
            group = Group(is_batched=True)
            yield None, _label(group, shape, roles.places([axis]), (own_shape[axis],))
    parts = [
        (axis, origin)
        for axis in roles.free
        if own_shape[axis] > 1
        for origin in track.long(track.axes[axis]) or [None]
    ]
    if len(parts) < 2:
        return
    sides = [own_shape[axis] if origin is None else track.sides[origin] for axis, origin in parts]
    (width,) = roles.places([parts[-1][0]])
    for number, (axis, origin) in enumerate(parts):
        group = Group(depth=len(parts) - 1 - number)
        label = _label(group, shape, roles.places([axis]), (sides[number], sides[-1]))
        if group.depth:
            axes = (own + (_WIDTH,) * (place == width) for place, own in enumerate(label.axes))
            label = label._replace(axes=tuple(axes))
        # Half of a stored axis cannot be marked as a stack.
        yield origin if origin is not None and len(track.holding(origin)) == 1 else None, label


def see_layer(data: Operand) -> None:
    contracted = set(data.roles.contracted)
    for group, members, width in _located(data.value):
        if members <= set(data.roles.batch):
            group.is_batched = True
        elif width and (members <= contracted) != (width <= contracted):
            group.is_mixed = True


def see_meeting(own: Operand, other: Operand, shape: Sequence[int]) -> list[Track]:
    """For a product between activations. Returns labels for its heads, if it gives scores."""
    for group, members, width in _located(own.value):
        if width and members <= set(own.roles.contracted):
            group.is_mixed = True
            group.is_mixed_by_data |= not other.value.is_gate
        elif width:
            group.is_attended = True
    if own.value.is_gate or other.value.is_gate or not (own.roles.free and other.roles.free):
        return []
    places = own.roles.places(own.roles.batch)
    return [_label(Group(is_attended=True), shape, [x], (shape[x],)) for x in places]


def see_attention_kernel(value: Value) -> None:
    for group, _, width in _located(value):
        group.is_attended |= bool(width)


def see_scan(stack: Value) -> None:
    for group in on_axis(stack, 0):
        group.is_batched = True


def see_move(value: Value, sources: Sources, *, is_sum: bool, is_fixed: bool) -> None:
    """A selection `is_fixed` if it takes the same members for all data."""
    kept = set(itertools.chain(*sources))
    for group, members, width in _located(value):
        if members & kept:
            continue
        if width & kept:
            group.is_split |= is_fixed
            group.is_mixed |= not is_fixed
        sides = [value.shape[axis] for axis in members]
        group.is_summed |= is_sum and any(
            x.owner is group and sides == [x.sides[_MEMBERS]] for x in value.labels
        )


def see_scaling(value: Value, factor: Value) -> list[Track]:
    """Returns labels for the axes along which the factor weights the members of a new group."""
    long, value_long = ({i for i, side in enumerate(x.shape) if side > 1} for x in (factor, value))
    own = {label.owner for label in factor.labels}  # A norm scales a value by its own size.
    for group, members, width in _located(value):
        if width and members <= long and not width & long and group not in own:
            group.is_mixed = True
    if factor.is_trained or not value_long - long or (value.is_gate and not factor.is_gate):
        return []
    axes = long - value_long  # An outer product gives each member a copy of the value.
    if factor.is_gate and factor.has_passed_a_layer and factor.shape[-1] == 1:
        axes = {axis for axis in long if not value.holds_examples(axis)}
    return [_label(Group(is_mixed=True), factor.shape, [x], (factor.shape[x],)) for x in axes]
