"""A body and its operands, and the task that each device makes of them."""

import dataclasses
import warnings
from collections.abc import Collection, Iterable

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from optax_ext._src.engine.body import GRAD, UPDATE_SQUARES, LeafBody
from optax_ext._src.engine.layering import Layering
from optax_ext._src.engine.plan import Plan
from optax_ext._src.engine.prelude import MIXED, Prelude
from optax_ext._src.engine.scalars import INDEX, StepScalars
from optax_ext._src.formats.storage import is_scale
from optax_ext._src.formats.weight import PARAM, STEP, UPDATE
from optax_ext._src.inputs.row_grad import RowGrad, merged
from optax_ext._src.inputs.trees import PyTree
from pallas_kernels.backends.scatter import scatter
from pallas_kernels.tasks.placing import split_like
from pallas_kernels.tasks.sharding import Placement
from pallas_kernels.tasks.task import STATIC, Arrays, Body, Task, strided_index, wrap_int32
from pallas_kernels.tracing.target import Target


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Job:
    """A body and its operands, however they are split over devices."""

    plan: Plan
    """Its gradient, which may be sparse, is the operand `GRAD`."""
    arrays: Arrays
    body: Body = dataclasses.field(metadata=STATIC)
    results: tuple[str, ...] = dataclasses.field(metadata=STATIC)
    lazy: bool = dataclasses.field(default=False, metadata=STATIC)
    """Whether only the rows that a sparse gradient names are worked on."""
    fusible: bool = dataclasses.field(default=False, metadata=STATIC)
    """Whether XLA should have it, unless a kernel saves more than the fusion would."""
    broadcasts: Arrays = dataclasses.field(default_factory=dict)
    """Arrays of the leaf's rank, which the body gets among its scalars."""
    prelude: Prelude | None = dataclasses.field(default=None, metadata=STATIC)
    layering: Layering | None = dataclasses.field(default=None, metadata=STATIC)
    """If so, only the part of the step's `layer` is worked on. The gradient holds only that."""
    is_cut_out: bool = dataclasses.field(default=False, metadata=STATIC)
    """Whether its other arrays hold only that part too."""
    state_bytes: int = dataclasses.field(default=0, metadata=STATIC)
    note: str = dataclasses.field(default="", metadata=STATIC)
    """This and the size of the leaf's state are for `explain`."""

    @property
    def noisy(self) -> bool:
        return isinstance(self.body, LeafBody) and self.body.noisy

    @property
    def is_applied_later(self) -> bool:
        """Whether the weight moves in a second pass, by an update that this job writes."""
        return STEP in self.results or (UPDATE in self.results and PARAM not in self.results)

    def narrowed(self, used: Collection[str]) -> "Job":
        """Without those of its update, its exact step and its weight that are not used."""
        dropped = {UPDATE_SQUARES, STEP} - set(used)
        body = self.body
        if isinstance(body, LeafBody):
            is_weight_used = PARAM in used or UPDATE_SQUARES in used
            if UPDATE not in used and (PARAM in self.results or STEP in used):
                dropped.add(UPDATE)
            elif not is_weight_used:
                dropped.add(PARAM)
            body = body.without(dropped)
        results = tuple(name for name in self.results if name not in dropped)
        return dataclasses.replace(self, body=body, results=results)

    def cut_out(self, layering: Layering) -> "Job":
        """For a job whose arrays hold one part of its leaf."""
        plan = dataclasses.replace(self.plan, shape=layering.part_shape(self.plan.shape))
        return dataclasses.replace(self, plan=plan, layering=layering, is_cut_out=True)

    def with_grad(self, grad: jax.Array | None) -> "Job":
        return dataclasses.replace(self, plan=dataclasses.replace(self.plan, grad=grad))

    @property
    def overwritten(self) -> Arrays:
        return {name: self.arrays[name] for name in self.results if name in self.arrays}

    @property
    def works_in_place(self) -> bool:
        """Whether each of its results replaces an array, or is a sum."""
        return {*self.arrays, UPDATE_SQUARES} >= set(self.results)

    def can_be_cut_along(self, axis: int) -> bool:
        return self.prelude is None or axis in self.prelude.free_axes(self.plan.placement)

    @property
    def runs_on(self) -> Placement:
        """The placement, or a blank one if it cuts through blocks."""
        has_blocks = any(map(is_scale, (*self.arrays, *self.results)))
        placement = self.plan.placement
        return placement.for_blocks(self.plan.shape) if has_blocks else placement

    @property
    def local_shape(self) -> tuple[int, ...]:
        return self.runs_on.local_shape(self.plan.shape)

    @property
    def shard_shape(self) -> tuple[int, ...]:
        """That of this device's shard of the whole leaf, even if the job is cut out of it."""
        return self.layering.whole_shape(self.local_shape) if self.layering else self.local_shape

    @property
    def strides(self) -> tuple[int, ...]:
        return self.runs_on.strides(self.shard_shape)

    @property
    def stride_of_a_round(self) -> int:
        """For a job that is cut out, how far each round's part lies from the one before."""
        if self.layering is None or not self.is_cut_out:
            return 0
        return self.layering.size * self.strides[self.layering.axis]

    def specs_of(self, names: Iterable[str]) -> PyTree:
        placement, shape = self.plan.placement, self.plan.shape
        specs = {k: placement.blocks_spec(shape) if is_scale(k) else placement.spec for k in names}
        return specs | dict.fromkeys(specs.keys() & {UPDATE_SQUARES}, PartitionSpec())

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

    def task(self, number: int, target: Target) -> tuple[Task, jax.Array | None]:
        """The task for this device's shard, and the ids of its rows if it covers only some."""
        shape, grad = self.local_shape, self.plan.grad
        if not isinstance(grad, RowGrad):
            return self._task(number, grad, self.arrays), None
        ids, rows = merged(grad, shape[0], self.runs_on.shard_index(0) * shape[0])
        if self.lazy and shape[0]:
            return self._task_of_rows(number, ids, rows), ids
        dense = scatter(jnp.full(shape, -0.0, rows.dtype), ids, rows, target)
        return self._task(number, dense, self.arrays), None

    def _task(self, number: int, grad: jax.Array | None, arrays: Arrays) -> Task:
        elements = {name: x for name, x in arrays.items() if not is_scale(name)}
        task = Task(
            elements=elements if grad is None else elements | {GRAD: grad},
            blocks={name: x for name, x in arrays.items() if is_scale(name)},
            body=self.body,
            strides=self.strides if self.noisy else None,
            number=number,
            fusible=self.fusible or self.is_applied_later,
            source=self.plan.source,
            broadcasts=self.broadcasts,
        )
        if self.layering is None or self.is_cut_out:
            return task
        stacked, size = frozenset(arrays.keys() - {MIXED}), self.layering.size
        if size > 1:  # To a backend, each group of layers is one layer.
            task = jax.tree.map(lambda x: x.reshape(-1, min(size, len(x)), *x.shape[1:]), task)
            strides = task.strides and (size * task.strides[0], *task.strides)
            task = dataclasses.replace(task, strides=strides)
        return dataclasses.replace(task, stacked=stacked, layers=self.layering.rounds)

    def _task_of_rows(self, number: int, ids: jax.Array, grad: jax.Array) -> Task:
        def rows_of(tables: Arrays) -> Arrays:
            return {name: x.at[ids].get(mode="clip") for name, x in tables.items()}

        arrays = rows_of(self.arrays)
        if self.noisy:
            strides = self.strides
            starts = ids.reshape(-1, *[1] * (grad.ndim - 1)) * wrap_int32(strides[0])
            arrays[INDEX] = starts + strided_index(grad.shape, (0, *strides[1:]))
        task = self._task(number, grad, arrays)
        return dataclasses.replace(
            task, strides=None, fusible=bool(arrays), broadcasts=rows_of(self.broadcasts)
        )

    def split_like_operands(self, results: Arrays) -> Arrays:
        """Gathers the results that replace an array which is split less than the work is."""
        homes = self.arrays | dict.fromkeys((UPDATE, STEP), self.arrays.get(PARAM, self.plan.grad))
        return {name: split_like(x, homes.get(name)) for name, x in results.items()}

    def finished(
        self, results: Arrays, ids: jax.Array | None, step: StepScalars, target: Target
    ) -> Arrays:
        """The shard's new arrays, from its task's results."""
        tables = dict(self.arrays)
        if self.layering and not self.is_cut_out:
            results = {name: x.reshape(tables[name].shape) for name, x in results.items()}
        if self.is_applied_later and self.plan.update_dtype == jnp.float16 != self.plan.dtype:
            warnings.warn(
                f"The update of the {self.plan.dtype} parameter {self.plan.path} is float16, like "
                "its gradient, and so underflows below 6e-8. Cast the gradients to float32, or "
                "put this library's optimizer last, and apply its updates under the same jax.jit.",
                stacklevel=2,
            )
        for name in results.keys() & {UPDATE, STEP}:
            # Adding -0 leaves every parameter bit for bit as it was.
            nothing = -jnp.zeros((), results[name].dtype)
            if step.enabled is not None:
                results = results | {name: jnp.where(step.enabled, results[name], nothing)}
            if ids is not None:
                tables[name] = jnp.full(self.local_shape, nothing)
        if ids is None:
            return results
        return {name: scatter(tables[name], ids, x, target) for name, x in results.items()}
