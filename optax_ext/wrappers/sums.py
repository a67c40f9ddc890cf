"""Adds a gradient to a running sum, in place.

A sum starts at -0, which any gradient replaces and a missing one leaves. So the sum itself shows
which leaves and rows have had no gradient.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._driver.body import GRAD, Body
from optax_ext._driver.jobs import Job, run
from optax_ext._driver.plan import Plan
from optax_ext._driver.scalars import StepScalars, scalar_dtype
from optax_ext._frontend.checks import Number
from optax_ext.formats.floats import Floats, widened
from optax_ext.formats.storage import Formats
from optax_ext.formats.weight import WeightFormat
from optax_ext.rules.base import Slot
from pallas_kernels.dispatch import Request
from pallas_kernels.task import Arrays, Tile

TOTAL = "total"


def formats(dtype: np.dtype) -> Formats:
    """Those of the sum for a parameter of this dtype."""
    return Formats(
        WeightFormat(widened(dtype)), ((Slot(TOTAL, signed=True), Floats(widened(dtype))),)
    )


def _maths(values: Arrays, step: StepScalars, tile: Tile) -> Arrays:
    # Choosing, rather than multiplying by zero, also drops the last window's NaNs.
    total = jnp.where(step.own["number"] > 1, values[TOTAL], np.array(-0.0, values[TOTAL].dtype))
    if GRAD in values:
        total += values[GRAD]
    return {TOTAL: total * step.own["share"].astype(total.dtype)}


def job(plan: Plan, stored: Arrays) -> Job:
    body = Body(_maths, formats(plan.dtype), update_dtype=None, noisy=False)
    return Job(plan, stored, body, results=(TOTAL,))


def untouched(total: jax.Array, *, by_rows: bool) -> jax.Array:
    """Whether the sum, or each of its rows, has had no gradient."""
    marked = (total == 0) & jnp.signbit(total.real)
    return marked.all(tuple(range(1, total.ndim)), keepdims=True) if by_rows else marked.all()


@functools.partial(jax.jit, static_argnums=1)
def add(
    jobs: list[Job], request: Request, number: jax.Array, closes: jax.Array, scale: Number | None
) -> tuple[dict[int, jax.Array], StepScalars]:
    """The sums with gradient `number` of the window, or if that `closes` it, the means."""
    dtype = scalar_dtype(job.plan.dtype for job in jobs)
    step = StepScalars({"number": number, "share": 1 / jnp.where(closes, number, 1).astype(dtype)})
    if scale is not None:
        # An infinite scale must reach the optimizer's guard, and not as a gradient of zero.
        scale = jnp.asarray(scale, dtype)
        step = step.times(jnp.where(jnp.isfinite(scale), 1 / scale, jnp.nan))
    results = zip(jobs, run(jobs, step, request), strict=True)
    return {job.plan.position: result[TOTAL] for job, result in results}, step
