"""Makes a task of each device's shard of each job, and hands the tasks to the backends."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from optax_ext._src.engine.body import UPDATE_SQUARES, Change
from optax_ext._src.engine.job import Job
from optax_ext._src.engine.scalars import StepScalars, scalar_dtype
from optax_ext._src.formats.bits import scramble, stream
from optax_ext._src.inputs.trees import PyTree
from pallas_kernels.backends.xla import backend as xla
from pallas_kernels.backends.xla.ordering import true_after
from pallas_kernels.running import dispatch
from pallas_kernels.running.dispatch import Request
from pallas_kernels.tasks import sharding
from pallas_kernels.tasks.task import Arrays, Task, add, wrap_int32
from pallas_kernels.tracing.target import Target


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
        norms.append(_update_squares(job, task, step, target, after=is_read))
        is_read = true_after(norms[-1].values()) if norms[-1] else is_read
    if is_read is not None:
        # Unless it is certain that the weights are read first, XLA copies them.
        step = step.only_if(is_read)
    results = dispatch.run(list(tasks), step.flat(), request, target)
    return {
        number: job.finished(results[i], ids[i], step, target) | norms[i]
        for i, (number, job) in enumerate(jobs.items())
    }


def _update_squares(
    job: Job, task: Task, step: StepScalars, target: Target, after: jax.Array | None
) -> Arrays:
    """If it is wanted, from a pass of its own that overwrites nothing."""
    if UPDATE_SQUARES not in job.results:
        return {}
    if after is not None:  # It is true. XLA may store the squares, so leaves have to take turns.
        step = step.times(after.astype(jnp.float32))
    reading = dataclasses.replace(task, body=Change(job.body))  # type: ignore[arg-type]
    squares = xla.run([reading], step.flat(), target)[0][UPDATE_SQUARES]
    total = lax.psum(squares.sum(), job.runs_on.splitting_axes)
    return {UPDATE_SQUARES: step.unless_skipped(total, jnp.zeros_like(total))}


def updated(jobs: list[Job], step: StepScalars, request: Request, target: Target) -> list[Arrays]:
    function = functools.partial(_update_shards, request=request)
    step = _for_each_job(step, jobs)
    results = _on_shards(function, jobs, step, target, out_specs=_specs_of_results)
    merged = collections.ChainMap(*results)
    return [job.split_like_operands(merged[number]) for number, job in enumerate(jobs)]


def added_up(jobs: list[Job], request: Request, target: Target) -> Arrays:
    function = functools.partial(_add_up_shards, request=request)
    return add(_on_shards(function, jobs, None, target, out_specs=lambda _: PartitionSpec()))
