"""A signed moment in 8 bits: a tiny float of its ratio to the root of the moment that bounds it.

The ratio is of the same size for every element, however much their gradients differ, so each
gets the full precision. Every factor is a power of two, so only the last step rounds.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from optax_ext.formats.bits import (
    INFINITY,
    MAGNITUDE,
    MANTISSA,
    NAN,
    ONE,
    Noise,
    dither,
    from_bits,
    to_bits,
)
from pallas_kernels.task import Tile

_DROPPED = MANTISSA - 5  # A sign, 2 exponent bits and 5 mantissa bits.
_HEADROOM = 2 << MANTISSA  # A block's largest ratio is scaled into [4, 8).
_NOT_FINITE = -128
_WIDEST_SCALE = 100


def _unit(bound: jax.Array) -> jax.Array:
    """The bits of a power of two close to the bound's square root."""
    return ((to_bits(bound) >> 1) + (ONE >> 1)) & INFINITY


@dataclasses.dataclass(frozen=True)
class RatioCodes:
    dtype = jnp.dtype("int8")
    scale_dtype = jnp.dtype("int8")

    def decode(self, stored: jax.Array, scale: Any, tile: Tile, bound: Any) -> jax.Array:
        code = stored.astype(jnp.int32)
        lifted = from_bits((jnp.maximum(code, -code) << _DROPPED) + ONE)
        factor = from_bits((tile.spread(scale.astype(jnp.int32)) << MANTISSA) + (ONE - _HEADROOM))
        size = jnp.minimum(lifted - 1, lifted * 0.5) * factor * from_bits(_unit(bound))
        bits = to_bits(jnp.where(code < 0, -size, size))
        return from_bits(jnp.where(code == _NOT_FINITE, jnp.int32(NAN), bits))

    def encode(
        self, x: jax.Array, noise: Noise, tile: Tile, bound: Any
    ) -> tuple[jax.Array, jax.Array]:
        ratio = jnp.abs(x) * from_bits(2 * ONE - _unit(bound))
        bits = to_bits(ratio) & MAGNITUDE
        finite = bits < INFINITY
        # One step is added so that rounding up cannot leave the codes.
        largest = tile.block_max(jnp.where(finite, bits, jnp.int32(0))) + (1 << _DROPPED)
        scale = jnp.maximum((largest - ONE) >> MANTISSA, -_WIDEST_SCALE)

        size = ratio * from_bits((ONE + _HEADROOM) - (tile.spread(scale) << MANTISSA))
        # Below 1 the codes are evenly spaced, like subnormals.
        lifted = jnp.maximum(size + 1, size * 2)
        code = (to_bits(lifted) - ONE + dither(noise, _DROPPED)) >> _DROPPED
        code = jnp.where(finite, jnp.where(x < 0, -code, code), jnp.int32(_NOT_FINITE))
        return code.astype(self.dtype), scale.astype(self.scale_dtype)
