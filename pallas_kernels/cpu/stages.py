"""Splits a body into stages, between which the maxima of all blocks of a tile are taken at once.

A stage is a loop over the tile's blocks that is short enough to fit the registers. Between two
stages, what belongs to a block is computed with one lane for each block.
"""

import dataclasses
import enum

from pallas_kernels.cpu.trace import Signature
from pallas_kernels.tracing.graph import Node, Step


class Level(enum.IntEnum):
    """How finely a value varies."""

    UNIFORM = 0
    BLOCK = 1
    ELEMENT = 2


@dataclasses.dataclass
class Stage:
    per_block: list[Step] = dataclasses.field(default_factory=list)
    """They run before the loop."""
    per_element: list[Step] = dataclasses.field(default_factory=list)
    maxima: list[Step] = dataclasses.field(default_factory=list)
    """The loop gathers their inputs, and they have results once it has ended."""


class Schedule:
    def __init__(self, signature: Signature) -> None:
        graph = signature.graph
        operands, _, index = graph.inputs
        self._levels = {index: Level.ELEMENT}
        for array in signature.operands:
            self._levels[operands[array.name]] = Level.BLOCK if array.per_block else Level.ELEMENT
        self._numbers: dict[Node, int] = {}
        steps = graph.steps_for(graph.outputs.values())
        for step in steps:
            self._place_early(step)
        self._postpone(steps)

        self.uniform: list[Step] = []
        self.stages = [Stage() for _ in range(1 + max(self._numbers.values(), default=0))]
        self.kept: set[Node] = set()
        """The values of elements that a later stage reads."""
        for step in steps:
            self._add(step)

    def level(self, node: Node) -> Level:
        return self._levels.get(node, Level.UNIFORM)

    def stage(self, node: Node) -> int:
        """The first stage that has the value."""
        return self._numbers.get(node, 0)

    def _reading_stage(self, step: Step) -> int:
        return self.stage(step.outputs[0]) - (step.equation.name == "block_max")

    def _place_early(self, step: Step) -> None:
        (result,) = step.outputs
        is_maximum = step.equation.name == "block_max"
        self._levels[result] = Level.BLOCK if is_maximum else max(map(self.level, step.inputs))
        self._numbers[result] = max(map(self.stage, step.inputs)) + is_maximum

    def _postpone(self, steps: list[Step]) -> None:
        """Moves a step to its first reader, where that leaves no more values to keep."""
        first_read: dict[Node, int] = {}
        for step in reversed(steps):
            (result,) = step.outputs
            varying = {x for x in step.inputs if self.level(x) == Level.ELEMENT}
            if self.level(result) == Level.ELEMENT and len(varying) == 1:
                self._numbers[result] = first_read.get(result, self.stage(result))
            stage = self._reading_stage(step)
            for node in step.inputs:
                first_read[node] = min(first_read.get(node, stage), stage)

    def _add(self, step: Step) -> None:
        number, level = self._reading_stage(step), self.level(step.outputs[0])
        stage = self.stages[number]
        if step.equation.name == "block_max":
            stage.maxima.append(step)
        else:
            (self.uniform, stage.per_block, stage.per_element)[level].append(step)
        earlier = (x for x in step.inputs if self.stage(x) < number)
        self.kept.update(x for x in earlier if self.level(x) == Level.ELEMENT)
