"""Runs the traced step, with the rebuilt scans in place of the old ones."""

from collections.abc import Iterable

import jax

from optax_ext._driver import jobs
from optax_ext._frontend.trees import PyTree
from optax_ext._step.early.loop import Loop, values_of
from optax_ext._step.early.plan import Call, EarlyPlan, Use
from optax_ext._step.early.trace import StepTrace
from pallas_kernels.graph import Step
from pallas_kernels.task import Arrays, add


class _Execution:
    def __init__(self, trace: StepTrace, plan: EarlyPlan) -> None:
        self._trace = trace
        self._plan = plan
        self._loops = {step: Loop(step, loop) for step, loop in plan.loops.items()}
        self._homes = {use: self._loops[step] for step, x in plan.loops.items() for use in x.uses}
        # What lies between a scan and its jobs happens inside the loop.
        self._done = {node.step for use in self._homes for node in use.path[1:]}

    def run(self, steps: Iterable[Step]) -> None:
        for step in steps:
            if step in self._done:
                continue
            self._done.add(step)
            if step in self._loops:
                if not self._plan.loops[step].runs_twice:
                    self._prepare(self._loops[step])
                self._loops[step].first_pass()
            elif call := self._plan.calls.get(step):
                results = self._update(call) if call.updates else self._total(call)
                for node, value in zip(step.outputs, jax.tree.leaves(results), strict=True):
                    node.value = value
            else:
                step.run()

    def _prepare(self, loop: Loop) -> None:
        """Computes what the loop's jobs read, which the ordinary step would do only later."""
        self.run(self._trace.steps_for(node for use in loop.updates for node in use.needs))

    def _ordinary(self, call: Call) -> list[int]:
        return [i for i in range(len(call.jobs)) if Use(call, i) not in self._homes]

    def _total(self, call: Call) -> Arrays:
        terms = [loop.sums[call] for loop in self._loops.values() if call in loop.sums]
        if rest := [call.jobs[number] for number in self._ordinary(call)]:
            terms.append(jobs.total(values_of(rest), call.request))
        return add(terms)

    def _update(self, call: Call) -> list[Arrays]:
        numbers = self._ordinary(call)
        rest = values_of([call.jobs[number] for number in numbers])
        written = jobs.run(rest, values_of(call.scalars).of_jobs(numbers), call.request)
        results = dict(zip(numbers, written, strict=True))
        for number in range(len(call.jobs)):
            use = Use(call, number)
            if loop := self._homes.get(use):
                if use not in loop.written:
                    self._prepare(loop)
                    loop.second_pass()
                results[number] = loop.written[use]
        return [results[number] for number in range(len(call.jobs))]


def execute(trace: StepTrace, plan: EarlyPlan) -> tuple[PyTree, ...]:
    _Execution(trace, plan).run(plan.steps)
    return trace.values()
