"""A traced function as a graph of values, of which any part can be computed later."""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from optax_ext._frontend.trees import Leaf, PyTree


@dataclasses.dataclass(eq=False)
class Node:
    """One value: the result of an equation, or else an argument or a constant."""

    aval: Any
    value: Leaf = None
    equation: JaxprEqn | None = None
    inputs: Sequence["Node"] = ()

    @property
    def operation(self) -> str | None:
        return self.equation and self.equation.primitive.name


class Graph:
    """`inputs` and `outputs` are the function's arguments and results, with nodes as leaves."""

    def __init__(
        self, function: Callable[..., PyTree], args: PyTree, simple: Collection[str]
    ) -> None:
        """`simple` names the operations for which a jitted helper is worth looking into."""
        closed, results = jax.make_jaxpr(function, return_shape=True)(*args)
        self._simple, self._steps = simple, list[Sequence[Node]]()
        self._known: dict[Hashable, Node] = {}
        leaves, structure = jax.tree.flatten(args)
        inputs = list(map(Node, closed.in_avals, leaves))
        self.inputs = jax.tree.unflatten(structure, inputs)
        self.outputs = jax.tree.unflatten(jax.tree.structure(results), self._add(closed, inputs))

    def _is_simple(self, equation: JaxprEqn) -> bool:
        if equation.primitive.name == "jit":
            return all(map(self._is_simple, equation.params["jaxpr"].jaxpr.eqns))
        is_scalar = not any(x.aval.ndim for x in equation.outvars)
        return is_scalar or equation.primitive.name in self._simple

    def _add(self, closed: ClosedJaxpr, args: Sequence[Node]) -> list[Node]:
        jaxpr = closed.jaxpr
        nodes = dict(zip(jaxpr.invars, args, strict=True))
        nodes |= {
            x: Node(x.aval, value) for x, value in zip(jaxpr.constvars, closed.consts, strict=True)
        }

        def read(x: Any) -> Node:
            if not isinstance(x, Literal):
                return nodes[x]
            return self._known.setdefault(
                (x.aval, np.asarray(x.val).tobytes()), Node(x.aval, x.val)
            )

        for equation in jaxpr.eqns:
            inputs, name = list(map(read, equation.invars)), equation.primitive.name
            # One with several results may be a whole jitted update.
            if name == "jit" and (len(equation.outvars) > 1 or self._is_simple(equation)):
                outputs = self._add(equation.params["jaxpr"], inputs)
            else:
                outputs = [Node(x.aval, None, equation, inputs) for x in equation.outvars]
                if name in self._simple and not outputs[0].aval.ndim:
                    # Optax repeats its scalar work for each leaf.
                    key = name, outputs[0].aval, str(equation.params), *inputs
                    outputs = [self._known.setdefault(key, outputs[0])]
                self._steps.append(outputs or [Node(None, None, equation, inputs)])
            nodes.update(zip(equation.outvars, outputs, strict=False))
        return list(map(read, jaxpr.outvars))

    def _steps_for(self, wanted: Iterable[Node]) -> list[tuple[JaxprEqn, Sequence[Node]]]:
        """The equations that these nodes need or that have an effect, with their results."""
        live, needed = set(wanted), []
        for outputs in reversed(self._steps):
            if outputs[0].equation and (outputs[0].equation.effects or live.intersection(outputs)):
                live.update(outputs[0].inputs)
                needed.append((outputs[0].equation, outputs))
        return needed[::-1]

    def on_the_way_to(self, wanted: Iterable[Node]) -> set[Node]:
        """The nodes that `compute` would give a value."""
        return {node for _, outputs in self._steps_for(wanted) for node in outputs}

    def compute(self, wanted: Iterable[Node]) -> None:
        """Gives these nodes their `value`."""
        for equation, outputs in self._steps_for(wanted):
            if outputs[0].value is not None:
                continue
            primitive, inputs = equation.primitive, [x.value for x in outputs[0].inputs]
            with equation.ctx.manager:
                results = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
            for node, value in zip(
                outputs, results if primitive.multiple_results else [results], strict=False
            ):
                node.value = value
