"""A traced function as a graph of values, which can be read, and of which any part can be run."""

import dataclasses
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from pallas_kernels import jax_internals
from pallas_kernels.jax_internals import Equation, Jaxpr


@dataclasses.dataclass(eq=False)
class Node:
    """One value: the result of a step, or else an argument or a constant."""

    aval: Any
    value: Any = None
    step: "Step | None" = None
    position: int = 0
    """Among the results of its step."""

    @property
    def operation(self) -> str | None:
        return self.step.equation.name if self.step else None

    @property
    def inputs(self) -> Sequence["Node"]:
        return self.step.inputs if self.step else ()

    @property
    def params(self) -> Any:
        return self.step.equation.params if self.step else {}


class Step:
    """An equation, with the nodes that it reads and writes."""

    def __init__(self, equation: Equation, inputs: Sequence[Node]) -> None:
        self.equation = equation
        self.inputs = inputs
        self.outputs = [Node(aval, None, self, i) for i, aval in enumerate(equation.avals)]

    def run(self) -> None:
        results = self.equation.run(*(node.value for node in self.inputs))
        for node, value in zip(self.outputs, results, strict=True):
            node.value = value


def every_call(equation: Equation) -> bool:
    return True


class Graph:
    """`inputs` and `outputs` are the function's arguments and results, with nodes as leaves.

    If JAX's traces cannot be read, the whole function is one step.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *args: Any,
        opens: Callable[[Equation], bool] = every_call,
        shares: Container[str] = (),
    ) -> None:
        """`opens` picks the calls whose steps take their place. Scalar operations that are named
        in `shares` are kept once, however often they are repeated."""
        jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*args)
        self._opens = opens
        self._shares = shares
        self._known: dict[Hashable, Node] = {}
        self.steps: list[Step] = []
        self.is_readable = True
        leaves, structure = jax.tree.flatten(args)
        inputs = [Node(jax.typeof(x), x) for x in leaves]

        def run_whole(*values: Any) -> list[Any]:
            return jax.tree.leaves(function(*jax.tree.unflatten(structure, values)))

        try:
            outputs = self.add(jaxpr, inputs)
        except jax_internals.MOVED:
            self.is_readable = False
            avals = [jax.typeof(x) for x in jax.tree.leaves(results)]
            self.steps = [Step(Equation("an unreadable trace", {}, avals, run_whole), inputs)]
            outputs = self.steps[0].outputs
        self.inputs = jax.tree.unflatten(structure, inputs)
        self.outputs = jax.tree.unflatten(jax.tree.structure(results), outputs)

    def add(self, jaxpr: Jaxpr, inputs: Sequence[Node]) -> list[Node]:
        """Appends the steps of a function, and returns its results."""
        return jax_internals.interpret(jaxpr, inputs, constant=self._constant, apply=self._apply)

    def branches(self, cond: Step) -> list[list[Node]]:
        """The results of each branch. Their steps are appended, but nothing depends on them."""
        return [self.add(branch, cond.inputs[1:]) for branch in cond.equation.branches]

    def _constant(self, aval: Any, value: Any) -> Node:
        if isinstance(value, jax.Array | jax.Ref | jax.core.Tracer) or aval.ndim:
            return Node(aval, value)
        return self._known.setdefault((aval, np.asarray(value).tobytes()), Node(aval, value))

    def _apply(self, equation: Equation, inputs: list[Node]) -> Sequence[Node]:
        if equation.callee is not None and self._opens(equation):
            return self.open(equation, inputs)
        return self.append(equation, inputs)

    def open(self, call: Equation, inputs: Sequence[Node]) -> Sequence[Node]:
        return self.add(call.callee, inputs)

    def append(self, equation: Equation, inputs: Sequence[Node]) -> Sequence[Node]:
        step = Step(equation, inputs)
        if equation.name in self._shares and not equation.avals[0].ndim:
            key = equation.name, equation.avals[0], str(equation.params), *inputs
            if key in self._known:
                return [self._known[key]]
            self._known[key] = step.outputs[0]
        self.steps.append(step)
        return step.outputs

    def steps_for(self, wanted: Iterable[Node], *, with_effects: bool = False) -> list[Step]:
        """The steps that these nodes need, in order."""
        needed = {node.step for node in wanted}
        for step in reversed(self.steps):
            if step in needed or (with_effects and step.equation.has_effects):
                needed.add(step)
                needed.update(node.step for node in step.inputs)
        return [step for step in self.steps if step in needed]

    def read_by(self, wanted: Iterable[Node]) -> set[Node]:
        """These nodes, and all that they depend on."""
        nodes = set(wanted)
        return nodes | {node for step in self.steps_for(nodes) for node in step.inputs}

    def compute(self, wanted: Iterable[Node], *, with_effects: bool = False) -> None:
        """Gives these nodes their `value`, from the values of the inputs."""
        for step in self.steps_for(wanted, with_effects=with_effects):
            step.run()
