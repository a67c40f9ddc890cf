"""A step that is traced ahead, so that it can be read before it is run."""

import contextlib
import dataclasses
import functools

import jax

from optax_ext._src.chains import listener
from optax_ext._src.chains.call import Call
from optax_ext._src.chains.cover import prepared
from optax_ext._src.chains.listener import Record
from optax_ext._src.chains.stepping import plain_leaves
from optax_ext._src.chains.usage import request_of, usage_in
from optax_ext._src.chains.whole_step import Approach, StepResults, WholeStep, has_own_scale
from optax_ext._src.engine.plan import Usage
from optax_ext._src.engine.scalars import StepScalars
from optax_ext._src.engine.shardings import Shardings
from optax_ext._src.inputs.trees import Leaf, PyTree, Tree, is_inexact
from pallas_kernels.running import trust
from pallas_kernels.running.dispatch import Request
from pallas_kernels.tasks.memory import before_fetch, in_device_memory
from pallas_kernels.tracing.graph import Graph, no_call
from pallas_kernels.tracing.tracers import standing_for


class TracedStep:
    """`tx` may be anyone's. A wrapper of ours runs the trace later, on gradients of the same types.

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
        *,
        factor: jax.Array | None = None,
        is_final: bool = False,
        covers: bool = False,
    ) -> None:
        """`factor` has the type of one by which the gradients will be multiplied. If the step
        `covers` the chain, it unscales and skips for transformations that are not ours."""
        self._call = call
        self.state = call.state
        self._is_final = is_final
        self._grads = Tree.of(call.grads)
        self._given = self._dense(call.grads), factor
        plain = {} if is_final else plain_leaves()
        self._better: Approach | None = Approach(
            plain=plain,
            covers=covers,
            widens=bool(plain) or (covers and has_own_scale(call)),
            retraces=listener.current().meter.is_on or not is_final,
        )
        while self._better:
            self._graph = trust.checked(self._traced(self._better))
        self._nodes: StepResults = self._graph.outputs

    def _traced(self, approach: Approach) -> Graph:
        def graph(approach: Approach) -> Graph:
            step = functools.partial(self._step, approach)
            return Graph(step, *self._given, opens=no_call, prunes=True)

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
        """Where they are stored, so that a job within the trace can take them from there."""
        return {i: before_fetch(x) for i, x in enumerate(Tree.of(grads).leaves) if is_inexact(x)}

    def call_with(self, grads: PyTree, factor: jax.Array | None) -> Call:
        grads = in_device_memory(grads)
        if not self._is_final:
            grads = prepared(StepScalars({}, grad_factor=factor), grads)
        return dataclasses.replace(self._call, grads=grads)

    def _note(self, records: list[Record]) -> None:
        """The records themselves hold tracers, which must not outlive their trace."""
        self.request = request_of(records)
        self.lazy = {path for record in records for path in record.finished.lazy}
        self.moved = {x.path: x.grad is not None for record in records for x in record.moves}
        self.shardings = {path: x for record in records for path, x in record.shardings.items()}
        self.keeps_masters = all(record.owner.keeps_masters for record in records)

    def _step(
        self, approach: Approach, dense: dict[int, Leaf], factor: jax.Array | None
    ) -> StepResults:
        call = self.call_with(self._grads.filled(dense), factor)
        originals = [(x, self._given[0][i]) for i, x in dense.items() if self._is_final]
        with standing_for(originals):
            step = WholeStep(call, approach)
        self._note(step.heard.records)
        self._better = step.better_approach()
        results = step.results()
        return results._replace(updates={}, steps={}) if self._is_final else results

    def finish(self) -> StepResults:
        """Those of a final step."""
        return self._graph.evaluate(self._nodes, given={}, with_effects=True)

    def run(self, grads: PyTree, factor: jax.Array | None) -> StepResults:
        """Nothing is pruned here, or a job would take each of its results for used."""
        return self._graph.replay(self._dense(grads), factor)

    def rates(self) -> tuple[jax.Array, ...]:
        """They are known even if the step is not run."""
        return self._graph.evaluate(self._nodes.measures.rates, given={})
