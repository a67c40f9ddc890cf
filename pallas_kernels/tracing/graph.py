"""A traced function as a graph of values, which can be read, and of which any part can be run."""

import dataclasses
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from pallas_kernels.tracing import jaxprs
from pallas_kernels.tracing.dependence import dependents
from pallas_kernels.tracing.jaxprs import MOVED, Equation, Jaxpr

HANDS_ON = frozenset(
    {"convert_element_type", "copy", "name", "pvary", "reshard", "sharding_constraint"}
)
"""The operations that leave each element of their one input in its place, and at most round it."""
REARRANGES = HANDS_ON | {
    *("broadcast_in_dim", "device_put", "reshape", "slice", "split", "squeeze", "transpose")
}
"""The same, with those that move, repeat or drop elements."""
PRODUCTS = frozenset({"dot_general", "ragged_dot_general", "conv_general_dilated"})


@dataclasses.dataclass(eq=False)
class Node:
    """One value: the result of an operation, or else an argument or a constant."""

    aval: Any
    value: Any = None
    maker: "Operation | None" = None
    position: int = 0
    """Among the results of its operation."""

    @property
    def operation(self) -> str | None:
        return self.maker.equation.name if self.maker else None

    @property
    def inputs(self) -> Sequence["Node"]:
        return self.maker.inputs if self.maker else ()

    @property
    def params(self) -> Any:
        return self.maker.equation.params if self.maker else {}

    def path(self, through: Container[str | None]) -> list["Node"]:
        """The nodes that lead here through these operations, from the first to this one."""
        if self.operation in through and len(self.inputs) == 1:
            return [*self.inputs[0].path(through), self]
        return [self]


class Operation:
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


def no_call(equation: Equation) -> bool:
    return False


def _untraced(value: Any) -> Node:
    is_array = isinstance(value, jax.Array | np.ndarray | np.generic | int | float | complex)
    return Node(jax.typeof(value) if is_array else None, value)


class Graph:
    """`inputs` and `outputs` are the function's arguments and results, with nodes as leaves.

    A result may be any object. If JAX's traces cannot be read, the whole function is one operation.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *args: Any,
        opens: Callable[[Equation], bool] = every_call,
        shares: Callable[[Equation], bool] = lambda _: False,
        prunes: bool = False,
    ) -> None:
        """`opens` picks the calls that are replaced by their own operations, and `shares` the
        operations that are kept once, however often they are repeated. If it `prunes`,
        all that no result needs is dropped, also within calls, branches and loops."""
        self._opens = opens
        self._shares = shares
        self._known: dict[Hashable, Node] = {}
        self._insides: dict[Operation, list[list[Node]]] = {}
        self.operations: list[Operation] = []
        self.failure: Exception | None = None
        """Why the trace cannot be read."""
        leaves, structure = jax.tree.flatten(args)
        inputs = [Node(jax.typeof(x), x) for x in leaves]
        self.inputs = jax.tree.unflatten(structure, inputs)

        def traced_results(*args: Any) -> list[jax.Array]:
            results = function(*args)
            self.outputs = jax.tree.map(
                lambda x: ... if isinstance(x, jax.core.Tracer) else _untraced(x), results
            )
            return [x for x in jax.tree.leaves(results) if isinstance(x, jax.core.Tracer)]

        def run_whole(*values: Any) -> list[jax.Array]:
            results = jax.tree.leaves(function(*jax.tree.unflatten(structure, values)))
            nodes = jax.tree.leaves(self.outputs)
            return [x for x, node in zip(results, nodes, strict=True) if node.maker]

        jaxpr, types = jax.make_jaxpr(traced_results, return_shape=True)(*args)
        try:
            outputs = self._add(jaxpr, inputs, prunes=prunes)
        except (*MOVED, TypeError) as error:
            self.failure = error
            whole = Equation("an unreadable trace", {}, list(map(jax.typeof, types)), run_whole)
            self.operations = [Operation(whole, inputs)]
            outputs = self.operations[0].outputs
        self._function, self._jaxpr, self._outline = function, jaxpr, self.outputs
        self.outputs = self._filled(outputs)

    @property
    def is_readable(self) -> bool:
        return self.failure is None

    def _filled(self, traced: Iterable[Node]) -> Any:
        nodes = iter(traced)
        return jax.tree.map(lambda x: next(nodes) if x is ... else x, self._outline)

    def replay(self, *args: Any) -> Any:
        """The function's results for other arguments, with nothing pruned."""
        leaves = jax.tree.leaves(args)
        types = [node.aval for node in jax.tree.leaves(self.inputs)]
        if not self.is_readable or types != list(map(jax.typeof, leaves)):
            return self._function(*args)
        results = jaxprs.interpret(
            self._jaxpr, leaves, constant=lambda _, x: x, apply=lambda x, inputs: x.run(*inputs)
        )
        return jax.tree.map(lambda node: node.value, self._filled(Node(None, x) for x in results))

    def _add(self, jaxpr: Jaxpr, inputs: Sequence[Node], *, prunes: bool = False) -> list[Node]:
        """Appends the operations of a function, and returns its results."""
        return jaxprs.interpret(
            jaxpr, inputs, constant=self._constant, apply=self._apply, prunes=prunes
        )

    def inside(self, node: Node) -> list[Node]:
        """What a closed call, or each branch of a `cond`, returns in the node's place."""
        operation = node.maker
        if operation is None or (operation.equation.callee is None and node.operation != "cond"):
            return []
        if operation not in self._insides:
            operations = list(self.operations)
            functions = node.params.get("branches", [operation.equation.callee])
            inputs = operation.inputs[1:] if node.operation == "cond" else operation.inputs
            self._insides[operation] = [self._add(function, inputs) for function in functions]
            self.operations = operations
        return [results[node.position] for results in self._insides[operation]]

    def equations(self) -> Iterator[Equation]:
        """Those of the operations, and all that lie within them."""
        for operation in self.operations if self.is_readable else ():
            yield from operation.equation.walk()

    def _constant(self, aval: Any, value: Any) -> Node:
        if isinstance(value, jax.Array | jax.Ref | jax.core.Tracer) or aval.ndim:
            return Node(aval, value)
        return self._known.setdefault((aval, np.asarray(value).tobytes()), Node(aval, value))

    def _apply(self, equation: Equation, inputs: list[Node]) -> Sequence[Node]:
        if equation.callee is not None and self._opens(equation):
            return self.open(equation, inputs)
        return self.append(equation, inputs)

    def open(self, call: Equation, inputs: Sequence[Node]) -> Sequence[Node]:
        return self._add(call.callee, inputs)

    def append(self, equation: Equation, inputs: Sequence[Node]) -> Sequence[Node]:
        operation = Operation(equation, inputs)
        if self._shares(equation):
            key = equation.name, equation.avals[0], str(equation.params), *inputs
            if key in self._known:
                return [self._known[key]]
            self._known[key] = operation.outputs[0]
        self.operations.append(operation)
        return operation.outputs

    def operations_for(
        self, wanted: Iterable[Node], *, with_effects: bool = False, given: Container[Node] = ()
    ) -> list[Operation]:
        """Those that lead to these nodes, in order, from the inputs and the `given` nodes."""
        needed = {node.maker for node in wanted if node not in given}
        for operation in reversed(self.operations):
            if operation in needed or (with_effects and operation.equation.has_effects):
                needed.add(operation)
                needed.update(node.maker for node in operation.inputs if node not in given)
        return [operation for operation in self.operations if operation in needed]

    def read_by(self, wanted: Iterable[Node]) -> set[Node]:
        """These nodes, and all that they depend on."""
        nodes = set(wanted)
        return nodes | {
            node for operation in self.operations_for(nodes) for node in operation.inputs
        }

    def depending_on(self, nodes: Container[Node], among: Iterable[Operation]) -> set[Operation]:
        """Those of these operations, which are in order, that need any of the nodes."""
        found: set[Operation] = set()
        for operation in among:
            if any(x in nodes or x.maker in found for x in operation.inputs):
                found.add(operation)
        return found

    def unused(self, inputs: Iterable[Node]) -> set[Node]:
        """Those of these inputs on which no result depends."""
        if self.is_readable:
            return set(inputs) - self.read_by(jax.tree.leaves(self.outputs))
        (whole,) = self.operations

        def is_used(node: Node) -> bool:
            def results(value: jax.Array) -> Sequence[jax.Array]:
                return whole.equation.run(*(value if x is node else x.value for x in whole.inputs))

            return any(dependents(results, node.value))

        return {node for node in inputs if not is_used(node)}

    def compute(self, wanted: Iterable[Node], *, with_effects: bool = False) -> None:
        """Gives these nodes their `value`, from the values of the inputs."""
        for operation in self.operations_for(wanted, with_effects=with_effects):
            operation.run()

    def evaluate(self, wanted: Any, given: dict[Node, Any], *, with_effects: bool = False) -> Any:
        """The values of a tree of nodes, if the `given` ones had these. The graph keeps none."""
        values = dict(given)
        nodes = jax.tree.leaves(wanted)
        for operation in self.operations_for(nodes, with_effects=with_effects, given=given):
            results = operation.equation.run(*(values.get(x, x.value) for x in operation.inputs))
            values.update(zip(operation.outputs, results, strict=True))
        return jax.tree.map(lambda node: values.get(node, node.value), wanted)
