"""A signed moment in 8 bits: a tiny float of its ratio to the root of the moment that bounds it.

The ratio is of the same size for every element, however much their gradients differ, so each
gets the full precision. Every factor is a power of two, so only the last step rounds.
"""

import dataclasses

import jax
import jax.numpy as jnp

from optax_ext._src.formats.base import Encoded, MaybeArray
from optax_ext._src.formats.bits import (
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

_DROPPED = MANTISSA - 5  # A sign, 2 exponent bits and 5 mantissa bits.
_HEADROOM = 2 << MANTISSA  # A block's largest ratio is scaled into [4, 8).
_TWO = ONE + (1 << MANTISSA)  # Codes count from here, as it has no bit in common with them.
_NOT_FINITE = -128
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
        normal = from_bits((jnp.abs(code) << _DROPPED) + (ONE - (1 << MANTISSA)))
        factor = from_bits(tile.spread((scale.astype(jnp.int32) << MANTISSA) + (ONE - _HEADROOM)))
        signed_unit = from_bits(near_root(bound) | (code & ~MAGNITUDE))
        x = jnp.minimum(normal * (2 * factor) - factor, normal * factor) * signed_unit
        return jnp.where(code == _NOT_FINITE, jnp.float32(jnp.nan), x)

    def encode(self, x: jax.Array, noise: Noise, tile: Tile, bound: MaybeArray) -> Encoded:
        ratio = jnp.abs(x) * from_bits(2 * ONE - near_root(bound))
        # One step is added so that rounding up cannot leave the codes.
        largest = largest_finite(to_bits(ratio), tile) + (1 << _DROPPED)
        scale = jnp.maximum((largest - ONE) >> MANTISSA, -_WIDEST_SCALE)

        size = ratio * from_bits(tile.spread((_TWO + _HEADROOM) - (scale << MANTISSA)))
        # Below 2 the codes are evenly spaced, like subnormals.
        lifted = size + from_bits(jnp.maximum(to_bits(size), _TWO))
        code = (to_bits(lifted) - _TWO + dither(noise, _DROPPED)) >> _DROPPED
        code = jnp.where(to_bits(x) < 0, -code, code)
        code = jnp.where(ratio < jnp.inf, code, jnp.int32(_NOT_FINITE))
        return Encoded(code.astype(self.dtype), scale.astype(self.scale_dtype))
