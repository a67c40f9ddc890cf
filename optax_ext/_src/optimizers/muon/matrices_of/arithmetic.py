"""What becomes of weights and labels in an operation that works element by element."""

import itertools
from collections.abc import Sequence

from optax_ext._src.optimizers.muon.matrices_of import groups
from optax_ext._src.optimizers.muon.matrices_of.values import (
    Shape,
    Track,
    Value,
    computed_from,
    may_hold_data,
    moved,
    union,
)

_SUMS = frozenset({"add", "add_any", "sub"})
_SCALINGS = frozenset({"mul", "div", "neg"})


def _spread(value: Value, shape: Shape) -> list[Track]:
    """The matrices in an operand that is repeated, as a weight is for each example's mask."""
    sources = [(axis,) * (own == shape[axis]) for axis, own in enumerate(value.shape)]
    return [track for track in moved(value.weights, sources, shape) if track.may_be_matrix]


def _weights(name: str, operands: Sequence[Value], shape: Shape) -> frozenset[Track]:
    """A weight stays one under a mask, a scale or any function, but not beside an activation."""
    full = [x for x in operands if x.shape == shape]
    if any(x.is_activation and not x.is_gate for x in full):
        return frozenset()
    tracks = [track for x in full for track in x.weights]
    if not any(x.weights and not x.has_passed_a_layer for x in full):
        smaller = (x for x in operands if x.shape != shape and not x.has_passed_a_layer)
        tracks += [track for x in smaller for track in _spread(x, shape)]
    results = sum(x.has_passed_a_layer for x in full)
    if name in _SUMS or (name in _SCALINGS and results < 2):
        return frozenset(tracks)
    if any(map(may_hold_data, tracks)):
        return frozenset()
    return frozenset(track._replace(is_bent=True) for track in tracks)


def result_of(name: str, inputs: Sequence[Value], shape: Shape) -> Value:
    operands = [x for x in inputs if len(x.shape) == len(shape)]  # The others are scalars.
    labels = union(x.labels for x in operands)
    if name == "mul":
        for value, factor in itertools.permutations(operands, 2):
            labels = labels.union(groups.see_scaling(value, factor))
    results = [x for x in operands if x.has_passed_a_layer]
    is_fresh = name in _SUMS | _SCALINGS and len(results) == 1
    return computed_from(inputs, shape)._replace(
        weights=_weights(name, operands, shape),
        labels=labels,
        fresh=results[0].fresh if is_fresh else frozenset(),
    )
