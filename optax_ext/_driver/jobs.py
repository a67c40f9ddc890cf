"""Runs bodies over whole leaves, by making a backend's task of each device's shard."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from optax_ext._driver.body import GRAD, UPDATE_NORM, Change
from optax_ext._driver.deferral import deferrable
from optax_ext._driver.plan import Plan
from optax_ext._driver.scalars import INDEX, StepScalars, scalar_dtype
from optax_ext._frontend.row_grad import RowGrad, merged
from optax_ext._frontend.trees import PyTree
from optax_ext.formats.bits import scramble
from optax_ext.formats.storage import is_scale
from optax_ext.formats.weight import PARAM, UPDATE
from pallas_kernels import dispatch, sharding
from pallas_kernels.backends.xla.ordering import true_after
from pallas_kernels.dispatch import Request
from pallas_kernels.places import split_like
from pallas_kernels.scatter import scatter
from pallas_kernels.sharding import Placement
from pallas_kernels.task import STATIC, Arrays, Body, Task, add, strided_index, wrap_int32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Job:
    """A body and its operands, however they are split over devices."""

    plan: Plan
    """Its gradient, which may be sparse, is the operand `GRAD`."""
    arrays: Arrays
    body: Body = dataclasses.field(metadata=STATIC)
    results: tuple[str, ...] = dataclasses.field(metadata=STATIC)
    noisy: bool = dataclasses.field(default=False, metadata=STATIC)
    lazy: bool = dataclasses.field(default=False, metadata=STATIC)
    """Whether only the rows that a sparse gradient names are worked on."""
    fusible: bool = dataclasses.field(default=False, metadata=STATIC)
    """Whether XLA should have it, unless a kernel saves more than the fusion would."""
    broadcasts: Arrays = dataclasses.field(default_factory=dict)
    """Arrays of the leaf's rank, which the body gets among its scalars."""
    in_one_layer: bool = dataclasses.field(default=False, metadata=STATIC)
    """Whether only the step's `layer` is worked on. The gradient then holds that layer alone."""

    @property
    def runs_on(self) -> Placement:
        """The placement, or a blank one if it cuts through blocks."""
        has_blocks = any(map(is_scale, (*self.arrays, *self.results)))
        placement = self.plan.placement
        return placement.for_blocks(self.plan.shape) if has_blocks else placement

    @property
    def local_shape(self) -> tuple[int, ...]:
        return self.runs_on.local_shape(self.plan.shape)

    def specs_of(self, names: Iterable[str]) -> PyTree:
        placement, shape = self.plan.placement, self.plan.shape
        specs = {k: placement.blocks_spec(shape) if is_scale(k) else placement.spec for k in names}
        return specs | dict.fromkeys(specs.keys() & {UPDATE_NORM}, PartitionSpec())

    def specs(self) -> "Job":
        """How each of the arrays is split. Every device gets all ids of a `RowGrad`."""
        plan: PyTree = jax.tree.map(lambda _: PartitionSpec(), self.plan)
        grad = None if self.plan.grad is None else self.plan.placement.spec
        if isinstance(self.plan.grad, RowGrad):
            leading = [None] * jnp.ndim(self.plan.grad.ids)
            grad = plan.grad._replace(rows=PartitionSpec(*leading, *self.plan.placement.spec[1:]))
        plan = dataclasses.replace(plan, grad=grad)
        broadcasts = jax.tree.map(self.plan.placement.broadcast_spec, self.broadcasts)
        arrays = self.specs_of(self.arrays)
        return dataclasses.replace(self, plan=plan, arrays=arrays, broadcasts=broadcasts)

    def task(self, number: int, request: Request) -> tuple[Task, jax.Array | None]:
        """The task for this device's shard, and the ids of its rows if it covers only some."""
        shape = self.local_shape
        strides = self.runs_on.strides(shape) if self.noisy else None
        arrays, broadcasts, grad, ids = self.arrays, self.broadcasts, self.plan.grad, None
        if isinstance(grad, RowGrad):
            ids, grad = merged(grad, shape[0], self.runs_on.shard_index(0) * shape[0])
            if not self.lazy or not shape[0]:
                grad = scatter(jnp.full(shape, -0.0, grad.dtype), ids, grad, request)
                ids = None
            else:
                arrays = {name: x.at[ids].get(mode="clip") for name, x in arrays.items()}
                broadcasts = {k: x.at[ids].get(mode="clip") for k, x in broadcasts.items()}
                if strides is not None:
                    starts = ids.reshape(-1, *[1] * (grad.ndim - 1)) * wrap_int32(strides[0])
                    arrays[INDEX] = starts + strided_index(grad.shape, (0, *strides[1:]))
                    strides = None
        elements = {name: x for name, x in arrays.items() if not is_scale(name)}
        task = Task(
            elements=elements if grad is None else elements | {GRAD: grad},
            blocks={name: x for name, x in arrays.items() if is_scale(name)},
            body=self.body,
            strides=strides,
            number=number,
            fusible=self.fusible or UPDATE in self.results or (ids is not None and bool(arrays)),
            source=self.plan.source,
            broadcasts=broadcasts,
            stacked=frozenset(arrays if self.in_one_layer else ()),
            layers=shape[0] if self.in_one_layer else 1,
        )
        return task, ids

    def split_like_operands(self, results: Arrays) -> Arrays:
        """Gathers the results that replace an array which is split less than the work is."""
        homes = self.arrays | {UPDATE: self.arrays.get(PARAM, self.plan.grad)}
        return {name: split_like(x, homes.get(name)) for name, x in results.items()}

    def finished(
        self, results: Arrays, ids: jax.Array | None, step: StepScalars, request: Request
    ) -> Arrays:
        """The shard's new arrays, from its task's results."""
        tables = dict(self.arrays)
        if UPDATE in results:
            # Adding -0 leaves every parameter bit for bit as it was.
            nothing = -jnp.zeros((), results[UPDATE].dtype)
            if step.enabled is not None:
                results = results | {UPDATE: jnp.where(step.enabled, results[UPDATE], nothing)}
            if ids is not None:
                tables[UPDATE] = jnp.full(self.local_shape, nothing)
        if ids is None:
            return results
        return {name: scatter(tables[name], ids, x, request) for name, x in results.items()}


def _by_mesh(jobs: Sequence[Job]) -> list[dict[int, Job]]:
    """The jobs, by their numbers, in groups that can share one call of `on_shards`."""
    groups = collections.defaultdict[object, dict[int, Job]](dict)
    for number, job in enumerate(jobs):
        groups[job.runs_on.mesh, job.runs_on.needs_shard_map][number] = job
    return list(groups.values())


def _update_norm(job: Job, task: Task, step: StepScalars, after: jax.Array | None) -> Arrays:
    """If it is wanted, from a pass of its own that overwrites nothing."""
    if UPDATE_NORM not in job.results:
        return {}
    if after is not None:  # It is true. XLA may store the squares, so leaves have to take turns.
        step = step.times(after.astype(jnp.float32))
    reading = dataclasses.replace(task, body=Change(job.body))  # type: ignore[arg-type]
    squares = dispatch.run([reading], step.flat(), Request("xla"))[0][UPDATE_NORM]
    total = lax.psum(squares.sum(), tuple(sorted(job.runs_on.splitting_axes(squares))))
    return {UPDATE_NORM: step.unless_skipped(jnp.sqrt(total), jnp.zeros_like(total))}


def _run_shards(jobs: dict[int, Job], step: StepScalars, request: Request) -> dict[int, Arrays]:
    if step.noise_key is not None:
        # The noise hashes key + index, so this makes each shard's indices global.
        shards = {n: (x.runs_on, x.local_shape) for n, x in jobs.items()}
        step = step._replace(
            noise_key=step.noise_key + sharding.origins(shards, len(step.noise_key))
        )
    tasks, ids = zip(*(job.task(number, request) for number, job in jobs.items()), strict=True)
    norms = []
    is_read = None
    for job, task in zip(jobs.values(), tasks, strict=True):
        norms.append(_update_norm(job, task, step, after=is_read))
        is_read = true_after(norms[-1].values()) if norms[-1] else is_read
    # Unless it is certain that the weights are read first, XLA copies them.
    if is_read is not None:
        step = step._replace(enabled=is_read if step.enabled is None else is_read & step.enabled)
    results = dispatch.run(list(tasks), step.flat(), request)
    return {
        number: job.finished(results[i], ids[i], step, request) | norms[i]
        for i, (number, job) in enumerate(jobs.items())
    }


@deferrable
def run(jobs: Sequence[Job], step: StepScalars, request: Request) -> list[Arrays]:
    """Each job's results."""
    plans = [job.plan for job in jobs]
    step = step.times_each([x.grad_factor for x in plans], scalar_dtype(x.dtype for x in plans))
    keys = None
    if step.noise_key is not None and any(job.noisy for job in jobs):
        keys = scramble(step.noise_key + np.array([x.position for x in plans], np.int32))
    step = step._replace(noise_key=keys)
    results: dict[int, Arrays] = {}
    for group in _by_mesh(jobs):
        results |= sharding.on_shards(
            functools.partial(_run_shards, request=request),
            group[min(group)].runs_on,
            (group, step),
            ({number: job.specs() for number, job in group.items()}, PartitionSpec()),
            {number: job.specs_of(job.results) for number, job in group.items()},
        )
    return [job.split_like_operands(results[number]) for number, job in enumerate(jobs)]


def _total_of_shards(jobs: list[Job], request: Request) -> Arrays:
    by_axes = collections.defaultdict(list)
    for job in jobs:
        if job.plan.placement.is_blind():
            raise ValueError(
                "The global norm needs to know which gradients are shards, which pmap and "
                "shard_map(check_vma=False) hide. Use check_vma=True, or pass shardings= to "
                "optax_ext.step (PartitionSpec() if every device holds whole parameters)."
            )
        task, _ = job.task(0, request)
        by_axes[tuple(sorted(job.plan.placement.splitting_axes(task.elements[GRAD])))].append(task)
    return add([lax.psum(dispatch.total(tasks, request), axes) for axes, tasks in by_axes.items()])


@deferrable
def total(jobs: Sequence[Job], request: Request) -> Arrays:
    """The sum of each result over all elements of one or more jobs."""
    local = functools.partial(_total_of_shards, request=request)
    sums = []
    for group in (list(group.values()) for group in _by_mesh(jobs)):
        specs = [job.specs() for job in group]
        sums.append(sharding.on_shards(local, group[0].runs_on, [group], [specs], PartitionSpec()))
    return add(sums)
