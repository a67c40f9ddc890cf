"""How long the backward pass holds gradients that no scan stacks, as in a Python loop of layers."""

import collections
from collections.abc import Mapping, Sequence

from pallas_kernels.tracing.graph import HANDS_ON, Node, Operation

_MOST_GROUPS = 64


def nbytes(node: Node) -> int:
    return node.aval.size * node.aval.dtype.itemsize


class Lifetimes:
    """A gradient is held from its first term to its last, if its jobs then run at once."""

    def __init__(self, sources: Sequence[Node], operations: Sequence[Operation]) -> None:
        self._times: Mapping[Operation | None, int] = collections.defaultdict(
            int, {operation: time for time, operation in enumerate(operations)}
        )
        self._sources = sorted(sources, key=self._end)
        spans = {x: range(self._start(x), self._end(x) + 1) for x in sources}
        moments = [
            [x for x, span in spans.items() if end in span] for end in {*map(self._end, sources)}
        ]
        held = max(moments, key=lambda held: sum(map(nbytes, held)), default=[])
        self.saved_bytes = {x: 0 if x in held else nbytes(x) for x in sources}
        """Those that are not held when the most are."""

    def _end(self, source: Node) -> int:
        return self._times[source.maker]

    def _start(self, source: Node) -> int:
        earliest, terms = self._end(source), [source]
        while terms:
            term = terms.pop().path(HANDS_ON)[0]
            earliest = min(earliest, self._end(term)) if term.maker else earliest
            terms += term.inputs if term.operation == "add_any" else ()
        return earliest

    def groups(self) -> list[list[Node]]:
        """The gradients in the order in which they appear, with small ones together."""
        least = sum(map(nbytes, self._sources)) / _MOST_GROUPS
        groups: list[list[Node]] = [[]]
        for source in self._sources:
            last = groups[-1]
            if (
                last
                and self._end(last[-1]) != self._end(source)
                and sum(map(nbytes, last)) >= least
            ):
                groups.append([])
            groups[-1].append(source)
        return groups
