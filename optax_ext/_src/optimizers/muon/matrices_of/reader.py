"""Follows each weight through the trace of a loss, to the products that use it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from optax_ext._src.optimizers.muon.matrices_of import moves
from optax_ext._src.optimizers.muon.matrices_of.moves import Roles, Shape
from optax_ext._src.optimizers.muon.matrices_of.values import (
    Origins,
    Product,
    Track,
    Value,
    computed_from,
    merged,
)
from pallas_kernels.tracing import jaxprs
from pallas_kernels.tracing.jaxprs import Equation, Jaxpr

_ROUNDS = 3
"""Those of a scan that are read: a first, a middle and a last one."""


def _shape(aval: Any) -> Shape:
    return tuple(getattr(aval, "shape", ()))


class Reader:
    def __init__(self, shapes: Mapping[int, Shape]) -> None:
        """`shapes` are those of the weights, by position."""
        self._shapes = shapes
        self.uses: dict[int, list[Product]] = {weight: [] for weight in shapes}
        self.indexed: set[int] = set()
        self.unread: dict[int, str] = {}
        """The weights that could not be followed, with the reason."""

    def weight(self, position: int) -> Value:
        shape = self._shapes[position]
        track = Track(position, tuple(frozenset({axis}) for axis in range(len(shape))))
        return Value(shape, weights=frozenset({track}), has_weight=True)

    def read(self, function: Jaxpr, inputs: Sequence[Value]) -> list[Value]:
        return jaxprs.interpret(
            function, inputs, constant=lambda aval, _: Value(_shape(aval)), apply=self._apply
        )

    def long(self, weight: int, origins: Origins) -> Origins:
        """The axes among these that have more than one element."""
        return frozenset(axis for axis in origins if self._shapes[weight][axis] > 1)

    def _may_be_matrix(self, track: Track) -> bool:
        assert isinstance(track.owner, int)
        long_axes = sum(bool(self.long(track.owner, origins)) for origins in track.axes)
        return max(long_axes, len(self.long(track.owner, track.origins))) > 1

    def _apply(self, equation: Equation, inputs: list[Value]) -> Sequence[Value]:
        name, params = equation.name, equation.params
        shapes = list(map(_shape, equation.avals))
        if not any(x.has_weight for x in inputs):
            return list(map(Value, shapes))
        if name in moves.ONE_BY_ONE:
            return inputs
        if name in moves.ARITHMETIC and len(shapes) == 1:
            return [self._arithmetic(inputs, shapes[0])]
        if name == "stop_gradient":
            return [inputs[0]._replace(weights=frozenset())]
        if equation.callee is not None or name == "shard_map":
            return self._call(equation.callee or params["jaxpr"], inputs, shapes)
        if name == "cond":
            branches = [self.read(branch, inputs[1:]) for branch in params["branches"]]
            return list(map(merged, zip(*branches, strict=True), shapes))
        if name == "scan" and (scan := jaxprs.scan_of(equation, equation.input_avals)):
            return self._scan(params["jaxpr"], scan, inputs, shapes)
        if roles := moves.roles_in(name, params, [len(x.shape) for x in inputs]):
            return [self._product(inputs[:2], roles, shapes[0])]
        if shapes and moves.sources_of(name, params, inputs[0].shape, shapes[0]) is not None:
            return [self._rearranged(equation, inputs, shape) for shape in shapes]
        return self._unreadable(name, inputs, shapes)

    def _call(self, function: Jaxpr, inputs: list[Value], shapes: list[Shape]) -> list[Value]:
        """Within a `shard_map`, arrays have other shapes."""
        inner = (_shape(x.aval) for x in jaxprs.body_of(function).invars)
        results = self.read(
            function, [x._replace(shape=own) for x, own in zip(inputs, inner, strict=True)]
        )
        return [x._replace(shape=own) for x, own in zip(results, shapes, strict=True)]

    def _arithmetic(self, inputs: list[Value], shape: Shape) -> Value:
        """A weight stays one if it fills the result, and no activation does."""
        ranked = [x for x in inputs if len(x.shape) == len(shape)]
        kept = frozenset().union(*(x.kept for x in ranked))
        result = computed_from(inputs, shape)._replace(kept=kept)
        full = [x for x in inputs if x.shape == shape]
        weights = frozenset(
            track._replace(is_reworked=True)
            for x in full
            for track in x.weights
            if track.is_gathered
            or all(own or n == 1 for own, n in zip(track.axes, shape, strict=True))
        )
        if not weights or any(x.is_activation for x in full):
            return result
        return result._replace(weights=weights, is_activation=False)

    def _rearranged(self, equation: Equation, inputs: list[Value], shape: Shape) -> Value:
        name, operand = equation.name, inputs[0]
        sources = moves.sources_of(name, equation.params, operand.shape, shape)
        assert sources is not None
        if name in moves.JOINS:
            parts = [x for x in inputs if len(x.shape) == len(operand.shape)]
            return merged([x.moved(sources, shape) for x in parts], shape)
        result = operand.moved(sources, shape)
        if name not in moves.SELECTS:
            return result
        whole = computed_from(inputs, shape)  # An index may come from a router.
        for track in operand.weights:
            if self._may_be_matrix(track) and not self._may_be_matrix(track.moved(sources)):
                self.indexed.add(track.owner)  # type: ignore[arg-type]
                return whole._replace(is_activation=True)
        weights = (
            x._replace(is_gathered=x.is_gathered or name == "gather") for x in result.weights
        )
        return result._replace(weights=frozenset(weights), uses=whole.uses, has_weight=True)

    def _scan(
        self, body: Jaxpr, scan: jaxprs.Scan, inputs: list[Value], shapes: list[Shape]
    ) -> list[Value]:
        def sliced(stack: Value) -> Value:
            tracks = frozenset(x._replace(stacked=x.stacked | x.axes[0]) for x in stack.weights)
            sources = moves.without([0], len(stack.shape))
            return stack._replace(weights=tracks).moved(sources, stack.shape[1:])

        constants, rest = inputs[: scan.constants], inputs[scan.constants :]
        carry, slices = rest[: scan.carries], list(map(sliced, rest[scan.carries :]))
        stacks = list(map(Value, shapes[scan.carries :]))
        for _ in range(min(scan.options["length"], _ROUNDS)):
            results = self.read(body, [*constants, *carry, *slices])
            carry = results[: scan.carries]
            stacks = [
                merged([old, new.moved(moves.with_new(0, len(new.shape)), old.shape)], old.shape)
                for old, new in zip(stacks, results[scan.carries :], strict=True)
            ]
        return [*carry, *stacks]

    def _product(self, operands: list[Value], roles: list[Roles], shape: Shape) -> Value:
        uses: dict[Product, Track] = {}
        for own, other in ((0, 1), (1, 0)):
            # Data to which a weight was added is no weight itself, if it meets a plain one.
            meets_plain = any(not x.is_reworked for x in operands[other].weights)
            for track in operands[own].weights:
                if track.is_reworked and meets_plain:
                    continue
                if use := self._use(track, operands[own].shape, roles[own], operands[other]):
                    uses[use] = Track(use, track.axes).moved(roles[own].sources)
                    _mark_experts(operands[other], roles[other])
        result = computed_from(operands, shape)
        result = result._replace(is_activation=not all(x.is_weight for x in operands))
        if not any(x.is_weight for x in operands):
            moved = (x.moved(own.sources, shape) for x, own in zip(operands, roles, strict=True))
            return result._replace(kept=frozenset().union(*(x.kept for x in moved)))
        _follow(operands)
        kept = frozenset(track for use, track in uses.items() if len(use.outputs) > 1)
        return result._replace(uses=frozenset(uses), kept=kept)

    def _use(self, track: Track, shape: Shape, roles: Roles, other: Value) -> Product | None:
        """Records how the product uses this weight, if that is as a matrix."""
        weight = track.owner
        assert isinstance(weight, int)
        inputs, outputs = track.along(roles.contracted), track.along(roles.free)
        stacked = track.stacked | track.along(roles.batch)
        tokens = math.prod(shape[axis] for axis in roles.free if not track.axes[axis])
        if track.is_gathered and tokens > 1:
            self.indexed.add(weight)
        if not inputs or not outputs or len(self._shapes[weight]) < 2:
            return None
        if inputs & outputs or stacked & (inputs | outputs):
            if len(self.long(weight, inputs | outputs | stacked)) > 1:
                self.unread[weight] = "a reshape puts one of its axes to two uses"
            return None
        use = Product(weight, inputs, outputs, is_first=not other.has_weight)
        self.uses[weight].append(use)
        return use

    def _unreadable(self, name: str, inputs: list[Value], shapes: list[Shape]) -> list[Value]:
        """It may hold a product of any weight that enters it."""
        weights = [x.owner for value in inputs for x in value.weights if self._may_be_matrix(x)]
        reason = f"it passes through {name.removesuffix('_call')}, which cannot be read"
        self.unread |= dict.fromkeys(weights, reason)  # type: ignore[arg-type]
        if weights:
            _follow(inputs)
        result = computed_from(inputs, ())
        result = result._replace(is_activation=result.is_activation or bool(weights))
        # An activation function or a norm with a derivative of its own keeps its axes.
        return [
            result._replace(
                shape=shape, kept=frozenset().union(*(x.kept for x in inputs if x.shape == shape))
            )
            for shape in shapes
        ]


def _follow(values: Sequence[Value]) -> None:
    for value in values:
        for use in value.uses:
            use.is_followed = True


def _mark_experts(operand: Value, roles: Roles) -> None:
    """An axis that one weight's product keeps, and that the next takes as a batch, is a stack."""
    for track in operand.kept:
        use = track.owner
        assert isinstance(use, Product)
        experts = track.along(roles.batch) - track.along((*roles.contracted, *roles.free))
        use.outputs = use.outputs - experts or use.outputs
