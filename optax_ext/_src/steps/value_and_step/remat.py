"""A graph that can open a `jax.checkpoint` without losing what it saves."""

from collections.abc import Sequence

from pallas_kernels.tasks.barriers import fenced
from pallas_kernels.tracing.graph import Graph, Node
from pallas_kernels.tracing.jaxprs import Equation


class RematGraph(Graph):
    def belongs_behind_barrier(self, node: Node, call: Equation) -> bool:
        return True

    def open(self, call: Equation, inputs: Sequence[Node]) -> Sequence[Node]:
        """Like `jax.checkpoint` itself, keeps XLA from reusing what is to be computed again."""
        if call.params.get("prevent_cse") and call.params.get("differentiated"):
            computed = list(
                dict.fromkeys(x for x in inputs if self.belongs_behind_barrier(x, call))
            )
            barrier = Equation(
                name="optimization_barrier",
                params={},
                avals=[x.aval for x in computed],
                run=lambda *values: fenced(values),
            )
            behind = dict(zip(computed, self.append(barrier, computed), strict=True))
            inputs = [behind.get(x, x) for x in inputs]
        return super().open(call, inputs)
