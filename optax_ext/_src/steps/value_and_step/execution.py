"""Runs the traced step, with its scans rebuilt, and its backward pass twice if that is planned."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp

from optax_ext._src.engine import work
from optax_ext._src.inputs.trees import PyTree
from optax_ext._src.steps.value_and_step.loop import Loop
from optax_ext._src.steps.value_and_step.plan import EarlyPlan
from optax_ext._src.steps.value_and_step.training_graph import TrainingGraph
from optax_ext._src.steps.value_and_step.uses import Batch, Use, values_of
from pallas_kernels.backends.xla.ordering import true_after
from pallas_kernels.tasks.task import Arrays, add
from pallas_kernels.tracing.graph import Operation


class _Execution:
    def __init__(self, graph: TrainingGraph, plan: EarlyPlan) -> None:
        self._graph = graph
        self._plan = plan
        self._loops = {operation: Loop(operation, x) for operation, x in plan.loops.items()}
        self._homes = {use: loop for loop in self._loops.values() for use in loop.plan.uses}
        self._groups = {use: number for number, group in enumerate(plan.groups) for use in group}
        self._waiting = [use for use in self._groups if use.batch.updates]
        """The jobs that take their gradients from a second backward pass, until that has run."""
        # What lies between a scan and its jobs happens inside the loop.
        self._done = {node.maker for use in self._homes for node in use.path[1:]}

    def run(self, operations: Iterable[Operation]) -> None:
        for operation in operations:
            if operation in self._done:
                continue
            self._done.add(operation)
            if loop := self._loops.get(operation):
                if not loop.plan.runs_twice:
                    self.run(self._plan.prerequisites(loop.waiting))
                loop.first_pass()
            elif batch := self._plan.batches.get(operation):
                results = self._update(batch) if batch.updates else self._total(batch)
                for node, value in zip(operation.outputs, jax.tree.leaves(results), strict=True):
                    node.value = value
            else:
                operation.run()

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

    def _outside_scans(self, batch: Batch) -> list[list[int]]:
        """The numbers of these jobs, in groups whose gradients exist at the same time."""
        groups: dict[int, list[int]] = {}
        for number in range(len(batch.jobs)):
            if (use := Use(batch, number)) not in self._homes:
                groups.setdefault(self._groups.get(use, -1), []).append(number)
        return [groups[key] for key in sorted(groups)]

    def _total(self, batch: Batch) -> Arrays:
        terms = [loop.sums[batch] for loop in self._loops.values() if batch in loop.sums]
        for numbers in self._outside_scans(batch):
            terms.append(work.total(values_of([batch.jobs[i] for i in numbers]), batch.request))
        return add(terms)

    def _update(self, batch: Batch) -> list[Arrays]:
        if any(use.batch is batch for use in self._waiting):
            self._second_backward_pass()
        results: dict[int, Arrays] = {}
        for numbers in self._outside_scans(batch):
            jobs = values_of([batch.jobs[number] for number in numbers])
            written = work.run(jobs, values_of(batch.scalars).of_jobs(numbers), batch.request)
            results.update(zip(numbers, written, strict=True))
        for use, loop in self._homes.items():
            if use.batch is batch:
                if loop.waiting:
                    self._second_pass_of(loop)
                results[use.number] = loop.written[use]
        return [results[number] for number in range(len(batch.jobs))]


def execute(graph: TrainingGraph, plan: EarlyPlan) -> tuple[PyTree, ...]:
    _Execution(graph, plan).run(plan.operations)
    return values_of(graph.results)
