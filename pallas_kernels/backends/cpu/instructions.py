"""Writes a graph as LLVM vector instructions, with the meaning that XLA gives each primitive.

Every value is a vector: a scalar has one lane. Nothing here can trap or call a library.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from llvmlite import ir

from pallas_kernels.backends.cpu.builder import BIT, I8, I16, I32, I64, Builder
from pallas_kernels.backends.cpu.trace import Signature
from pallas_kernels.graph import Graph, Node, Step
from pallas_kernels.task import BLOCK

F32, F64 = ir.FloatType(), ir.DoubleType()
TYPES = {
    "bool": BIT,
    "int8": I8,
    "int16": I16,
    "int32": I32,
    "int64": I64,
    "bfloat16": I16,  # LLVM would convert its own bfloat type through a library on some chips.
    "float16": ir.HalfType(),
    "float32": F32,
    "float64": F64,
}
Instruction = Callable[..., ir.Value]


def like(x: ir.Value, element: ir.Type) -> ir.Type:
    return ir.VectorType(element, x.type.count)


def _full(x: ir.Value, value: float) -> ir.Value:
    return x.type([value] * x.type.count)


def _method(name: str, *first: str, **options: Any) -> Instruction:
    return lambda code, *args: getattr(code, name)(*first, *args, **options)


def _intrinsic(name: str) -> Instruction:
    return lambda code, *args: code.intrinsic(name, *args)


def _extreme(order: str) -> Instruction:
    """A maximum or minimum that hands on a NaN from either side."""

    def instruction(code: Builder, a: ir.Value, b: ir.Value) -> ir.Value:
        plain = code.select(code.fcmp_ordered(order, a, b), a, b)
        return code.select(code.fcmp_unordered("uno", a, a), a, plain)

    return instruction


def _shift(name: str) -> Instruction:
    """LLVM leaves a shift by the whole width undefined, where XLA shifts every bit out."""

    def instruction(code: Builder, x: ir.Value, places: ir.Value) -> ir.Value:
        last = _full(x, x.type.element.width - 1)
        if name == "ashr":
            return code.ashr(x, code.intrinsic("umin", places, last))
        fits = code.icmp_unsigned("<=", places, last)
        return code.select(fits, getattr(code, name)(x, places), _full(x, 0))

    return instruction


def _block_max(code: Builder, x: ir.Value) -> ir.Value:
    """Folds the halves of all blocks at once, so that they share their shuffles."""
    blocks, width = x.type.count // BLOCK, BLOCK
    while width > 1:
        half = width // 2
        lower = [block * width + lane for block in range(blocks) for lane in range(half)]
        upper = [lane + half for lane in lower]
        x, width = code.intrinsic("smax", code.pick(x, x, lower), code.pick(x, x, upper)), half
    return x


def _spread(code: Builder, x: ir.Value) -> ir.Value:
    return code.pick(x, x, [lane // BLOCK for lane in range(x.type.count * BLOCK)])


_ORDERS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}
_ON_FLOATS: dict[str, Instruction] = {
    # XLA too lets a product and a sum become one instruction.
    **{name: _method(f"f{name}", flags=("contract",)) for name in ("add", "sub", "mul")},
    "div": _method("fdiv"),
    "neg": _method("fneg"),
    "abs": _intrinsic("fabs"),
    "sqrt": _intrinsic("sqrt"),
    "max": _extreme(">"),
    "min": _extreme("<"),
    **{name: _method("fcmp_ordered", order) for name, order in _ORDERS.items()},
    "ne": _method("fcmp_unordered", "!="),
}
_ON_BOOLEANS: dict[str, Instruction] = {
    "and": _method("and_"),
    "or": _method("or_"),
    "xor": _method("xor"),
    "not": _method("not_"),
}
_ON_INTEGERS: dict[str, Instruction] = {
    **_ON_BOOLEANS,
    **{name: _method(name) for name in ("add", "sub", "mul")},
    "neg": lambda code, x: code.sub(_full(x, 0), x),
    "abs": lambda code, x: code.intrinsic("abs", x, BIT(0)),
    "max": _intrinsic("smax"),
    "min": _intrinsic("smin"),
    "shift_left": _shift("shl"),
    "shift_right_logical": _shift("lshr"),
    "shift_right_arithmetic": _shift("ashr"),
    **{name: _method("icmp_signed", order) for name, order in (_ORDERS | {"ne": "!="}).items()},
    "block_max": _block_max,
    "spread": _spread,
}
_ARITHMETIC = {
    "bool": _ON_BOOLEANS,
    **dict.fromkeys(("int8", "int16", "int32", "int64"), _ON_INTEGERS),
    **dict.fromkeys(("float32", "float64"), _ON_FLOATS),
}


def _to_bfloat16(code: Builder, x: ir.Value) -> ir.Value:
    bits = code.bitcast(x, like(x, I32))
    odd = code.and_(code.lshr(bits, _full(bits, 16)), _full(bits, 1))
    nearest = code.add(code.add(bits, _full(bits, 0x7FFF)), odd)
    quiet = code.or_(bits, _full(bits, 0x400000))
    # Asking whether anything is cut off lets LLVM drop all this for a rounded value.
    inexact = code.icmp_unsigned("!=", code.and_(bits, _full(bits, 0xFFFF)), _full(bits, 0))
    bits = code.select(code.and_(inexact, code.fcmp_unordered("uno", x, x)), quiet, nearest)
    return code.trunc(code.lshr(bits, _full(bits, 16)), like(x, I16))


def _convert(source: np.dtype, target: np.dtype, code: Builder, x: ir.Value) -> ir.Value:
    kind, single = like(x, TYPES[target.name]), np.dtype("float32")
    if source == target:
        return x
    if not jnp.issubdtype(target, jnp.floating):
        widen = code.zext if source == np.bool_ else code.sext
        return code.trunc(x, kind) if target.itemsize < source.itemsize else widen(x, kind)
    if single not in (source, target) and min(source.itemsize, target.itemsize) == 2:
        return _convert(single, target, code, _convert(source, single, code, x))
    if not jnp.issubdtype(source, jnp.floating):
        return code.uitofp(x, kind) if source == np.bool_ else code.sitofp(x, kind)
    if source == jnp.bfloat16:
        bits = code.zext(x, like(x, I32))
        return code.bitcast(code.shl(bits, _full(bits, 16)), kind)
    if target == jnp.bfloat16:
        return _to_bfloat16(code, x)
    return code.fptrunc(x, kind) if target.itemsize < source.itemsize else code.fpext(x, kind)


def _instruction(step: Step) -> Instruction | None:
    name, inputs = step.equation.name, [x.aval for x in step.inputs]
    if len(step.outputs) != 1:
        return None
    result = step.outputs[0].aval
    if not inputs or any(x.dtype.name not in TYPES or x.ndim > 1 for x in (*inputs, result)):
        return None
    source, target = inputs[0].dtype, result.dtype
    if name == "convert_element_type":
        is_defined = jnp.issubdtype(target, jnp.floating) or (
            target.kind == "i" and source.kind in "ib"
        )
        return (
            functools.partial(_convert, source, target) if is_defined or source == target else None
        )
    if name == "bitcast_convert_type" and source.itemsize == target.itemsize:
        return lambda code, x: code.bitcast(x, like(x, TYPES[target.name]))
    if name == "select_n" and source == np.bool_:
        return lambda code, which, no, yes: code.select(which, yes, no)
    if name == "broadcast_in_dim":
        return lambda code, x: x
    if name == "round" and source.itemsize >= 4 and step.equation.params["rounding_method"] == 1:
        return _intrinsic("roundeven")
    return _ARITHMETIC.get(source.name, {}).get(name)


def _lacking(graph: Graph) -> str | None:
    arguments = set(jax.tree.leaves(graph.inputs))
    for step in graph.steps_for(graph.outputs.values()):
        if any(x.aval.ndim and not x.step and x not in arguments for x in step.inputs):
            return "constant arrays"
        if _instruction(step) is None:
            return f"{step.equation.name} to {step.outputs[0].aval.dtype}"
    return None


@functools.lru_cache(maxsize=256)
def lacks(signature: Signature) -> str | None:
    """Why no code can be generated for this signature, if so."""
    # LLVM packs a vector of booleans into bits, where XLA stores bytes.
    foreign = sorted({x.dtype.name for x in signature.operands} - (TYPES.keys() - {"bool"}))
    lacking = foreign[0] if foreign else _lacking(signature.graph)
    return lacking and f"the CPU kernel lacks {lacking}"


def _constant(code: Builder, value: Any, dtype: np.dtype) -> ir.Value:
    if dtype == np.bool_:
        return ir.VectorType(BIT, 1)([int(value)])
    bits = np.asarray(value, dtype).view(f"int{8 * dtype.itemsize}")
    word = ir.VectorType(ir.IntType(8 * dtype.itemsize), 1)([int(bits)])
    return code.bitcast(word, like(word, TYPES[dtype.name]))


def widen(code: Builder, x: ir.Value, lanes: int) -> ir.Value:
    """The vector itself, or if it is a scalar, that many copies."""
    return code.pick(x, x, [0] * lanes) if x.type.count == 1 < lanes else x


def emit(code: Builder, graph: Graph, args: Sequence[ir.Value]) -> list[ir.Value]:
    """The graph's results."""
    values = dict(zip(jax.tree.leaves(graph.inputs), args, strict=True))

    def read(node: Node) -> ir.Value:
        return values[node] if node in values else _constant(code, node.value, node.aval.dtype)

    for step in graph.steps_for(graph.outputs.values()):
        instruction, (result,) = _instruction(step), step.outputs
        assert instruction is not None, "`lacks` lets no such step through"
        inputs = [widen(code, read(x), result.aval.size) for x in step.inputs]
        values[result] = instruction(code, *inputs)
    return [read(x) for x in graph.outputs.values()]
