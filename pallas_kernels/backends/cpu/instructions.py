"""Writes the operations of a graph as LLVM vector instructions, with the meaning that XLA gives.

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
from pallas_kernels.tracing.graph import Graph, Node, Operation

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
}
_ARITHMETIC = {
    "bool": _ON_BOOLEANS,
    **dict.fromkeys(("int8", "int16", "int32", "int64"), _ON_INTEGERS),
    **dict.fromkeys(("float32", "float64"), _ON_FLOATS),
}


def _upper_half(code: Builder, x: ir.Value) -> ir.Value:
    bits = code.bitcast(x, like(x, I32))
    return code.trunc(code.lshr(bits, _full(bits, 16)), like(x, I16))


def _to_bfloat16(code: Builder, x: ir.Value) -> ir.Value:
    bits = code.bitcast(x, like(x, I32))
    odd = code.and_(code.lshr(bits, _full(bits, 16)), _full(bits, 1))
    nearest = code.add(code.add(bits, _full(bits, 0x7FFF)), odd)
    is_nan = code.sext(code.fcmp_unordered("uno", x, x), bits.type)  # All ones, which is a NaN.
    return _upper_half(code, code.or_(nearest, is_nan))


def _is_rounded(node: Node) -> bool:
    """Whether the lower half of a float32's bits has just been cleared."""
    if node.operation != "bitcast_convert_type" or node.inputs[0].operation != "and":
        return False
    constants = (x for x in node.inputs[0].inputs if not x.maker and not x.aval.ndim)
    return any(np.array_equal(x.value, -0x10000) for x in constants)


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


def _instruction(operation: Operation) -> Instruction | None:
    name, inputs = operation.equation.name, [x.aval for x in operation.inputs]
    if len(operation.outputs) != 1:
        return None
    result = operation.outputs[0].aval
    if not inputs or any(x.dtype.name not in TYPES or x.ndim > 1 for x in (*inputs, result)):
        return None
    source, target = inputs[0].dtype, result.dtype
    if (
        name == "convert_element_type"
        and target == jnp.bfloat16
        and _is_rounded(operation.inputs[0])
    ):
        return _upper_half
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
    if name in ("broadcast_in_dim", "spread", "block_max"):  # These only move lanes.
        return lambda code, x: x
    if (
        name == "round"
        and source.itemsize >= 4
        and operation.equation.params["rounding_method"] == 1
    ):
        return _intrinsic("roundeven")
    return _ARITHMETIC.get(source.name, {}).get(name)


def _lacking(graph: Graph) -> str | None:
    arguments = set(jax.tree.leaves(graph.inputs))
    for operation in graph.operations_for(graph.outputs.values()):
        if any(x.aval.ndim and not x.maker and x not in arguments for x in operation.inputs):
            return "constant arrays"
        if _instruction(operation) is None:
            return f"{operation.equation.name} to {operation.outputs[0].aval.dtype}"
    return None


@functools.lru_cache(maxsize=256)
def lacks(signature: Signature) -> str | None:
    """Why no code can be generated for this signature, if so."""
    # LLVM packs a vector of booleans into bits, where XLA stores bytes.
    foreign = sorted({x.dtype.name for x in signature.operands} - (TYPES.keys() - {"bool"}))
    lacking = foreign[0] if foreign else _lacking(signature.graph)
    return lacking and f"the CPU kernel lacks {lacking}"


def constant(value: Any, dtype: np.dtype) -> ir.Value:
    element = TYPES[dtype.name]
    number = np.asarray(value, dtype)
    bits = number.view("int16") if dtype == jnp.bfloat16 else number
    return ir.VectorType(element, 1)([bits.item()])


def widen(code: Builder, x: ir.Value, lanes: int) -> ir.Value:
    """The vector itself, or if it is a scalar, that many copies."""
    return code.pick(x, x, [0] * lanes) if x.type.count == 1 < lanes else x


def emit(code: Builder, operation: Operation, inputs: Sequence[ir.Value]) -> ir.Value:
    """The operation's result, from vectors of one length."""
    instruction = _instruction(operation)
    assert instruction is not None, "`lacks` lets no such operation through"
    return instruction(code, *inputs)
