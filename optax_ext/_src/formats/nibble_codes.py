"""Both of Adam's moments in one byte: `nu` as a power of two, and `mu` as a multiple of its root.

Each `encode` returns its half of the byte as an int32, and each `decode` takes the whole byte.
"""

import dataclasses

import jax
import jax.numpy as jnp

from optax_ext._src.formats.base import Encoded, MaybeArray
from optax_ext._src.formats.bits import (
    INFINITY,
    MANTISSA,
    ONE,
    Noise,
    dither,
    from_bits,
    from_window,
    largest_finite,
    near_root,
    smallest_positive,
    to_bits,
    without_nan,
)
from pallas_kernels.tasks.task import Tile, wrap_int32

_TOP = 14  # The code of a block's largest value. Code 0 is zero, and code 15 is infinity.
_SCALE_BIAS = 127
_LOWEST_NARROW_SCALE = _TOP - _SCALE_BIAS  # The scales below it stand for wide windows.
_HIGHEST_WIDE_TOP = 251
_NARROW_TURN, _WIDE_TURN = wrap_int32(0x9E3779B9), 0x6A09E667  # The golden ratio, and √2.
_DOWN_SLOPE, _NARROW_UP_SLOPE = 45, 27
"""In 32nds, how much rarer a jump is than under fair rounding of the bits. The first lets the
logarithm of `nu` decay at its true rate, and the second then gives a steady step its true length.
"""
_MOST_STEPS = 7
_QUARTER = MANTISSA - 2
_SHIFT = 192.0  # A sum with this has its whole part from bit 16 on, in two's complement.
_NIBBLE_FLOAT = 19  # A float of this exponent has its whole part from bit 4 on.
_SHRINK = 40  # Octaves, which bring any ratio that a scale can reach below 2.
_OVER_ROOT_OF_ZERO = ONE + ((64 - _SHRINK) << MANTISSA)


def _even_dither(counter: jax.Array, places: jax.Array, tile: Tile) -> jax.Array:
    """What to add to the bits of `nu` so that dropping the lowest `places` rounds them.

    In one step `nu` moves by a small share of a code. Under random noise the number of its jumps
    would vary so much that steps grow too long. Over the steps, the counter spreads this dither
    evenly, so each stretch has its due number of jumps. Each width has its own turn, or a change of
    width would always meet the same part of the range.
    """

    def by_width(narrow: int, wide: int) -> jax.Array:
        return tile.spread(jnp.where(places > MANTISSA, jnp.int32(wide), jnp.int32(narrow)))

    uniform = (counter * by_width(_NARROW_TURN, _WIDE_TURN)) >> (32 - MANTISSA + 5)
    up, down = by_width(_NARROW_UP_SLOPE, 4 * _DOWN_SLOPE), by_width(_DOWN_SLOPE, 4 * _DOWN_SLOPE)
    return jnp.where(uniform < 0, uniform * up + tile.spread(1 << places), uniform * down)


def _window(scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The bits that code 0 would stand for, and the number of bits that a code drops."""
    is_wide = scale < _LOWEST_NARROW_SCALE
    top = jnp.where(is_wide, (scale + 128) * 16 + 27, scale + _SCALE_BIAS)
    places = jnp.where(is_wide, jnp.int32(MANTISSA + 2), jnp.int32(MANTISSA))
    return (top << MANTISSA) - (_TOP << places), places


@dataclasses.dataclass(frozen=True)
class OctaveCodes:
    """The lower half. Each block takes one octave for a code, or four if that cannot span it.

    The grids do not move with the block's scale, or all values would be rounded afresh each step.
    `noise` is a counter that moves evenly over the steps. `bound` is `mu`: where that is zero the
    weight rests, so its `nu` need not be spanned.
    """

    dtype = jnp.dtype("int8")
    scale_dtype = jnp.dtype("int8")

    def decode(
        self, stored: jax.Array, scale: MaybeArray, tile: Tile, bound: MaybeArray
    ) -> jax.Array:
        assert scale is not None
        code = stored.astype(jnp.int32) & 15
        origin, places = _window(scale.astype(jnp.int32))
        step = tile.spread(1 << places)
        return from_bits(from_window(code, width=4, origin=tile.spread(origin), step=step))

    def _scale(self, bits: jax.Array, tile: Tile, mu: jax.Array) -> jax.Array:
        top = jnp.clip(((largest_finite(bits, tile) - 1) >> MANTISSA) + 1, _TOP, 254)
        smallest = smallest_positive(jnp.where(mu == 0, jnp.int32(0), bits), tile)
        is_wide = (smallest >> MANTISSA <= top - _TOP) & (top <= _HIGHEST_WIDE_TOP)
        return jnp.where(is_wide, jnp.maximum((top + 4) >> 4, 3) - 129, top - _SCALE_BIAS)

    def encode(self, x: jax.Array, noise: Noise, tile: Tile, bound: MaybeArray) -> Encoded:
        assert bound is not None
        bits = without_nan(x)
        scale = self._scale(bits, tile, bound)
        origin, places = _window(scale)
        half = 1 << (places - 1)
        nudge = tile.spread(half) if noise is None else _even_dither(noise, places, tile)
        steps = jnp.maximum((bits - tile.spread(origin) + nudge) >> tile.spread(places), 1)
        # Zero stays zero. Its mu is then too small for its bound to matter.
        code = jnp.minimum(jnp.minimum(steps, bits), _TOP + 1)
        # A root halves the exponent. Infinity lies on both grids, so it needs no case of its own.
        over_root = tile.spread(_OVER_ROOT_OF_ZERO - (origin >> 1)) + steps * tile.spread(-half)
        return Encoded(code, scale.astype(self.scale_dtype), from_bits(over_root & INFINITY))


def _spacing(scale: jax.Array) -> jax.Array:
    """The bits of nearly 2 ** (scale / 4).

    Each is over 7/6 of the one before, so values that were rounded to nearest keep their scale.
    """
    quarters = scale & 3
    return ONE + ((scale - quarters) << _QUARTER) + ((quarters * (quarters + 12)) << (MANTISSA - 6))


def _scale_for(largest: jax.Array) -> jax.Array:
    """The finest scale whose codes reach this far."""
    wanted = to_bits(largest * (1 / _MOST_STEPS)) - ONE
    near = jnp.clip((wanted + dither(None, _QUARTER)) >> _QUARTER, -128, 126)
    return jnp.where(from_bits(_spacing(near)) * _MOST_STEPS < largest, near + 1, near)


@dataclasses.dataclass(frozen=True)
class StepCodes:
    """The upper half, from -7 to 7. Where the value is not finite, its bound shows that."""

    dtype = jnp.dtype("int8")
    scale_dtype = jnp.dtype("int8")

    def decode(
        self, stored: jax.Array, scale: MaybeArray, tile: Tile, bound: MaybeArray
    ) -> jax.Array:
        assert scale is not None
        spacing = near_root(bound) + tile.spread(_spacing(scale.astype(jnp.int32)) - ONE)
        byte = stored.astype(jnp.int32) & 0xFF
        # The byte becomes the end of a float. Flipping the code's sign bit adds 8 to it.
        raised = (byte ^ (ONE + (_NIBBLE_FLOAT << MANTISSA) + 0x80)) - (byte & 15)
        return (from_bits(raised) - (2.0**_NIBBLE_FLOAT + 8)) * from_bits(spacing)

    def encode(self, x: jax.Array, noise: Noise, tile: Tile, bound: MaybeArray) -> Encoded:
        """`bound` comes from `OctaveCodes.encode`, and is `2 ** -_SHRINK / near_root(nu)`."""
        assert bound is not None
        ratio = x * bound
        # The shift drops the sign. It makes 2 and more negative, so infinity and NaN lose.
        largest = from_bits(jnp.maximum(tile.block_max(to_bits(ratio) << 1), 0) >> 1)
        scale = _scale_for(largest * 2.0**_SHRINK)
        steps = ratio * from_bits(tile.spread(to_bits(2.0**_SHRINK / from_bits(_spacing(scale)))))
        rounded = to_bits(steps + _SHIFT) + dither(noise, 16)
        return Encoded(((rounded << 12) >> 24) & -16, scale.astype(self.scale_dtype))
