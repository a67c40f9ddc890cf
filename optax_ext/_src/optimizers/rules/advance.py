"""One step of a rule, compiled as a whole: scalars first, then one pass over each leaf."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._src.engine import work
from optax_ext._src.engine.guards import Verdict, guard
from optax_ext._src.engine.job import Job
from optax_ext._src.engine.scalars import scalar_dtype, step_key, step_phase
from optax_ext._src.inputs.checks import Number
from optax_ext._src.inputs.extra import Guards
from optax_ext._src.optimizers.descent import Rates
from optax_ext._src.optimizers.rules.base import Rule
from optax_ext._src.optimizers.rules.maths import DECAY, MASK, RATE
from optax_ext._src.optimizers.rules.options import Options
from optax_ext._src.optimizers.rules.state import Clock
from optax_ext._src.state.counts import next_count
from pallas_kernels.running.dispatch import Request
from pallas_kernels.tasks.task import Arrays, Scalars


class Counters(NamedTuple):
    shared: Clock
    leaves: list[Clock | None]
    """Each job's own, under `per_leaf_count`."""
    skipped: jax.Array


def _tick(rule: Rule, hyper: Scalars, clock: Clock, dtype: np.dtype) -> tuple[Scalars, Clock]:
    """The rule's scalars for the next update, and the clock after it."""
    count = next_count(clock.count)
    tallies = {name: x.astype(dtype) for name, x in clock.tallies.items()}
    scalars, tallies = rule.scalars(hyper, count.astype(dtype), tallies)
    return scalars, Clock(count, {k: tallies[k].astype(x.dtype) for k, x in clock.tallies.items()})


def _tick_each(
    rule: Rule, hyper: Scalars, clocks: list[Clock | None], dtype: np.dtype
) -> tuple[Scalars, list[Clock | None]]:
    if not clocks:
        return {}, []
    scalars, stacked = _tick(rule, hyper, jax.tree.map(lambda *x: jnp.stack(x), *clocks), dtype)
    columns, structure = jax.tree.flatten(stacked)
    rows = zip(*map(jnp.unstack, columns), strict=True)
    return scalars, [jax.tree.unflatten(structure, row) for row in rows]


def descent_scalars(rates: Rates, dtype: np.dtype) -> Scalars:
    scalars = {RATE: jnp.asarray(rates.rate, dtype)}
    if rates.lr_scale is not None:
        scalars[RATE] *= jnp.asarray(rates.lr_scale, dtype)
    if rates.decay is not None:
        scalars[DECAY] = jnp.asarray(rates.decay, dtype)
        if rates.mask is not None:
            scalars[MASK] = jnp.asarray(rates.mask, dtype)
    return scalars


@functools.partial(jax.jit, static_argnums=(0, 1))
def advance(
    options: Options,
    request: Request,
    jobs: list[Job],
    old: Counters,
    hyper: dict[str, Number],
    rates: Rates | None,
    guards: Guards,
    seed: np.uint32 | jax.Array,
) -> tuple[list[Arrays], Counters, Verdict]:
    """Each job's results, the new counters, and what the guards have found."""
    formats = [job.body.formats for job in jobs]  # type: ignore[attr-defined]
    dtype = scalar_dtype(each.weight.dtype for each in formats)
    numbers = {name: jnp.asarray(x, dtype) for name, x in hyper.items()}
    shared, clocks = old.shared, old.leaves
    if options.per_leaf_count:
        scalars, clocks = _tick_each(options.rule, numbers, clocks, dtype)
    else:
        scalars, shared = _tick(options.rule, numbers, shared, dtype)
    count = next_count(old.shared.count, seeds_noise=any(job.noisy for job in jobs))

    verdict = guard(guards, [job.plan for job in jobs], formats, request)
    scalars = scalars | (descent_scalars(rates, dtype) if rates else {})
    step = verdict.step._replace(own=scalars, noise_key=step_key(seed, count))
    if any(each.shared_array for each in formats):
        step = step._replace(noise_phase=step_phase(seed, count))
    if options.maximize:
        step = step.times(jnp.asarray(-1, dtype))

    counters = step.unless_skipped(Counters(shared._replace(count=count), clocks, old.skipped), old)
    counters = counters._replace(skipped=verdict.counted(old.skipped))
    return work.run(jobs, step, request), counters, verdict
