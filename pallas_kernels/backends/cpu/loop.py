"""The generated function that runs a body over one chunk of one task.

The short tile at the end of a line is copied to the stack and back. So the body exists once, and
no load or store ever reaches past the end of an array.
"""

import dataclasses
from collections.abc import Sequence

from llvmlite import ir

from pallas_kernels.backends.cpu import ffi
from pallas_kernels.backends.cpu.builder import BIT, I8, I32, I64, POINTER, VOID, Builder, Variable
from pallas_kernels.backends.cpu.geometry import CHUNK, Geometry
from pallas_kernels.backends.cpu.instructions import F64, TYPES
from pallas_kernels.backends.cpu.tiles import TilesFunction
from pallas_kernels.backends.cpu.trace import Array, Scalar, Signature
from pallas_kernels.tasks.task import BLOCK, ENABLED, LAYER


def buffer_data(code: Builder, buffers: ir.Value, position: ir.Value) -> ir.Value:
    """The memory of one of XLA's arguments or results."""
    buffer = code.load(code.offset(buffers, position, 8), typ=POINTER)
    return code.read(buffer, ffi.Buffer, "data")


def _tile_bytes(signature: Signature, array: Array) -> int:
    return signature.lanes(array) * array.dtype.itemsize


@dataclasses.dataclass(frozen=True)
class _Stretch:
    """Consecutive elements of one line, and where each operand and each result holds them."""

    size: ir.Value
    first_index: ir.Value
    pointers: Sequence[ir.Value]


class _ChunkFunction:
    """Takes XLA's arguments and results, a task's position and geometry, the number of a chunk
    within that task, and where to put the chunk's sums."""

    def __init__(self, module: ir.Module, signature: Signature) -> None:
        self.signature = signature
        self.tiles = TilesFunction(module, signature).code.function
        self.arrays = signature.operands + signature.results
        self.tile = signature.tile
        self.code = code = Builder(
            module, "chunk", VOID, [POINTER, POINTER, I64, POINTER, I64, POINTER]
        )
        code.function.linkage = "internal"
        self.args, self.rets, self.member, self.entry, number, sums = code.function.args
        self.scalars = {x.name: self._scalar(i, x) for i, x in enumerate(signature.scalars)}
        self.spare = [code.stack(_tile_bytes(signature, array)) for array in self.arrays]
        self._walk(number)
        if signature.adds_up:
            self._store_sums(sums)
        code.ret_void()

    def _geometry(self, field: str) -> ir.Value:
        return self.code.read(self.entry, Geometry, field)

    def _scalar(self, position: int, scalar: Scalar) -> ir.Value:
        code, kind = self.code, TYPES[scalar.dtype.name]
        number = self._geometry("number") if scalar.per_task else I64(0)
        data = buffer_data(code, self.args, I64(1 + position))
        address = code.offset(data, number, scalar.dtype.itemsize)
        if kind == BIT:
            return code.icmp_unsigned("!=", code.load(address, typ=I8), I8(0))
        return code.load(address, typ=kind)

    def _first_line_of_layer(self) -> ir.Value:
        if not any(array.is_stacked for array in self.arrays):
            return I64(0)
        code = self.code
        lines = code.udiv(
            self._geometry("tiles"), code.ceil_div(self._geometry("width"), self.tile)
        )
        return code.mul(code.sext(self.scalars[LAYER], I64), lines)

    def _position(self, array: Array, line: ir.Value, column: ir.Value) -> ir.Value:
        code, width = self.code, self._geometry("width")
        if array.is_stacked:
            line = code.add(line, self._first_line_of_layer())
        if array.per_block:
            width, column = code.ceil_div(width, BLOCK), code.udiv(column, I64(BLOCK))
        return code.add(code.mul(line, width), column)

    def _pointers(self, line: ir.Value, column: ir.Value) -> list[ir.Value]:
        """Where each operand and each result holds this element. Sums gather on the stack."""
        code, signature = self.code, self.signature

        def within(buffers: ir.Value, first: int, arrays: Sequence[Array]) -> list[ir.Value]:
            own = code.mul(self.member, I64(len(arrays)))
            return [
                code.offset(
                    buffer_data(code, buffers, code.add(own, I64(first + position))),
                    self._position(array, line, column),
                    array.dtype.itemsize,
                )
                for position, array in enumerate(arrays)
            ]

        inputs = within(self.args, 1 + len(signature.scalars), signature.operands)
        if signature.adds_up:
            return inputs + self.spare[len(inputs) :]
        return inputs + within(self.rets, 0, signature.results)

    def _index(self, element: ir.Value) -> ir.Value:
        """The position in the whole array of an element of a shard."""
        code, index = self.code, Variable(self.code, element)
        table = buffer_data(code, self.args, I64(0))
        with code.count(self._geometry("first_jump"), self._geometry("end_jump"), 2) as word:
            period, jump = (
                code.load(code.offset(table, code.add(word, I64(i)), 8), typ=I64) for i in (0, 1)
            )
            index.add(code.mul(code.udiv(element, period), jump))
        return code.trunc(index.get(), I32)

    def _stretch(self, line: ir.Value, column: ir.Value, size: ir.Value) -> _Stretch:
        code = self.code
        line_overall = code.add(line, self._first_line_of_layer())
        element = code.add(code.mul(line_overall, self._geometry("width")), column)
        return _Stretch(size, self._index(element), self._pointers(line, column))

    def _walk(self, number: ir.Value) -> None:
        """Goes through the chunk's tiles, line by line."""
        code, width = self.code, self._geometry("width")
        per_chunk, per_line = I64(CHUNK // self.tile), code.ceil_div(width, self.tile)
        at = Variable(code, code.mul(number, per_chunk))
        end = code.intrinsic("smin", code.add(at.get(), per_chunk), self._geometry("tiles"))
        with code.repeat(lambda: code.less(at.get(), end)):
            line = code.udiv(at.get(), per_line)
            column = code.mul(code.urem(at.get(), per_line), I64(self.tile))
            left = code.mul(code.sub(end, at.get()), I64(self.tile))
            size = code.intrinsic("smin", left, code.sub(width, column))
            at.add(code.ceil_div(size, self.tile))
            with code.if_else(self.scalars.get(ENABLED, BIT(1))) as (enabled, skipped):
                with enabled:
                    short = code.urem(size, I64(self.tile))
                    whole = code.sub(size, short)
                    self._run_whole(self._stretch(line, column, whole))
                    with code.if_then(code.less(I64(0), short)):
                        self._run_short(self._stretch(line, code.add(column, whole), short))
                with skipped:
                    self._keep(self._stretch(line, column, size))

    def _bytes(self, array: Array, size: ir.Value) -> ir.Value:
        items = self.code.ceil_div(size, BLOCK) if array.per_block else size
        return self.code.mul(items, I64(array.dtype.itemsize))

    def _run_whole(self, stretch: _Stretch) -> None:
        code = self.code
        head = code.udiv(stretch.size, I64(self.tile)), I32(self.tile), stretch.first_index
        code.call(self.tiles, [*head, *self.scalars.values(), *stretch.pointers])

    def _fill_block(self, array: Array, memory: ir.Value, size: ir.Value) -> None:
        """Repeats the last element to the end of its block, which changes no maximum."""
        code, itemsize = self.code, array.dtype.itemsize
        last = code.load(
            code.offset(memory, code.sub(size, I64(1)), itemsize), typ=TYPES[array.dtype.name]
        )
        with code.count(size, code.mul(code.ceil_div(size, BLOCK), I64(BLOCK))) as position:
            code.store(last, code.offset(memory, position, itemsize))

    def _run_short(self, stretch: _Stretch) -> None:
        code, inputs = self.code, len(self.signature.operands)
        places = list(zip(self.arrays, stretch.pointers, self.spare, strict=True))
        for array, pointer, spare in places[:inputs]:
            code.copy(spare, pointer, self._bytes(array, stretch.size))
            if self.signature.has_blocks and not array.per_block:
                self._fill_block(array, spare, stretch.size)
        head = I64(1), code.trunc(stretch.size, I32), stretch.first_index
        code.call(self.tiles, [*head, *self.scalars.values(), *self.spare])
        if not self.signature.adds_up:
            for array, pointer, spare in places[inputs:]:
                code.copy(pointer, spare, self._bytes(array, stretch.size))

    def _keep(self, stretch: _Stretch) -> None:
        """Carries the old values over to results that are not in place."""
        code, operands = self.code, self.signature.operands
        for operand, result in self.signature.overwritten:
            old, new = stretch.pointers[operand], stretch.pointers[len(operands) + result]
            with code.if_then(code.icmp_unsigned("!=", old, new)):
                code.copy(new, old, self._bytes(operands[operand], stretch.size))

    def _store_sums(self, sums: ir.Value) -> None:
        code, signature = self.code, self.signature
        for position, array in enumerate(signature.results):
            lanes, total = self.spare[len(signature.operands) + position], Variable(code, F64(0))
            with code.count(I64(0), I64(self.tile)) as lane:
                x = code.load(
                    code.offset(lanes, lane, array.dtype.itemsize), typ=TYPES[array.dtype.name]
                )
                total.set(code.fadd(total.get(), code.fpext(x, F64)))
            code.store(total.get(), code.offset(sums, I64(position), 8))


def chunk_function(module: ir.Module, signature: Signature) -> ir.Function:
    return _ChunkFunction(module, signature).code.function
