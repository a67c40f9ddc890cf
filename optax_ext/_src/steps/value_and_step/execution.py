"""Runs the traced step, with the rebuilt scans in place of the old ones."""

from collections.abc import Iterable

import jax

from optax_ext._src.engine import work
from optax_ext._src.inputs.trees import PyTree
from optax_ext._src.steps.value_and_step.loop import Loop, values_of
from optax_ext._src.steps.value_and_step.plan import Batch, EarlyPlan, Use
from optax_ext._src.steps.value_and_step.training_graph import TrainingGraph
from pallas_kernels.task import Arrays, add
from pallas_kernels.tracing.graph import Operation


class _Execution:
    def __init__(self, trace: TrainingGraph, plan: EarlyPlan) -> None:
        self._trace = trace
        self._plan = plan
        self._loops = {operation: Loop(operation, loop) for operation, loop in plan.loops.items()}
        self._homes = {
            use: self._loops[operation] for operation, x in plan.loops.items() for use in x.uses
        }
        # What lies between a scan and its jobs happens inside the loop.
        self._done = {node.maker for use in self._homes for node in use.path[1:]}

    def run(self, operations: Iterable[Operation]) -> None:
        for operation in operations:
            if operation in self._done:
                continue
            self._done.add(operation)
            if operation in self._loops:
                if not self._plan.loops[operation].runs_twice:
                    self._prepare(self._loops[operation])
                self._loops[operation].first_pass()
            elif batch := self._plan.batches.get(operation):
                results = self._update(batch) if batch.updates else self._total(batch)
                for node, value in zip(operation.outputs, jax.tree.leaves(results), strict=True):
                    node.value = value
            else:
                operation.run()

    def _prepare(self, loop: Loop) -> None:
        """Computes what the loop's jobs read, which the ordinary step would do only later."""
        self.run(self._trace.operations_for(node for use in loop.updates for node in use.needs))

    def _ordinary(self, batch: Batch) -> list[int]:
        return [i for i in range(len(batch.jobs)) if Use(batch, i) not in self._homes]

    def _total(self, batch: Batch) -> Arrays:
        terms = [loop.sums[batch] for loop in self._loops.values() if batch in loop.sums]
        if rest := [batch.jobs[number] for number in self._ordinary(batch)]:
            terms.append(work.total(values_of(rest), batch.request))
        return add(terms)

    def _update(self, batch: Batch) -> list[Arrays]:
        numbers = self._ordinary(batch)
        rest = values_of([batch.jobs[number] for number in numbers])
        written = work.run(rest, values_of(batch.scalars).of_jobs(numbers), batch.request)
        results = dict(zip(numbers, written, strict=True))
        for number in range(len(batch.jobs)):
            use = Use(batch, number)
            if loop := self._homes.get(use):
                if use not in loop.written:
                    self._prepare(loop)
                    loop.second_pass()
                results[number] = loop.written[use]
        return [results[number] for number in range(len(batch.jobs))]


def execute(trace: TrainingGraph, plan: EarlyPlan) -> tuple[PyTree, ...]:
    _Execution(trace, plan).run(plan.operations)
    return values_of(trace.results)
