"""Runs the traced step, with its scans rebuilt, and its backward pass twice if that is planned."""

from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp

from optax_ext._src.engine import work
from optax_ext._src.formats.weight import PARAM
from optax_ext._src.inputs.trees import PyTree
from optax_ext._src.steps.value_and_step.forecast import Forecasts, Progress
from optax_ext._src.steps.value_and_step.loop import Loop
from optax_ext._src.steps.value_and_step.plan import EarlyPlan
from optax_ext._src.steps.value_and_step.training_graph import TrainingGraph
from optax_ext._src.steps.value_and_step.uses import Batch, Use, by_batch, values_of
from pallas_kernels.backends.xla.ordering import FEWEST_TO_ORDER, held_back, true_after
from pallas_kernels.tasks.task import Arrays, add
from pallas_kernels.tracing.graph import Node, Operation


def _sum_of(uses: Sequence[Use]) -> Arrays:
    return work.total(values_of([use.job for use in uses]), uses[0].batch.request)


def _weights_of(uses: Iterable[Use]) -> list[Node]:
    return jax.tree.leaves([use.job.overwritten.get(PARAM) for use in uses])


class _Execution:
    def __init__(self, graph: TrainingGraph, plan: EarlyPlan) -> None:
        self._graph = graph
        self._plan = plan
        self._forecasts = Forecasts(graph, plan.forecast, plan.stages)
        self._progress: list[Progress] = []
        """That of the forecasts before each stage that they have reached, and after the last."""
        self._loops = {x: Loop(x, own, self._forecasts) for x, own in plan.loops.items()}
        self._homes = {use: loop for loop in self._loops.values() for use in loop.plan.uses}
        self._stages = {use: i for i, stage in enumerate(plan.stages) for use in stage.uses}
        unstacked = [use for use in self._stages if use.batch.updates and use not in self._homes]
        self._waiting = unstacked if plan.repeats_backward_pass else []
        """The jobs that take their gradients from a second backward pass, until that has run."""
        weights = [x for x in _weights_of(unstacked) if x.aval.size >= FEWEST_TO_ORDER]
        self._casts = graph.casts_of(weights)
        # What lies between a scan and its jobs happens inside the loop.
        self._done = {node.maker for use in self._homes for node in use.path[1:]}

    def run(self, operations: Iterable[Operation]) -> None:
        for operation in operations:
            if operation in self._done:
                continue
            self._done.add(operation)
            if loop := self._loops.get(operation):
                self._first_pass_of(loop)
            elif batch := self._plan.batches.get(operation):
                results = self._update(batch) if batch.updates else self._total(batch)
                for node, value in zip(operation.outputs, jax.tree.leaves(results), strict=True):
                    node.value = value
            else:
                operation.run()
            if product := self._casts.get(operation):  # Or a CPU converts all weights at the start.
                (node,) = operation.outputs
                node.value = held_back(node.value, until=product.value)

    def _first_pass_of(self, loop: Loop) -> None:
        if self._plan.forecast and loop.plan.uses:
            self._forecast_up_to(self._stages[loop.plan.uses[0]])
            self._progress.append(loop.first_pass(self._progress[-1]))
            self._forecasts.record(loop.sums)
            return
        if not loop.plan.runs_twice:
            self.run(self._plan.prerequisites(loop.waiting))
        loop.first_pass(progress=[])

    def _forecast_up_to(self, end: int) -> None:
        """Adds up the stages before this one. Those of scans have added themselves by now."""
        if not self._progress:
            before = self._plan.prerequisites(self._stages)
            self.run(x for x in before if x not in self._forecasts.dependents)
            self._progress.append(self._forecasts.start())
        for stage in self._plan.stages[len(self._progress) - 1 : end]:
            readings = [use for use in stage.uses if use.batch in self._plan.forecast]
            self.run(node.maker for use in readings for node in use.path if node.maker)
            sums = {batch: _sum_of(uses) for batch, uses in by_batch(readings).items()}
            self._progress.append(self._forecasts.advanced(self._progress[-1], sums))
            self._forecasts.record(sums)

    def _second_pass_of(self, loop: Loop) -> None:
        self.run(self._plan.prerequisites(loop.waiting))
        loop.second_pass()

    def _second_backward_pass(self) -> None:
        """Its seed waits for the norm, or XLA would keep the first pass's gradients instead."""
        uses, self._waiting = self._waiting, []
        before = self._plan.prerequisites(uses)
        self.run(before)
        sums = [node.value for x in before if x in self._plan.batches for node in x.outputs]
        self._graph.seed.value = true_after(sums).astype(jnp.float32)
        for operation in self._graph.operations_for(use.path[-1] for use in uses):
            if operation in self._graph.backward and operation in self._loops:
                self._second_pass_of(self._loops[operation])
            elif operation in self._graph.backward:
                operation.run()

    def _outside_scans(self, batch: Batch) -> dict[int, list[Use]]:
        """These jobs by their stage. Those that have none come last."""
        groups: dict[int, list[Use]] = {}
        for number in range(len(batch.jobs)):
            if (use := Use(batch, number)) not in self._homes:
                groups.setdefault(self._stages.get(use, len(self._plan.stages)), []).append(use)
        return dict(sorted(groups.items()))

    def _total(self, batch: Batch) -> Arrays:
        groups, end = self._outside_scans(batch), len(self._plan.stages)
        if batch in self._plan.forecast:
            self._forecast_up_to(end)
            self._forecasts.record({batch: _sum_of(groups[end])} if end in groups else {})
            return self._forecasts.results(batch)
        terms = [loop.sums[batch] for loop in self._loops.values() if batch in loop.sums]
        terms = [*jax.tree.map(jnp.sum, terms), *map(_sum_of, groups.values())]
        return add(terms) | values_of(batch.scalars.own)

    def _update_stage(self, stage: int, uses: Sequence[Use]) -> list[Arrays]:
        batch, jobs = uses[0].batch, [use.job for use in uses]
        is_early = stage < len(self._plan.stages)
        progress = self._progress[stage + 1] if is_early and self._progress else []
        scalars = self._forecasts.scalars(batch, progress).of_jobs([use.number for use in uses])
        weights = _weights_of(uses) if is_early else ()
        read = [node for weight in weights for node in self._graph.results_of_reading(weight)]
        after = [node.value for node in read if node.value is not None]
        return work.run(values_of(jobs), scalars, batch.request, after=after)

    def _update(self, batch: Batch) -> list[Arrays]:
        if any(use.batch is batch for use in self._waiting):
            self._second_backward_pass()
        results: dict[int, Arrays] = {}
        for stage, uses in self._outside_scans(batch).items():
            written = self._update_stage(stage, uses)
            results.update(zip((use.number for use in uses), written, strict=True))
        for use, loop in self._homes.items():
            if use.batch is batch:
                if loop.waiting:
                    self._second_pass_of(loop)
                results[use.number] = loop.written[use]
        return [results[number] for number in range(len(batch.jobs))]


def execute(graph: TrainingGraph, plan: EarlyPlan) -> tuple[PyTree, ...]:
    _Execution(graph, plan).run(plan.operations)
    return values_of(graph.results)
