"""A step that is traced once, so that it can be read before it is run."""

import dataclasses
import functools
from collections.abc import Callable, Container
from typing import NamedTuple

import jax

from optax_ext._src.chains import listener
from optax_ext._src.chains.call import Call, applied
from optax_ext._src.chains.listener import Record
from optax_ext._src.chains.measures import Measures, measures_of
from optax_ext._src.chains.usage import request_of, usage_in, warn_of_lost_steps
from optax_ext._src.engine.plan import Usage
from optax_ext._src.inputs.trees import Leaf, PyTree, Tree, is_array, is_half_array, is_inexact
from pallas_kernels.dispatch import Request
from pallas_kernels.places import in_device_memory
from pallas_kernels.tracing.graph import Graph, no_call
from pallas_kernels.tracing.tracers import standing_for
from pallas_kernels.tracing.update_tracer import exact_step, leads_from


class Outcome(NamedTuple):
    updates: dict[int, Leaf]
    steps: dict[int, Leaf]
    """The updates of 16-bit weights, in float32."""
    weights: dict[int, Leaf]
    """Empty if there are no parameters."""
    state: PyTree
    measures: Measures


class TracedStep:
    """`prepare` turns a tree like the call's gradients into those that its `tx` gets.

    `tx` may be anyone's, so it gets arrays on the device. Ours take them from before that fetch.
    A step that `is_final` runs only on the call's own gradients, and gives no updates. They are
    dropped at once, since before 0.12 JAX drops no result within a `while_loop`.
    """

    request: Request
    lazy: set[str]
    """The paths of the leaves in which only the rows that have a gradient move."""
    moved: dict[str, bool]
    """For the path of each leaf that our transformations move, whether they read its gradient."""
    keeps_masters: bool
    """Whether each of them does."""

    def __init__(
        self,
        call: Call,
        prepare: Callable[[PyTree], PyTree] = lambda x: x,
        *,
        is_final: bool = False,
    ) -> None:
        state, params = in_device_memory((call.state, call.params))
        self._call = dataclasses.replace(call, state=state, params=params)
        self._prepare = prepare
        self._is_final = is_final
        self._grads = Tree.of(call.grads)
        self._given = self._dense(call.grads)
        self._simply_added: list[int] = []
        self._graph = Graph(self._step, self._given, opens=no_call, prunes=True)
        self._nodes: Outcome = self._graph.outputs

    @functools.cached_property
    def usage(self) -> Usage:
        grads = self._graph.inputs[0]
        if self._is_final:  # A job may read a gradient at its origin, outside of the graph.
            grads = {i: x for i, x in grads.items() if not self.moved.get(self._grads.paths[i])}
        return usage_in(
            self._graph,
            grads={self._grads.names[i]: node for i, node in grads.items()},
            updates={self._call.tree.names[i]: node for i, node in self._nodes.updates.items()},
        )

    def _dense(self, grads: PyTree) -> dict[int, Leaf]:
        return {i: x for i, x in enumerate(Tree.of(grads).leaves) if is_inexact(x)}

    def call_with(self, grads: PyTree) -> Call:
        return dataclasses.replace(self._call, grads=self._prepare(in_device_memory(grads)))

    def _note(self, records: list[Record]) -> None:
        """The records themselves hold tracers, which must not outlive their trace."""
        self.request = request_of(records)
        self.lazy = {path for record in records for path in record.lazy}
        self.moved = {x.path: x.grad is not None for record in records for x in record.moves}
        self.keeps_masters = all(record.owner.keeps_masters for record in records)

    def _step(self, dense: dict[int, Leaf]) -> Outcome:
        call = self.call_with(self._grads.filled(dense))
        originals = [(x, self._given[i]) for i, x in dense.items() if self._is_final]
        with standing_for(originals):
            recorded = call.update(retraces=listener.current().measures or not self._is_final)
        self._note(recorded.records)
        params = {} if call.params is None else dict(enumerate(call.tree.leaves))
        weights = {i: applied(x, recorded.updates[i]) for i, x in params.items()}
        updates = {i: x for i, x in enumerate(recorded.updates) if is_array(x)}
        halves = {i: x for i, x in updates.items() if is_half_array(params.get(i))}
        self._simply_added = [i for i, x in halves.items() if not leads_from(params[i], x)]
        measures = measures_of(call, recorded, weights)
        if self._is_final:
            added = {i: updates[i] for i in self._simply_added}
            return Outcome(added, {}, weights, recorded.state, measures)
        steps = {i: exact_step(x) for i, x in halves.items()}
        return Outcome(updates, steps, weights, recorded.state, measures)

    def warn_of_lost_steps(self, paths: Container[str]) -> None:
        added = {self._call.tree.paths[i]: self._nodes.updates[i] for i in self._simply_added}
        warn_of_lost_steps(self._graph, {path: x for path, x in added.items() if path in paths})

    def finish(self) -> tuple[dict[int, Leaf], PyTree, Measures]:
        """The weights, the state and the measures of a final step."""
        wanted = self._nodes.weights, self._nodes.state, self._nodes.measures
        return self._graph.evaluate(wanted, given={}, with_effects=True)

    def run(self, grads: PyTree) -> Outcome:
        """Nothing is pruned here, or a job would take each of its results for used."""
        return self._graph.replay(self._dense(grads))

    def rates(self) -> tuple[jax.Array, ...]:
        """They are known even if the step is not run."""
        return self._graph.evaluate(self._nodes.measures.rates, given={})
