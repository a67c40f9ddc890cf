"""One step of a rule, compiled as a whole: scalars first, then one pass over each leaf."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._frontend.checks import Number
from optax_ext._frontend.descent import Rates
from optax_ext._frontend.options import Guards, Options
from optax_ext._frontend.plan import Plan
from optax_ext._frontend.state import Clock, LeafState, Unpacked
from optax_ext._update import jobs
from optax_ext._update.body import RuleBody
from optax_ext._update.guards import guard, largest_safe_norm, reading
from optax_ext._update.jobs import Job
from optax_ext._update.scalars import StepScalars, next_count, noise_keys
from optax_ext.formats.floats import widened
from optax_ext.formats.weight import PARAM, UPDATE
from pallas_kernels.task import Scalars


class Mode(NamedTuple):
    """The static side of a step."""

    options: Options
    has_rate: bool
    decoupled: bool
    writes_params: bool

    def job(self, plan: Plan) -> Job:
        formats, options = plan.formats, self.options
        rounds = any(format.dtype.itemsize < 4 for _, format in formats.slots)
        noisy = options.storage.stochastic and (
            rounds or (formats.weight.loses_digits and self.has_rate)
        )
        body = RuleBody(
            options.rule, formats, plan.update_dtype, self.writes_params, self.decoupled, noisy
        )
        arrays = plan.state.stored | ({} if plan.param is None else {PARAM: plan.param})
        results = (*plan.state.stored, PARAM if self.writes_params else UPDATE)
        return Job(
            arrays,
            plan.grad,
            body,
            plan.shape,
            plan.placement,
            results,
            noisy,
            options.lazy,
            plan.source,
        )


class Outcome(NamedTuple):
    state: Unpacked
    """With the planned leaves only."""
    updates: list[jax.Array]
    params: list[jax.Array | None]
    scalars: StepScalars
    norm: jax.Array | None


def _tick(options: Options, hyper: Scalars, clock: Clock, dtype: np.dtype) -> tuple[Scalars, Clock]:
    """The rule's scalars for the next update, and the clock after it."""
    count, wide = next_count(clock.count), {k: x.astype(dtype) for k, x in clock.tallies.items()}
    scalars, tallies = options.rule.scalars(hyper, count.astype(dtype), wide)
    return scalars, Clock(count, {k: tallies[k].astype(x.dtype) for k, x in clock.tallies.items()})


def _tick_each(
    options: Options, hyper: Scalars, clocks: Sequence[Clock | None], dtype: np.dtype
) -> tuple[Scalars, list[Clock | None]]:
    if not clocks:
        return {}, []
    scalars, stacked = _tick(options, hyper, jax.tree.map(lambda *x: jnp.stack(x), *clocks), dtype)
    columns, structure = jax.tree.flatten(stacked)
    return scalars, [
        jax.tree.unflatten(structure, x) for x in zip(*map(jnp.unstack, columns), strict=True)
    ]


def _with_rates(step: StepScalars, rates: Rates, dtype: np.dtype) -> StepScalars:
    rate, decay, lr_scale, mask = (x if x is None else jnp.asarray(x, dtype) for x in rates)
    rate = rate if rate is None or lr_scale is None else rate * lr_scale
    return step._replace(rate=rate, decay=decay, mask=None if decay is None else mask)


@functools.partial(jax.jit, static_argnums=2)
def difference(new: jax.Array, old: jax.Array, dtype: np.dtype) -> jax.Array:
    """The update of a parameter that was written already. XLA drops it if nothing reads it."""
    return (new.astype(widened(new.dtype)) - old.astype(widened(old.dtype))).astype(dtype)


@functools.partial(jax.jit, static_argnums=0)
def advance(
    mode: Mode,
    plans: list[Plan],
    clock: Clock,
    skipped: jax.Array,
    hyper: dict[str, Number],
    rates: Rates | None,
    guards: Guards,
    seed: jax.Array,
) -> Outcome:
    options, work = mode.options, [mode.job(plan) for plan in plans]
    dtype = np.result_type(np.float32, *{plan.formats.weight.working_dtype for plan in plans})
    numbers = {name: jnp.asarray(x, dtype) for name, x in hyper.items()}
    noisy, old_clocks = any(job.noisy for job in work), [plan.state.clock for plan in plans]
    if options.per_leaf_count:
        (own, clocks), ticked = _tick_each(options, numbers, old_clocks, dtype), clock
    else:
        (own, ticked), clocks = _tick(options, numbers, clock, dtype), old_clocks
    ticked = ticked._replace(count=next_count(clock.count, seeds_noise=noisy))

    kept_in = {format.dtype for plan in plans for _, format in plan.formats.slots}
    safe_norm = largest_safe_norm(kept_in | {plan.formats.weight.working_dtype for plan in plans})
    readings = [reading(job.grad, job.shape, job.runs_on) for job in work if job.grad is not None]
    step, norm = guard(guards, readings, options.request, dtype, safe_norm)
    step = (_with_rates(step, rates, dtype) if rates else step)._replace(own=own)
    step = step.times_each([plan.grad_factor for plan in plans], dtype)
    if options.maximize:
        step = step.times(jnp.asarray(-1, dtype))
    if noisy:
        step = step._replace(noise_key=noise_keys(seed, ticked.count, [x.position for x in plans]))

    results = jobs.run(work, step, options.request)
    params = [result.pop(PARAM, None) for result in results]
    updates = [
        result.pop(UPDATE) if new is None else difference(new, plan.param, plan.update_dtype)
        for plan, result, new in zip(plans, results, params, strict=True)
    ]
    if step.enabled is not None:
        taken, passed = (ticked, clocks, skipped), (clock, old_clocks, next_count(skipped))
        ticked, clocks, skipped = jax.tree.map(
            functools.partial(jnp.where, step.enabled), taken, passed
        )
    state = Unpacked(ticked, skipped, [*map(LeafState, results, clocks)])
    return Outcome(state, updates, params, step, norm)
