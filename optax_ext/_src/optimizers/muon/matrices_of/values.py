"""What is known of an array in the trace: which weights it holds, and what it comes from."""

import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Self

Shape = tuple[int, ...]
Origins = tuple[int, ...]
"""Axes of the array that a track follows, in the order in which they are flattened."""
Sources = Sequence[Sequence[int]]
"""For each axis of an operation's result, the axes of its operand that it is made of."""

LAST_LAYER = "the last layer"
"""The owner of the label that says which axes that layer made, and which it took from the data."""
FEATURES, EXAMPLES = 0, 1


class Track(NamedTuple):
    """Where the axes of an earlier array lie in this one."""

    owner: Any
    """What it follows. For a trained weight that is its position among the parameters."""
    sides: Shape
    """The shape of the earlier array."""
    axes: tuple[Origins, ...]
    """For each axis of this array, those of the earlier one that it is made of."""
    scanned: Origins = ()
    is_bent: bool = False
    """Whether it has been through a function that is not linear."""

    @classmethod
    def whole(cls, owner: Any, shape: Shape) -> Self:
        return cls(owner, shape, tuple((axis,) for axis in range(len(shape))))

    def along(self, axes: Iterable[int]) -> Origins:
        return tuple(dict.fromkeys(origin for axis in axes for origin in self.axes[axis]))

    def holding(self, origin: int) -> set[int]:
        return {axis for axis, origins in enumerate(self.axes) if origin in origins}

    def long(self, origins: Iterable[int]) -> Origins:
        """Those that have more than one element."""
        return tuple(origin for origin in origins if self.sides[origin] > 1)

    @property
    def long_origins(self) -> Origins:
        return self.long(self.along(range(len(self.axes))))

    @property
    def may_be_matrix(self) -> bool:
        long_axes = sum(bool(self.long(origins)) for origins in self.axes)
        return max(long_axes, len(self.long_origins)) > 1

    def moved(self, sources: Sources, shape: Shape) -> Self:
        """Axes that were flattened come apart again, if a reshape restores their sizes."""
        axes = list(map(self.along, sources))
        for origins in {x for x in axes if len(x) > 1}:
            places = [axis for axis, own in enumerate(axes) if own == origins]
            if [shape[axis] for axis in places] == [self.sides[origin] for origin in origins]:
                for place, origin in zip(places, origins, strict=True):
                    axes[place] = (origin,)
        return self._replace(axes=tuple(axes))


def moved(tracks: Iterable[Track], sources: Sources, shape: Shape) -> frozenset[Track]:
    """Without those of which no axis is left."""
    results = (track.moved(sources, shape) for track in tracks)
    return frozenset(track for track in results if any(track.axes))


class Roles(NamedTuple):
    """What the axes of one operand are to a product."""

    contracted: tuple[int, ...]
    batch: tuple[int, ...]
    sources: Sources

    @property
    def free(self) -> tuple[int, ...]:
        return tuple(axis for axes in self.sources for axis in axes if axis not in self.batch)

    def places(self, axes: Iterable[int]) -> list[int]:
        """Where these axes of the operand lie in the result."""
        pairs = itertools.product(axes, enumerate(self.sources))
        return [place for axis, (place, own) in pairs if axis in own]


class Value(NamedTuple):
    shape: Shape
    weights: frozenset[Track] = frozenset()
    """The trained weights whose elements it holds, and the `Factors` that it is the product of."""
    labels: frozenset[Track] = frozenset()
    """What earlier products have noted on their results' axes, for later operations to find."""
    fresh: frozenset[Track] = frozenset()
    """The outputs of the uses that it is the result of, but for a bias or a scale."""
    uses: frozenset[Any] = frozenset()
    """The uses of weights that lead here, through no further layer."""
    untrained: frozenset[Hashable] = frozenset()
    """The arrays that it depends on and that are not trained: data, or frozen weights."""
    has_passed_a_layer: bool = False
    is_gate: bool = False
    """Whether it comes from a softmax, a sigmoid or a comparison, as a router's choice does."""

    def moved(self, sources: Sources, shape: Shape) -> Self:
        return self._replace(
            shape=shape,
            weights=moved(self.weights, sources, shape),
            labels=moved(self.labels, sources, shape),
            fresh=moved(self.fresh, sources, shape),
        )

    def holds_examples(self, axis: int) -> bool:
        """Or tokens, or pixels, in any case no features."""
        return any(x.owner is LAST_LAYER and x.axes[axis] == (EXAMPLES,) for x in self.labels)

    @property
    def is_activation(self) -> bool:
        """Whether it is one for certain. The result of a product may yet be used as a weight."""
        return self.has_passed_a_layer and not self.weights

    @property
    def is_trained(self) -> bool:
        """Whether it holds weights, and no product in it has a factor that may be the data."""
        return bool(self.weights) and not any(map(may_hold_data, self.weights))


class Operand(NamedTuple):
    value: Value
    roles: Roles


@dataclasses.dataclass(eq=False)
class Factors:
    """A product of two matrices that may be used as one weight, as `a @ b` in `x @ (w + a @ b)`."""

    operands: Sequence[Operand]
    uses: Sequence[Any]
    """How the product uses its operands by itself. They are withdrawn if it is a weight."""
    is_trained: bool
    """Whether both are. Otherwise one of them is frozen, or else is the data."""


def may_hold_data(track: Track) -> bool:
    return isinstance(track.owner, Factors) and not track.owner.is_trained


def union(sets: Iterable[frozenset[Any]]) -> frozenset[Any]:
    return frozenset().union(*sets)


def computed_from(values: Sequence[Value], shape: Shape) -> Value:
    """A result in which no axis can be told apart."""
    return Value(
        shape,
        uses=frozenset(use for x in values for use in x.uses if not use.is_followed),
        untrained=union(x.untrained for x in values),
        has_passed_a_layer=any(x.has_passed_a_layer for x in values),
    )


def merged(values: Sequence[Value], shape: Shape) -> Value:
    """A result that takes its elements from any of these, along the same axes."""
    is_activation = any(x.is_activation for x in values)
    return computed_from(values, shape)._replace(
        weights=union(x.weights for x in values if not is_activation),
        labels=union(x.labels for x in values),
        is_gate=all(x.is_gate for x in values),
    )
