"""The front end of the factories: a rule and its options as an Optax transformation."""

import dataclasses

import jax
import numpy as np
import optax

from optax_ext._src.chains.driver import Driver
from optax_ext._src.chains.parts import has_master_field, has_scales_field
from optax_ext._src.chains.transformation import Driven, Transformation
from optax_ext._src.engine.job import Job
from optax_ext._src.engine.plan import Plan, needs_params, plan_leaves
from optax_ext._src.engine.scalars import scalar_dtype
from optax_ext._src.formats.storage import Storage
from optax_ext._src.formats.weight import MASTER
from optax_ext._src.inputs import checks
from optax_ext._src.inputs.checks import Number
from optax_ext._src.inputs.extra import Extra
from optax_ext._src.inputs.optax_internals import check_not_truncated
from optax_ext._src.inputs.trees import PyTree, Tree
from optax_ext._src.optimizers.descent import Descent, Rates
from optax_ext._src.optimizers.rules.advance import Counters, advance
from optax_ext._src.optimizers.rules.base import Rule
from optax_ext._src.optimizers.rules.maths import LR_SCALE, RuleMaths
from optax_ext._src.optimizers.rules.options import Options, checked_hyperparameters
from optax_ext._src.optimizers.rules.state import (
    LeafState,
    Unpacked,
    check_kind,
    fresh,
    outline,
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
        like = outline(
            self.options,
            has_master=has_master_field(self, self.options.storage, params, stored),
            has_scales=has_scales_field(self, self.options.storage, params, storages),
        )
        return pack(self.options, tree, state, like)

    def drive(self, grads: PyTree, state: State, params: PyTree, extra: Extra) -> Driven:
        options = self.options
        if params is None and self.descent and self.descent.weight_decay is not None:
            raise needs_params("weight_decay")
        check_kind(options, state)
        first_slot = getattr(state, options.rule.slots[0].name)
        leaves = plan_leaves(grads, params, template=first_slot, state=first_slot)
        tree = leaves.tree
        guards = self.settings.guards.for_call(extra)
        driver = Driver(
            self,
            leaves,
            state,
            guards=guards,
            request=self.settings.request,
            seed=self.settings.seed,
        )

        plans = [plan for plan in driver.plans if plan.grad is not None]
        positions = [plan.position for plan in plans]
        model = grads if params is None else params
        rates = self.descent.at(state.count, tree, model, positions) if self.descent else None
        old = unpack(options, tree, state)
        storages = self.settings.storages(tree, model)
        jobs = [
            self._job(driver, plan, old.leaves[i].stored, storages[i], rates)
            for i, plan in zip(positions, plans, strict=True)
        ]
        counters = Counters(old.clock, [old.leaves[i].clock for i in positions], old.skipped)
        results, counters, verdict = advance(
            options,
            driver.request,
            jobs,
            counters,
            self.hyper,
            rates,
            guards,
            self.settings.seed,
        )

        states = list(old.leaves)
        for position, result, clock in zip(positions, results, counters.leaves, strict=True):
            stored = {name: result.get(name, x) for name, x in old.leaves[position].stored.items()}
            states[position] = LeafState(stored, clock)
        updates = driver.updates(
            dict(zip(positions, results, strict=True)),
            norm=verdict.norm,
            rates=(rates.rate,) if rates else (),
            lazy=tree.paths if options.lazy else (),
        )
        new = Unpacked(counters.shared, counters.skipped, states)
        return Driven(updates, pack(options, tree, new, like=state), verdict.overflowed)

    def _job(
        self, driver: Driver, plan: Plan, stored: Arrays, storage: Storage, rates: Rates | None
    ) -> Job:
        rule = self.options.rule
        path = plan.path
        dtype = (
            plan.dtype if driver.leaves.has_params else self._dtype_from_state(plan, stored, path)
        )
        formats = storage.formats(rule, plan.shape, dtype, path, stored=stored)
        check_leaf(formats, plan.shape, stored, path)
        maths = RuleMaths(
            rule,
            decoupled=bool(self.descent and self.descent.decoupled),
            keeps_infinities=formats.weight.keeps_infinities,
        )
        slots = [name for name in stored if name != MASTER]
        job = driver.job(plan, maths, formats, stored, written=slots)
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
    return RuleOptimizer(
        options=options, hyper=hyper, descent=descent, settings=settings
    ).for_optax()
