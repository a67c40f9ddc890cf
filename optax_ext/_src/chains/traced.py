"""A step that is traced ahead, so that it can be read before it is run."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import jax

from optax_ext._src.chains import listener
from optax_ext._src.chains.call import Call
from optax_ext._src.chains.listener import Record
from optax_ext._src.chains.measures import Measures
from optax_ext._src.chains.stepping import plain_leaves
from optax_ext._src.chains.usage import request_of, usage_in
from optax_ext._src.chains.whole_step import Approach, Outcome, WholeStep, unscales_in_front
from optax_ext._src.engine.plan import Usage
from optax_ext._src.engine.shardings import Shardings
from optax_ext._src.inputs.trees import Leaf, PyTree, Tree, is_inexact
from pallas_kernels.running import trust
from pallas_kernels.running.dispatch import Request
from pallas_kernels.tasks.memory import in_device_memory
from pallas_kernels.tracing.graph import Graph, no_call
from pallas_kernels.tracing.tracers import standing_for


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
    shardings: Shardings
    """What `with_shardings` has told them, which the metrics need too."""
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
        plain = {} if is_final else plain_leaves()
        self._better: Approach | None = Approach(
            plain=plain,
            widens=bool(plain) or unscales_in_front(call),
            retraces=listener.current().measures or not is_final,
        )
        while self._better:
            self._graph = trust.checked(self._traced(self._better))
        self._nodes: Outcome = self._graph.outputs

    def _traced(self, approach: Approach) -> Graph:
        def graph(approach: Approach) -> Graph:
            step = functools.partial(self._step, approach)
            return Graph(step, self._given, opens=no_call, prunes=True)

        if approach.widens:
            # A chain may narrow its state itself, in only one branch of a `cond`.
            with contextlib.suppress(TypeError):
                return graph(approach)
        return graph(dataclasses.replace(approach, widens=False))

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
        self.shardings = {k: x for record in records for k, x in (record.shardings or {}).items()}
        self.keeps_masters = all(record.owner.keeps_masters for record in records)

    def _step(self, approach: Approach, dense: dict[int, Leaf]) -> Outcome:
        call = self.call_with(self._grads.filled(dense))
        originals = [(x, self._given[i]) for i, x in dense.items() if self._is_final]
        with standing_for(originals):
            step = WholeStep(call, approach)
        self._note(step.recorded.records)
        self._better = step.better_approach()
        outcome = step.outcome()
        return outcome._replace(updates={}, steps={}) if self._is_final else outcome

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
