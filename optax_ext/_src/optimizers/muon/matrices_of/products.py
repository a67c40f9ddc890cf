"""Decides which operand of a product is the weight, and which the data.

A trained weight is known as such. A frozen one looks like data, and a product of weights looks like
an activation, so these are told by how they are used.
"""

import dataclasses
from collections.abc import Hashable, Sequence

from optax_ext._src.optimizers.muon.matrices_of import groups
from optax_ext._src.optimizers.muon.matrices_of.uses import Findings, MatrixUse, Sides, follow
from optax_ext._src.optimizers.muon.matrices_of.values import (
    EXAMPLES,
    FEATURES,
    LAST_LAYER,
    Factors,
    Operand,
    Origins,
    Shape,
    Track,
    Value,
    computed_from,
    moved,
    union,
)


@dataclasses.dataclass(eq=False)
class _Candidate:
    """A product with a factor that is not trained, which has met an activation.

    It is either a weight or a second stream of data. It is a weight if the axes that it gave to the
    result are features, which shows when a layer contracts them.
    """

    weight: Operand
    data: Value


def _fits_as_matrix(operand: Operand) -> bool:
    """Queries that are made of weights alone do not: the heads that they got are a batch here."""

    def fits(track: Track) -> bool:
        if isinstance(track.owner, Factors):
            own_batch = range(len(track.owner.operands[0].roles.batch))
            if set(track.along(operand.roles.batch)) - set(own_batch):
                return False
        return bool(track.along(operand.roles.contracted) and track.along(operand.roles.free))

    return any(map(fits, operand.value.weights))


def _is_frozen_layer(own: Operand, other: Operand) -> bool:
    """For an array that is not trained. Labels, masks and filters over the examples are none."""
    if not own.value.untrained or own.value.is_gate:
        return False
    if not other.value.has_passed_a_layer:
        is_other_array = other.value.untrained and not other.value.untrained & own.value.untrained
        if other.value.weights or own.roles.batch or not is_other_array:
            return False
    if any(other.value.holds_examples(axis) for axis in other.roles.batch):
        return False
    if not own.roles.free and (own.roles.batch or not other.roles.free):
        return False
    pairs = zip(own.roles.contracted, other.roles.contracted, strict=True)
    is_first = not other.value.has_passed_a_layer
    return is_first or any(
        own.value.shape[axis] > 1 and not other.value.holds_examples(met) for axis, met in pairs
    )


def _is_weight(own: Operand, other: Operand) -> bool:
    if not own.value.has_passed_a_layer:
        return bool(own.value.weights) or _is_frozen_layer(own, other)
    return own.value.is_trained and not other.value.is_trained and _fits_as_matrix(own)


def _chooses_matrices(gate: Value, stack: Operand) -> bool:
    """Whether a gate is contracted with the first axis of a stack, which mixes its matrices."""

    def is_stack(track: Track) -> bool:
        contracted = track.long(track.along(stack.roles.contracted))
        free = track.long(track.along(stack.roles.free))
        return len(contracted) == 1 and len(free) > 1 and contracted[0] < min(free)

    is_gate = gate.is_gate and not gate.weights
    return is_gate and stack.value.is_trained and all(map(is_stack, stack.value.weights))


def _may_be_factor(operand: Operand) -> bool:
    value, free = operand.value, operand.roles.free
    if not value.weights:
        return not value.has_passed_a_layer and len(free) == 1 and value.shape[free[0]] > 1
    if any(x.is_bent and isinstance(x.owner, Factors) for x in value.weights):
        return False
    return any(track.long(track.along(free)) for track in value.weights)


def _is_trained_factor(value: Value) -> bool:
    """A weight to which an array was added may be the data, with learned positions."""
    return value.is_trained and (value.has_passed_a_layer or not value.untrained)


class Products:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._frozen: set[Hashable] = set()
        """The arrays that have turned out to be frozen factors."""

    def of_convolution(self, data: Operand, kernel: Operand, shape: Shape) -> Value:
        """Only `vmap` puts several stored axes among the outputs, so all but the last stack."""
        self._settle_candidates(data, kernel)
        if not _is_weight(kernel, data):
            result = computed_from([data.value, kernel.value], shape)
            return result._replace(labels=self._candidates(kernel, data, shape))
        result = self._layer(kernel, data, shape, has_groups=False)
        for track in kernel.value.weights:
            for use in result.uses & set(self._findings.uses_of(track.owner)):
                use.outputs = track.long(use.outputs)[-1:] or use.outputs
        return result

    def of_dot(self, left: Operand, right: Operand, shape: Shape) -> Value:
        pairs = (left, right), (right, left)
        for own, other in pairs:
            self._settle_candidates(own, other)
        for own, other in pairs:
            if _chooses_matrices(other.value, own):
                result = computed_from([own.value, other.value], shape)
                weights = moved(own.value.weights, own.roles.sources, shape)
                return result._replace(weights=weights, has_passed_a_layer=True)
        layers = [(own, other) for own, other in pairs if _is_weight(own, other)]
        if not layers:
            result = self._meeting(pairs, shape)
        elif len(layers) == 1:
            result = self._layer(*layers[0], shape, has_groups=True)
        else:
            results = [self._layer(*pair, shape, has_groups=False) for pair in layers]
            result = results[0]._replace(uses=union(x.uses for x in results), labels=frozenset())
        if result.has_passed_a_layer and _may_be_factor(left) and _may_be_factor(right):
            is_trained = _is_trained_factor(left.value) and _is_trained_factor(right.value)
            uses = list(result.uses) if layers else []
            factors = Factors((left, right), uses, is_trained=is_trained)
            result = result._replace(weights=frozenset({Track.whole(factors, shape)}))
        return result

    def _layer(self, weight: Operand, data: Operand, shape: Shape, *, has_groups: bool) -> Value:
        follow(data.value.uses | weight.value.uses)
        groups.see_layer(data)
        # A learned input, such as a query of its own, is like a row of an embedding.
        is_learned = bool(data.value.weights) and not data.value.untrained | weight.value.untrained
        is_first = not data.value.has_passed_a_layer and not is_learned
        kept = (x for x in data.value.labels if isinstance(x.owner, groups.Group))
        labels = {*moved(kept, data.roles.sources, shape), _kinds_of_axes(weight, shape)}
        uses: set[MatrixUse] = set()
        fresh: set[Track] = set()
        for track in weight.value.weights or [Track.whole(None, weight.value.shape)]:
            found = []
            if track.owner is not None:
                found = self._findings.add(track, Sides.of(weight), is_first=is_first)
            own = found if isinstance(track.owner, int) else []
            uses.update(found)
            for use in found:
                use.has_data = not data.value.is_trained
            fresh.update(moved([track._replace(owner=x) for x in own], weight.roles.sources, shape))
            if has_groups:
                labels.update(_tie_groups(own, track, weight, data, shape))
        return Value(
            shape,
            labels=frozenset(labels),
            fresh=frozenset(fresh),
            uses=frozenset(uses),
            untrained=data.value.untrained | weight.value.untrained,
            has_passed_a_layer=True,
        )

    def _meeting(self, pairs: Sequence[tuple[Operand, Operand]], shape: Shape) -> Value:
        """A product in which neither operand is known to be a weight."""
        labels: set[Track] = set()
        for own, other in pairs:
            labels.update(groups.see_meeting(own, other, shape))
            labels |= moved(own.value.labels, own.roles.sources, shape)
            labels |= self._candidates(own, other, shape)
        result = computed_from([own.value for own, _ in pairs], shape)
        is_gate = all(own.value.is_gate for own, _ in pairs)
        return result._replace(labels=frozenset(labels), is_gate=is_gate)

    def _candidates(self, own: Operand, other: Operand, shape: Shape) -> frozenset[Track]:
        shared = (own.value.untrained & other.value.untrained) - self._frozen
        if own.value.is_trained or shared or not other.value.has_passed_a_layer:
            return frozenset()
        if not _fits_as_matrix(own):
            return frozenset()
        label = Track.whole(_Candidate(own, other.value), own.value.shape)
        free = [[axis for axis in axes if axis in own.roles.free] for axes in own.roles.sources]
        return moved([label], free, shape)

    def _settle_candidates(self, data: Operand, other: Operand) -> None:
        if other.value.is_activation:
            return
        for label in data.value.labels:
            if isinstance(label.owner, _Candidate) and label.along(data.roles.contracted):
                weight = label.owner.weight
                self._frozen |= weight.value.untrained
                follow(label.owner.data.uses)
                for track in weight.value.weights:
                    follow(self._findings.add(track, Sides.of(weight), is_first=False))


def _kinds_of_axes(weight: Operand, shape: Shape) -> Track:
    kinds: dict[int, Origins] = dict.fromkeys(weight.roles.places(weight.roles.free), (FEATURES,))
    kinds |= dict.fromkeys(weight.roles.places(weight.roles.batch), ())
    axes = tuple(kinds.get(axis, (EXAMPLES,)) for axis in range(len(shape)))
    return Track(LAST_LAYER, (0, 0), axes)


def _tie_groups(
    uses: Sequence[MatrixUse], track: Track, weight: Operand, data: Operand, shape: Shape
) -> list[Track]:
    """Lines the weight's axes up with the data's groups. Returns the labels of its own groups."""
    labels = list(groups.of_result(track, weight, shape))
    met = zip(
        weight.roles.contracted + weight.roles.batch,
        data.roles.contracted + data.roles.batch,
        strict=False,  # The groups of a `ragged_dot` meet no axis.
    )
    ties = [(origin, [label.owner]) for origin, label in labels if origin is not None]
    for axis, other in met:
        ties += [(x, groups.on_axis(data.value, other)) for x in track.long(track.axes[axis])]
    for use in uses:
        for origin, found in ties:
            use.tie(origin, found)
    return [label for _, label in labels]
