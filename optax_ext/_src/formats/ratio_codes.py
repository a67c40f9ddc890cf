"""A signed moment in 8 bits: a tiny float of its ratio to the root of the moment that bounds it.

The ratio is of the same size for every element, however much their gradients differ, so each
gets the full precision. Every factor is a power of two, so only the last step rounds.
"""

import dataclasses

import jax
import jax.numpy as jnp

from optax_ext._src.formats.base import Encoded, MaybeArray
from optax_ext._src.formats.bits import (
    INFINITY,
    MAGNITUDE,
    MANTISSA,
    ONE,
    Noise,
    dither,
    from_bits,
    largest_finite,
    lowest_bits,
    near_root,
    shift_down,
    to_bits,
)
from pallas_kernels.tasks.task import Tile

_DROPPED = MANTISSA - 5  # A sign, 2 exponent bits and 5 mantissa bits.
_HEADROOM = 2 << MANTISSA  # A block's largest ratio is scaled into [4, 8).
_TWO = ONE + (1 << MANTISSA)  # Codes count from here, as it has no bit in common with them.
_NOT_FINITE = 128  # With either sign, its byte is -128.
_WIDEST_SCALE = 100


@dataclasses.dataclass(frozen=True)
class RatioCodes:
    dtype = jnp.dtype("int8")
    scale_dtype = jnp.dtype("int8")

    def decode(
        self, stored: jax.Array, scale: MaybeArray, tile: Tile, bound: MaybeArray
    ) -> jax.Array:
        assert scale is not None
        code = stored.astype(jnp.int32)
        # A float from 1 to 16, times 2 ** 124, which makes the last code infinite.
        huge = from_bits((jnp.abs(code) << _DROPPED) + (INFINITY - (_NOT_FINITE << _DROPPED)))
        # The smaller of that float less 1 and its half. In this form, infinity gives NaN.
        size = (huge * (3 * 2.0**-126) - 0.5) - jnp.abs(huge * 2.0**-126 - 0.5)
        factor = from_bits(tile.spread((scale.astype(jnp.int32) << MANTISSA) + (ONE - _HEADROOM)))
        signed_unit = from_bits(near_root(bound) | (code & ~MAGNITUDE))
        return size * factor * signed_unit

    def encode(self, x: jax.Array, noise: Noise, tile: Tile, bound: MaybeArray) -> Encoded:
        ratio = jnp.abs(x) * from_bits(2 * ONE - near_root(bound))
        # The largest dither is added, so that rounding up cannot leave the codes.
        largest = largest_finite(to_bits(ratio), tile) + ((1 << _DROPPED) - 1)
        scale = jnp.maximum((largest - ONE) >> MANTISSA, -_WIDEST_SCALE)

        size = ratio * from_bits(tile.spread((_TWO + _HEADROOM) - (scale << MANTISSA)))
        # Below 2 the codes are evenly spaced, like subnormals.
        lifted = size + from_bits(jnp.maximum(to_bits(size), _TWO))
        code = shift_down(to_bits(lifted) + dither(noise, _DROPPED), _DROPPED)
        code = jnp.minimum(code, (_TWO >> _DROPPED) + _NOT_FINITE)
        code = jnp.where(to_bits(x) < 0, -code, code)
        return Encoded(lowest_bits(code, self.dtype), scale.astype(self.scale_dtype))
