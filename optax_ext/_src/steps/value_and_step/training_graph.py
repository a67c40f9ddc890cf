"""The backward pass and the ordinary step as one graph, with its scans and its jobs in sight."""

import collections
import functools
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from optax_ext._src.inputs.trees import PyTree, Tree
from optax_ext._src.steps.value_and_step.objective import Objective
from optax_ext._src.steps.value_and_step.remat import RematGraph
from optax_ext._src.steps.value_and_step.view import THROUGH_VIEWS, into_scan
from pallas_kernels.running import primitive
from pallas_kernels.tracing.graph import PRODUCTS, REARRANGES, Node, Operation
from pallas_kernels.tracing.jaxprs import Equation

_LARGEST_CLOSED_CALL = 0.1
"""As a share of all gradients' elements. Within a closed call, they seem to appear at once."""
_BARRIER = "optimization_barrier"


def _stored(node: Node) -> Node:
    """The first node that holds these values, in whatever shape and dtype."""
    node = node.path(REARRANGES)[0]
    return _stored(node.inputs[node.position]) if node.operation == _BARRIER else node


class TrainingGraph(RematGraph):
    """`update` takes the gradients, and what the loss has returned.

    The backward pass starts from `seed`, which is 1. A second one can start from another 1.
    """

    def __init__(
        self, objective: Objective, update: Callable[[PyTree, PyTree], tuple[PyTree, ...]]
    ) -> None:
        def train_step() -> PyTree:
            seed = checkpoint_name(jnp.ones((), jnp.float32), "seed")
            grads, value = objective.gradients(seed)
            tree = Tree.of(grads)
            by_path = {k: x for k, x in zip(tree.paths, tree.leaves, strict=True) if x is not None}
            self._paths = list(by_path)
            self._elements = sum(x.size for x in by_path.values())
            return (value, *update(grads, value)), list(by_path.values()), seed

        super().__init__(train_step, opens=self._is_worth_opening)
        self.results: PyTree = self.outputs[0]
        self.gradients: dict[str, Node] = dict(zip(self._paths, self.outputs[1], strict=True))
        self.seed: Node = self.outputs[2]

    def _is_worth_opening(self, call: Equation) -> bool:
        if call.name == "custom_jvp_call":
            return False
        names = {x.name for x in call.walk() if x.callee is None}
        if names & {"scan", primitive.NAME} or names <= THROUGH_VIEWS | {"device_put"}:
            return True
        sizes = [x.size for x in call.avals]
        return sum(sizes) - max(sizes, default=0) > _LARGEST_CLOSED_CALL * self._elements

    def belongs_behind_barrier(self, node: Node, call: Equation) -> bool:
        """A scan that is rebuilt has to see which stored array it slices."""
        is_stored = node.maker is None and any(x.name == "scan" for x in call.walk())
        return not is_stored and not into_scan(node)

    @functools.cached_property
    def backward(self) -> set[Operation]:
        """The operations that lead from the seed to the gradients."""
        return self.depending_on({self.seed}, self.operations_for(self.gradients.values()))

    @functools.cached_property
    def of_the_loss(self) -> set[Operation]:
        """The operations of the forward and the backward pass."""
        return set(
            self.operations_for([*self.gradients.values(), *jax.tree.leaves(self.results[0])])
        )

    def results_of_reading(self, weight: Node) -> list[Node]:
        """What the backward pass computes from a weight, in whatever shape and dtype."""
        return [
            node
            for operation in self._backward_readers.get(_stored(weight), ())
            for node in operation.outputs
        ]

    @functools.cached_property
    def _backward_readers(self) -> dict[Node, list[Operation]]:
        readers = collections.defaultdict(list)
        for operation in filter(self.backward.__contains__, self.operations):
            if operation.equation.name not in {*REARRANGES, _BARRIER}:
                for node in operation.inputs:
                    readers[_stored(node)].append(operation)
        return readers

    def casts_of(self, weights: Iterable[Node]) -> dict[Operation, Node]:
        """The forward pass's conversions of these weights, each with the last product before it."""
        stored = {_stored(weight) for weight in weights}
        casts, product = {}, None
        for operation in self.operations_for(jax.tree.leaves(self.results[0])):
            name = operation.equation.name
            is_cast = name == "convert_element_type"
            if is_cast and product and _stored(operation.inputs[0]) in stored:
                casts[operation] = product
            product = operation.outputs[0] if name in PRODUCTS else product
        return casts
