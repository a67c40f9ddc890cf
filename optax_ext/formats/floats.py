"""A moment kept as an ordinary float array."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from optax_ext.formats.base import Encoded
from optax_ext.formats.bits import Noise, round_to
from pallas_kernels.task import Tile


def widened(dtype: Any) -> Any:
    """The dtype that arithmetic on this one is done in."""
    return jnp.dtype("float32") if dtype.itemsize < 4 else dtype


@dataclasses.dataclass(frozen=True)
class Floats:
    dtype: Any
    scale_dtype = None

    def decode(self, stored: jax.Array, scale: Any, tile: Tile, bound: Any) -> jax.Array:
        return stored.astype(widened(stored.dtype))

    def encode(self, x: jax.Array, noise: Noise, tile: Tile, bound: Any) -> Encoded:
        if noise is not None and x.dtype == jnp.float32:
            x = round_to(x, self.dtype, noise)
        # A complex moment arrives as its real parts.
        stored = x.astype(jnp.finfo(self.dtype).dtype)
        return Encoded(stored, None, self.decode(stored, None, tile, bound))
