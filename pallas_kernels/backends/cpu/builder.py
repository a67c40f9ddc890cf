"""llvmlite's builder, with loops, struct fields and calls into the C library."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir

from pallas_kernels.backends.cpu import ffi

BIT, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
POINTER, VOID = ir.PointerType(), ir.VoidType()
NULL = POINTER(None)


def _type_name(kind: ir.Type) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{kind.element.intrinsic_name}"
    return kind.intrinsic_name


class Builder(ir.IRBuilder):
    """Writes the body of one new function."""

    def __init__(
        self, module: ir.Module, name: str, result: ir.Type, arguments: Sequence[ir.Type]
    ) -> None:
        function = ir.Function(module, ir.FunctionType(result, arguments), name)
        super().__init__(function.append_basic_block())

    def call_named(self, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
        """Calls a function that LLVM or the C library provides."""
        if name not in self.module.globals:
            ir.Function(self.module, ir.FunctionType(result, [x.type for x in args]), name)
        return self.call(self.module.globals[name], args)

    def intrinsic(self, name: str, *args: ir.Value) -> ir.Value:
        """Calls an LLVM intrinsic whose result has the type of its first argument."""
        return self.call_named(f"llvm.{name}.{_type_name(args[0].type)}", args[0].type, *args)

    def copy(self, target: ir.Value, source: ir.Value, size: ir.Value) -> None:
        self.call_named("llvm.memcpy.p0.p0.i64", VOID, target, source, size, BIT(0))

    def clear(self, target: ir.Value, size: int) -> None:
        self.call_named("llvm.memset.p0.i64", VOID, target, I8(0), I64(size), BIT(0))

    def stack(self, size: int) -> ir.Value:
        """Bytes on the stack, set to zero when the function begins."""
        with self.goto_entry_block():
            memory = self.alloca(I8, size)
            memory.align, memory.type = 64, POINTER
            self.clear(memory, size)
        return memory

    def text(self, message: str) -> ir.Value:
        """A C string on the stack."""
        data = bytearray(message.encode() + b"\0")
        memory = self.stack(len(data))
        self.store(ir.ArrayType(I8, len(data))(data), memory)
        return memory

    def offset(self, pointer: ir.Value, index: ir.Value, itemsize: int = 1) -> ir.Value:
        return self.gep(pointer, [self.mul(index, I64(itemsize))], source_etype=I8)

    def field(self, pointer: ir.Value, struct: Any, path: str) -> ir.Value:
        """The address of a field of a ctypes struct."""
        return self.offset(pointer, I64(ffi.locate(struct, path)[0]))

    def read(self, pointer: ir.Value, struct: Any, path: str) -> ir.Value:
        kind = ffi.locate(struct, path)[1]
        own = POINTER if kind is ctypes.c_void_p else ir.IntType(8 * ctypes.sizeof(kind))
        return self.load(self.field(pointer, struct, path), typ=own)

    def write(self, pointer: ir.Value, struct: Any, values: dict[str, ir.Value]) -> None:
        for path, value in values.items():
            self.store(value, self.field(pointer, struct, path))

    def less(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.icmp_signed("<", a, b)

    def ceil_div(self, size: ir.Value, unit: int) -> ir.Value:
        return self.udiv(self.add(size, I64(unit - 1)), I64(unit))

    def splat(self, x: ir.Value, lanes: int) -> ir.Value:
        """A vector of copies of a scalar."""
        single = self.insert_element(ir.VectorType(x.type, 1)(None), x, I32(0))
        return self.pick(single, single, [0] * lanes)

    def pick(self, a: ir.Value, b: ir.Value, lanes: Sequence[int]) -> ir.Value:
        """These lanes of two vectors laid end to end."""
        return self.shuffle_vector(a, b, ir.VectorType(I32, len(lanes))(list(lanes)))

    def concatenate(self, vectors: Sequence[ir.Value]) -> ir.Value:
        """Lays a power of two of equal vectors end to end."""
        if len(vectors) == 1:
            return vectors[0]
        half = len(vectors) // 2
        a, b = self.concatenate(vectors[:half]), self.concatenate(vectors[half:])
        return self.pick(a, b, range(2 * a.type.count))

    @contextlib.contextmanager
    def repeat(self, condition: Callable[[], ir.Value]) -> Iterator[None]:
        """A while loop."""
        test, body, done = (self.append_basic_block() for _ in range(3))
        self.branch(test)
        self.position_at_end(test)
        self.cbranch(condition(), body, done)
        self.position_at_end(body)
        yield
        self.branch(test)
        self.position_at_end(done)

    @contextlib.contextmanager
    def count(self, start: ir.Value, stop: ir.Value, step: int = 1) -> Iterator[ir.Value]:
        """A loop over `range(start, stop, step)`."""
        counter = Variable(self, start)
        with self.repeat(lambda: self.less(counter.get(), stop)):
            yield counter.get()
            counter.add(I64(step))


class Variable:
    """A value that a loop changes."""

    def __init__(self, code: Builder, initial: ir.Value) -> None:
        self._code, self._type, self._memory = code, initial.type, code.stack(8)
        code.store(initial, self._memory)

    def get(self) -> ir.Value:
        return self._code.load(self._memory, typ=self._type)

    def set(self, value: ir.Value) -> None:
        self._code.store(value, self._memory)

    def add(self, amount: ir.Value) -> None:
        self.set(self._code.add(self.get(), amount))
