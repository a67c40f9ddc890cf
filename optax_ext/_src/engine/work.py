"""The two kinds of work that the primitive stands for: updating leaves, and adding them up.

Each is performed once JAX lowers it, by making a backend's task of each device's shard.
"""

import collections
import dataclasses
import functools
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from optax_ext._src.engine import streaming
from optax_ext._src.engine.body import UPDATE_NORM, Change
from optax_ext._src.engine.job import Job
from optax_ext._src.engine.scalars import StepScalars, scalar_dtype
from optax_ext._src.engine.shardings import check_split_is_known
from optax_ext._src.formats.bits import scramble, stream
from pallas_kernels import dispatch, places, sharding
from pallas_kernels.dispatch import Request
from pallas_kernels.target import Target
from pallas_kernels.task import Arrays, Task, add, wrap_int32
from pallas_kernels.tracing import primitive
from pallas_kernels.xla import backend as xla
from pallas_kernels.xla.ordering import true_after

Names = Sequence[Collection[str]]


def _unfetched(job: Job) -> Job:
    return job if job.is_cut_out else jax.tree.map(places.unfetched, job)


def run(
    jobs: Sequence[Job], step: StepScalars, request: Request, *, after: Sequence[jax.Array] = ()
) -> list[Arrays]:
    """Each job's results. Work on one layer starts only once the arrays in `after` are known."""
    for job in (job for job in jobs if UPDATE_NORM in job.results):
        _check_can_be_summed(job)
    work = Updating(list(map(_unfetched, jobs)), step, list(after))
    return places.in_device_memory(primitive.stage(work, request))


def total(jobs: Sequence[Job], request: Request) -> Arrays:
    """The sum of each result over all elements of one or more jobs."""
    for job in jobs:
        _check_can_be_summed(job)
    return primitive.stage(Summing(list(map(_unfetched, jobs))), request)[0]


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
        def on_device(number: int, job: Job, layer: jax.Array | None) -> Arrays:
            step = self.step.of_jobs([number])._replace(layer=layer)
            return Updating([job], step, [])._on_device(request, target)[0]

        streamed = [i for i, job in enumerate(self.jobs) if streaming.is_streamed(job)]
        results = streaming.update(
            [self.jobs[i] for i in streamed], [functools.partial(on_device, i) for i in streamed]
        )
        by_number = dict(zip(streamed, results, strict=True))
        if rest := [i for i in range(len(self.jobs)) if i not in by_number]:
            jobs = [self.jobs[i] for i in rest]
            step = self.step.of_jobs(rest) if streamed else self.step
            fetched = Updating(places.in_device_memory(jobs), step, self.after)
            results = fetched._on_device(request, target)
            homes = [job.arrays for job in jobs]
            by_number.update(zip(rest, places.back_in_memory_of(results, homes), strict=True))
        return [by_number[number] for number in range(len(self.jobs))]

    def _on_device(self, request: Request, target: Target) -> list[Arrays]:
        step = self._for_each_job()
        if step.layer is not None:
            step = step._replace(layer=xla.after(target, step.layer, self.after))
        results: dict[int, Arrays] = {}
        for group in _by_mesh(self.jobs):
            placement = group[min(group)].runs_on
            local = target.on_shards(placement.needs_shard_map)
            results |= sharding.on_shards(
                functools.partial(_update_shards, request=request, target=local),
                placement,
                args=(group, step),
                in_specs=({number: job.specs() for number, job in group.items()}, PartitionSpec()),
                out_specs={number: job.specs_of(job.results) for number, job in group.items()},
            )
        return [job.split_like_operands(results[number]) for number, job in enumerate(self.jobs)]

    def _for_each_job(self) -> StepScalars:
        """The scalars, with each job's own factor on its gradient and its own key for noise."""
        plans = [job.plan for job in self.jobs]
        dtype = scalar_dtype(plan.dtype for plan in plans)
        step = self.step.times_each([plan.grad_factor for plan in plans], dtype)
        if step.noise_key is None or not any(job.noisy for job in self.jobs):
            return step._replace(noise_key=None, noise_phase=None)
        positions = np.array([plan.position for plan in plans], np.int32)
        keys = scramble(step.noise_key + positions)
        if step.noise_phase is not None:  # A counter starts from key + index, so cancel the key.
            offsets = stream(scramble(jnp.asarray(positions)) - keys, 1)
            step = step._replace(noise_phase=step.noise_phase + offsets)
        if step.layer is not None and any(job.is_cut_out for job in self.jobs):
            # The noise hashes key + index, so this gives a layer its indices in the whole leaf.
            sizes = [x.runs_on.strides(x.local_shape)[0] * x.is_cut_out for x in self.jobs]
            keys += step.layer * np.array(list(map(wrap_int32, sizes)), np.int32)
        return step._replace(noise_key=keys)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Summing:
    jobs: list[Job]

    def narrowed(self, used: Names) -> tuple["Summing", Names]:
        return self, [self.jobs[0].results]

    def perform(self, request: Request, target: Target) -> list[Arrays]:
        streamed = list(filter(streaming.is_streamed, self.jobs))
        rest = places.in_device_memory([x for x in self.jobs if not streaming.is_streamed(x)])
        sums = streaming.total(
            streamed, lambda job, _: add(Summing([job])._on_device(request, target))
        )
        return [add([*sums, *Summing(rest)._on_device(request, target)])]

    def _on_device(self, request: Request, target: Target) -> list[Arrays]:
        sums = []
        for group in _by_mesh(self.jobs):
            placement = group[min(group)].runs_on
            local = target.on_shards(placement.needs_shard_map)
            sums.append(
                sharding.on_shards(
                    functools.partial(_add_up_shards, request=request, target=local),
                    placement,
                    args=[group],
                    in_specs=[{number: job.specs() for number, job in group.items()}],
                    out_specs=PartitionSpec(),
                )
            )
        return sums


def _by_mesh(jobs: Sequence[Job]) -> list[dict[int, Job]]:
    """The jobs, by their numbers, in groups that can share one call of `on_shards`."""
    groups = collections.defaultdict[object, dict[int, Job]](dict)
    for number, job in enumerate(jobs):
        groups[job.runs_on.mesh, job.runs_on.needs_shard_map][number] = job
    return list(groups.values())


def _add_up_shards(jobs: dict[int, Job], request: Request, target: Target) -> Arrays:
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
        shards = {number: (job.runs_on, job.local_shape) for number, job in jobs.items()}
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
