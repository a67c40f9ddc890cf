"""The backward pass and the ordinary step as one graph, with its scans and its jobs in sight."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from optax_ext._driver.deferral import deferring
from optax_ext._frontend.trees import PyTree, Tree
from pallas_kernels.graph import Graph, Node
from pallas_kernels.jax_internals import Equation, equations

HANDS_ON = {"convert_element_type", "copy", "name", "reshard", "sharding_constraint"}
"""The operations that may lie between a scan's gradient and its job."""


def _scans(equation: Equation) -> bool:
    if equation.callee is None:
        return equation.name == "scan"
    return any(map(_scans, equations(equation.callee)))


def _only_hands_on(equation: Equation) -> bool:
    if equation.callee is None:
        return equation.name in HANDS_ON
    return all(map(_only_hands_on, equations(equation.callee)))


def _is_worth_opening(call: Equation) -> bool:
    return call.name != "custom_jvp_call" and (_scans(call) or _only_hands_on(call))


def fenced(tree: PyTree) -> PyTree:
    """The arrays behind a barrier. Under `shard_map`, one for all would make them vary alike."""
    leaves, structure = jax.tree.flatten(tree)
    kinds = [jax.typeof(x).manual_axis_type for x in leaves]
    results: dict[int, jax.Array] = {}
    for kind in dict.fromkeys(kinds):
        results |= lax.optimization_barrier(
            {i: x for i, x in enumerate(leaves) if kinds[i] == kind}
        )
    return jax.tree.unflatten(structure, [results[i] for i in range(len(leaves))])


class StepTrace(Graph):
    """`backward` returns the value and the gradients, which `update` takes."""

    def __init__(
        self, backward: Callable[[], PyTree], update: Callable[[PyTree], tuple[PyTree, ...]]
    ) -> None:
        self._backward = backward
        self._update = update
        super().__init__(self._trace, opens=_is_worth_opening)
        self.results: dict[int, Node] = self.outputs[0]
        self.gradients: dict[str, Node] = self.outputs[1]

    def _trace(self) -> PyTree:
        value, grads = self._backward()
        with deferring():
            results = value, *self._update(grads)
        # An auxiliary result need not be an array.
        self._leaves, self._structure = jax.tree.flatten(results)
        traced = {i: x for i, x in enumerate(self._leaves) if isinstance(x, jax.core.Tracer)}
        tree = Tree.of(grads)
        by_path = {k: x for k, x in zip(tree.paths, tree.leaves, strict=True) if x is not None}
        self.paths = list(by_path)
        return traced, by_path

    def values(self) -> tuple[PyTree, ...]:
        """The results, once their nodes have values."""
        leaves = (
            jnp.asarray(self.results[i].value) if i in self.results else x
            for i, x in enumerate(self._leaves)
        )
        return jax.tree.unflatten(self._structure, leaves)

    def open(self, call: Equation, inputs: Sequence[Node]) -> Sequence[Node]:
        """Like `jax.checkpoint` itself, keeps XLA from reusing what is to be computed again."""
        if call.params.get("prevent_cse") and call.params.get("differentiated"):
            computed = list(dict.fromkeys(x for x in inputs if x.step))
            barrier = Equation(
                name="optimization_barrier",
                params={},
                avals=[x.aval for x in computed],
                run=lambda *values: fenced(values),
            )
            behind = dict(zip(computed, self.append(barrier, computed), strict=True))
            inputs = [behind.get(x, x) for x in inputs]
        return super().open(call, inputs)
