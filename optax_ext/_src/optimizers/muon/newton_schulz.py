"""Drives the singular values of one matrix towards 1, with matrix products alone."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import ArrayLike

from optax_ext._src.inputs import checks
from optax_ext._src.inputs.dtypes import widened
from pallas_kernels.backends.gpu import config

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
_SHORTEST_IN_STRIPS_ON_CPU = 640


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


def _strips(side: int, platform: str) -> int:
    """In how many a symmetric product is fastest. Small strips leave a chip idle."""
    if platform == "cpu":
        return 2 if side >= _SHORTEST_IN_STRIPS_ON_CPU else 1
    sizes = config.current()
    is_worth_it = platform in ("cuda", "gpu") and side >= sizes.shortest_side_in_strips
    return min(sizes.strips, side) if is_worth_it else 1


def _product(left: jax.Array, right: jax.Array, *, axes: tuple[int, int]) -> jax.Array:
    """It contracts one axis of each."""
    return lax.dot(
        left,
        right,
        dimension_numbers=((axes[:1], axes[1:]), ((), ())),
        precision="highest" if left.dtype.itemsize > 2 else "default",
        preferred_element_type=widened(left.dtype),
    )


@functools.partial(jax.jit, static_argnames=("axes", "strips"))
def _symmetric(
    left: jax.Array, right: jax.Array, *, axes: tuple[int, int], strips: int
) -> jax.Array:
    """A product whose result is known to be symmetric.

    Each strip of its columns is computed down to the diagonal, and mirrored below it.
    """
    if strips == 1:
        return _product(left, right, axes=axes)
    rows, columns = (1 - axis for axis in axes)
    start = left.shape[rows] * (strips - 1) // strips
    earlier, last = jnp.split(right, [start], columns)
    strip = _product(left, last, axes=axes)
    corner = _symmetric(jnp.split(left, [start], rows)[0], earlier, axes=axes, strips=strips - 1)
    return jnp.hstack([jnp.vstack([corner, strip[:start].T]), strip])


def _run(x: jax.Array, steps: Sequence[Polynomial], *, strips: int) -> jax.Array:
    """Takes the steps on the Gram matrix, and applies their product to `x` at the end.

    Multiples of the identity are kept apart, since 16 bits would lose the rest beside them. So a
    step is `factor·I + term`, and their product is `diagonal·I + rest`. All of these are
    polynomials of the Gram matrix, so their products are symmetric.
    """
    long_axis = int(x.shape[0] <= x.shape[1])

    def product(left: jax.Array, right: jax.Array) -> jax.Array:
        return _symmetric(left.astype(x.dtype), right.astype(x.dtype), axes=(1, 0), strips=strips)

    def by_rows(left: jax.Array, right: jax.Array) -> jax.Array:
        """In 16 bits the factors do not quite commute, and this triangle halves the final error."""
        return product(right.T, left.T).T if x.dtype.itemsize == 2 else product(left, right)

    gram = _symmetric(x, x, axes=(long_axis, long_axis), strips=strips)
    identity = jnp.eye(len(gram), dtype=gram.dtype)
    diagonal = jnp.ones((), gram.dtype)
    rest = None
    for number, (a, b, c) in enumerate(steps, start=1):
        mean = jnp.mean(jnp.diagonal(gram))
        centred = gram - mean * identity
        factor = a + b * mean + c * mean**2
        term = (b + 2 * c * mean) * centred + c * product(centred, centred)
        rest = term if rest is None else factor * rest + by_rows(term, rest) + diagonal * term
        diagonal *= factor
        if number < len(steps):
            half = factor * gram + mean * term + product(term, centred)
            gram = factor * half + product(half, term)
    assert rest is not None
    rest = rest.astype(x.dtype)
    change = _product(rest, x, axes=(1, 0)) if long_axis else _product(x, rest, axes=(1, 1))
    return (diagonal * x.astype(change.dtype) + change).astype(x.dtype)


def orthogonalised(x: jax.Array, steps: Sequence[Polynomial], *, platform: str) -> jax.Array:
    """For a matrix whose Frobenius norm is at most 1. The products are in its dtype."""
    run = functools.partial(_run, strips=_strips(min(x.shape), platform))
    if 2 * max(x.shape) <= 3 * min(x.shape) or x.dtype == jnp.bfloat16:
        # Longer runs save work only on an oblong matrix, and in bfloat16 they lose accuracy.
        a, b, c = np.array(steps, widened(x.dtype)).T
        return lax.scan(lambda x, step: (run(x, [step]), None), x, (a, b, c))[0]
    # Rounding leaves negative eigenvalues in the Gram matrix, which each step of a run enlarges.
    runs = [steps[:2], *(steps[start : start + 3] for start in range(2, len(steps), 3))]
    return functools.reduce(run, runs, x)
