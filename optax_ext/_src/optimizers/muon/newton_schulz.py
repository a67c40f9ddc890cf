"""Drives the singular values of one matrix towards 1, with matrix products alone."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from optax_ext._src.inputs import checks
from optax_ext._src.inputs.dtypes import widened

Polynomial = tuple[float, float, float]
"""The `a`, `b` and `c` of a step that turns a singular value `s` into `a·s + b·s³ + c·s⁵`."""

USUAL: Polynomial = (3.4445, -4.775, 2.0315)
# From Amsel, Persson, Musco and Gower, "The Polar Express" (arXiv 2505.16932). The last repeats.
_POLAR_EXPRESS = (
    (8.287212018, -23.595886519, 17.300387313),
    (4.107059112, -2.947849917, 0.544843108),
    (3.948690853, -2.908902116, 0.551819139),
    (3.318419657, -2.488488024, 0.510048940),
    (2.300652020, -1.668903985, 0.418807312),
    (1.891301408, -1.267995827, 0.376804089),
    (1.875001481, -1.250001645, 0.375000165),
    (1.875, -1.25, 0.375),
)
_MARGIN = 1.01
"""Each of those steps but the last divides by this first, as it diverges just above its range."""


def polynomials(coefficients: ArrayLike | str, steps: int) -> tuple[Polynomial, ...]:
    """One for each step, from the arguments `ns_coeffs` and `ns_steps`."""
    if not isinstance(steps, int | np.integer) or isinstance(steps, bool) or steps < 1:
        raise ValueError(f"ns_steps is {steps!r}. Pass a Python integer of at least 1.")
    if isinstance(coefficients, str):
        checks.one_of("ns_coeffs", coefficients, ("polar_express",))
        table = np.array(_POLAR_EXPRESS)
        table[:-1] /= _MARGIN ** np.array([1, 3, 5])
        coefficients = table[np.minimum(np.arange(steps), len(table) - 1)]
    remedy = 'Pass three finite numbers, three for each step, or "polar_express".'
    try:
        table = np.asarray(coefficients, float)
    except (TypeError, ValueError):
        raise TypeError(f"ns_coeffs is {coefficients!r}. {remedy}") from None
    if table.shape not in ((3,), (steps, 3)):
        raise ValueError(f"ns_coeffs has shape {table.shape}, and ns_steps is {steps}. {remedy}")
    if not np.isfinite(table).all():
        raise ValueError(f"ns_coeffs is {coefficients!r}. {remedy}")
    return tuple(map(tuple, np.broadcast_to(table, (steps, 3)).tolist()))


def _runs(steps: Sequence[Polynomial], x: jax.Array) -> list[Sequence[Polynomial]]:
    """The steps, in runs that each form the Gram matrix once.

    Longer runs save work only on an oblong matrix, and in bfloat16 they lose accuracy. Rounding
    leaves negative eigenvalues in the Gram matrix, which each step of a run enlarges.
    """
    if 2 * max(x.shape) <= 3 * min(x.shape) or x.dtype == jnp.bfloat16:
        return [[step] for step in steps]
    return [steps[:2], *(steps[start : start + 3] for start in range(2, len(steps), 3))]


def _run(x: jax.Array, steps: Sequence[Polynomial]) -> jax.Array:
    """Takes the steps on the Gram matrix, and applies their product to `x` at the end.

    Multiples of the identity are kept apart, since 16 bits would lose the rest beside them. So a
    step is `factor·I + term`, and their product is `diagonal·I + rest`.
    """
    is_wide = x.shape[0] <= x.shape[1]

    def product(left: jax.Array, right: jax.Array) -> jax.Array:
        precision = "highest" if x.dtype.itemsize > 2 else "default"
        operands = left.astype(x.dtype), right.astype(x.dtype)
        return jnp.matmul(*operands, precision=precision, preferred_element_type=widened(x.dtype))

    gram = product(x, x.T) if is_wide else product(x.T, x)
    diagonal = jnp.ones((), gram.dtype)
    rest = None
    for a, b, c in steps:
        mean = jnp.mean(jnp.diagonal(gram))
        centred = gram - mean * jnp.eye(len(gram), dtype=gram.dtype)
        factor = a + b * mean + c * mean**2
        term = (b + 2 * c * mean) * centred + c * product(centred, centred)
        rest = term if rest is None else factor * rest + product(term, rest) + diagonal * term
        diagonal *= factor
        half = factor * gram + mean * term + product(term, centred)
        gram = factor * half + product(half, term)  # Nothing reads the last one, so JAX drops it.
    assert rest is not None
    change = product(rest, x) if is_wide else product(x, rest.T)
    return (diagonal * x.astype(change.dtype) + change).astype(x.dtype)


def orthogonalised(x: jax.Array, steps: Sequence[Polynomial]) -> jax.Array:
    """For a matrix whose Frobenius norm is at most 1. The products are in its dtype."""
    return functools.reduce(_run, _runs(steps, x), x)
