"""A scan, rebuilt so that each round's gradient goes straight into its jobs.

Each round also cuts its own part out of a stack that lies in host memory or in another shape.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from optax_ext._src.engine import work
from optax_ext._src.engine.body import UPDATE_SQUARES
from optax_ext._src.engine.job import Job
from optax_ext._src.engine.layering import Layering, rounds_and_next
from optax_ext._src.engine.scalars import StepScalars
from optax_ext._src.inputs.trees import PyTree
from optax_ext._src.steps.value_and_step.forecast import Forecasts, Progress
from optax_ext._src.steps.value_and_step.plan import LoopPlan
from optax_ext._src.steps.value_and_step.prefetch import Prefetch
from optax_ext._src.steps.value_and_step.uses import Batch, Use, by_batch, values_of
from optax_ext._src.steps.value_and_step.view import View, from_scan, into_scan
from pallas_kernels.tasks.barriers import fenced
from pallas_kernels.tasks.memory import any_on_host, is_on_host
from pallas_kernels.tasks.task import Arrays
from pallas_kernels.tracing.graph import Node, Operation

Fetched = Mapping[tuple[Node, Layering], jax.Array]
"""This round's part of each stack in host memory."""


def _view_of(use: Use) -> View:
    view = from_scan(use.path)
    assert view is not None
    return view


def _read_round(
    readings: Sequence[Use], gradients: Mapping[Node, jax.Array]
) -> dict[Batch, Arrays]:
    """This round's share of each batch's sums."""
    return {
        batch: work.total(
            [values_of(x.job).with_grad(gradients[x.path[-1]]) for x in uses], batch.request
        )
        for batch, uses in by_batch(readings).items()
    }


def _round_job(
    use: Use, grad: jax.Array, stacks: Arrays, fetched: Fetched, round: jax.Array
) -> Job:
    """A backend can work within a stack on the device, if its layers lie along the first axis."""
    layering = _view_of(use).layerings[-1]
    job: Job = values_of(use.job).with_grad(grad)
    job = dataclasses.replace(job, arrays=job.arrays | stacks, layering=layering)
    if not layering.axis and not any_on_host(job):
        return job
    nodes: dict[str, Node] = use.job.arrays  # type: ignore[assignment]
    arrays = {name: fetched.get((nodes[name], layering), x) for name, x in job.arrays.items()}
    return layering.part(dataclasses.replace(job, arrays=arrays), round).cut_out(layering)


def _updated(
    jobs: Mapping[Use, Job], scalars: Mapping[Batch, StepScalars], *, after: Sequence[jax.Array]
) -> list[Arrays]:
    """The results of each of the round's jobs."""
    results: dict[Use, Arrays] = {}
    for batch, uses in by_batch(jobs).items():
        own = scalars[batch].of_jobs([use.number for use in uses])
        written = work.run([jobs[use] for use in uses], own, batch.request, after=after)
        results.update(zip(uses, written, strict=True))
    return [results[use] for use in jobs]


def _in_stacks(job: Job, stacks: Arrays, results: Arrays, round: jax.Array) -> Arrays:
    assert job.layering is not None
    written = {name: results[name] for name in stacks}
    return job.layering.with_part(stacks, written, round) if job.is_cut_out else written


class Loop:
    def __init__(self, operation: Operation, plan: LoopPlan, forecasts: Forecasts) -> None:
        self._operation = operation
        self.plan = plan
        self._forecasts = forecasts
        self.sums: dict[Batch, Arrays] = {}
        """One for each round, in the order in which they ran."""
        self.written: dict[Use, Arrays] = {}

    @property
    def waiting(self) -> list[Use]:
        """The jobs that have yet to update their leaves."""
        return [use for use in self.plan.uses if use.batch.updates and use not in self.written]

    def first_pass(self, progress: Progress) -> Progress:
        """Gives the scan's results their values. It updates too, unless that has to wait."""
        readings = [use for use in self.plan.uses if not use.batch.updates]
        updates = [] if self.plan.runs_twice else self.waiting
        return self._run(readings=readings, updates=updates, progress=progress)

    def second_pass(self) -> None:
        self._run(readings=[], updates=self.waiting, progress=[])

    def _run(
        self, *, readings: Sequence[Use], updates: Sequence[Use], progress: Progress
    ) -> Progress:
        scan, inputs, kept = self.plan.scan, self._operation.inputs, self.plan.kept
        rounds, is_reversed = scan.options["length"], scan.options["reverse"]
        constants = values_of(inputs[: scan.constants])
        first_carry = values_of(inputs[scan.constants : scan.constants + scan.carries])
        sliced = {node: into_scan(node) for node in inputs[scan.constants + scan.carries :]}
        overwritten: list[PyTree] = [use.job.overwritten for use in updates]
        gradient_views = {use.path[-1]: _view_of(use) for use in (*readings, *updates)}
        cut = [(view.nodes[0], view.layerings[0]) for view in sliced.values() if view]
        for use in updates:
            cut += [(x, _view_of(use).layerings[-1]) for x in jax.tree.leaves(use.job.arrays)]
        on_host = [key for key in dict.fromkeys(cut) if is_on_host(key[0].value)]

        def run_round(carried: PyTree, numbers: tuple[jax.Array, jax.Array]) -> PyTree:
            carry, arrays, ahead, progress = carried
            round, following = numbers
            # A layer is read before it is updated. Read from the old array, it would cost a copy.
            # A view whose rounds take other parts has to read the old one all the same.
            current = {
                (nodes[name], _view_of(use).layerings[-1]): stack
                for use, nodes, stacks in zip(updates, overwritten, arrays, strict=True)
                for name, stack in stacks.items()
            }
            fetched = dict(zip(on_host, ahead, strict=True))
            prefetch = Prefetch(
                [(current.get((x, own), x.value), own) for x, own in on_host], following
            )

            def sliced_from(node: Node) -> jax.Array:
                if (view := sliced[node]) is None:
                    stack = current.get((node, Layering(rounds=rounds)), node.value)
                    return lax.dynamic_index_in_dim(stack, round, keepdims=False)
                stored, layering = key = view.nodes[0], view.layerings[0]
                if key in fetched:
                    return view.along(fetched[key])[0]
                return view.along(layering.part(current.get(key, stored.value), round))[0]

            slices = list(map(sliced_from, inputs[scan.constants + scan.carries :]))

            def run_layer() -> PyTree:
                outputs = scan.body(*constants, *carry, *slices)
                stacked = [outputs[node.position] for node in kept]
                grads = [
                    x.along(outputs[x.nodes[0].position][None]) for x in gradient_views.values()
                ]
                return list(outputs[: scan.carries]), stacked, grads

            carry, stacked, grads = prefetch.beside(run_layer, is_followed_by_update=bool(updates))
            # Without the barrier, XLA may read a weight after its update, and so has to copy it.
            carry, stacked, grads, arrays = fenced((carry, stacked, grads, arrays))
            gradients = dict(zip(gradient_views, grads, strict=True))
            jobs = {
                use: _round_job(use, gradients[use.path[-1]], stacks, fetched, round)
                for use, stacks in zip(updates, arrays, strict=True)
            }
            sums = _read_round(readings, gradients)
            progress = self._forecasts.advanced(progress, sums)
            scalars = {
                batch: self._forecasts.scalars(batch, progress)._replace(layer=round)
                for batch in by_batch(updates)
            }
            results, ahead = prefetch.finish(
                _updated(jobs, scalars, after=(*carry, *stacked, *grads))
            )
            arrays = [
                _in_stacks(*x, round) for x in zip(jobs.values(), arrays, results, strict=True)
            ]
            terms = [{k: x[k] for k in x.keys() & {UPDATE_SQUARES}} for x in results]
            return (carry, arrays, ahead, progress), (stacked, list(sums.values()), terms)

        ahead = [own.part(x.value, rounds - 1 if is_reversed else 0) for x, own in on_host]
        first = list(first_carry), values_of(overwritten), ahead, progress
        numbers = rounds_and_next(rounds, reverse=is_reversed)
        last, (stacked, sums, terms) = lax.scan(run_round, first, numbers, **scan.options)
        carry, arrays, _, progress = last
        for use, stacks, own in zip(updates, arrays, terms, strict=True):
            self.written[use] = stacks | jax.tree.map(jnp.sum, own)
        sums = jax.tree.map(jnp.flip, sums) if is_reversed else sums
        self.sums.update(zip(by_batch(readings), sums, strict=True))
        nodes = [*self._operation.outputs[: scan.carries], *kept]
        for node, value in zip(nodes, [*carry, *stacked], strict=True):
            node.value = value
        return progress
