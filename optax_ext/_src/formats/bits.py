"""Rounding and noise, done on the bits so that every backend gives the same answer.

A float conversion would not do: XLA may drop a round trip through a narrower type.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.tasks.derivatives import with_slope
from pallas_kernels.tasks.task import Tile, wrap_int32

MANTISSA = 23
MAGNITUDE = 0x7FFFFFFF
INFINITY = 0x7F800000
NAN = 0x7FC00000
ONE = 127 << MANTISSA
_GOLDEN = 0x9E3779B1  # A prime near 2 ** 32 over the golden ratio.

Noise = jax.Array | None
"""32 random bits for each element, or None to round to nearest."""


def to_bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def from_bits(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def shift_down(x: jax.Array, places: jax.Array | int) -> jax.Array:
    """Unlike `>>`, it takes the sign for an ordinary bit."""
    return lax.shift_right_logical(x, jnp.asarray(places, jnp.int32))


def lowest_bits(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """As many as the dtype holds. Compilers drop the shifts, which keep the conversion in range."""
    others = 32 - 8 * dtype.itemsize
    return ((x << others) >> others).astype(dtype)


def scramble(x: jax.Array) -> jax.Array:
    """A one-to-one hash that makes keys of counters, with MurmurHash3's finalising constants."""
    for places, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ shift_down(x, places)) * wrap_int32(multiplier)
    return x ^ shift_down(x, 16)


def noise_at(keyed_index: jax.Array) -> jax.Array:
    """Noise from the sum of an element's index and a random key. Use its upper bits.

    This parabola is one-to-one, so each element's noise is uniform. Two elements' noise differs by
    a multiple of the key, so they are independent, and their rounding errors average out.
    """
    return (stream(keyed_index, 1) * 2 + wrap_int32(_GOLDEN)) * keyed_index


def stream(noise: jax.Array, number: int) -> jax.Array:
    """One of several streams from one hash: an odd multiplier stirs all its bits into the top."""
    return noise * wrap_int32(pow(_GOLDEN, number, 2**32))


def dither(noise: Noise, places: jax.Array | int) -> jax.Array | int:
    """What to add to an integer so that dropping its lowest `places` bits rounds it."""
    return 1 << (places - 1) if noise is None else shift_down(noise, 32 - places)


def from_window(code: jax.Array, *, width: int, origin: jax.Array, step: jax.Array) -> jax.Array:
    """The bits `origin + code * step`. But 0 is zero, and `width` bits of ones are infinity."""
    # This float runs from zero to infinity with the codes, and only those two equal their double.
    end = from_bits(code << (31 - width)) * 2.0 ** (2 ** (8 - width) - 1)
    return jnp.where(end == end + end, to_bits(end), origin + code * step)


def without_nan(x: jax.Array) -> jax.Array:
    """The bits of a float, with infinity in place of a NaN and of all that has a sign."""
    bits = to_bits(x)
    # Compilers make one unsigned minimum of this.
    return jnp.where((bits >= 0) & (bits < INFINITY), bits, jnp.int32(INFINITY))


def largest_finite(bits: jax.Array, tile: Tile) -> jax.Array:
    """The bits of each block's largest finite value, from those of non-negative floats."""
    # One more in the exponent carries infinities and NaNs into the sign, where they lose.
    octave = 1 << MANTISSA
    return jnp.maximum(tile.block_max(bits + octave), octave) - octave


def smallest_positive(bits: jax.Array, tile: Tile) -> jax.Array:
    """The same for the smallest value above zero."""
    # The subtraction reverses the order, and wraps for all but zero, which stays negative.
    return -(2**31) - jnp.maximum(tile.block_max(-(2**31) - bits), 1)


def near_root(bound: jax.Array | None) -> jax.Array:
    """The bits of a power of two close to the bound's square root, or of 1."""
    if bound is None:
        return jnp.int32(ONE)
    return ((to_bits(bound) >> 1) + (ONE >> 1)) & INFINITY


straight_through = with_slope(lambda _: 1)
"""Differentiates a rounding as the identity, as JAX does a conversion."""


@straight_through
def _round_bfloat16(x: jax.Array, noise: Noise) -> jax.Array:
    bits = to_bits(x)
    nudge = 0x7FFF + ((bits >> 16) & 1) if noise is None else dither(noise, 16)
    # A NaN's payload could carry into the sign.
    return from_bits(jnp.where(x == x, bits + nudge, jnp.int32(NAN)) & -0x10000)


@straight_through
def _round_float16(x: jax.Array, noise: Noise) -> jax.Array:
    # Subnormals share the spacing of the lowest binade.
    spacing = jnp.maximum(to_bits(x) & INFINITY, ONE - (14 << MANTISSA)) - (10 << MANTISSA)
    steps = x * from_bits(2 * ONE - spacing)
    whole = jnp.rint(steps)
    rest = steps - whole
    if noise is not None:
        whole += jnp.rint(rest + ((noise >> 16).astype(jnp.float32) + 0.5) * 2.0**-16)
    return jnp.where(jnp.abs(rest) > 0, whole * from_bits(spacing), x)


def round_to(x: jax.Array, dtype: np.dtype, noise: Noise = None) -> jax.Array:
    """A neighbour of float32 `x` that `dtype` holds exactly, still as a float32."""
    if dtype == jnp.bfloat16:
        return _round_bfloat16(x, noise)
    return _round_float16(x, noise) if dtype == jnp.float16 else x
