"""Splits a body into stages, between which the maxima of all blocks of a tile are taken at once.

A stage is a loop over the tile's blocks that is short enough to fit the registers. Between two
stages, what belongs to a block is computed with one lane for each block.
"""

import dataclasses
import enum

from pallas_kernels.backends.cpu.trace import Signature
from pallas_kernels.tracing.graph import Node, Operation


class Level(enum.IntEnum):
    """How finely a value varies."""

    UNIFORM = 0
    BLOCK = 1
    ELEMENT = 2


@dataclasses.dataclass
class Stage:
    per_block: list[Operation] = dataclasses.field(default_factory=list)
    """They run before the loop."""
    per_element: list[Operation] = dataclasses.field(default_factory=list)
    maxima: list[Operation] = dataclasses.field(default_factory=list)
    """The loop gathers their inputs, and they have results once it has ended."""


class Schedule:
    def __init__(self, signature: Signature) -> None:
        graph = signature.graph
        operands, _, index = graph.inputs
        self._levels = {index: Level.ELEMENT}
        for array in signature.operands:
            self._levels[operands[array.name]] = Level.BLOCK if array.per_block else Level.ELEMENT
        self._numbers: dict[Node, int] = {}
        operations = graph.operations_for(graph.outputs.values())
        maxima = [x.outputs[0] for x in operations if x.equation.name == "block_max"]
        self._can_wait = set(operations) - set(graph.operations_for(maxima)) if maxima else set()
        for operation in operations:
            self._place_early(operation)
        self._postpone(operations)

        self.uniform: list[Operation] = []
        self.stages = [Stage() for _ in range(1 + max(self._numbers.values(), default=0))]
        self.kept: set[Node] = set()
        """The values of elements that a later stage reads."""
        for operation in operations:
            self._add(operation)

    def level(self, node: Node) -> Level:
        return self._levels.get(node, Level.UNIFORM)

    def stage(self, node: Node) -> int:
        """The first stage that has the value."""
        return self._numbers.get(node, 0)

    def _reading_stage(self, operation: Operation) -> int:
        return self.stage(operation.outputs[0]) - (operation.equation.name == "block_max")

    def _place_early(self, operation: Operation) -> None:
        (result,) = operation.outputs
        is_maximum = operation.equation.name == "block_max"
        self._levels[result] = Level.BLOCK if is_maximum else max(map(self.level, operation.inputs))
        self._numbers[result] = max(map(self.stage, operation.inputs)) + is_maximum
        is_division = operation.equation.name == "div" and self.level(result) == Level.ELEMENT
        if is_division and operation in self._can_wait:
            # It shares one slow unit with the root, which is all that the first stage can hide.
            self._numbers[result] = max(self._numbers[result], 1)

    def _postpone(self, operations: list[Operation]) -> None:
        """Moves an operation to its first reader, where that leaves no more values to keep."""
        first_read: dict[Node, int] = {}
        for operation in reversed(operations):
            (result,) = operation.outputs
            varying = {x for x in operation.inputs if self.level(x) == Level.ELEMENT}
            # A narrow value would have to be packed to be kept, and a root has its place.
            stays = operation.equation.name in ("convert_element_type", "sqrt")
            if self.level(result) == Level.ELEMENT and len(varying) == 1 and not stays:
                self._numbers[result] = first_read.get(result, self.stage(result))
            stage = self._reading_stage(operation)
            for node in operation.inputs:
                first_read[node] = min(first_read.get(node, stage), stage)

    def _add(self, operation: Operation) -> None:
        number, level = self._reading_stage(operation), self.level(operation.outputs[0])
        stage = self.stages[number]
        if operation.equation.name == "block_max":
            stage.maxima.append(operation)
        else:
            (self.uniform, stage.per_block, stage.per_element)[level].append(operation)
        earlier = (x for x in operation.inputs if self.stage(x) < number)
        self.kept.update(x for x in earlier if self.level(x) == Level.ELEMENT)
