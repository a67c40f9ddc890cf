"""Cuts the elementwise end of one leaf's update out of the graph.

What the rest of the graph needs too, such as a direction whose norm is taken, is computed twice.
That is cheaper than storing it, unless it is part of the state and so is stored in any case.
"""

from collections.abc import Container, Mapping

import numpy as np

from optax_ext._src.inputs.dtypes import is_half
from optax_ext._src.optimizers.fuse.program import ON_BOOLEANS, ON_FLOATS, Instruction, Program
from pallas_kernels.tracing.graph import REARRANGES, Node

_STORES_ITS_RESULT = {None, "dot_general", "while", "scan", "cond", "optimization_barrier"}
_IN_USERS_WORDS: dict[str | None, str] = {
    None: "another array",
    "dot_general": "a matrix product",
    "while": "a loop",
    "scan": "a loop",
    "cond": "a branch",
}
_DEEPEST = 200
_HIGHEST_POWER = 8


def _is_in_programs(node: Node, dtype: np.dtype) -> bool:
    """Whether a program whose arithmetic is in `dtype` has the node's operation on its types."""
    sources = [x.aval.dtype for x in node.inputs]
    target = node.aval.dtype
    if node.operation == "convert_element_type":
        widens = target == dtype and (sources[0] in (dtype, bool) or is_half(sources[0]))
        return widens or (sources[0] == dtype and is_half(target))
    if node.operation == "select_n":
        return sources == [bool, dtype, dtype]
    if node.operation == "integer_pow" and not 0 < abs(node.params["y"]) <= _HIGHEST_POWER:
        return False
    if sources[0] == np.bool_:
        return node.operation in ON_BOOLEANS
    return sources[0] == dtype and node.operation in ON_FLOATS


def _options(node: Node) -> tuple[object, ...]:
    """What the node's operation takes beside its inputs."""
    if node.operation == "convert_element_type":
        return (node.aval.dtype,)
    return (node.params["y"],) if node.operation == "integer_pow" else ()


class Tail:
    """A program for the `roots`, and the nodes that it needs from the rest of the graph."""

    def __init__(
        self,
        *,
        roots: Mapping[str, Node],
        operands: Mapping[Node, str],
        stored: Container[Node],
        shape: tuple[int, ...],
        dtype: np.dtype,
    ) -> None:
        """The body decodes the `operands` itself. XLA writes the `stored` nodes in any case."""
        self._operands = operands
        self._stored = stored
        self._shape = shape
        self._dtype = dtype
        self._names: dict[Node, str] = {}
        self._instructions: list[Instruction] = []
        self._uniform: set[str] = set()  # The values that are the same within a layer.
        self.arrays: dict[str, Node] = {}
        self.scalars: dict[str, Node] = {}
        self.factors: dict[str, Node] = {}
        """Given arrays with one value for each stacked layer."""
        self.reads: set[str] = set()
        results = []
        for result, node in roots.items():
            name = self._visit(node, depth=0)
            results.append((result, self._take_array(node) if name in self._uniform else name))
        scalars = tuple(
            (name, node.aval.dtype) for name, node in (self.scalars | self.factors).items()
        )
        self.program = Program(scalars, tuple(self._instructions), tuple(results))

    @property
    def splits_a_fusion(self) -> bool:
        """Whether XLA would have to store an array for the program that it otherwise would not."""
        fresh = (node for node in self.arrays.values() if node not in self._stored)
        return any(node.operation not in _STORES_ITS_RESULT for node in fresh)

    def describe(self) -> str:
        if not self.arrays:
            return "its whole update is fused"
        operations = {node.operation for node in self.arrays.values()}
        parts = sorted(
            {_IN_USERS_WORDS.get(x, "a part that is not elementwise") for x in operations}
        )
        return f"XLA first computes {' and '.join(parts)}, and the rest is fused"

    def _is_scalar(self, node: Node) -> bool:
        return node.aval.size == 1 and node.aval.dtype in (self._dtype, bool)

    def _is_factor(self, node: Node) -> bool:
        by_layer = (*self._shape[:1], *[1] * (len(self._shape) - 1))
        if node.aval.dtype != self._dtype or not node.aval.shape == by_layer != self._shape:
            return False
        return not node.path(REARRANGES)[0].maker

    def _is_elementwise(self, node: Node) -> bool:
        if not node.inputs or node in self._stored:
            return False
        if node.aval.shape != self._shape or node.aval.size <= 1:
            return False
        fits = all(
            x.aval.shape == self._shape or self._is_scalar(x) or self._is_factor(x)
            for x in node.inputs
        )
        return fits and _is_in_programs(node, self._dtype)

    def _take_array(self, node: Node) -> str:
        name = f"array{len(self.arrays)}"
        self.arrays[name] = node
        return name

    def _visit(self, node: Node, depth: int) -> str:
        """The name of the node's value in the program."""
        is_broadcast = node.operation == "broadcast_in_dim" and node.aval.shape == self._shape
        if is_broadcast and self._is_scalar(node.inputs[0]):
            node = node.inputs[0]
        if node in self._names:
            return self._names[node]
        if node in self._operands:
            name = self._operands[node]
            self.reads.add(name)
        elif self._is_scalar(node):
            name = f"scalar{len(self.scalars)}"
            self.scalars[name] = node
            self._uniform.add(name)
        elif self._is_factor(node):
            name = f"factor{len(self.factors)}"
            self.factors[name] = node
            self._uniform.add(name)
        elif depth < _DEEPEST and self._is_elementwise(node):
            inputs = tuple(self._visit(x, depth + 1) for x in node.inputs)
            name = f"value{len(self._instructions)}"
            self._instructions.append(
                Instruction(name, str(node.operation), inputs, _options(node))
            )
            if self._uniform.issuperset(inputs):
                self._uniform.add(name)
        else:
            name = self._take_array(node)
        self._names[node] = name
        return name
