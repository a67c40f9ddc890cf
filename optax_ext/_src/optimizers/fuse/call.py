"""One update of a fused transformation: trace it, guard it, cut off the tails, and run them."""

import collections
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import optax

from optax_ext._src.chains.visible import warn_of_frozen, wide
from optax_ext._src.contract.pending import Finished, Pending
from optax_ext._src.contract.transformation import Transformation
from optax_ext._src.engine.guards import Verdict
from optax_ext._src.engine.plan import (
    Leaves,
    Plan,
    plan_leaves,
    trained_plans,
    with_dense_gradients,
)
from optax_ext._src.engine.scalars import StepScalars
from optax_ext._src.formats.storage import Formats
from optax_ext._src.formats.weight import MASTER, read_exact
from optax_ext._src.inputs.dtypes import is_half, widened
from optax_ext._src.inputs.extra import Extra
from optax_ext._src.inputs.trees import Mismatch, Name, PyTree, Tree
from optax_ext._src.optimizers.fuse import leaves as fused_leaves
from optax_ext._src.optimizers.fuse.cancellation import check_can_be_narrow
from optax_ext._src.optimizers.fuse.keeping import Keeping
from optax_ext._src.optimizers.fuse.leaves import FusedLeaf
from optax_ext._src.optimizers.fuse.state import (
    Stored,
    stored_as,
    stored_entries,
    with_entries,
)
from optax_ext._src.optimizers.fuse.update_graph import Entry, UpdateGraph
from optax_ext._src.optimizers.outline import Counts, Outline
from optax_ext._src.state.fields import by_leaf, refilled
from optax_ext._src.state.fit import check_leaf
from optax_ext._src.state.search import FusedState
from pallas_kernels.tasks.placing import split_like
from pallas_kernels.tracing.graph import Node

_prepared = jax.jit(StepScalars.prepared)


class FusedCall:
    def __init__(
        self,
        owner: Transformation,
        *,
        tx: optax.GradientTransformation,
        keeping: Keeping,
        state: FusedState,
        extra: Extra,
    ) -> None:
        self.owner = owner
        self.tx = tx
        self.keeping = keeping
        self.settings = keeping.settings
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
            i: jnp.asarray(plan.grad, widened(plan.dtype))
            for i, plan in gradients.plans.items()
            if plan.grad is not None
        }
        tree = weights.tree
        narrowing = self.keeping.narrowing(tree, tree.build(tree.leaves), self.state)
        inner = narrowing.restored(self.state) if narrowing else self.state.inner_state
        self.trace = UpdateGraph(
            self.tx,
            weights=weights,
            gradients=gradients,
            grads=grads,
            params=exact,
            state=inner,
            extra=self.extra,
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
        param = split_like(jnp.asarray(weights.param(position)), home)
        if not is_half(param.dtype):
            return wide(param)
        master = split_like(self.masters[position].get(MASTER), home)
        return read_exact(self.formats[position].weight, param, master)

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
            return step.unless_skipped(new, entry.stored)

        inner = jax.tree.map(lambda node: node.value, self.trace.new_state)
        return with_entries(self.state, inner, {name: stored(x) for name, x in entries.items()})

    def prepare(self, grads: PyTree, params: PyTree) -> Pending:
        self._trace_either_way(grads, params)
        state, trace = self.state, self.trace
        tree = trace.weights.tree
        outline = Outline(trace.weights, self.settings)
        plans = [
            x for x in trained_plans(trace.weights, trace.usage) if x.position in trace.updates
        ]
        warn_of_frozen("fuse", tree, trace.usage, self.masters)
        entries = trace.entries(stored_entries(state))
        check_can_be_narrow(trace, entries)

        def move(step: StepScalars, verdict: Verdict, counts: Counts) -> Finished:
            for node in trace.grads.values():  # For the part that XLA computes.
                node.value = _prepared(verdict.step, node.value)
            leaves = self._cut(plans, entries, may_skip=step.enabled is not None)
            results = fused_leaves.run(leaves, outline, step, verdict)
            written = {
                entry.old: entry.stored.replaced_from(results[leaf.plan.position], name)
                for leaf in leaves
                for name, entry in leaf.slots.items()
            }
            masters = (results.get(i, {}).get(MASTER) for i in range(len(tree.leaves)))
            new = self._with_inner_state(entries, written, step)._replace(
                master=refilled(state.master, tree, masters), **counts._asdict()
            )
            return Finished(results=results, state=new, rates=tuple(x.value for x in trace.rates))

        return outline.pending(
            move,
            plans=trained_plans(trace.gradients, trace.usage),
            formats=self.formats.values(),
            counts=Counts(state.steps, state.skipped),
        )
