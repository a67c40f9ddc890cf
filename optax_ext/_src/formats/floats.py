"""A moment kept as an ordinary float array."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._src.formats.base import Encoded, MaybeArray
from optax_ext._src.formats.bits import Noise, round_to
from optax_ext._src.inputs.dtypes import widened
from pallas_kernels.tasks.task import Tile


@dataclasses.dataclass(frozen=True)
class Floats:
    dtype: np.dtype
    scale_dtype = None

    def decode(
        self, stored: jax.Array, scale: MaybeArray, tile: Tile, bound: MaybeArray
    ) -> jax.Array:
        return stored.astype(widened(stored.dtype))

    def encode(self, x: jax.Array, noise: Noise, tile: Tile, bound: MaybeArray) -> Encoded:
        if noise is not None and x.dtype == jnp.float32:
            x = round_to(x, self.dtype, noise)
        stored = (x if self.dtype.kind == "c" else x.real).astype(self.dtype)
        return Encoded(stored, None, self.decode(stored, None, tile, bound))
