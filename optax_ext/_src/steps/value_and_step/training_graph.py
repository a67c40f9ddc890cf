"""The backward pass and the ordinary step as one graph, with its scans and its jobs in sight."""

from collections.abc import Callable, Sequence

from optax_ext._src.inputs.trees import PyTree, Tree
from pallas_kernels.places import fenced, is_on_host
from pallas_kernels.tracing import primitive
from pallas_kernels.tracing.graph import HANDS_ON, Graph, Node
from pallas_kernels.tracing.jaxprs import Equation


def fetch_of(node: Node) -> list[Node]:
    """The nodes that lead here from an array in host memory, if it is that array's copy."""
    path = node.path(HANDS_ON | {"device_put"})
    on_host = [i for i, x in enumerate(path) if is_on_host(x.aval)]
    return path[on_host[-1] :] if on_host else []


def _is_worth_opening(call: Equation) -> bool:
    names = {x.name for x in call.walk() if x.callee is None}
    is_wanted = bool(names & {"scan", primitive.NAME}) or names <= HANDS_ON | {"device_put"}
    return is_wanted and call.name != "custom_jvp_call"


class TrainingGraph(Graph):
    """`backward` returns the value and the gradients, which `update` takes."""

    def __init__(
        self, backward: Callable[[], PyTree], update: Callable[[PyTree], tuple[PyTree, ...]]
    ) -> None:
        def train_step() -> PyTree:
            value, grads = backward()
            tree = Tree.of(grads)
            by_path = {k: x for k, x in zip(tree.paths, tree.leaves, strict=True) if x is not None}
            self.paths = list(by_path)
            return (value, *update(grads)), by_path

        super().__init__(train_step, opens=_is_worth_opening)
        self.results: PyTree = self.outputs[0]
        self.gradients: dict[str, Node] = self.outputs[1]

    def open(self, call: Equation, inputs: Sequence[Node]) -> Sequence[Node]:
        """Like `jax.checkpoint` itself, keeps XLA from reusing what is to be computed again."""
        if call.params.get("prevent_cse") and call.params.get("differentiated"):
            computed = list(dict.fromkeys(x for x in inputs if x.maker and not fetch_of(x)))
            barrier = Equation(
                name="optimization_barrier",
                params={},
                avals=[x.aval for x in computed],
                run=lambda *values: fenced(values),
            )
            behind = dict(zip(computed, self.append(barrier, computed), strict=True))
            inputs = [behind.get(x, x) for x in inputs]
        return super().open(call, inputs)
