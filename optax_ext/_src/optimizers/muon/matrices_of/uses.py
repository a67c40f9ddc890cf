"""Records which stored axes of a weight are a product's inputs, and which its outputs."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from optax_ext._src.optimizers.muon.matrices_of import groups
from optax_ext._src.optimizers.muon.matrices_of.groups import Group
from optax_ext._src.optimizers.muon.matrices_of.values import Factors, Operand, Origins, Track


@dataclasses.dataclass(eq=False)
class MatrixUse:
    """One product in which a weight is a matrix."""

    inputs: Origins
    outputs: Origins
    is_first: bool
    is_followed: bool = False
    """Whether its result reaches a further layer."""
    is_split: bool = False
    """Whether its result is cut along the outputs at once."""
    has_data: bool = True
    """Otherwise the other operand is made of weights too."""
    is_withdrawn: bool = False
    groups: dict[int, list[Group]] = dataclasses.field(default_factory=dict)
    """By the stored axis, those that it lines up with."""

    @property
    def is_hidden(self) -> bool:
        return self.is_followed and not self.is_first

    def tie(self, origin: int, found: Sequence[Group]) -> None:
        self.groups.setdefault(origin, []).extend(found)
        for own, others in ((self.inputs, self.outputs), (self.outputs, self.inputs)):
            if origin in own and any(origin < other < max(own) for other in others):
                for group in found:
                    group.is_apart = True

    def settled(self, *, stacks_in_doubt: bool) -> tuple[Origins, Origins]:
        """The inputs and the outputs, once the whole trace has shown which axes are stacks."""
        inputs, outputs = set(self.inputs), set(self.outputs)
        for origin, found in self.groups.items():
            verdict = groups.is_stack(found)
            if origin not in self.inputs + self.outputs:
                if any(x.holds_heads and x.is_summed for x in found):
                    inputs.add(origin)  # Heads that are mapped over, and then added up.
            elif verdict or (verdict is None and stacks_in_doubt):
                inputs.discard(origin)
                outputs.discard(origin)
                # The two arrays that the weight met may have each other's parts.
                may_swap = origin > max(self.inputs) and any(x.is_mixed_by_data for x in found)
                if may_swap and stacks_in_doubt:
                    inputs = {origin}
        return tuple(sorted(inputs or [max(self.inputs)])), tuple(sorted(outputs))


def follow(uses: Iterable[MatrixUse]) -> None:
    for use in uses:
        use.is_followed = True


class Sides(NamedTuple):
    """Axes of an array, by what they are to the matrix that it is used as."""

    inputs: Sequence[int]
    outputs: Sequence[int]
    stack: Sequence[int] = ()

    @classmethod
    def of(cls, weight: Operand) -> "Sides":
        return cls(weight.roles.contracted, weight.roles.free, weight.roles.batch)


def _weights_in(track: Track) -> Iterator[int]:
    if not isinstance(track.owner, Factors):
        yield track.owner
    elif track.owner.is_trained:
        for operand in track.owner.operands:
            for own in operand.value.weights:
                yield from _weights_in(own)


class Findings:
    """All that is found out about the trained weights, by their positions."""

    def __init__(self) -> None:
        self._uses: dict[int, list[MatrixUse]] = collections.defaultdict(list)
        self.indexed: set[int] = set()
        self.unread: dict[int, str] = {}
        """Why a weight could not be followed all the way."""

    def uses_of(self, weight: int) -> list[MatrixUse]:
        """A product among weights, as for a norm, counts only if the weight meets no data."""
        uses = [use for use in self._uses[weight] if not use.is_withdrawn]
        return [use for use in uses if use.has_data] or uses

    def lose(self, track: Track, reason: str) -> None:
        if isinstance(track.owner, Factors) and track.owner.is_trained:
            _withdraw(track.owner)
        self.unread |= dict.fromkeys(_weights_in(track), reason)

    def add(self, track: Track, sides: Sides, *, is_first: bool) -> list[MatrixUse]:
        """Records a use of the array that the track lies in. Returns those that give the result."""
        inputs, outputs = track.along(sides.inputs), track.along(sides.outputs)
        if not inputs or not outputs or len(track.sides) < 2:
            return []
        stack = {*track.scanned, *track.along(sides.stack)}
        if set(inputs) & set(outputs) or stack & {*inputs, *outputs}:
            if len(track.long({*inputs, *outputs, *stack})) > 1:
                self.lose(track, "a reshape puts one of its axes to two uses")
            return []
        if isinstance(track.owner, Factors):
            return self._add_factors(track.owner, Sides(inputs, outputs), is_first=is_first)
        use = MatrixUse(inputs, outputs, is_first=is_first)
        self._uses[track.owner].append(use)
        return [use]

    def _add_factors(self, factors: Factors, sides: Sides, *, is_first: bool) -> list[MatrixUse]:
        """As if the data went through one factor, and then through the other."""

        def own(operand: Operand, places: Sequence[int]) -> list[int]:
            axes = (axis for place in places for axis in operand.roles.sources[place])
            return [axis for axis in axes if axis in operand.roles.free]

        def add(operand: Operand, sides: Sides, *, is_first: bool) -> list[MatrixUse]:
            tracks = operand.value.weights
            return [use for track in tracks for use in self.add(track, sides, is_first=is_first)]

        _withdraw(factors)
        early, late = sorted(
            factors.operands, key=lambda x: (not own(x, sides.inputs), bool(own(x, sides.outputs)))
        )
        outputs = [*early.roles.contracted, *own(early, sides.outputs)]
        follow(add(early, Sides(own(early, sides.inputs), outputs), is_first=is_first))
        inputs = [*late.roles.contracted, *own(late, sides.inputs)]
        return add(late, Sides(inputs, own(late, sides.outputs)), is_first=False)


def _withdraw(factors: Factors) -> None:
    for use in factors.uses:
        use.is_withdrawn = True
