"""The generated function that runs a body over consecutive tiles. It holds the innermost loops."""

import functools
from collections.abc import Container, Sequence

from llvmlite import ir

from pallas_kernels.backends.cpu import instructions
from pallas_kernels.backends.cpu.builder import I8, I16, I32, I64, POINTER, VOID, Builder
from pallas_kernels.backends.cpu.instructions import TYPES, widen
from pallas_kernels.backends.cpu.lanes import (
    CACHE_LINE,
    Alternating,
    Consecutive,
    Stash,
    maximum_of_each,
)
from pallas_kernels.backends.cpu.stages import Level, Schedule
from pallas_kernels.backends.cpu.trace import Array, Signature
from pallas_kernels.tasks.task import BLOCK
from pallas_kernels.tracing.graph import HANDS_ON, Node, Operation

Vectors = list[ir.Value]


class TilesFunction:
    """Takes a number of tiles, how many elements of each count, the first index, and then the
    scalars and a pointer for each operand and each result."""

    def __init__(self, module: ir.Module, signature: Signature) -> None:
        self.signature = signature
        self.schedule = Schedule(signature)
        self.lanes = signature.tuning.lanes
        arrays = (*signature.operands, *signature.results)
        are_narrow = all(TYPES[x.dtype.name] in (I8, I16) for x in arrays if not x.per_block)
        self.layout = (Alternating if are_narrow else Consecutive)(self.lanes)

        scalar_types = [TYPES[x.dtype.name] for x in signature.scalars]
        parameters = [I64, I32, I32, *scalar_types, *[POINTER] * len(arrays)]
        self.code = code = Builder(module, "tiles", VOID, parameters)
        code.function.linkage = "internal"
        code.function.attributes.add("noinline")
        tiles, self.valid, self.first_index, *rest = code.function.args
        arguments = iter(rest)
        operands, scalars, self.index = signature.graph.inputs
        # The values that do not vary by element: with one lane, or with one for each block.
        self.shared = {node: code.splat(next(arguments), 1) for node in scalars.values()}
        self.inputs = [(x, operands[x.name], next(arguments)) for x in signature.operands]
        outputs = signature.graph.outputs
        self.outputs = [(x, outputs[x.name], next(arguments)) for x in signature.results]
        stored = (node.path(HANDS_ON)[0] for node in outputs.values())
        self.stored_products = {
            x for x in stored if x.operation == "mul" and x.aval.dtype.kind == "f"
        }
        self.stash = Stash(code, signature.tile)

        self._run_shared(self.schedule.uniform, lanes=1)
        self.short_offsets = self._tabulate_offsets() if signature.has_blocks else None
        with code.count(I64(0), code.mul(tiles, I64(signature.tile)), signature.tile) as start:
            self._run_tile(start)
        code.ret_void()

    def _tabulate_offsets(self) -> ir.Value:
        """Each element's position in a tile, where a short block repeats its last element."""
        code, tile = self.code, self.signature.tile
        table = code.stack(4 * tile)
        last = code.splat(code.sub(self.valid, I32(1)), self.lanes)
        for number, positions in enumerate(self.layout.positions(tile // self.lanes)):
            offsets = code.intrinsic("smin", last.type(list(positions)), last)
            code.store(offsets, code.offset(table, I64(number * self.lanes), 4))
        return table

    def read_shared(self, node: Node, lanes: int) -> ir.Value:
        if node not in self.shared:
            self.shared[node] = instructions.constant(node.value, node.aval.dtype)
        return widen(self.code, self.shared[node], lanes)

    def _run_shared(self, operations: Sequence[Operation], lanes: int) -> None:
        for operation in operations:
            inputs = [self.read_shared(node, lanes) for node in operation.inputs]
            self.shared[operation.outputs[0]] = instructions.emit(self.code, operation, inputs)

    def address(self, array: Array, pointer: ir.Value, element: ir.Value) -> ir.Value:
        position = self.code.udiv(element, I64(BLOCK)) if array.per_block else element
        return self.code.offset(pointer, position, array.dtype.itemsize)

    def load(self, array: Array, pointer: ir.Value, element: ir.Value, count: int) -> ir.Value:
        kind = ir.VectorType(TYPES[array.dtype.name], count)
        return self.code.load(self.address(array, pointer, element), align=1, typ=kind)

    def _run_tile(self, start: ir.Value) -> None:
        code = self.code
        if not self.signature.has_blocks:
            _Span(self, start, I64(0)).run(0)
            return
        for array, node, pointer in self.inputs:
            if array.per_block:
                self.shared[node] = self.load(array, pointer, start, self.lanes)
        for number, stage in enumerate(self.schedule.stages):
            self._run_shared(stage.per_block, self.lanes)
            for node, x in self.shared.items():
                if self.schedule.level(node) == Level.BLOCK and self.schedule.stage(node) == number:
                    self.stash.put(node, I64(0), x)
            with code.count(I64(0), code.zext(self.valid, I64), self.signature.span) as offset:
                _Span(self, start, offset).run(number)
            for (result,) in (operation.outputs for operation in stage.maxima):
                places = (I64(block * self.lanes) for block in range(self.lanes))
                rows = [self.stash.get(result, place, self.lanes) for place in places]
                self.shared[result] = maximum_of_each(code, rows)
        for array, node, pointer in self.outputs:
            if array.per_block:
                scales = self.read_shared(node, self.lanes)
                code.store(scales, self.address(array, pointer, start), align=1)


class _Span:
    """One round of a stage's loop, at an offset in the tile that begins at `start`."""

    def __init__(self, function: TilesFunction, start: ir.Value, offset: ir.Value) -> None:
        self.function = function
        self.code = code = function.code
        self.lanes = function.lanes
        self.size = function.signature.span
        self.start = start
        self.offset = offset
        self.element = code.add(start, offset)
        self.places = [code.add(offset, I64(i)) for i in range(0, self.size, self.lanes)]
        first_block = code.udiv(offset, I64(BLOCK))
        self.blocks = [code.add(first_block, I64(i)) for i in range(self.size // BLOCK)]
        self.values: dict[Node, Vectors] = {}

    def run(self, number: int) -> None:
        function = self.function
        stage = function.schedule.stages[number]
        if number == 0:
            self._load()
        for operation in stage.per_element:
            self._define(operation.outputs[0], self._compute(operation, stage.per_element))
        for operation in stage.maxima:
            self._gather_maxima(operation)
        for array, node, pointer in function.outputs:
            if not array.per_block and function.schedule.stage(node) == number:
                self._write(array, pointer, function.layout.join(self.code, self._read(node)))

    def _compute(self, operation: Operation, stage: Container[Operation]) -> Vectors:
        # LLVM fuses a product into a sum only if nothing else reads it. Storing an update beside
        # its weight must not change how that weight is rounded.
        if operation.equation.name == "add":
            for term, product in (operation.inputs, operation.inputs[::-1]):
                if product in self.function.stored_products and product.maker in stage:
                    terms = zip(*map(self._read, (*product.inputs, term)), strict=True)
                    return [self.code.intrinsic("fma", *x) for x in terms]
        inputs = zip(*map(self._read, operation.inputs), strict=True)
        return [instructions.emit(self.code, operation, x) for x in inputs]

    def _offsets(self) -> Vectors:
        """Each lane's position in the tile."""
        first = self.code.splat(self.code.trunc(self.offset, I32), self.lanes)
        positions = self.function.layout.positions(len(self.places))
        return [self.code.add(first, first.type(list(each))) for each in positions]

    def _indices(self) -> Vectors:
        code, function = self.code, self.function
        if function.short_offsets is None:
            offsets = self._offsets()
        else:
            addresses = (code.offset(function.short_offsets, place, 4) for place in self.places)
            offsets = [code.load(x, typ=ir.VectorType(I32, self.lanes)) for x in addresses]
        first = code.add(function.first_index, code.trunc(self.start, I32))
        return [code.add(code.splat(first, self.lanes), x) for x in offsets]

    def _load(self) -> None:
        code, function = self.code, self.function
        self._define(function.index, self._indices())
        distance = function.signature.tuning.prefetch_bytes
        for array, node, pointer in function.inputs:
            if array.per_block:
                continue
            address = function.address(array, pointer, self.element)
            for line in range(0, self.size * array.dtype.itemsize, CACHE_LINE):
                ahead = code.offset(address, I64(distance + line))
                code.call_named("llvm.prefetch.p0", VOID, ahead, I32(0), I32(3), I32(1))
            whole = function.load(array, pointer, self.element, self.size)
            self._define(node, function.layout.split(code, whole))

    def _define(self, node: Node, vectors: Vectors) -> None:
        self.values[node] = vectors
        if node in self.function.schedule.kept:
            for place, x in zip(self.places, vectors, strict=True):
                self.function.stash.put(node, place, x)

    def _read(self, node: Node) -> Vectors:
        function = self.function
        if node in self.values:
            return self.values[node]
        level = function.schedule.level(node)
        if level == Level.UNIFORM:
            return [function.read_shared(node, self.lanes)] * len(self.places)
        if level == Level.ELEMENT:
            return [function.stash.get(node, place, self.lanes) for place in self.places]
        scalars = (function.stash.get(node, block, 1) for block in self.blocks)
        spread = [widen(self.code, scalar, self.lanes) for scalar in scalars]
        return [x for x in spread for _ in range(BLOCK // self.lanes)]

    def _gather_maxima(self, operation: Operation) -> None:
        """Leaves one vector for each block, whose lanes have yet to be compared."""
        larger = functools.partial(self.code.intrinsic, "smax")
        vectors = self._read(operation.inputs[0])
        each = BLOCK // self.lanes
        for number, block in enumerate(self.blocks):
            largest = functools.reduce(larger, vectors[number * each : (number + 1) * each])
            self.function.stash.put(
                operation.outputs[0], self.code.mul(block, I64(self.lanes)), largest
            )

    def _write(self, array: Array, pointer: ir.Value, x: ir.Value) -> None:
        code, function = self.code, self.function
        if not function.signature.adds_up:
            code.store(x, function.address(array, pointer, self.element), align=1)
            return
        counts = code.less(code.concatenate(self._offsets()), code.splat(function.valid, self.size))
        so_far = code.load(pointer, align=array.dtype.itemsize, typ=x.type)
        total = code.fadd(so_far, code.select(counts, x, x.type(None)))
        code.store(total, pointer, align=array.dtype.itemsize)
