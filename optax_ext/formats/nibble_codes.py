"""Both of Adam's moments in one byte: `nu` as a power of two, and `mu` as a multiple of its root.

Each `encode` returns its half of the byte as an int32, and each `decode` takes the whole byte.
"""

import dataclasses

import jax
import jax.numpy as jnp

from optax_ext.formats.base import Encoded, MaybeArray
from optax_ext.formats.bits import (
    INFINITY,
    MAGNITUDE,
    MANTISSA,
    ONE,
    Noise,
    dither,
    from_bits,
    largest_finite,
    near_root,
    to_bits,
)
from pallas_kernels.task import Tile

_TOP = 14  # The code of a block's largest value. Code 0 is zero, and code 15 is infinity.
_SCALE_BIAS = 127
_MOST_STEPS = 7
_QUARTER = MANTISSA - 2
_SHIFT = 192.0  # A sum with this has its whole part from bit 16 on, in two's complement.


def _bent(noise: Noise) -> jax.Array | int:
    """A dither that rounds up a little too often.

    Fair rounding to whole octaves leaves `nu` right on average, but makes the mean of 1/√nu, and so
    the step, 13% too large. Adding u(1 - u)/4 to a uniform u cancels that.
    """
    if noise is None:
        return dither(None, MANTISSA)
    coarse = dither(noise, 15)
    return dither(noise, MANTISSA) + ((coarse * (0x7FFF - coarse)) >> 9)


@dataclasses.dataclass(frozen=True)
class OctaveCodes:
    """The lower half. Values that lie over 13 octaves below the block's largest round up.

    The grid does not move with the block's scale, or all values would be rounded afresh each step.
    """

    dtype = jnp.dtype("int8")
    scale_dtype = jnp.dtype("int8")

    def decode(
        self, stored: jax.Array, scale: MaybeArray, tile: Tile, bound: MaybeArray
    ) -> jax.Array:
        assert scale is not None
        code = stored.astype(jnp.int32) & 15
        bits = (code + tile.spread(scale.astype(jnp.int32) + (_SCALE_BIAS - _TOP))) << MANTISSA
        bits = jnp.where(code == 0, jnp.int32(0), bits)
        return from_bits(jnp.where(code > _TOP, jnp.int32(INFINITY), bits))

    def encode(self, x: jax.Array, noise: Noise, tile: Tile, bound: MaybeArray) -> Encoded:
        bits = (jnp.minimum(to_bits(x) & MAGNITUDE, INFINITY) + _bent(noise)) & INFINITY
        top = jnp.maximum(largest_finite(bits, tile) >> MANTISSA, _TOP)
        lowest = tile.spread((top - (_TOP - 1)) << MANTISSA)
        value = jnp.where(bits == 0, bits, jnp.maximum(bits, lowest))
        code = jnp.clip((value >> MANTISSA) - tile.spread(top - _TOP), 0, _TOP + 1)
        return Encoded(code, (top - _SCALE_BIAS).astype(self.scale_dtype), from_bits(value))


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
        return (stored.astype(jnp.int32) >> 4).astype(jnp.float32) * from_bits(spacing)

    def encode(self, x: jax.Array, noise: Noise, tile: Tile, bound: MaybeArray) -> Encoded:
        ratio = x * from_bits(2 * ONE - near_root(bound))
        scale = _scale_for(from_bits(largest_finite(to_bits(ratio) & MAGNITUDE, tile)))
        steps = ratio * from_bits(tile.spread(to_bits(1 / from_bits(_spacing(scale)))))
        rounded = to_bits(steps + _SHIFT) + dither(noise, 16)
        return Encoded(((rounded << 12) >> 24) & -16, scale.astype(self.scale_dtype))
