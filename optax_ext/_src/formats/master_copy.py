"""A 16-bit weight's master as a whole float32."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._src.formats.bits import Noise, round_to


@dataclasses.dataclass(frozen=True)
class MasterCopy:
    weight_dtype: np.dtype
    dtype = jnp.dtype("float32")
    is_exact = True

    def decode(self, weight: jax.Array, stored: jax.Array) -> jax.Array:
        """A weight that is not its master's rounding was overwritten, and wins."""
        return jnp.where(round_to(stored, self.weight_dtype) == weight, stored, weight)

    def encode(self, exact: jax.Array, noise: Noise) -> tuple[jax.Array, jax.Array]:
        """The weight, as a float32, and what is stored beside it."""
        return round_to(exact, self.weight_dtype), exact
