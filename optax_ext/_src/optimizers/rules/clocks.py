"""The scalars of a rule's next step, from its hyperparameters and how far each leaf has come."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._src.engine.scalars import StepScalars
from optax_ext._src.inputs.checks import Number
from optax_ext._src.optimizers.descent import Rates
from optax_ext._src.optimizers.rules.base import Rule
from optax_ext._src.optimizers.rules.maths import DECAY, MASK, RATE
from optax_ext._src.optimizers.rules.options import Options
from optax_ext._src.optimizers.rules.state import Clock
from optax_ext._src.state.counts import next_count
from pallas_kernels.tasks.task import Scalars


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
def ticked(
    options: Options,
    dtype: np.dtype,
    step: StepScalars,
    old: tuple[Clock, list[Clock | None]],
    hyper: dict[str, Number],
    rates: Rates | None,
) -> tuple[StepScalars, tuple[Clock, list[Clock | None]]]:
    """The step with the rule's scalars, and the shared clock and each job's own after it."""
    numbers = {name: jnp.asarray(x, dtype) for name, x in hyper.items()}
    shared, clocks = old
    if options.per_leaf_count:
        scalars, clocks = _tick_each(options.rule, numbers, clocks, dtype)
    else:
        scalars, shared = _tick(options.rule, numbers, shared, dtype)
    step = step._replace(own=scalars | (descent_scalars(rates, dtype) if rates else {}))
    if options.maximize:
        step = step.times(jnp.asarray(-1, dtype))
    return step, step.unless_skipped((shared, clocks), old)
