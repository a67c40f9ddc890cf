"""The two kinds of work that the primitive stands for: updating leaves, and adding them up.

Each is performed once JAX lowers it, by making a backend's task of each device's shard.
"""

import dataclasses
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp

from optax_ext._src.engine import shards, streaming
from optax_ext._src.engine.body import UPDATE_SQUARES
from optax_ext._src.engine.job import Job
from optax_ext._src.engine.prelude import MIXED, UNMIXED
from optax_ext._src.engine.scalars import StepScalars
from optax_ext._src.engine.shardings import check_split_is_known
from optax_ext._src.inputs.trees import is_inexact
from pallas_kernels.backends.xla import backend as xla
from pallas_kernels.running import primitive
from pallas_kernels.running.dispatch import Request
from pallas_kernels.tasks.barriers import fenced
from pallas_kernels.tasks.task import Arrays, add
from pallas_kernels.tracing.target import Target

Names = Sequence[Collection[str]]


@jax.named_scope("optax_ext_update")
def run(
    jobs: Sequence[Job], step: StepScalars, request: Request, *, after: Sequence[jax.Array] = ()
) -> list[Arrays]:
    """Each job's results, in the memory of the arrays that they replace.

    They start only once the arrays in `after` are known, which are computed from their weights.
    """
    for job in (job for job in jobs if UPDATE_SQUARES in job.results):
        _check_can_be_summed(job)
    floats = [x for x in after if is_inexact(x) and not jax.typeof(x).sharding.mesh.explicit_axes]
    return primitive.stage(Updating(list(jobs), step, floats), request)


@jax.named_scope("optax_ext_norm")
def total(jobs: Sequence[Job], request: Request, *, carried: Arrays | None = None) -> Arrays:
    """The sum of each result over all elements of one or more jobs, and what is `carried`."""
    for job in jobs:
        _check_can_be_summed(job)
    return primitive.stage(Summing(list(jobs), carried or {}), request)[0]


def _check_can_be_summed(job: Job) -> None:
    check_split_is_known(job.plan.placement, job, what="The global norm", path=job.plan.path)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Updating:
    jobs: list[Job]
    step: StepScalars
    after: list[jax.Array]

    def narrowed(self, used: Names) -> tuple["Updating", Names]:
        jobs = [job.narrowed(names) for job, names in zip(self.jobs, used, strict=True)]
        return dataclasses.replace(self, jobs=jobs), [job.results for job in jobs]

    def perform(self, request: Request, target: Target) -> list[Arrays]:
        def on_device(numbers: list[int], jobs: list[Job], layer: jax.Array | None) -> list[Arrays]:
            step = self.step if len(jobs) == len(self.jobs) else self.step.of_jobs(numbers)
            step = step if layer is None else step._replace(layer=layer)
            jobs = _after_preludes(jobs, step, target)
            if step.layer is not None:
                step = step._replace(layer=xla.after(target, step.layer, self.after))
            elif self.after:
                step = step.times(xla.after(target, jnp.float32(1), self.after))
            return shards.updated(jobs, step, request, target)

        return streaming.through_device(self.jobs, on_device)


def _after_preludes(jobs: list[Job], step: StepScalars, target: Target) -> list[Job]:
    """The jobs, with what their preludes give. Either all of them have one, or none."""
    preludes = [job.prelude for job in jobs if job.prelude]
    if not preludes:
        return jobs
    readings = []
    for job, prelude in zip(jobs, preludes, strict=True):
        if job.layering and not job.is_cut_out:
            assert step.layer is not None
            job = job.layering.part(job, step.layer).cut_out(job.layering)
        readings.append(
            dataclasses.replace(job, body=prelude.body, results=(UNMIXED,), prelude=None)
        )
    unmixed = [x[UNMIXED] for x in Updating(readings, step, []).perform(Request("xla"), target)]
    mixed = type(preludes[0]).mix(preludes, unmixed, [job.plan.placement for job in jobs], target)
    # Behind the barrier each is stored, in its own narrow dtype.
    return [
        dataclasses.replace(job, arrays=job.arrays | {MIXED: fenced(x)}, prelude=None)
        for job, x in zip(jobs, mixed, strict=True)
    ]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Summing:
    jobs: list[Job]
    carried: Arrays
    """They join the results unchanged. `value_and_step` finds them here, and may give new ones."""

    def narrowed(self, used: Names) -> tuple["Summing", Names]:
        return self, [(*self.jobs[0].results, *self.carried)]

    def perform(self, request: Request, target: Target) -> list[Arrays]:
        def on_device(numbers: list[int], jobs: list[Job], layer: jax.Array | None) -> list[Arrays]:
            return [shards.added_up(jobs, request, target), *[{}] * (len(jobs) - 1)]

        return [
            add([x for x in streaming.through_device(self.jobs, on_device) if x]) | self.carried
        ]
