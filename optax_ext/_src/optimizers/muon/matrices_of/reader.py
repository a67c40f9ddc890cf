"""Goes through the trace of a loss, and follows each weight to the products that use it."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from optax_ext._src.optimizers.muon.matrices_of import arithmetic, groups, moves
from optax_ext._src.optimizers.muon.matrices_of.products import Products
from optax_ext._src.optimizers.muon.matrices_of.uses import Findings, Sides, follow
from optax_ext._src.optimizers.muon.matrices_of.values import (
    Operand,
    Roles,
    Shape,
    Sources,
    Track,
    Value,
    computed_from,
    merged,
    moved,
    union,
)
from pallas_kernels.tracing import jaxprs
from pallas_kernels.tracing.jaxprs import Equation, Jaxpr

_ROUNDS = 3
"""Those of a loop that are read: a first, a middle and a last one."""
_FORWARD_PASS = {"shard_map": "jaxpr", "custom_vjp_call": "call_jaxpr"}


def _shape(aval: Any) -> Shape:
    return tuple(getattr(aval, "shape", ()))


def _is_of(aval: Any, kind: Any) -> bool:
    return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, kind)


def trained(position: int, shape: Shape) -> Value:
    return Value(shape, weights=frozenset({Track.whole(position, shape)}))


def untrained(name: Hashable, aval: Any) -> Value:
    """Data or a frozen weight, unless it is a random key or a single number."""
    is_key = _is_of(aval, jax.dtypes.prng_key) or _is_of(aval, jnp.uint32)
    is_number = not _shape(aval) and not _is_of(aval, jnp.integer)
    return Value(_shape(aval), untrained=frozenset(() if is_key or is_number else {name}))


def _constant(aval: Any, value: Any) -> Value:
    return untrained(id(value), aval) if _shape(aval) else Value(())


def _is_gate(equation: Equation, inputs: Sequence[Value]) -> bool:
    if equation.name in ("exp", "logistic") or _is_of(equation.avals[0], jnp.bool_):
        return True
    pairs = zip(inputs, equation.input_avals, strict=True)
    values = [x for x, aval in pairs if not _is_of(aval, jnp.integer)]  # Indices only move them.
    varying = [x for x in values if x.has_passed_a_layer] or [x for x in values if x.untrained]
    return bool(varying) and all(x.is_gate for x in varying)


def _see_cut(operand: Value, sources: Sources, shape: Shape) -> None:
    """Notes the uses whose outputs are cut where `sections` would cut them."""
    sides = {axis: side for axes, side in zip(sources, shape, strict=True) for axis in axes}
    for track in operand.fresh:
        use = track.owner
        for axis in sorted(track.holding(min(track.long(use.outputs), default=-1)))[:1]:
            use.is_split |= sides.get(axis, 1) < operand.shape[axis]


class Reader:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._products = Products(findings)

    def read(self, function: Jaxpr, inputs: Sequence[Value]) -> list[Value]:
        return jaxprs.interpret(function, inputs, constant=_constant, apply=self._apply)

    def _apply(self, equation: Equation, inputs: list[Value]) -> Sequence[Value]:
        name, params = equation.name, equation.params
        shapes = list(map(_shape, equation.avals))
        if name in moves.ONE_BY_ONE or not shapes:
            return inputs[: len(shapes)]
        if name == "stop_gradient":
            frozen = frozenset(("weight", x.owner) for x in inputs[0].weights)
            return [inputs[0]._replace(weights=frozenset(), untrained=inputs[0].untrained | frozen)]
        if equation.callee is not None or name in _FORWARD_PASS:
            return self._call(equation.callee or params[_FORWARD_PASS[name]], inputs, shapes)
        if name == "cond":
            branches = [self.read(branch, inputs[1:]) for branch in params["branches"]]
            return list(map(merged, zip(*branches, strict=True), shapes))
        if name == "while":
            return self._while(params["body_jaxpr"], inputs[params["cond_nconsts"] :], len(shapes))
        if name == "scan" and (scan := jaxprs.scan_of(equation, equation.input_avals)):
            return self._scan(params["jaxpr"], scan, inputs, shapes)
        roles = moves.roles_in(name, params, [len(x.shape) for x in inputs])
        if roles and roles[0].contracted:
            is_dot = name != "conv_general_dilated"
            product = self._products.of_dot if is_dot else self._products.of_convolution
            left, right = map(Operand, inputs, roles)
            return [product(left, right, shapes[0])]
        if roles:
            results = [arithmetic.result_of("mul", list(map(_lined_up, inputs, roles)), shapes[0])]
        elif name in moves.ARITHMETIC and len(shapes) == 1:
            results = [arithmetic.result_of(name, inputs, shapes[0])]
        elif inputs and moves.sources_of(name, params, inputs[0].shape, shapes[0]) is not None:
            results = [self._rearranged(equation, inputs, shape) for shape in shapes]
        else:
            results = self._unreadable(name, inputs, shapes)
        return [x._replace(is_gate=_is_gate(equation, inputs)) for x in results]

    def _call(self, function: Jaxpr, inputs: list[Value], shapes: list[Shape]) -> list[Value]:
        """Within a `shard_map`, arrays have other shapes."""
        inner = (_shape(x.aval) for x in jaxprs.body_of(function).invars)
        results = self.read(
            function, [x._replace(shape=own) for x, own in zip(inputs, inner, strict=True)]
        )
        return [x._replace(shape=own) for x, own in zip(results, shapes, strict=True)]

    def _while(self, body: Jaxpr, inputs: list[Value], carries: int) -> list[Value]:
        constants, carry = inputs[:-carries], inputs[-carries:]
        for _ in range(_ROUNDS):
            carry = self.read(body, [*constants, *carry])
        return carry

    def _scan(
        self, body: Jaxpr, scan: jaxprs.Scan, inputs: list[Value], shapes: list[Shape]
    ) -> list[Value]:
        def sliced(stack: Value) -> Value:
            groups.see_scan(stack)
            tracks = frozenset(x._replace(scanned=x.scanned + x.axes[0]) for x in stack.weights)
            sources = moves.without([0], len(stack.shape))
            return stack._replace(weights=tracks).moved(sources, stack.shape[1:])

        constants, rest = inputs[: scan.constants], inputs[scan.constants :]
        carry, slices = rest[: scan.carries], list(map(sliced, rest[scan.carries :]))
        stacks = [Value(shape, is_gate=True) for shape in shapes[scan.carries :]]
        for _ in range(min(scan.options["length"], _ROUNDS)):
            results = self.read(body, [*constants, *carry, *slices])
            carry = results[: scan.carries]
            stacks = [
                merged([old, new.moved(moves.with_new(0, len(new.shape)), old.shape)], old.shape)
                for old, new in zip(stacks, results[scan.carries :], strict=True)
            ]
        return [*carry, *stacks]

    def _rearranged(self, equation: Equation, inputs: list[Value], shape: Shape) -> Value:
        name, operand = equation.name, inputs[0]
        sources = moves.sources_of(name, equation.params, operand.shape, shape)
        assert sources is not None
        if name in moves.JOINS:
            parts = [x for x in inputs if len(x.shape) == len(operand.shape)]
            return merged([x.moved(sources, shape) for x in parts], shape)
        is_chosen = name == "gather" or any(x.untrained or x.has_passed_a_layer for x in inputs[1:])
        is_fixed = name in moves.SELECTS and not is_chosen
        groups.see_move(operand, sources, is_sum=name in moves.REDUCES, is_fixed=is_fixed)
        if is_fixed:
            _see_cut(operand, sources, shape)
        if name in moves.SELECTS and is_chosen:
            return self._chosen(inputs, sources, shape)
        return operand.moved(sources, shape)

    def _chosen(self, inputs: list[Value], sources: Sources, shape: Shape) -> Value:
        """Rows of a table are a lookup. Whole matrices, such as experts, stay weights."""
        table, whole = inputs[0], computed_from(inputs, shape)
        if table.has_passed_a_layer and not table.is_trained:
            return whole._replace(labels=moved(table.labels, sources, shape))
        kept = [axis for axes in sources for axis in axes]
        sides = Sides([axis for axis in range(len(table.shape)) if axis not in kept], kept)
        if not table.weights:
            frozen = Track.whole(None, table.shape)
            is_lookup = frozen.may_be_matrix and len(frozen.long(kept)) == 1
            return whole._replace(has_passed_a_layer=is_lookup or table.has_passed_a_layer)
        matrices = (x for x in table.weights if x.may_be_matrix)
        tables = [x for x in matrices if not x.moved(sources, shape).may_be_matrix]
        if not tables:
            return table.moved(sources, shape)._replace(uses=whole.uses, has_passed_a_layer=True)
        uses = [use for track in tables for use in self._findings.add(track, sides, is_first=True)]
        self._findings.indexed.update(x.owner for x in tables if isinstance(x.owner, int))
        return whole._replace(uses=whole.uses.union(uses), has_passed_a_layer=True)

    def _unreadable(self, name: str, inputs: list[Value], shapes: list[Shape]) -> list[Value]:
        """It may hold a product of any weight that enters it, or else attention."""
        weights = [track for x in inputs if x.is_trained for track in x.weights]
        matrices = [track for track in weights if track.may_be_matrix]
        for track in matrices:
            reason = f"it passes through {name.removesuffix('_call')}, which cannot be read"
            self._findings.lose(track, reason)
        result = computed_from(inputs, ())
        if matrices:
            follow(result.uses)
            result = result._replace(has_passed_a_layer=True)
        if sum(x.has_passed_a_layer for x in inputs) > 2:
            for value in inputs:
                groups.see_attention_kernel(value)
        return [
            result._replace(shape=shape, labels=union(x.labels for x in inputs if x.shape == shape))
            for shape in shapes
        ]


def _lined_up(value: Value, roles: Roles) -> Value:
    """An operand of a product that contracts nothing, with the axes of the result."""
    shape = tuple(value.shape[axes[0]] if axes else 1 for axes in roles.sources)
    return value.moved(roles.sources, shape)
