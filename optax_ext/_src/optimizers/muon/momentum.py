"""Muon for the matrices alone: a job for each, whose prelude orthogonalises its momentum."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._src.contract.pending import Finished, Pending
from optax_ext._src.contract.transformation import Transformation
from optax_ext._src.engine.body import GRAD, LeafBody
from optax_ext._src.engine.guards import Verdict
from optax_ext._src.engine.job import Job
from optax_ext._src.engine.plan import (
    Plan,
    Usage,
    needs_params,
    plan_leaves,
    trained_plans,
    with_dense_gradients,
)
from optax_ext._src.engine.prelude import MIXED, UNMIXED, Prelude
from optax_ext._src.engine.scalars import StepScalars, scalar_dtype
from optax_ext._src.engine.shardings import check_split_is_known
from optax_ext._src.formats.base import Slot, SlotFormat
from optax_ext._src.formats.floats import Floats
from optax_ext._src.formats.log_codes import LogCodes
from optax_ext._src.formats.storage import Formats, Storage, scale_name
from optax_ext._src.formats.weight import MASTER, PARAM, UPDATE
from optax_ext._src.inputs.checks import Number
from optax_ext._src.inputs.dtypes import widened
from optax_ext._src.inputs.extra import Extra
from optax_ext._src.inputs.trees import PyTree, Tree
from optax_ext._src.optimizers.descent import Descent, Rates
from optax_ext._src.optimizers.fuse.keeping import Keeping
from optax_ext._src.optimizers.muon.matrices import Axes
from optax_ext._src.optimizers.muon.sharing import (
    Direction,
    Method,
    is_shared_out,
    orthogonalise_all,
)
from optax_ext._src.optimizers.outline import Counts, Outline
from optax_ext._src.optimizers.rules.base import average
from optax_ext._src.optimizers.rules.clocks import descent_scalars
from optax_ext._src.optimizers.rules.maths import DECAY, LR_SCALE, decay_of, step_along
from optax_ext._src.optimizers.settings import Settings
from optax_ext._src.state.counts import next_count, zero
from optax_ext._src.state.fields import by_leaf, fresh_field, refilled
from optax_ext._src.state.fit import check_leaf, misfit
from optax_ext._src.state.fresh import zeros_from
from optax_ext._src.state.search import FusedState
from optax_ext.states import CodedFuseState, MomentumState
from pallas_kernels.tasks.sharding import Placement
from pallas_kernels.tasks.task import Arrays, Body, Tile
from pallas_kernels.tracing.target import Target

MU = "mu"
_SMALLEST_IDLE_NORM = 1e-7
"""Orthogonalising ignores size, so a momentum would keep its matrix moving until it underflows.
Without a gradient it stops at this norm, below which PyTorch's steps fade too."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Maths:
    """It runs twice: for the direction, and once that is orthogonalised, for the step."""

    nesterov: bool
    keeps_infinities: bool
    smallest_idle: float = 0.0
    """An element that has no gradient leaves the direction once it is smaller than this."""

    def __call__(self, values: Arrays, step: StepScalars, tile: Tile) -> Arrays:
        grad = values[GRAD]
        mu = average(values[MU], grad, step.own, "momentum")
        if MIXED not in values:
            direction = average(mu, grad, step.own, "momentum") if self.nesterov else mu
            has_faded = (grad == 0) & (jnp.abs(direction) < self.smallest_idle)
            return {UNMIXED: jnp.where(has_faded, 0, direction)}
        change = values[MIXED].astype(grad.dtype)
        if DECAY in step.own:
            change += decay_of(values[PARAM], step.own, keeps_infinities=self.keeps_infinities)
        return {MU: mu, UPDATE: step_along(change, step.own)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Orthogonalisation(Prelude):
    body: Body
    axes: Axes
    method: Method

    def free_axes(self, placement: Placement) -> tuple[int, ...]:
        return () if is_shared_out(placement, self.axes) else self.axes.stack

    @classmethod
    def mix(
        cls,
        preludes: Sequence[Self],
        arrays: Sequence[jax.Array],
        placements: Sequence[Placement],
        target: Target,
    ) -> list[jax.Array]:
        directions = map(Direction, arrays, (x.axes for x in preludes), placements)
        results = orthogonalise_all(dict(enumerate(directions)), preludes[0].method, target)
        return [results[number] for number in range(len(arrays))]


def _fresh_momentum(params: PyTree) -> MomentumState:
    tree = Tree.of(params)
    zeros = (None if x is None else zeros_from(x, x.dtype) for x in tree.leaves)
    return MomentumState(zero(), fresh_field(tree, zeros))


def _formats(plan: Plan, dtype: np.dtype, storage: Storage, stored: Arrays) -> Formats:
    """They are those that `fuse` gives any array of a state."""
    narrow = storage.narrow_dtype(plan.shape, has_scales=scale_name(MU) in stored)
    format: SlotFormat = Floats(widened(dtype))
    if narrow and widened(dtype) == jnp.float32:
        format = LogCodes(signed=True) if narrow == "int8" else Floats(jnp.dtype(narrow))
    weight = storage.weight_formats(dtype, plan.path)
    return dataclasses.replace(weight, slots=((Slot(MU, signed=True), format),))


def _check_can_be_gathered(plan: Plan) -> None:
    check_split_is_known(plan.placement, plan.grad, what="Muon", path=plan.path)
    if plan.placement.manual:
        raise ValueError(
            f"Muon cannot gather {plan.path} within a shard_map over only some axes of the mesh. "
            "Make all of its axes manual."
        )


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class MatrixOptimizer(Transformation):
    """For a tree that holds None wherever `axes` has no entry. Its state is like `fuse`'s."""

    settings: Settings
    axes: dict[int, Axes]
    descent: Descent
    momentum: Number
    nesterov: bool
    method: Method

    @property
    def _keeping(self) -> Keeping:
        return Keeping(init=_fresh_momentum, settings=self.settings)

    @property
    def keeps_masters(self) -> bool:
        return self.settings.storage.master_weights is not None

    def fresh_state(self, params: PyTree) -> FusedState:
        return self._keeping.fresh_state(self, params)

    def _job(
        self, outline: Outline, plan: Plan, stored: Arrays, storage: Storage, rates: Rates
    ) -> Job:
        if MU not in stored or stored[MU].shape != plan.shape:
            misfit("matrices", f"it has no momentum in the shape of {plan.path}")
        dtype = plan.dtype
        if not outline.leaves.has_params:
            self.check_can_do_without_param(plan.path, dtype, has_master=MASTER in stored)
            dtype = widened(dtype)
        _check_can_be_gathered(plan)
        formats = _formats(plan, dtype, storage, stored)
        check_leaf(formats, plan.shape, stored, plan.path)
        maths = _Maths(nesterov=self.nesterov, keeps_infinities=formats.weight.keeps_infinities)
        job = outline.job(plan, maths, formats, stored, written=[k for k in stored if k != MASTER])
        axes = self.axes[plan.position]
        shape = plan.placement.whole_shape(plan.shape)
        axes.check_sections(shape, plan.path)
        _, inputs, outputs = axes.sides(shape)
        smallest = _SMALLEST_IDLE_NORM / math.sqrt(max(inputs * outputs, 1))
        direction = dataclasses.replace(maths, smallest_idle=smallest)
        reading = LeafBody(maths=direction, formats=formats, noisy=False)
        factors = rates.lr_arrays.get(plan.position)
        return dataclasses.replace(
            job,
            prelude=Orthogonalisation(body=reading, axes=axes, method=self.method),
            broadcasts={} if factors is None else {LR_SCALE: factors.astype(widened(dtype))},
            note=f"XLA first orthogonalises {self.method.describe(axes, shape)}",
        )

    def prepare(self, grads: PyTree, state: FusedState, params: PyTree, extra: Extra) -> Pending:
        self._keeping.check_kind(state)
        momentum = state.inner_state
        leaves = with_dense_gradients(plan_leaves(grads, params, template=grads, state=state))
        tree, outline = leaves.tree, Outline(leaves, self.settings)
        plans = [plan for plan in trained_plans(leaves, Usage()) if plan.grad is not None]
        positions = [plan.position for plan in plans]
        rates = self.descent.at(momentum.count, tree, params, positions)
        if rates.decay is not None and params is None:
            raise needs_params("Weight decay")

        scales = state.scales.get(MU) if isinstance(state, CodedFuseState) else None
        fields = {MU: momentum.mu, scale_name(MU): scales, MASTER: state.master}
        stored = by_leaf(tree, fields)
        storages = self.settings.storages(tree, params)
        jobs = [
            self._job(outline, x, stored[x.position], storages[x.position], rates) for x in plans
        ]

        def move(step: StepScalars, verdict: Verdict, counts: Counts) -> Finished:
            dtype = scalar_dtype(plan.dtype for plan in plans)
            hyper = {"momentum": self.momentum, "one_minus_momentum": 1 - self.momentum}
            scalars = {name: jnp.asarray(x, dtype) for name, x in hyper.items()}
            step = step._replace(own=scalars | descent_scalars(rates, dtype))
            results = outline.run(jobs, step, verdict)
            written = [results.get(position, {}) for position in range(len(stored))]
            new = {k: refilled(old, tree, (x.get(k) for x in written)) for k, old in fields.items()}
            count = step.unless_skipped(next_count(momentum.count), momentum.count)
            changes = {"inner_state": MomentumState(count, new[MU]), "master": new[MASTER]}
            changes |= {} if scales is None else {"scales": {MU: new[scale_name(MU)]}}
            new_state = state._replace(**changes, **counts._asdict())
            return Finished(results=results, state=new_state, rates=(rates.rate,))

        formats = [job.body.formats for job in jobs]  # type: ignore[attr-defined]
        counts = Counts(state.steps, state.skipped)
        return outline.pending(move, plans=plans, formats=formats, counts=counts)
