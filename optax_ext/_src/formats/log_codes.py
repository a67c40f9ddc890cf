"""A slot in 8 bits: a window, chosen for each block, on the bits of a float32.

Those bits are a piecewise linear logarithm, so the codes cover any range without underflow, and
stochastic rounding on them has no bias. A block whose values lie close together gets 7 mantissa
bits; one that spans up to 63 octaves gets 2. Smaller values round up to the bottom of the window,
so only zero becomes zero. The grid does not move with the scale, so storing a value again leaves
it as it is.

The signed form spends one bit on the sign, and so has one mantissa bit fewer. It needs no knowledge
of what the slot means. A block with a negative value is no second moment, so its smallest values
round to zero or to the bottom of the window, without bias.
"""

import dataclasses

import jax
import jax.numpy as jnp

from optax_ext._src.formats.base import Encoded, MaybeArray
from optax_ext._src.formats.bits import (
    MAGNITUDE,
    MANTISSA,
    Noise,
    dither,
    from_bits,
    from_window,
    largest_finite,
    lowest_bits,
    shift_down,
    smallest_positive,
    to_bits,
    without_nan,
)
from pallas_kernels.tasks.task import Tile

_NEGLIGIBLE = 0.25
_SIXTEEN_OCTAVES = 20  # The bits that a signed code drops in a window of that width.
_SLACK = 1 << MANTISSA


@dataclasses.dataclass(frozen=True)
class LogCodes:
    """`bound`, if given, is a number that the rule adds to the slot wherever it reads it."""

    signed: bool = False
    dtype = jnp.dtype("int8")
    scale_dtype = jnp.dtype("int16")

    @property
    def _top_code(self) -> int:
        """Code 0 is zero, and the code above this one is infinity, which NaN becomes too."""
        return 126 if self.signed else 254

    @property
    def _dropped_bits(self) -> range:
        """How many low bits of the float32 a code may drop."""
        return range(17, 23) if self.signed else range(16, 22)

    def _window(self, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The bits that code 0 would stand for, and the number of bits that a code drops."""
        dropped = (scale & 7) + self._dropped_bits[0]
        return ((scale >> 3) << self._dropped_bits[-1]) - (self._top_code << dropped), dropped

    def _scale(
        self, bits: jax.Array, tile: Tile, floor: MaybeArray, slack: MaybeArray
    ) -> jax.Array:
        """The finest window that spans each block."""
        *finer, coarsest = self._dropped_bits
        ceiling = (largest_finite(bits, tile) >> coarsest) + 1
        lowest = smallest_positive(bits, tile)
        if floor is not None:
            lowest = jnp.maximum(lowest, to_bits(floor * _NEGLIGIBLE))
        span = (ceiling << coarsest) - lowest
        scale = ceiling << 3
        for places in finer:
            if slack is not None and places == _SIXTEEN_OCTAVES:
                span -= slack
            scale = jnp.where(span > (self._top_code - 1) << places, scale + 1, scale)
        return scale

    def decode(
        self, stored: jax.Array, scale: MaybeArray, tile: Tile, bound: MaybeArray
    ) -> jax.Array:
        assert scale is not None
        code = stored.astype(jnp.int32) & (self._top_code + 1)
        origin, dropped = self._window(scale.astype(jnp.int32))
        width, step = self._top_code.bit_length(), tile.spread(1 << dropped)
        bits = from_window(code, width=width, origin=tile.spread(origin), step=step)
        return from_bits(bits | (stored.astype(jnp.int32) & ~MAGNITUDE) if self.signed else bits)

    def encode(self, x: jax.Array, noise: Noise, tile: Tile, bound: MaybeArray) -> Encoded:
        bits = without_nan(jnp.abs(x) if self.signed else x)
        is_mixed = slack = None
        if self.signed:
            is_mixed = tile.block_max(shift_down(to_bits(x), 31))
            # Over many steps, a second moment gains more from a finer grid than one value loses.
            slack = None if noise is None else (1 - is_mixed) * _SLACK
        scale = self._scale(bits, tile, bound, slack)
        origin, dropped = map(tile.spread, self._window(scale))
        spacing = 1 << dropped
        lowest = origin + spacing
        # Subtracting the dither and rounding up is as fair as adding it and rounding down.
        value = jnp.maximum((bits + (spacing - 1) - dither(noise, dropped)) & -spacing, lowest)
        is_zero = bits == 0
        if bound is not None or is_mixed is not None:
            # Zero is harmless then, so round between it and the lowest code.
            gap = lowest if is_mixed is None else lowest * tile.spread(is_mixed)
            share = jnp.asarray(dither(noise, 16), jnp.float32) * 2.0**-16
            is_zero |= from_bits(bits) <= from_bits(jnp.maximum(gap, 0)) * share
        value = jnp.where(is_zero, jnp.int32(0), value)
        code = jnp.minimum(shift_down(value - origin, dropped), self._top_code + 1)
        code = jnp.minimum(code, value)  # The bits of any value but zero exceed all codes.
        scale = scale.astype(self.scale_dtype)
        if self.signed:
            return Encoded((code | ((to_bits(x) >> 24) & -128)).astype(self.dtype), scale)
        return Encoded(lowest_bits(code, self.dtype), scale, from_bits(value))
