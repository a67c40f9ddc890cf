"""Lets a wrapper of ours treat anyone's transformation as one of ours."""

import dataclasses

import jax.numpy as jnp
import optax

from optax_ext._src.chains.call import Call
from optax_ext._src.chains.gate import Gate
from optax_ext._src.chains.traced import TracedStep
from optax_ext._src.contract.pending import Finished, Pending
from optax_ext._src.contract.transformation import Transformation, Wrapper, owner_of
from optax_ext._src.engine.guards import Verdict
from optax_ext._src.engine.plan import plan_leaves, trained_plans
from optax_ext._src.engine.scalars import scalar_dtype
from optax_ext._src.inputs.extra import Extra
from optax_ext._src.inputs.trees import PyTree
from optax_ext._src.state.windows import with_windows_given_up


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Foreign(Wrapper):
    """It traces `tx` once, and runs it on unscaled gradients if the verdict allows."""

    def fresh_state(self, params: PyTree) -> PyTree:
        return self.tx.init(params)

    def prepare(self, grads: PyTree, state: PyTree, params: PyTree, extra: Extra) -> Pending:
        call = Call(tx=self.tx, grads=grads, state=state, params=params, extra=extra)
        # Its gradients may be unlike the parameters, as for optax.lookahead.
        leaves = plan_leaves(grads if params is None else None, params, template=grads)
        one = jnp.ones((), scalar_dtype(plan.dtype for plan in leaves.plans.values()))
        inner = TracedStep(call, factor=one)

        def finish(verdict: Verdict) -> Finished:
            step = verdict.step
            is_scaled = verdict.overflowed is not None or extra.get("grad_scale") is not None
            own = leaves.with_wide_updates() if is_scaled else leaves
            gate = Gate(own, inner, aims_at_weights=True)
            is_open = jnp.asarray(True if step.enabled is None else step.enabled)
            finished = gate.run(is_open, grads, factor=step.prepared(one))
            state = with_windows_given_up(finished.state, extra, is_dropped=verdict.is_skipped)
            return dataclasses.replace(finished, state=state)

        plans = trained_plans(call.gradients(), inner.usage)
        return Pending(leaves=leaves, plans=plans, request=inner.request, finish=finish)


def ours(tx: optax.GradientTransformation) -> Transformation:
    return owner_of(tx) or Foreign(tx=tx)
