"""Adds a gradient to a running sum, in place.

A sum starts at -0, which any gradient replaces and a missing one leaves. So the sum itself shows
which leaves and rows have had no gradient.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._frontend.checks import Number
from optax_ext._frontend.origin import origin_of
from optax_ext._frontend.plan import checked_gradient, placement_of, values_of
from optax_ext._frontend.trees import Leaf, Tree, is_inexact
from optax_ext._update import jobs
from optax_ext._update.jobs import GRAD, Job
from optax_ext._update.scalars import StepScalars
from pallas_kernels.dispatch import Request
from pallas_kernels.task import Arrays, Scalars, Tile

TOTAL = "total"


def _body(operands: Arrays, scalars: Scalars, tile: Tile) -> Arrays:
    step, dtype = StepScalars.of(scalars), operands[TOTAL].dtype
    # Choosing, rather than multiplying by zero, also drops the last window's NaNs.
    total = jnp.where(step.own["number"] > 1, operands[TOTAL], np.array(-0.0, dtype))
    if GRAD in operands:
        total += step.prepared(operands[GRAD].astype(dtype))
    return {TOTAL: total * step.own["share"].astype(dtype)}


def untouched(total: jax.Array, *, by_rows: bool) -> jax.Array:
    """Whether the sum, or each of its rows, has had no gradient."""
    marked = (total == 0) & jnp.signbit(total.real)
    return marked.all(tuple(range(1, total.ndim)), keepdims=True) if by_rows else marked.all()


class Addition(NamedTuple):
    jobs: dict[int, Job]
    """By the leaf's position."""
    factors: list[jax.Array | None]

    @classmethod
    def of(
        cls,
        tree: Tree,
        totals: Sequence[Leaf],
        grads: Sequence[Leaf],
        shardings: Mapping[str, object],
        request: Request,
    ) -> "Addition":
        addition = cls({}, [])
        for position, (path, total, grad) in enumerate(zip(tree.paths, totals, grads, strict=True)):
            if not is_inexact(param := tree.leaves[position]):
                continue
            if total is None or np.shape(total) != np.shape(param):
                raise ValueError(
                    f"The state has no sum that fits {path}. Call init on these parameters."
                )
            has_gradient = is_inexact(values_of(grad))
            checked = (
                checked_gradient(grad, total.shape, total.dtype, path) if has_gradient else None
            )
            origin = origin_of(checked, request, is_read_twice=False)
            placement = placement_of(param, shardings[path], path, state=total)
            job = Job(
                {TOTAL: total},
                origin.array,
                _body,
                total.shape,
                placement,
                (TOTAL,),
                source=origin.source,
            )
            addition.jobs[position] = job
            addition.factors.append(origin.factor)
        return addition


@functools.partial(jax.jit, static_argnums=1)
def add(
    addition: Addition, request: Request, number: jax.Array, closes: jax.Array, scale: Number | None
) -> tuple[dict[int, jax.Array], StepScalars]:
    """The sums with gradient `number` of the window, or if that `closes` it, the means."""
    widths = (jnp.finfo(job.arrays[TOTAL].dtype).dtype for job in addition.jobs.values())
    dtype = np.result_type(np.float32, *set(widths))
    step = StepScalars({"number": number, "share": 1 / jnp.where(closes, number, 1).astype(dtype)})
    if scale is not None:
        # An infinite scale must reach the optimizer's guard, and not as a gradient of zero.
        scale = jnp.asarray(scale, dtype)
        step = step.times(jnp.where(jnp.isfinite(scale), 1 / scale, jnp.nan))
    step = step.times_each(addition.factors, dtype)
    results = jobs.run(list(addition.jobs.values()), step, request)
    return {i: result[TOTAL] for i, result in zip(addition.jobs, results, strict=True)}, step
