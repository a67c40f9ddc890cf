"""Unscaling, clipping and skipping, from one read of the gradients."""

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._src.engine.body import GRAD
from optax_ext._src.engine.job import Job
from optax_ext._src.engine.plan import Plan
from optax_ext._src.engine.scalars import StepScalars, scalar_dtype
from optax_ext._src.engine.sources import total_of
from optax_ext._src.formats.storage import Formats
from optax_ext._src.formats.weight import WeightFormat
from optax_ext._src.inputs.checks import Number
from optax_ext._src.inputs.dtypes import widened
from optax_ext._src.inputs.extra import Guards
from optax_ext._src.state.counts import next_count
from pallas_kernels.running.dispatch import Request
from pallas_kernels.tasks.derivatives import root
from pallas_kernels.tasks.task import Arrays, Scalars, Tile

SHARES = "shares"
_SHRINK = 2.0**-90
"""After this factor, the squares of 2**50 finite float32 values still have a finite sum."""


class Squares(NamedTuple):
    """Sums of squared gradients. The shrunk one is finite exactly if all gradients are."""

    plain: jax.Array
    shrunk: jax.Array

    def are_finite(self) -> jax.Array:
        return jnp.isfinite(self.shrunk)

    def norm(self) -> tuple[jax.Array, jax.Array]:
        """The norm times a factor that keeps it finite, and that factor."""
        overflowed = ~jnp.isfinite(self.plain)
        shrink = jnp.where(overflowed, _SHRINK, 1).astype(self.plain.dtype)
        return root(jnp.where(overflowed, self.shrunk, self.plain)), shrink

    def unscaled_norm(self, scale: Number | None) -> jax.Array:
        norm, shrink = self.norm()
        return norm / jnp.asarray(1 if scale is None else scale, norm.dtype) / shrink


def _squares(operands: Arrays, scalars: Scalars, tile: Tile) -> Arrays:
    grad = jnp.abs(operands[GRAD]) if operands[GRAD].dtype.kind == "c" else operands[GRAD]
    grad = grad.astype(widened(grad.dtype))
    # Without the negligible term, XLA may square the two factors apart, and get inf times 0.
    shrunk = grad * _SHRINK + 2.0**-120
    return Squares(grad * grad, shrunk * shrunk)._asdict()


def _sums(plans: Sequence[Plan], request: Request, *, carried: Arrays) -> Arrays:
    readings = [
        Job(plan, {}, _squares, Squares._fields, lazy=True)
        for plan in plans
        if plan.grad is not None
    ]
    if not readings:
        return Squares(*jnp.zeros(2, "float32"))._asdict() | carried
    return total_of(readings, request, carried=carried)


def sum_of_squares(plans: Sequence[Plan], request: Request) -> Squares:
    return Squares(**_sums(plans, request, carried={}))


def _largest_safe_norm(formats: Collection[Formats]) -> float:
    """Gradients within this norm cannot overflow the moments."""
    dtypes = {each.weight.working_dtype for each in formats}
    dtypes |= {format.dtype for each in formats for _, format in each.slots}
    limits = [float(jnp.finfo(x).max) for x in dtypes if jnp.issubdtype(x, jnp.inexact)]
    # Only a first moment is ever kept in float16. Any other may be a mean of squares.
    return min((x if x < 2**16 else x**0.5 / 1.01 for x in limits), default=np.inf)


class Verdict(NamedTuple):
    step: StepScalars
    """The factors on the gradients, and whether the step takes place."""
    norm: jax.Array | None = None
    """The unscaled one, if it was needed."""
    overflowed: jax.Array | None = None
    """Under `drops_overflow`, whether any gradient is not finite."""
    passes: jax.Array | None = None
    """Whether the step would take place but for an overflow."""
    shares: jax.Array | None = None
    """Those of `clip_in_one_pass` after this step, if the norm may have been forecast."""

    @property
    def is_skipped(self) -> jax.Array:
        """By a flag or a limit."""
        return jnp.asarray(self.passes is not None and ~self.passes)

    def counted(self, skipped: jax.Array) -> jax.Array:
        """The count of skips after this step. A loss scale counts its overflows itself."""
        more = next_count(skipped)
        if self.overflowed is not None:
            more = jnp.where(self.overflowed, skipped, more)
        return self.step.unless_skipped(skipped, more)


def guard(
    guards: Guards,
    plans: Sequence[Plan],
    formats: Collection[Formats],
    request: Request,
    *,
    outer: Verdict | None = None,
) -> Verdict:
    """`outer` is the verdict of a wrapper's guards, which the gradients have passed first."""
    formats = {*formats, *(Formats(WeightFormat(x), ()) for x in {x.dtype for x in plans})}
    carried = {} if guards.shares is None or guards.may_skip_by_norm else {SHARES: guards.shares}
    sums = _sums(plans, request, carried=carried) if guards.needs_norm else {}
    shares = sums.pop(SHARES, None)
    verdict = _decide(
        guards,
        squares=Squares(**sums) if sums else None,
        outer=outer or Verdict(StepScalars({})),
        dtype=scalar_dtype(each.weight.dtype for each in formats),
        safe_norm=_largest_safe_norm(formats),
    )
    return verdict._replace(shares=shares)


@functools.partial(jax.jit, static_argnames=("dtype", "safe_norm"))
def _decide(
    guards: Guards, *, squares: Squares | None, outer: Verdict, dtype: np.dtype, safe_norm: float
) -> Verdict:
    step, overflowed = outer.step._replace(enabled=outer.passes), outer.overflowed
    scale = jnp.asarray(1 if guards.grad_scale is None else guards.grad_scale, dtype)
    if step.grad_factor is not None:
        scale /= step.grad_factor.astype(dtype)
    if guards.grad_scale is not None:
        step = step._replace(grad_factor=1 / scale)
    for flag in guards.skips:
        step = step.only_if(~jnp.asarray(flag, bool))
    if squares is None:
        allowed = step if overflowed is None else step.only_if(~overflowed)
        return Verdict(allowed, overflowed=overflowed, passes=step.enabled)

    norm, shrink = (x.astype(dtype) for x in squares.norm())
    further = shrink if step.grad_shrink is None else shrink / step.grad_shrink.astype(dtype)
    factor = 1 / (further * scale)
    unscaled = norm / scale / further
    if guards.skip_above is not None:
        step = step.only_if(unscaled <= jnp.asarray(guards.skip_above, unscaled.dtype))
    if guards.clip_norm is not None:
        # Two factors together unscale and clip. One alone could underflow.
        limit = jnp.asarray(guards.clip_norm, dtype)
        within = norm <= limit * further * scale
        factor = jnp.where(within, factor, limit / jnp.where(within, 1, norm))
        step = step._replace(grad_shrink=shrink, grad_factor=factor)
    if guards.skip_nonfinite:
        is_safe = norm * jnp.abs(factor) < safe_norm
        step = step.only_if(jnp.isfinite(scale) & jnp.isfinite(1 / scale) & is_safe)
    if guards.drops_overflow:
        overflowed = ~squares.are_finite()
        overflowed = overflowed if guards.is_empty is None else overflowed & ~guards.is_empty
    allowed = step if overflowed is None else step.only_if(~overflowed)
    return Verdict(allowed, unscaled, overflowed, passes=step.enabled)
