"""An unsigned slot in 8 bits: a window, chosen for each block, on the bits of a float32.

Those bits are a piecewise linear logarithm, so the codes cover any range without underflow, and
stochastic rounding on them has no bias. A block whose values lie close together gets 7 mantissa
bits; one that spans up to 63 octaves gets 2. Smaller values round up to the bottom of the window,
so only zero becomes zero. The grid does not move with the scale, so storing a value again leaves
it as it is.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from optax_ext.formats.base import Encoded, MaybeArray
from optax_ext.formats.bits import (
    INFINITY,
    MAGNITUDE,
    Noise,
    dither,
    from_bits,
    largest_finite,
    to_bits,
)
from pallas_kernels.task import Tile

_TOP_CODE = 254  # Code 0 is zero, and code 255 is infinity or NaN.
_FINEST, _COARSEST = 16, 21  # Low bits of the float32 that a code drops.
_NEGLIGIBLE = 0.25


def _window(scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The bits that code 0 would stand for, and the number of bits that a code drops."""
    dropped = (scale & 7) + _FINEST
    return ((scale >> 3) << _COARSEST) - (_TOP_CODE << dropped), dropped


def _smallest_positive(bits: jax.Array, tile: Tile) -> jax.Array:
    # The subtraction reverses the order, and wraps for all but zero, which stays negative.
    return -(2**31) - jnp.maximum(tile.block_max(-(2**31) - bits), 1)


def _scale(bits: jax.Array, tile: Tile, floor: MaybeArray) -> jax.Array:
    """The finest window that spans each block."""
    ceiling = (largest_finite(bits, tile) >> _COARSEST) + 1
    lowest = _smallest_positive(bits, tile)
    if floor is not None:
        lowest = jnp.maximum(lowest, to_bits(floor * _NEGLIGIBLE))
    span = (ceiling << _COARSEST) - lowest
    scale = ceiling << 3
    for places in range(_FINEST, _COARSEST):
        scale = jnp.where(span > (_TOP_CODE - 1) << places, scale + 1, scale)
    return scale


@dataclasses.dataclass(frozen=True)
class LogCodes:
    """`bound`, if given, is a number that the rule adds to the slot wherever it reads it."""

    dtype = jnp.dtype("int8")
    scale_dtype = jnp.dtype("int16")

    def decode(
        self, stored: jax.Array, scale: MaybeArray, tile: Tile, bound: MaybeArray
    ) -> jax.Array:
        assert scale is not None
        code = stored.astype(jnp.int32) & 255
        origin, dropped = _window(scale.astype(jnp.int32))
        bits = tile.spread(origin) + code * tile.spread(1 << dropped)
        bits = jnp.where(code == 0, jnp.int32(0), bits)
        return from_bits(jnp.where(code <= _TOP_CODE, bits, jnp.int32(INFINITY)))

    def encode(self, x: jax.Array, noise: Noise, tile: Tile, bound: MaybeArray) -> Encoded:
        bits = jnp.minimum(to_bits(x) & MAGNITUDE, INFINITY)
        scale = _scale(bits, tile, bound)
        origin, dropped = map(tile.spread, _window(scale))
        spacing = 1 << dropped
        lowest = origin + spacing
        # Subtracting the dither and rounding up is as fair as adding it and rounding down.
        value = jnp.maximum((bits + (spacing - 1) - dither(noise, dropped)) & -spacing, lowest)
        code = jnp.minimum(lax.shift_right_logical(value - origin, dropped), _TOP_CODE + 1)
        is_zero = bits == 0
        if bound is not None:  # Zero is harmless then, so round between it and the lowest code.
            share = jnp.asarray(dither(noise, 16), jnp.float32) * 2.0**-16
            is_zero |= x <= from_bits(jnp.maximum(lowest, 0)) * share
        value = from_bits(jnp.where(is_zero, jnp.int32(0), value))
        code = jnp.where(is_zero, jnp.int32(0), code)
        signed = (code ^ 128) - 128
        return Encoded(signed.astype(self.dtype), scale.astype(self.scale_dtype), value)
