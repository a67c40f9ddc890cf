"""How a parameter is read and written, with its master if it has one."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._src.formats.base import MasterFormat, MaybeArray
from optax_ext._src.formats.bits import Noise, round_to, straight_through
from optax_ext._src.formats.master_bits import MasterBits
from optax_ext._src.formats.master_copy import MasterCopy
from optax_ext._src.inputs.dtypes import is_half, widened
from pallas_kernels.tasks.task import Arrays

PARAM, MASTER, UPDATE = "param", "master", "update"
STEP = "step"
"""The update of a 16-bit weight, in float32."""


@dataclasses.dataclass(frozen=True)
class WeightFormat:
    dtype: np.dtype
    master: MasterFormat | None = None

    @classmethod
    def of(cls, dtype: np.dtype, master_dtype: np.dtype | str | None) -> "WeightFormat":
        if master_dtype is None or not is_half(dtype):
            return cls(dtype)
        is_copy = master_dtype == "float32"
        return cls(dtype, MasterCopy(dtype) if is_copy else MasterBits(jnp.dtype(master_dtype)))

    @property
    def working_dtype(self) -> np.dtype:
        return widened(jnp.finfo(self.dtype).dtype)

    @property
    def loses_digits(self) -> bool:
        return is_half(self.dtype) and not (self.master and self.master.is_exact)

    @property
    def keeps_infinities(self) -> bool:
        return isinstance(self.master, MasterBits)

    def read(self, param: jax.Array, stored: MaybeArray) -> jax.Array:
        """The exact weight, in the working dtype or its complex counterpart."""
        weight = param.astype(widened(param.dtype))
        return self.master.decode(weight, stored) if self.master and stored is not None else weight

    def as_stored(self, param: jax.Array, stored: MaybeArray) -> jax.Array:
        """`read`, for a parameter that was just computed, and whose rounding XLA could drop."""
        weight = round_to(param.astype(widened(param.dtype)), self.dtype)
        return self.read(weight, stored)

    def _rounded(self, exact: jax.Array, noise: Noise) -> tuple[jax.Array, Arrays]:
        """The new weight, still in the working dtype, and its master if it has one."""
        if self.master:
            weight, stored = self.master.encode(exact, noise)
            return weight, {MASTER: stored}
        return round_to(exact, self.dtype, noise), {}

    def write(self, exact: jax.Array, noise: Noise) -> Arrays:
        weight, stored = self._rounded(exact, noise)
        if isinstance(self.master, MasterCopy) or (noise is None and not self.master):
            weight = exact  # The conversion rounds to nearest by itself.
        return {PARAM: weight.astype(self.dtype)} | stored

    def master_beside(self, param: jax.Array, exact: jax.Array) -> jax.Array:
        """The stored master that is closest to `exact`, among those that round to `param`."""
        assert self.master is not None
        weight, exact = param.astype(jnp.float32), exact.astype(jnp.float32)
        # Formats break ties differently, so a master from another one may have to give way.
        for share in (1 - 2.0**-14, 1 - 2.0**-7, 0):
            fallback = weight + (exact - weight) * share if share else weight
            exact = jnp.where(self.master.encode(exact, None)[0] == weight, exact, fallback)
        return self.master.encode(exact, None)[1]

    def update(
        self,
        weight: jax.Array,
        exact: jax.Array,
        change: jax.Array,
        noise: Noise,
        update_dtype: np.dtype,
    ) -> Arrays:
        """The update that leads to the new weight, and the master that goes with it."""
        has_target = is_half(self.dtype) and (self.master or noise is not None)
        if not has_target:
            return {UPDATE: change.astype(update_dtype)}
        return self._aim(weight, exact + change, noise, update_dtype)

    def _aim(self, weight: jax.Array, exact: jax.Array, noise: Noise, dtype: np.dtype) -> Arrays:
        """The update that `optax.apply_updates` turns from the 16-bit `weight` into the new one."""

        def towards(wanted: jax.Array) -> jax.Array:
            return round_to(_unless(wanted - weight, wanted == weight), dtype)

        wanted, stored = self._rounded(exact, noise)
        if stored:
            # A 16-bit update may be too coarse to reach the weight, so aim where it would land.
            landed = round_to(weight + towards(wanted), self.dtype)
            wanted, stored = self._rounded(jnp.where(landed == wanted, exact, landed), noise)
        return stored | {UPDATE: towards(wanted).astype(dtype)}


read_exact = jax.jit(WeightFormat.read, static_argnums=0)
"""`WeightFormat.read` for whole leaves, of which equal ones share one trace."""


@straight_through
def _unless(update: jax.Array, arrived: jax.Array) -> jax.Array:
    # Adding -0 changes no weight, not even -0, and inf - inf would be NaN.
    return jnp.where(arrived, jnp.float32(-0.0), update)
