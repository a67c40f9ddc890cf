"""The front end of the factories: a rule and its options as an Optax transformation."""

import dataclasses

import jax
import numpy as np
import optax

from optax_ext._src.chains.driver import for_optax
from optax_ext._src.chains.parts import has_master_field, has_scales_field
from optax_ext._src.contract.pending import Finished, Pending
from optax_ext._src.contract.transformation import Transformation
from optax_ext._src.engine.guards import Verdict
from optax_ext._src.engine.job import Job
from optax_ext._src.engine.plan import Plan, Usage, needs_params, plan_leaves, trained_plans
from optax_ext._src.engine.scalars import StepScalars, scalar_dtype
from optax_ext._src.formats.storage import Storage
from optax_ext._src.formats.weight import MASTER
from optax_ext._src.inputs import checks
from optax_ext._src.inputs.checks import Number
from optax_ext._src.inputs.extra import Extra
from optax_ext._src.inputs.optax_internals import check_not_truncated
from optax_ext._src.inputs.trees import PyTree, Tree
from optax_ext._src.optimizers.descent import Descent, Rates
from optax_ext._src.optimizers.outline import Counts, Outline
from optax_ext._src.optimizers.rules.base import Rule
from optax_ext._src.optimizers.rules.clocks import ticked
from optax_ext._src.optimizers.rules.maths import LR_SCALE, RuleMaths
from optax_ext._src.optimizers.rules.options import Options, checked_hyperparameters
from optax_ext._src.optimizers.rules.state import (
    LeafState,
    Unpacked,
    blank,
    check_kind,
    fresh,
    pack,
    unpack,
)
from optax_ext._src.optimizers.settings import Arguments, Settings
from optax_ext._src.state.fit import check_leaf
from optax_ext._src.state.search import State
from pallas_kernels.tasks.task import Arrays


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class RuleOptimizer(Transformation):
    options: Options
    hyper: dict[str, Number]
    descent: Descent | None
    """Without it, the updates are the rule's bare direction."""
    settings: Settings

    needs_jit = False

    @property
    def aims_at_weights(self) -> bool:
        return self.descent is not None

    def rates_at(self, state: State) -> tuple[Number, ...]:
        return self.descent.rates_in_any_trace(state.count) if self.descent else ()

    @property
    def keeps_masters(self) -> bool:
        return self.options.storage.master_weights is not None

    def fresh_state(self, params: PyTree) -> State:
        tree = Tree.of(params)
        storages = self.settings.storages(tree, params)
        state = fresh(self.options, tree, storages)
        stored = [leaf.stored for leaf in state.leaves]
        like = blank(
            self.options,
            has_master=has_master_field(self, self.options.storage, params, stored),
            has_scales=has_scales_field(self, self.options.storage, params, storages),
        )
        return pack(self.options, tree, state, like)

    def prepare(self, grads: PyTree, state: State, params: PyTree, extra: Extra) -> Pending:
        options = self.options
        if params is None and self.descent and self.descent.weight_decay is not None:
            raise needs_params("weight_decay")
        check_kind(options, state)
        first_slot = getattr(state, options.rule.slots[0].name)
        leaves = plan_leaves(grads, params, template=first_slot, state=first_slot)
        tree = leaves.tree
        outline = Outline(leaves, self.settings, aims_at_weights=self.aims_at_weights)
        plans = [plan for plan in trained_plans(leaves, Usage()) if plan.grad is not None]
        positions = [plan.position for plan in plans]
        model = grads if params is None else params
        rates = self.descent.at(state.count, tree, model, positions) if self.descent else None
        old = unpack(options, tree, state)
        storages = self.settings.storages(tree, model)
        jobs = [
            self._job(outline, plan, old.leaves[i].stored, storages[i], rates)
            for i, plan in zip(positions, plans, strict=True)
        ]
        formats = [job.body.formats for job in jobs]  # type: ignore[attr-defined]

        def move(step: StepScalars, verdict: Verdict, counts: Counts) -> Finished:
            dtype = scalar_dtype(each.weight.dtype for each in formats)
            clocks = old.clock, [old.leaves[i].clock for i in positions]
            step, (shared, own) = ticked(options, dtype, step, clocks, self.hyper, rates)
            results = outline.run(jobs, step, verdict)
            states = list(old.leaves)
            for i, clock in zip(positions, own, strict=True):
                stored = {name: results[i].get(name, x) for name, x in states[i].stored.items()}
                states[i] = LeafState(stored, clock)
            new = Unpacked(shared._replace(count=counts.steps), counts.skipped, states)
            return Finished(
                results=results,
                state=pack(options, tree, new, like=state),
                rates=(rates.rate,) if rates else (),
                lazy=tree.paths if options.lazy else (),
            )

        return outline.pending(
            move,
            plans=plans,
            formats=formats,
            counts=Counts(old.clock.count, old.skipped),
            is_noisy=any(job.noisy for job in jobs),
        )

    def _job(
        self, outline: Outline, plan: Plan, stored: Arrays, storage: Storage, rates: Rates | None
    ) -> Job:
        rule, path = self.options.rule, plan.path
        has_params = outline.leaves.has_params
        dtype = plan.dtype if has_params else self._dtype_from_state(plan, stored, path)
        formats = storage.formats(rule, plan.shape, dtype, path, stored=stored)
        check_leaf(formats, plan.shape, stored, path)
        maths = RuleMaths(
            rule,
            decoupled=bool(self.descent and self.descent.decoupled),
            keeps_infinities=formats.weight.keeps_infinities,
        )
        slots = [name for name in stored if name != MASTER]
        job = outline.job(plan, maths, formats, stored, written=slots)
        broadcasts = {}
        if rates and plan.position in rates.lr_arrays:
            broadcasts[LR_SCALE] = rates.lr_arrays[plan.position].astype(scalar_dtype([dtype]))
        return dataclasses.replace(job, lazy=self.options.lazy, broadcasts=broadcasts)

    def _dtype_from_state(self, plan: Plan, stored: Arrays, path: str) -> np.dtype:
        """The dtype of a parameter that the caller did not pass, where a step can do without it."""
        storage = self.options.storage
        self.check_can_do_without_param(path, plan.update_dtype, has_master=MASTER in stored)
        candidates = [np.dtype("float32")]
        for slot in (x for x in self.options.rule.slots if x.name in stored):
            dtype = jax.typeof(stored[slot.name]).dtype
            if dtype.kind == "c" or not dict(storage.slot_dtypes).get(slot.name):
                candidates.append(dtype)
        return max(candidates, key=lambda dtype: (dtype.kind == "c", dtype.itemsize))


def optimizer(
    rule: Rule, arguments: Arguments, descent: Descent | None = None
) -> optax.GradientTransformationExtraArgs:
    check_not_truncated(arguments)
    hyper = checked_hyperparameters(rule, arguments)
    settings = Settings.of(arguments, against_int4=rule.against_int4(hyper))
    flags = {k: checks.flag(k, arguments[k]) for k in ("maximize", "per_leaf_count", "lazy")}
    options = Options(rule, settings.storage, **flags)
    return for_optax(
        RuleOptimizer(options=options, hyper=hyper, descent=descent, settings=settings)
    )
