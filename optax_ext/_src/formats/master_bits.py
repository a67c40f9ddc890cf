"""A bfloat16 weight's master as the 16 or 8 further bits of a float32.

The weight is the nearest bfloat16, so the bits are a signed distance from it. Ties go away from
zero: ties to even would need one distance more than 16 bits can hold.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._src.formats.bits import (
    NAN,
    Noise,
    dither,
    from_bits,
    lowest_bits,
    straight_through,
    to_bits,
)


@straight_through
def _moved(weight: jax.Array, distance: jax.Array) -> jax.Array:
    moved = from_bits(to_bits(weight) + distance)
    # Stale bits that would carry an overwritten weight past zero or infinity make a NaN.
    return jnp.where(moved == moved, moved, weight)


@straight_through
def _with_bits(_: jax.Array, bits: jax.Array) -> jax.Array:
    return from_bits(bits)


@dataclasses.dataclass(frozen=True)
class MasterBits:
    dtype: np.dtype

    @property
    def _dropped(self) -> int:
        return 16 - 8 * self.dtype.itemsize

    @property
    def is_exact(self) -> bool:
        return not self._dropped

    def decode(self, weight: jax.Array, stored: jax.Array) -> jax.Array:
        return _moved(weight, stored.astype(jnp.int32) << self._dropped)

    def encode(self, exact: jax.Array, noise: Noise) -> tuple[jax.Array, jax.Array]:
        """The weight, as a float32, and what is stored beside it."""
        bits = jnp.where(exact == exact, to_bits(exact), jnp.int32(NAN))
        if self._dropped:
            bits += dither(noise, self._dropped)
        nearest = (bits + 0x8000) & -0x10000
        # Read with a sign, the lower half is the distance from the nearest.
        return _with_bits(exact, nearest), lowest_bits(bits >> self._dropped, self.dtype)
