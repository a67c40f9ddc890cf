"""Adds a gradient to a running sum, in place.

A sum starts at -0, which any gradient replaces and a missing one leaves. So the sum itself shows
which leaves and rows have had no gradient.
"""

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._src.engine.body import GRAD, LeafBody
from optax_ext._src.engine.guards import Verdict
from optax_ext._src.engine.job import Job
from optax_ext._src.engine.plan import Plan
from optax_ext._src.engine.scalars import StepScalars, scalar_dtype, step_key
from optax_ext._src.formats.base import Slot
from optax_ext._src.formats.floats import Floats
from optax_ext._src.formats.storage import Formats
from optax_ext._src.formats.weight import WeightFormat
from optax_ext._src.inputs.dtypes import widened
from optax_ext._src.state.search import WindowState
from optax_ext._src.wrappers.accumulate.window import Window
from pallas_kernels.tasks.task import Arrays, Tile

TOTAL = "total"
_SEED = np.uint32(0x5A17ED)  # The noise of a sum must not be that of an optimizer.


def formats(dtype: np.dtype, sum_dtype: str | None) -> Formats:
    """Those of the sum for a parameter of this dtype."""
    wide = widened(dtype)
    is_narrow = sum_dtype == "bfloat16" and wide.kind != "c"
    format = Floats(jnp.dtype("bfloat16") if is_narrow else wide)
    return Formats(WeightFormat(wide), ((Slot(TOTAL, signed=True), format),), stochastic=is_narrow)


def _maths(values: Arrays, step: StepScalars, tile: Tile) -> Arrays:
    # Choosing, rather than multiplying by zero, also drops NaNs that must not count.
    nothing = np.array(-0.0, values[TOTAL].dtype)
    total = jnp.where(step.own["number"] > 1, values[TOTAL], nothing)
    if GRAD in values and "weight" in step.own:
        total += jnp.where(step.own["weight"] > 0, values[GRAD] * step.own["weight"], nothing)
    elif GRAD in values:
        total += values[GRAD]
    return {TOTAL: total * step.own["share"].astype(total.dtype)}


def job(plan: Plan, stored: Arrays, sum_dtype: str | None) -> Job:
    own = formats(plan.dtype, sum_dtype)
    return Job(
        plan,
        stored,
        body=LeafBody(maths=_maths, formats=own, noisy=own.stochastic),
        results=(TOTAL,),
        state_bytes=stored[TOTAL].nbytes,
        note="this is the sum of its gradients, and XLA runs the optimizer inside accumulate",
    )


def untouched(total: jax.Array, *, by_rows: bool) -> jax.Array:
    """Whether the sum, or each of its rows, has had no gradient."""
    marked = (total == 0) & jnp.signbit(total.real)
    return marked.all(tuple(range(1, total.ndim)), keepdims=True) if by_rows else marked.all()


def scalars(jobs: list[Job], window: Window, state: WindowState, verdict: Verdict) -> StepScalars:
    dtype = scalar_dtype(job.plan.dtype for job in jobs)
    share = 1 / jnp.where(window.closes, window.divisor, 1).astype(dtype)
    own = {"number": window.number, "share": share}
    if window.batch_weight is not None:
        own["weight"] = window.batch_weight
    window_key = step_key(_SEED, state.windows + state.skipped_windows)
    noise_key = step_key(window_key, window.number)
    step = verdict.step._replace(own=own, noise_key=noise_key, enabled=None)
    if verdict.overflowed is not None:
        step = step.only_if(~verdict.overflowed)
    if step.grad_factor is None:
        return step
    # An infinite scale must reach the optimizer's guard, and not as a gradient of zero.
    return step._replace(grad_factor=jnp.where(step.grad_factor == 0, jnp.nan, step.grad_factor))
