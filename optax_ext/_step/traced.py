"""A step that is traced once, so that it can be read before it is run on any gradients."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax

from optax_ext._frontend.trees import Leaf, PyTree, Tree, is_array, is_inexact
from optax_ext._step.metrics import Measures, measures_of
from optax_ext._step.recorded import Call, applied
from optax_ext._step.usage import request_of, usage_in
from pallas_kernels.dispatch import Request
from pallas_kernels.graph import Graph, no_call
from pallas_kernels.places import in_device_memory, unfetched


class Stepped(NamedTuple):
    updates: dict[int, Leaf]
    weights: dict[int, Leaf]
    """Empty if there are no parameters."""
    state: PyTree
    measures: Measures


class TracedStep:
    """`prepare` turns a tree like the call's gradients into those that its `tx` gets."""

    request: Request
    lazy: set[str]
    """The paths of the leaves in which only the rows that have a gradient move."""

    def __init__(self, call: Call, prepare: Callable[[PyTree], PyTree] = lambda x: x) -> None:
        self._call = call
        self._prepare = prepare
        self._grads = Tree.of(call.grads)
        self.graph = Graph(self._step, self._dense(call.grads), opens=no_call, prunes=True)
        self.nodes: Stepped = self.graph.outputs
        self.usage = usage_in(
            self.graph,
            grads={self._grads.names[i]: node for i, node in self.graph.inputs[0].items()},
            updates={call.tree.names[i]: node for i, node in self.nodes.updates.items()},
        )

    def _dense(self, grads: PyTree) -> dict[int, Leaf]:
        return {i: unfetched(x) for i, x in enumerate(Tree.of(grads).leaves) if is_inexact(x)}

    def call_with(self, grads: PyTree) -> Call:
        return dataclasses.replace(self._call, grads=self._prepare(grads))

    def _step(self, dense: dict[int, Leaf]) -> Stepped:
        call = self.call_with(self._grads.filled(in_device_memory(dense)))
        recorded = call.update()
        self.request = request_of(recorded.records)
        self.lazy = {path for record in recorded.records for path in record.lazy}
        updates = {i: x for i, x in enumerate(recorded.updates) if is_array(x)}
        params = {} if call.params is None else dict(enumerate(call.tree.leaves))
        weights = {
            i: applied(params[i], x) for i, x in updates.items() if is_inexact(params.get(i))
        }
        return Stepped(updates, weights, recorded.state, measures_of(call, recorded, weights))

    def run(self, grads: PyTree) -> Stepped:
        dense = self._dense(grads)
        given = {node: dense[i] for i, node in self.graph.inputs[0].items()}
        if any(node.aval != jax.typeof(x) for node, x in given.items()):
            return self._step(dense)  # Under shard_map, they may have come to vary by device.
        return self.graph.evaluate(self.nodes, given, with_effects=True)

    def rates(self) -> tuple[jax.Array, ...]:
        """They are known even if the step is not run."""
        return self.graph.evaluate(self.nodes.measures.rates, given={})
