"""Puts guards in front of any transformation. It keeps no state of its own."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import optax

from optax_ext._src.chains import listener
from optax_ext._src.chains.call import Call
from optax_ext._src.chains.cover import prepared
from optax_ext._src.chains.driver import Driver
from optax_ext._src.chains.gate import Gate
from optax_ext._src.chains.measures import GradientNorms
from optax_ext._src.chains.traced import TracedStep
from optax_ext._src.chains.transformation import Driven, Transformation, Transparent, owner_of
from optax_ext._src.engine.guards import Verdict, guard, sum_of_squares
from optax_ext._src.engine.plan import Usage, plan_leaves, trained_plans
from optax_ext._src.engine.shardings import told
from optax_ext._src.formats.storage import Formats
from optax_ext._src.formats.weight import WeightFormat
from optax_ext._src.inputs import checks
from optax_ext._src.inputs.extra import GRAD_SHRINK, Extra, Guards, handed_on
from optax_ext._src.inputs.trees import PyTree
from optax_ext._src.state.counts import any_of
from optax_ext._src.state.search import find
from optax_ext._src.state.windows import with_windows_given_up
from optax_ext.states import WeightedAccumulateState
from pallas_kernels.running.dispatch import Request
from pallas_kernels.tracing.tracers import current_trace


def is_empty(state: PyTree, extra: Extra) -> jax.Array:
    """Whether the call has no weight, so that its gradient counts for nothing."""
    weight = extra.get("batch_weight") if find(WeightedAccumulateState, state) else None
    return jnp.asarray(weight is not None and checks.batch_weight(weight) == 0)


def _as_arguments(verdict: Verdict) -> Extra:
    """The extra arguments with which one of our transformations follows the verdict."""
    step = verdict.step
    extra = {GRAD_SHRINK: step.grad_shrink}
    if step.enabled is not None:
        extra["skip_update"] = ~step.enabled
    if step.grad_factor is not None:
        extra["grad_scale"] = 1 / step.grad_factor
    return {name: x for name, x in extra.items() if x is not None}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Guarded(Transparent):
    """It acts on its own `guards`, and on those that a call's extra arguments ask for.

    A transformation that follows guards is told the verdict, and applies it within its kernels.
    Any other gets unscaled gradients, and runs behind a gate. It can have no `guards` of its own.
    """

    guards: Guards = dataclasses.field(default_factory=Guards)
    request: Request = dataclasses.field(default_factory=Request)

    needs_jit = True

    @property
    def drops_overflows(self) -> bool:
        """Not with guards of its own, which cannot go behind a gate."""
        return False

    def drive(self, grads: PyTree, state: PyTree, params: PyTree, extra: Extra) -> Driven:
        guards = self.guards.for_call(extra)
        call = Call(tx=self.tx, grads=grads, state=state, params=params, extra=handed_on(extra))
        owner = owner_of(self.tx)
        if owner is None or not owner.follows_guards or guards.drops_overflow:
            return self._behind_a_gate(call, guards)
        return self._with_a_verdict(owner, call, guards)

    def _with_a_verdict(self, owner: Transformation, call: Call, guards: Guards) -> Driven:
        request = self.request.in_environment()
        plans = []
        if guards.needs_norm:
            leaves = plan_leaves(call.grads, call.params, template=call.grads, state=call.state)
            unread = owner.unread(call.grads, call.state, call.params, call.extra)
            plans = trained_plans(leaves, Usage(unread), normed=True)
        formats = [Formats(WeightFormat(plan.dtype), ()) for plan in plans]
        verdict = guard(guards, plans, formats, request)
        extra = {**call.extra, **_as_arguments(verdict)}
        with listener.listening(listener.current().fresh()) as heard:
            driven = owner.drive(call.grads, call.state, call.params, extra)
        record = listener.Record(
            owner=self,
            state=call.state,
            guards=guards,
            request=request,
            moves=[move for own in heard.records for move in own.moves],
            trace=current_trace(),
            norm=verdict.norm,
            rates=driven.rates,
            lazy={path for own in heard.records for path in own.lazy},
            seed=heard.records[0].seed,
            shardings=told(),
        )
        listener.current().records.append(record)
        return driven

    def _behind_a_gate(self, call: Call, guards: Guards) -> Driven:
        assert not self.guards.needs_norm
        step = guard(dataclasses.replace(guards, drops_overflow=False), [], [], self.request).step
        inner = TracedStep(call, prepare=functools.partial(prepared, step))
        overflowed = None
        if guards.drops_overflow:
            read = list(GradientNorms(call, inner.usage, inner.request).plans.values())
            is_finite = sum_of_squares(read, inner.request).are_finite()
            overflowed = ~(is_finite | is_empty(call.state, call.extra))
            step = step.only_if(~overflowed)
        grads = call.grads if call.params is None else None
        leaves = plan_leaves(grads, call.params, template=call.grads).with_wide_updates()
        driver = Driver(
            self, leaves, call.state, guards=guards, request=inner.request, usage=inner.usage
        )
        gate = Gate(driver, inner)
        ending = gate.run(jnp.asarray(True if step.enabled is None else step.enabled), call.grads)
        updates = driver.updates(ending.results, norm=ending.norm, **gate.facts)
        is_skipped = any_of(guards.skips)
        state = with_windows_given_up(ending.inner_state, call.extra, is_dropped=is_skipped)
        return Driven(updates, state, overflowed=overflowed)


def following_guards(tx: optax.GradientTransformation) -> optax.GradientTransformation:
    owner = owner_of(tx)
    return tx if owner and owner.follows_guards else Guarded(tx=tx).for_optax()
