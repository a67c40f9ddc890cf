"""Which formats hold a leaf's state, and the way between stored arrays and plain floats."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_ext.formats.bits import Noise, stream
from optax_ext.formats.floats import Floats, widened
from optax_ext.formats.log_codes import LogCodes
from optax_ext.formats.master_bits import MasterBits
from optax_ext.formats.master_copy import MasterCopy
from optax_ext.formats.ratio_codes import RatioCodes
from optax_ext.rules.base import Rule, Slot
from pallas_kernels.task import Arrays, Scalars, Tile, blocks_shape

MASTER = "master"
_FEWEST_FOR_CODES = 4096


def scale_name(slot: str) -> str:
    return f"{slot}_scale"


def is_scale(name: str) -> bool:
    return name.endswith("_scale")


def is_half(dtype: Any) -> bool:
    return dtype in (jnp.bfloat16, jnp.float16)


class Storage(NamedTuple):
    """The options that decide a leaf's formats. Each is a dtype's name or None."""

    state_dtype: str | None
    mu_dtype: str | None
    master_weights: str | None


@dataclasses.dataclass(frozen=True)
class Formats:
    """The formats of one leaf."""

    dtype: Any
    moments: tuple[tuple[Slot, Floats | LogCodes | RatioCodes], ...]
    """A slot comes after the one that bounds it."""
    master: MasterCopy | MasterBits | None

    @property
    def working_dtype(self) -> Any:
        return widened(jnp.finfo(self.dtype).dtype)

    @property
    def has_blocks(self) -> bool:
        return any(format.scale_dtype is not None for _, format in self.moments)

    @property
    def has_narrow_moments(self) -> bool:
        return any(format.dtype.itemsize < 4 for _, format in self.moments)

    def layout(self, shape: tuple[int, ...]) -> dict[str, tuple[tuple[int, ...], Any]]:
        """The shape and dtype of each stored array."""
        layout = {MASTER: (shape, self.master.dtype)} if self.master else {}
        for slot, format in self.moments:
            layout[slot.name] = shape, format.dtype
            if format.scale_dtype is not None:
                layout[scale_name(slot.name)] = blocks_shape(shape), format.scale_dtype
        return layout

    def decode(self, stored: Arrays, tile: Tile) -> Arrays:
        """The moments, as floats."""
        moments: Arrays = {}
        for slot, format in self.moments:
            scale, bound = stored.get(scale_name(slot.name)), moments.get(slot.bounded_by or "")
            moments[slot.name] = format.decode(stored[slot.name], scale, tile, bound)
        return moments

    def encode(self, moments: Arrays, noise: Noise, tile: Tile, scalars: Scalars) -> Arrays:
        stored: Arrays = {}
        as_stored: Arrays = {}
        for number, (slot, format) in enumerate(self.moments, 1):
            own_noise = None if noise is None or slot.is_maximum else stream(noise, number)
            bound = as_stored.get(slot.bounded_by or "", scalars.get(slot.added_to or ""))
            encoded = format.encode(moments[slot.name], own_noise, tile, bound)
            stored[slot.name], as_stored[slot.name] = encoded.stored, encoded.value
            if encoded.scale is not None:
                stored[scale_name(slot.name)] = encoded.scale
        return stored


def _moment_format(rule: Rule, storage: Storage, slot: Slot, size: int, dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        is_real = rule.couples_complex_parts and not slot.bounded_by
        return Floats(jnp.finfo(dtype).dtype if is_real else dtype)
    name = storage.mu_dtype if slot.name == "mu" and storage.mu_dtype else storage.state_dtype
    if name == "int8" and size >= _FEWEST_FOR_CODES and dtype != jnp.float64:
        return RatioCodes() if slot.bounded_by else LogCodes()
    if name in (None, "int8"):
        return Floats(widened(dtype))
    return Floats(jax.dtypes.canonicalize_dtype(name))


@functools.lru_cache(maxsize=4096)
def _formats(rule: Rule, storage: Storage, size: int, dtype: Any) -> Formats:
    slots = sorted(rule.slots, key=lambda slot: slot.bounded_by is not None)
    moments = tuple((slot, _moment_format(rule, storage, slot, size, dtype)) for slot in slots)
    if not is_half(dtype) or storage.master_weights is None:
        return Formats(dtype, moments, None)
    if storage.master_weights == "float32":
        return Formats(dtype, moments, MasterCopy(dtype))
    return Formats(dtype, moments, MasterBits(jnp.dtype(storage.master_weights)))


def formats_for(
    rule: Rule, storage: Storage, shape: tuple[int, ...], dtype: Any, path: str
) -> Formats:
    """The formats of a floating-point or complex leaf."""
    if dtype.itemsize < 2:
        raise TypeError(f"Parameter {path} is {dtype}, too narrow to train. Keep it in bfloat16.")
    if dtype == jnp.float16 and storage.master_weights in ("int16", "int8"):
        raise ValueError(
            f'Parameter {path} is float16, but master_weights="{storage.master_weights}" extends '
            'only bfloat16. Use master_weights="float32", or make the parameter bfloat16.'
        )
    # The size matters only to codes, and may be symbolic under jax.export.
    return _formats(rule, storage, math.prod(shape) if storage.state_dtype == "int8" else 0, dtype)
