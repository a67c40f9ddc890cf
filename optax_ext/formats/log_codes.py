"""A non-negative moment in 8 bits: a window, chosen for each block, on the bits of a float32.

Those bits are a piecewise linear logarithm, so the codes cover any range without underflow, and
stochastic rounding on them has no bias. A block whose values lie close together gets 7 mantissa
bits; one that spans up to 63 octaves gets 2. Smaller values round up to the bottom of the window,
so only zero becomes zero. The grid does not move with the scale, so storing a value again leaves
it as it is.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from optax_ext.formats.bits import INFINITY, MAGNITUDE, Noise, dither, from_bits, to_bits
from pallas_kernels.task import Tile

_TOP_CODE = 254  # Code 0 is zero, and code 255 is infinity or NaN.
_FINEST, _COARSEST = 16, 21  # Low bits of the float32 that a code drops.
_NEGLIGIBLE = 0.25


def _window(scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The bits of the top code's value, and the number of bits dropped."""
    return (scale >> 3) << _COARSEST, (scale & 7) + _FINEST


@dataclasses.dataclass(frozen=True)
class LogCodes:
    dtype = jnp.dtype("int8")
    scale_dtype = jnp.dtype("int16")

    def decode(self, stored: jax.Array, scale: Any, tile: Tile, bound: Any) -> jax.Array:
        code = stored.astype(jnp.int32) & 255
        top, dropped = _window(tile.spread(scale.astype(jnp.int32)))
        bits = jnp.where(
            code > _TOP_CODE, jnp.int32(INFINITY), top - ((_TOP_CODE - code) << dropped)
        )
        return from_bits(jnp.where(code == 0, jnp.int32(0), bits))

    def encode(
        self, x: jax.Array, noise: Noise, tile: Tile, bound: Any
    ) -> tuple[jax.Array, jax.Array]:
        bits = to_bits(x) & MAGNITUDE
        finite = bits < INFINITY
        zero = jnp.int32(0)
        ceiling = (tile.block_max(jnp.where(finite, bits, zero)) >> _COARSEST) + 1
        lowest = MAGNITUDE - tile.block_max(jnp.where(bits > 0, MAGNITUDE - bits, zero))
        if (
            bound is not None
        ):  # The slot is only ever added to this, so far smaller values need no codes.
            lowest = jnp.maximum(lowest, to_bits(bound * _NEGLIGIBLE))
        span = (ceiling << _COARSEST) - lowest
        scale = ceiling << 3
        for places in range(_FINEST, _COARSEST):
            scale = jnp.where(span > (_TOP_CODE - 1) << places, scale + 1, scale)

        top, dropped = _window(tile.spread(scale))
        code = jnp.maximum(_TOP_CODE - ((top - bits + dither(noise, dropped)) >> dropped), 1)
        if bound is not None:  # Zero is harmless then, so round between it and the lowest code.
            bottom = from_bits(jnp.maximum(top - ((_TOP_CODE - 1) << dropped), 0))
            share = jnp.asarray(dither(noise, 16), jnp.float32) * 2.0**-16
            code = jnp.where(x <= bottom * share, zero, code)
        code = jnp.where(finite, jnp.where(bits > 0, code, zero), jnp.int32(_TOP_CODE + 1))
        return ((code ^ 128) - 128).astype(self.dtype), scale.astype(self.scale_dtype)
