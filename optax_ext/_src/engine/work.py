"""The two kinds of work that the primitive stands for: updating leaves, and adding them up.

Each is performed once JAX lowers it, by making a backend's task of each device's shard.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from optax_ext._src.engine import streaming
from optax_ext._src.engine.body import UPDATE_NORM, Change
from optax_ext._src.engine.job import Job
from optax_ext._src.engine.prelude import MIXED, UNMIXED
from optax_ext._src.engine.scalars import StepScalars, scalar_dtype
from optax_ext._src.engine.shardings import check_split_is_known
from optax_ext._src.formats.bits import scramble, stream
from optax_ext._src.inputs.trees import PyTree
from pallas_kernels import dispatch, places, sharding
from pallas_kernels.dispatch import Request
from pallas_kernels.target import Target
from pallas_kernels.task import Arrays, Task, add, wrap_int32
from pallas_kernels.tracing import primitive
from pallas_kernels.xla import backend as xla
from pallas_kernels.xla.ordering import true_after

Names = Sequence[Collection[str]]


@jax.named_scope("optax_ext_update")
def run(
    jobs: Sequence[Job], step: StepScalars, request: Request, *, after: Sequence[jax.Array] = ()
) -> list[Arrays]:
    """Each job's results, in the memory of the arrays that they replace.

    Work on one layer starts only once the arrays in `after` are known.
    """
    for job in (job for job in jobs if UPDATE_NORM in job.results):
        _check_can_be_summed(job)
    return primitive.stage(Updating(list(jobs), step, list(after)), request)


@jax.named_scope("optax_ext_norm")
def total(jobs: Sequence[Job], request: Request) -> Arrays:
    """The sum of each result over all elements of one or more jobs."""
    for job in jobs:
        _check_can_be_summed(job)
    return primitive.stage(Summing(list(jobs)), request)[0]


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
            step = _for_each_job(step, jobs)
            if step.layer is not None:
                step = step._replace(layer=xla.after(target, step.layer, self.after))
            function = functools.partial(_update_shards, request=request)
            results = _on_shards(function, jobs, step, target, out_specs=_specs_of_results)
            merged = collections.ChainMap(*results)
            return [job.split_like_operands(merged[number]) for number, job in enumerate(jobs)]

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
    mixed = type(preludes[0]).mix(preludes, unmixed, [job.plan.placement for job in jobs])
    # Behind the barrier each is stored, in its own narrow dtype.
    return [
        dataclasses.replace(job, arrays=job.arrays | {MIXED: places.fenced(x)}, prelude=None)
        for job, x in zip(jobs, mixed, strict=True)
    ]


def _for_each_job(step: StepScalars, jobs: Sequence[Job]) -> StepScalars:
    """The scalars, with each job's own factor on its gradient and its own key for noise."""
    plans = [job.plan for job in jobs]
    dtype = scalar_dtype(plan.dtype for plan in plans)
    step = step.times_each([plan.grad_factor for plan in plans], dtype)
    if step.noise_key is None or not any(job.noisy for job in jobs):
        return step._replace(noise_key=None, noise_phase=None)
    positions = np.array([plan.position for plan in plans], np.int32)
    keys = scramble(step.noise_key + positions)
    if step.noise_phase is not None:  # A counter starts from key + index, so cancel the key.
        offsets = stream(scramble(jnp.asarray(positions)) - keys, 1)
        step = step._replace(noise_phase=step.noise_phase + offsets)
    if step.layer is not None and any(job.is_cut_out for job in jobs):
        # The noise hashes key + index, so this gives a layer its indices in the whole leaf.
        keys += step.layer * np.array([wrap_int32(x.stride_of_a_round) for x in jobs], np.int32)
    return step._replace(noise_key=keys)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Summing:
    jobs: list[Job]

    def narrowed(self, used: Names) -> tuple["Summing", Names]:
        return self, [self.jobs[0].results]

    def perform(self, request: Request, target: Target) -> list[Arrays]:
        def on_device(numbers: list[int], jobs: list[Job], layer: jax.Array | None) -> list[Arrays]:
            function = functools.partial(_add_up_shards, request=request)
            sums = _on_shards(function, jobs, None, target, out_specs=lambda _: PartitionSpec())
            return [add(sums), *[{}] * (len(jobs) - 1)]

        return [add([x for x in streaming.through_device(self.jobs, on_device) if x])]


def _specs_of_results(jobs: dict[int, Job]) -> PyTree:
    return {number: job.specs_of(job.results) for number, job in jobs.items()}


def _on_shards(
    function: Callable[..., PyTree],
    jobs: Sequence[Job],
    step: StepScalars | None,
    target: Target,
    *,
    out_specs: Callable[[dict[int, Job]], PyTree],
) -> list[PyTree]:
    """Calls `function` on the shards of each group of jobs that share a mesh, by their numbers."""
    groups = collections.defaultdict[object, dict[int, Job]](dict)
    for number, job in enumerate(jobs):
        placement = job.runs_on
        # In the caller's shard_map, a split leaf's noise must not make a whole leaf's results vary.
        varying = placement.splitting_axes if placement.mesh.manual_axes and job.noisy else ()
        groups[placement.mesh, placement.needs_shard_map, varying][number] = job
    results = []
    for group in groups.values():
        placement = group[min(group)].runs_on
        own = sharding.on_shards(
            functools.partial(function, target=target.on_shards(placement.needs_shard_map)),
            placement,
            args=(group, step),
            in_specs=({number: job.specs() for number, job in group.items()}, PartitionSpec()),
            out_specs=out_specs(group),
        )
        results.append(own)
    return results


def _add_up_shards(jobs: dict[int, Job], _: None, request: Request, target: Target) -> Arrays:
    by_axes = collections.defaultdict(list)
    for job in jobs.values():
        by_axes[job.runs_on.splitting_axes].append(job.task(0, target)[0])
    sums = {axes: dispatch.total(tasks, request, target) for axes, tasks in by_axes.items()}
    return add([lax.psum(own, axes) for axes, own in sums.items()])


def _update_shards(
    jobs: dict[int, Job], step: StepScalars, request: Request, target: Target
) -> dict[int, Arrays]:
    if step.noise_key is not None:
        # The noise hashes key + index, so this makes each shard's indices global.
        shards = {number: (job.runs_on, job.shard_shape) for number, job in jobs.items()}
        origins = sharding.origins(shards, len(step.noise_key))
        step = step._replace(noise_key=step.noise_key + origins)
    tasks, ids = zip(*(job.task(number, target) for number, job in jobs.items()), strict=True)
    norms = []
    is_read = None
    for job, task in zip(jobs.values(), tasks, strict=True):
        norms.append(_update_norm(job, task, step, target, after=is_read))
        is_read = true_after(norms[-1].values()) if norms[-1] else is_read
    if is_read is not None:
        # Unless it is certain that the weights are read first, XLA copies them.
        step = step.only_if(is_read)
    results = dispatch.run(list(tasks), step.flat(), request, target)
    return {
        number: job.finished(results[i], ids[i], step, target) | norms[i]
        for i, (number, job) in enumerate(jobs.items())
    }


def _update_norm(
    job: Job, task: Task, step: StepScalars, target: Target, after: jax.Array | None
) -> Arrays:
    """If it is wanted, from a pass of its own that overwrites nothing."""
    if UPDATE_NORM not in job.results:
        return {}
    if after is not None:  # It is true. XLA may store the squares, so leaves have to take turns.
        step = step.times(after.astype(jnp.float32))
    reading = dataclasses.replace(task, body=Change(job.body))  # type: ignore[arg-type]
    squares = xla.run([reading], step.flat(), target)[0][UPDATE_NORM]
    norm = jnp.sqrt(lax.psum(squares.sum(), job.runs_on.splitting_axes))
    return {UPDATE_NORM: step.unless_skipped(norm, jnp.zeros_like(norm))}
