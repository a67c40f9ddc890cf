"""One update of a fused transformation: trace it, guard it, cut off the tails, and run them."""

import collections
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import optax

from optax_ext._src.chains.driver import Driver
from optax_ext._src.chains.owner import Owner
from optax_ext._src.chains.transformation import Driven
from optax_ext._src.chains.visible import warn_of_frozen, wide
from optax_ext._src.engine.guards import Verdict, guard
from optax_ext._src.engine.plan import (
    Leaves,
    Plan,
    plan_leaves,
    trained_plans,
    with_dense_gradients,
)
from optax_ext._src.engine.scalars import StepScalars, step_key
from optax_ext._src.formats.storage import Formats
from optax_ext._src.formats.weight import MASTER, read_exact
from optax_ext._src.inputs.dtypes import is_half, widened
from optax_ext._src.inputs.extra import Extra, handed_on
from optax_ext._src.inputs.trees import Mismatch, Name, PyTree, Tree
from optax_ext._src.optimizers.fuse import leaves as fused_leaves
from optax_ext._src.optimizers.fuse.cancellation import check_can_be_narrow
from optax_ext._src.optimizers.fuse.leaves import FusedLeaf
from optax_ext._src.optimizers.fuse.state import (
    Narrowing,
    Stored,
    stored_as,
    stored_entries,
    with_entries,
)
from optax_ext._src.optimizers.fuse.update_graph import Entry, UpdateGraph
from optax_ext._src.optimizers.settings import Settings
from optax_ext._src.state.counts import next_count
from optax_ext._src.state.fields import by_leaf, refilled
from optax_ext._src.state.fit import check_leaf
from optax_ext._src.state.search import FusedState
from pallas_kernels.tasks.memory import fetched, in_device_memory
from pallas_kernels.tasks.placing import split_like
from pallas_kernels.tasks.task import Arrays
from pallas_kernels.tracing.graph import Node

_prepared = jax.jit(StepScalars.prepared)


class FusedCall:
    def __init__(
        self,
        owner: Owner,
        *,
        tx: optax.GradientTransformation,
        settings: Settings,
        state: FusedState,
        extra: Extra,
    ) -> None:
        self.owner = owner
        self.tx = tx
        self.settings = settings
        self.state = state
        self.extra = extra

    def _trace_either_way(self, grads: PyTree, params: PyTree) -> None:
        state = self.state
        try:
            leaves = with_dense_gradients(plan_leaves(grads, params, template=grads, state=state))
        except Mismatch as mismatch:
            if not self._trace_with_other_gradients(grads, params):
                raise mismatch from None
        else:
            self._trace(weights=leaves, gradients=leaves)

    def _trace_with_other_gradients(self, grads: PyTree, params: PyTree) -> bool:
        """Whether `tx` makes proper updates of gradients that are unlike the parameters."""
        weights = plan_leaves(None, params, state=self.state)
        try:
            self._trace(weights=weights, gradients=plan_leaves(grads, None, template=grads))
        except (TypeError, ValueError, AttributeError):
            return False
        shapes = {i: node.aval.shape for i, node in self.trace.updates.items()}
        return shapes == {i: plan.shape for i, plan in weights.plans.items()}

    def _trace(self, *, weights: Leaves, gradients: Leaves) -> None:
        self.masters = by_leaf(weights.tree, {MASTER: self.state.master})
        if not weights.has_params:
            self._check_none_is_half(weights)
        self.formats = {i: self._formats(weights, plan) for i, plan in weights.plans.items()}
        exact = {i: self._exact(weights, i) for i in weights.plans if weights.has_params}
        grads = {
            i: jnp.asarray(fetched(plan.grad), widened(plan.dtype))
            for i, plan in gradients.plans.items()
            if plan.grad is not None
        }
        tree = weights.tree
        narrowing = self._narrowing(tree, tree.build(tree.leaves), self.state)
        state = in_device_memory(self.state)  # JAX drops each fetch that only a job would read.
        inner = narrowing.restored(state) if narrowing else state.inner_state
        self.trace = UpdateGraph(
            self.tx,
            weights=weights,
            gradients=gradients,
            grads=grads,
            params=exact,
            state=inner,
            extra=handed_on(self.extra),
        )

    def _check_none_is_half(self, weights: Leaves) -> None:
        for position, plan in weights.plans.items():
            has_master = bool(self.masters[position])
            self.owner.check_can_do_without_param(plan.path, plan.dtype, has_master=has_master)

    def _formats(self, weights: Leaves, plan: Plan) -> Formats:
        path = plan.path
        dtype = plan.dtype if weights.has_params else widened(plan.dtype)
        formats = self.settings.storage.weight_formats(dtype, path)
        check_leaf(formats, plan.shape, self.masters[plan.position], path)
        return formats

    def _exact(self, weights: Leaves, position: int) -> jax.Array:
        home = weights.homes[position]
        param = split_like(jnp.asarray(fetched(weights.param(position))), home)
        if not is_half(param.dtype):
            return wide(param)
        master = split_like(fetched(self.masters[position].get(MASTER)), home)
        return read_exact(self.formats[position].weight, param, master)

    def _guard(self, driver: Driver) -> Verdict:
        """Runs the guards, and hands the graph the gradients as they leave them."""
        trace = self.trace
        plans = driver.plans
        if trace.gradients is not trace.weights:
            plans = trained_plans(trace.gradients, trace.usage, normed=True)
        verdict = guard(driver.guards, plans, self.formats.values(), driver.request)
        for node in trace.grads.values():
            node.value = _prepared(verdict.step, node.value)
        return verdict

    def _cut(
        self, plans: Sequence[Plan], entries: Mapping[Name, Entry], *, may_skip: bool
    ) -> list[FusedLeaf]:
        """Cuts out each leaf's tail, and has XLA compute all that lies in none."""
        trace = self.trace
        owned = collections.defaultdict[int, list[Entry]](list)
        untailed = list(trace.rates)
        positions = {plan.position for plan in plans}
        for name, node in Tree.of(trace.new_state).by_name.items():
            entry = entries.get(name)
            if entry and entry.owner is not None and entry.owner in positions:
                owned[entry.owner].append(entry)
            elif node is not None:
                untailed.append(node)
        leaves = [
            FusedLeaf(
                plan=plan,
                trace=trace,
                formats=self.formats[plan.position],
                master=self.masters[plan.position],
                entries=owned[plan.position],
            )
            for plan in plans
        ]

        def wanted() -> list[Node]:
            return [*untailed, *(node for leaf in leaves for node in leaf.needs)]

        if not may_skip:  # A skip keeps the old state, so the new one cannot take its place early.
            operations = trace.graph.operations_for(wanted(), with_effects=True)
            computed = {node for operation in operations for node in operation.outputs}
            leaves = [leaf.without(computed) for leaf in leaves]
        trace.graph.compute(wanted(), with_effects=True)
        return leaves

    def _with_inner_state(
        self, entries: Mapping[Name, Entry], written: Mapping[Node, Stored], step: StepScalars
    ) -> FusedState:
        def stored(entry: Entry) -> Stored:
            if entry.old in written or entry.new is entry.old:
                return written.get(entry.old, entry.stored)
            new = Stored(jnp.asarray(entry.new.value))
            if entry.is_narrowed:
                new = stored_as(entry.stored.array.dtype, new.array)
            return step.unless_skipped(new, in_device_memory(entry.stored))

        inner = jax.tree.map(lambda node: node.value, self.trace.new_state)
        return with_entries(self.state, inner, {name: stored(x) for name, x in entries.items()})

    def run(
        self, grads: PyTree, params: PyTree, *, narrowing: Callable[..., Narrowing | None]
    ) -> Driven:
        self._narrowing = narrowing
        self._trace_either_way(grads, params)
        state, trace = self.state, self.trace
        tree = trace.weights.tree
        guards = self.settings.guards.for_call(self.extra)
        request = self.settings.request
        driver = Driver(
            self.owner,
            trace.weights,
            state,
            guards=guards,
            request=request,
            usage=trace.usage,
            seed=self.settings.seed,
        )
        plans = [plan for plan in driver.plans if plan.position in trace.updates]
        warn_of_frozen("fuse", tree, trace.usage, self.masters)

        count = next_count(state.steps, seeds_noise=True)
        entries = trace.entries(stored_entries(state))
        check_can_be_narrow(trace, entries)
        verdict = self._guard(driver)
        step = verdict.step._replace(noise_key=step_key(self.settings.seed, count))
        leaves = self._cut(plans, entries, may_skip=step.enabled is not None)
        results = fused_leaves.run(leaves, driver, step, set(trace.params.values()))

        written = {
            entry.old: entry.stored.replaced_from(results[leaf.plan.position], name)
            for leaf in leaves
            for name, entry in leaf.slots.items()
        }
        masters: list[Arrays] = [results.get(i, old) for i, old in enumerate(self.masters)]
        new = self._with_inner_state(entries, written, step)._replace(
            master=refilled(state.master, tree, (x.get(MASTER) for x in masters)),
            steps=step.unless_skipped(count, state.steps),
            skipped=verdict.counted(state.skipped),
        )
        rates = tuple(node.value for node in trace.rates)
        updates = driver.updates(results, norm=verdict.norm, rates=rates)
        return Driven(updates, new, verdict.overflowed)
