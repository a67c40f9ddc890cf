"""Which element each lane of a vector holds, and the way between memory and such vectors."""

from collections.abc import Sequence

from llvmlite import ir

from pallas_kernels.backends.cpu.builder import BIT, I16, I32, Builder
from pallas_kernels.backends.cpu.instructions import TYPES, like
from pallas_kernels.tracing.graph import Node

CACHE_LINE = 64


class Consecutive:
    """Each vector holds neighbours."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes

    def positions(self, count: int) -> list[Sequence[int]]:
        """For each of `count` vectors, its elements."""
        return [range(i * self.lanes, (i + 1) * self.lanes) for i in range(count)]

    def split(self, code: Builder, whole: ir.Value) -> list[ir.Value]:
        return [code.pick(whole, whole, x) for x in self.positions(whole.type.count // self.lanes)]

    def join(self, code: Builder, vectors: Sequence[ir.Value]) -> ir.Value:
        """Joins them while they are wide, so that they share the instructions that narrow them."""
        element = vectors[0].type.element
        if not isinstance(element, ir.IntType) or element.width >= 32:
            return code.concatenate(vectors)
        wide = code.concatenate([code.zext(x, ir.VectorType(I32, self.lanes)) for x in vectors])
        return code.trunc(wide, ir.VectorType(element, wide.type.count))


class Alternating(Consecutive):
    """For arrays of 8 or 16 bits: one vector holds the even elements, and the next the odd ones.

    Each element then stays in its 32-bit lane, so widening and narrowing need no shuffle.
    """

    def positions(self, count: int) -> list[Sequence[int]]:
        starts = (i // 2 * 2 * self.lanes + i % 2 for i in range(count))
        return [range(start, start + 2 * self.lanes, 2) for start in starts]

    def split(self, code: Builder, whole: ir.Value) -> list[ir.Value]:
        element, count = whole.type.element, whole.type.count
        halves = code.zext(whole, ir.VectorType(I16, count))
        words = code.bitcast(halves, ir.VectorType(I32, count // 2))
        vectors = []
        for pairs in Consecutive(self.lanes).split(code, words):
            odd = code.lshr(pairs, pairs.type([16] * self.lanes))
            vectors += [code.trunc(x, ir.VectorType(element, self.lanes)) for x in (pairs, odd)]
        return vectors

    def join(self, code: Builder, vectors: Sequence[ir.Value]) -> ir.Value:
        words, halves = ir.VectorType(I32, self.lanes), ir.VectorType(I16, 2 * self.lanes)
        in_turn = [i + i % 2 * halves.count for i in range(halves.count)]
        joined = []
        for even, odd in zip(vectors[::2], vectors[1::2], strict=True):
            low = code.zext(even, words)
            high = code.shl(code.zext(odd, words), words([16] * self.lanes))
            joined.append(code.pick(code.bitcast(low, halves), code.bitcast(high, halves), in_turn))
        whole = code.concatenate(joined)
        return code.trunc(whole, like(whole, vectors[0].type.element))


class Stash:
    """Values that wait on the stack for a later stage, and so stay in the first-level cache."""

    def __init__(self, code: Builder, tile: int) -> None:
        self._code = code
        self._tile = tile
        self._buffers: dict[Node, ir.Value] = {}

    def _address(self, node: Node, position: ir.Value) -> ir.Value:
        itemsize = self._itemsize(node)
        if node not in self._buffers:
            # With one cache line more, the buffers do not all compete for the same sets of lines.
            self._buffers[node] = self._code.stack(self._tile * itemsize + CACHE_LINE)
        return self._code.offset(self._buffers[node], position, itemsize)

    def _itemsize(self, node: Node) -> int:
        return 4 if node.aval.dtype.kind == "b" else node.aval.dtype.itemsize

    def put(self, node: Node, position: ir.Value, x: ir.Value) -> None:
        x = self._code.sext(x, like(x, I32)) if x.type.element == BIT else x
        self._code.store(x, self._address(node, position), align=self._itemsize(node))

    def get(self, node: Node, position: ir.Value, lanes: int) -> ir.Value:
        element = TYPES[node.aval.dtype.name]
        kind = ir.VectorType(I32 if element == BIT else element, lanes)
        x = self._code.load(self._address(node, position), align=self._itemsize(node), typ=kind)
        return self._code.less(x, kind(None)) if element == BIT else x


def maximum_of_each(code: Builder, vectors: Sequence[ir.Value]) -> ir.Value:
    """From as many vectors as one has lanes, a vector of the largest value of each."""
    lanes = len(vectors)
    while (half := len(vectors) // 2) >= 1:
        same = [i + lanes if i & half else i for i in range(lanes)]
        across = [i ^ half for i in same]
        vectors = [
            code.intrinsic("smax", code.pick(a, b, same), code.pick(a, b, across))
            for a, b in zip(vectors[:half], vectors[half:], strict=True)
        ]
    return vectors[0]
