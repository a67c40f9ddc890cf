"""Refuses to narrow an array of the state whose last digits decide the result."""

from collections.abc import Container, Mapping
from typing import NoReturn

from optax_ext._src.inputs.trees import Name
from optax_ext._src.optimizers.fuse.update_graph import Entry, UpdateGraph
from pallas_kernels.tracing.graph import HANDS_ON, Node

_KEEPS_A_SIGN = HANDS_ON | {"add", "div", "mul", "select_n"}


def _refuse(name: Name, entry: Entry, reason: str) -> NoReturn:
    raise ValueError(
        f"fuse cannot keep the state's {name} in {entry.stored.array.dtype}: {reason}. Pass "
        "state_dtype=None. To continue a run, widen its state with optax_ext.interop.convert."
    )


def _sources(node: Node, through: Container[str | None] | None = None) -> set[Node]:
    """The node, and those of its shape that lead to it through these operations, or through any."""
    found, waiting = {node}, [node]
    while waiting:
        last = waiting.pop()
        is_square = len(last.inputs) == 2 and len(set(last.inputs)) == 1
        if through is None or (last.operation in through and not is_square):
            new = {x for x in last.inputs if x.aval.shape == node.aval.shape} - found
            found |= new
            waiting += new
    return found


def check_can_be_narrow(trace: UpdateGraph, entries: Mapping[Name, Entry]) -> None:
    narrow = {entry.old: name for name, entry in entries.items() if entry.is_narrowed}
    weights = set(trace.params.values())
    for name in narrow.values():
        if entries[name].new.path(HANDS_ON)[0] in weights:
            _refuse(name, entries[name], "it copies the weights, whose small steps it would lose")
    for operation in trace.graph.operations if narrow else ():
        if operation.equation.name not in ("sqrt", "rsqrt"):
            continue
        for node in _sources(operation.inputs[0], _KEEPS_A_SIGN):
            if node.operation == "sub":
                left, right = ({narrow[x] for x in _sources(y) if x in narrow} for y in node.inputs)
                if left and right and left.isdisjoint(right):
                    reason = f"rounding can make the root of its gap to {min(right)} a NaN"
                    _refuse(min(left), entries[min(left)], reason)
