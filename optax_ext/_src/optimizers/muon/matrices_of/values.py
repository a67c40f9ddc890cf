"""What is known of an array in the trace: which weights it holds, and what it comes from."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

Origins = frozenset[int]
"""Axes of a weight, as it is stored."""
Sources = Sequence[Sequence[int]]
"""For each axis of an operation's result, the axes of its operand that it is made of."""


@dataclasses.dataclass(eq=False)
class Product:
    """One product that a weight enters."""

    weight: int
    inputs: Origins
    outputs: Origins
    is_first: bool
    is_followed: bool = False
    """Whether its result reaches another weight's product."""

    @property
    def is_hidden(self) -> bool:
        return self.is_followed and not self.is_first


class Track(NamedTuple):
    """Where the axes of a weight lie in an array: in the weight itself, or in a product of it."""

    owner: int | Product
    """The weight's position, or the use that the array comes from."""
    axes: tuple[Origins, ...]
    stacked: Origins = frozenset()
    """Those that a scan has sliced."""
    is_reworked: bool = False
    """Whether it has been through arithmetic, as a masked or a normalised weight has."""
    is_gathered: bool = False

    def along(self, axes: Iterable[int]) -> Origins:
        return frozenset().union(*(self.axes[axis] for axis in axes))

    def moved(self, sources: Sources) -> Self:
        return self._replace(axes=tuple(map(self.along, sources)))

    @property
    def origins(self) -> Origins:
        return frozenset().union(*self.axes)


class Value(NamedTuple):
    shape: tuple[int, ...]
    weights: frozenset[Track] = frozenset()
    """The weights whose elements it holds."""
    kept: frozenset[Track] = frozenset()
    """The axes that earlier products have kept, which may yet turn out to be those of experts."""
    uses: frozenset[Product] = frozenset()
    """Those that lead here, through no other weight's product."""
    has_weight: bool = False
    """Whether it depends on any."""
    is_activation: bool = False
    """Whether it comes from a product with data, or from rows that were looked up."""

    def moved(self, sources: Sources, shape: tuple[int, ...]) -> Self:
        weights = frozenset(track.moved(sources) for track in self.weights)
        kept = frozenset(track.moved(sources) for track in self.kept)
        return self._replace(shape=shape, weights=weights, kept=kept)

    @property
    def is_weight(self) -> bool:
        return self.has_weight and not self.is_activation


def computed_from(values: Sequence[Value], shape: tuple[int, ...]) -> Value:
    """A result in which no axis can be told apart."""
    return Value(
        shape,
        uses=frozenset(use for x in values for use in x.uses if not use.is_followed),
        has_weight=any(x.has_weight for x in values),
        is_activation=any(x.is_activation for x in values),
    )


def merged(values: Sequence[Value], shape: tuple[int, ...]) -> Value:
    """A result that takes its elements from any of these, along the same axes."""
    result = computed_from(values, shape)
    weights = frozenset(track for x in values for track in x.weights if not result.is_activation)
    return result._replace(weights=weights, kept=frozenset().union(*(x.kept for x in values)))
