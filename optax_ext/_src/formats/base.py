"""What every storage format provides."""

from collections.abc import Hashable
from typing import NamedTuple, Protocol

import jax
import numpy as np

from optax_ext._src.formats.bits import Noise
from pallas_kernels.tasks.task import Tile

MaybeArray = jax.Array | None


class Encoded(NamedTuple):
    stored: jax.Array
    scale: MaybeArray
    """One value for each block, if the format has scales."""
    bound: MaybeArray = None
    """For the `encode` of a slot that this one bounds. It is mostly what `decode` will return."""


class SlotFormat(Protocol):
    """How one slot is stored. `bound` is the value that the slot is measured against, if any."""

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def scale_dtype(self) -> np.dtype | None: ...

    def decode(
        self, stored: jax.Array, scale: MaybeArray, tile: Tile, bound: MaybeArray
    ) -> jax.Array: ...

    def encode(self, x: jax.Array, noise: Noise, tile: Tile, bound: MaybeArray) -> Encoded: ...


class HasSlots(Hashable, Protocol):
    """What the choice of formats needs to know of a rule."""

    @property
    def slots(self) -> tuple["Slot", ...]: ...

    @property
    def couples_complex_parts(self) -> bool: ...


class MasterFormat(Protocol):
    """How the digits that a 16-bit weight lacks are stored. Weights come and go as float32."""

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def is_exact(self) -> bool:
        """Whether every float32 is stored without rounding."""

    def decode(self, weight: jax.Array, stored: jax.Array) -> jax.Array: ...

    def encode(self, exact: jax.Array, noise: Noise) -> tuple[jax.Array, jax.Array]:
        """The weight, and what is stored beside it."""


class Slot(NamedTuple):
    """One array of state for each parameter. Formats choose a code from these facts alone."""

    name: str
    signed: bool
    """Whether it can be negative."""
    bounded_by: str | None = None
    """For a signed slot, the slot whose root gives its size, if there is one."""
    is_maximum: bool = False
    """A running maximum would keep every upward error of stochastic rounding, so it gets none."""
    added_to: str | None = None
    """For an unsigned slot, a scalar that the rule adds wherever it reads it."""
