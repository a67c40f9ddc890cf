"""Cuts the elementwise end of one leaf's update out of the graph.

What the rest of the graph needs too, such as a direction whose norm is taken, is computed twice.
That is cheaper than storing it, unless it is part of the state and so is stored in any case.
"""

from collections.abc import Container, Mapping

import numpy as np

from optax_ext.formats.floats import is_half
from optax_ext.wrappers.fuse.graph import Node
from optax_ext.wrappers.fuse.program import ON_BOOLEANS, ON_FLOATS, Instruction, Program

_STORES_ITS_RESULT = {None, "dot_general", "while", "scan", "cond"}
_DEEPEST, _HIGHEST_POWER = 200, 8


class Tail:
    """A program for the `roots`, and the nodes that it needs from the rest of the graph."""

    def __init__(
        self,
        roots: Mapping[str, Node],
        own: Mapping[Node, str],
        stored: Container[Node],
        shape: tuple[int, ...],
        dtype: np.dtype,
    ) -> None:
        """`own` names the inputs that the body decodes itself, and XLA writes out the `stored`
        nodes in any case. Arithmetic is in `dtype`."""
        self._own, self._stored, self._shape, self._dtype = own, stored, shape, dtype
        self._names, self._instructions = dict[Node, str](), list[Instruction]()
        self._uniform = set[str]()
        self.arrays, self.scalars, self.reads = dict[str, Node](), dict[str, Node](), set[str]()
        results = []
        for result, node in roots.items():
            name = self._visit(node, 0)
            results.append((result, self._array(node) if name in self._uniform else name))
        scalars = tuple((name, node.aval.dtype) for name, node in self.scalars.items())
        self.program = Program(scalars, tuple(self._instructions), tuple(results))

    @property
    def needs(self) -> list[Node]:
        return [*self.arrays.values(), *self.scalars.values()]

    @property
    def splits_a_fusion(self) -> bool:
        """Whether XLA would have to store an array for the program that it otherwise would not."""
        fresh = (node for node in self.arrays.values() if node not in self._stored)
        return any(node.operation not in _STORES_ITS_RESULT for node in fresh)

    def describe(self) -> str:
        rest = sorted({node.operation or "a stored array" for node in self.arrays.values()})
        return (
            f"fused {len(self._instructions)} operations"
            + f", after XLA's {', '.join(rest)}" * bool(rest)
        )

    def _is_scalar(self, node: Node) -> bool:
        return node.aval.size == 1 and node.aval.dtype in (self._dtype, bool)

    def _options(self, node: Node) -> tuple[object, ...] | None:
        """What the node's operation takes beside its inputs, or None if no program can hold it."""
        if (
            not node.equation
            or not node.inputs
            or node in self._stored
            or node.aval.shape != self._shape
            or node.aval.size <= 1
        ):
            return None
        if not all(x.aval.shape == self._shape or self._is_scalar(x) for x in node.inputs):
            return None
        name, dtypes = node.operation, [x.aval.dtype for x in node.inputs]
        if name == "convert_element_type":
            ends = [x for x in (dtypes[0], node.aval.dtype) if x != self._dtype]
            is_plain = not ends or (len(ends) == 1 and (is_half(ends[0]) or dtypes[0] == np.bool_))
            return (node.aval.dtype,) if is_plain else None
        if name == "select_n":
            return () if dtypes == [bool, self._dtype, self._dtype] else None
        if name not in (
            ON_BOOLEANS if dtypes[0] == np.bool_ else ON_FLOATS if dtypes[0] == self._dtype else ()
        ):
            return None
        power = node.equation.params.get("y")
        return () if power is None else (power,) if 0 < abs(power) <= _HIGHEST_POWER else None

    def _array(self, node: Node) -> str:
        self.arrays[name := f"array{len(self.arrays)}"] = node
        return name

    def _visit(self, node: Node, depth: int) -> str:
        if node.operation == "broadcast_in_dim" and self._is_scalar(node.inputs[0]):
            node = node.inputs[0] if node.aval.shape == self._shape else node
        if node in self._names:
            return self._names[node]
        if node in self._own:
            self.reads.add(name := self._own[node])
        elif self._is_scalar(node):
            self.scalars[name := f"scalar{len(self.scalars)}"] = node
            self._uniform.add(name)
        elif depth < _DEEPEST and (options := self._options(node)) is not None:
            inputs = tuple(self._visit(x, depth + 1) for x in node.inputs)
            name = f"value{len(self._instructions)}"
            self._instructions.append(Instruction(name, str(node.operation), inputs, options))
            self._uniform |= {name} if self._uniform.issuperset(inputs) else set()
        else:
            name = self._array(node)
        self._names[node] = name
        return name
