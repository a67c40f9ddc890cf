"""Which formats hold a leaf's state, and the way between stored arrays and plain floats."""

import dataclasses
import functools
import math
import operator
import warnings
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._src.formats.base import HasSlots, MaybeArray, Slot, SlotFormat
from optax_ext._src.formats.bits import Noise, stream
from optax_ext._src.formats.floats import Floats
from optax_ext._src.formats.log_codes import LogCodes
from optax_ext._src.formats.nibble_codes import OctaveCodes, StepCodes
from optax_ext._src.formats.ratio_codes import RatioCodes
from optax_ext._src.formats.weight import MASTER, WeightFormat
from optax_ext._src.inputs.dtypes import widened
from pallas_kernels.tasks.task import Arrays, Scalars, Tile, blocks_shape

CODES = ("int8", "int4")
"""The values of `state_dtype` that need scales."""
_FEWEST_FOR_CODES = 4096


def scale_name(slot: str) -> str:
    return f"{slot}_scale"


def is_scale(name: str) -> bool:
    return name.endswith("_scale")


@dataclasses.dataclass(frozen=True)
class Formats:
    """The formats of one leaf."""

    weight: WeightFormat
    slots: tuple[tuple[Slot, SlotFormat], ...]
    """A slot comes after the one that bounds it."""
    stochastic: bool = False
    shared_array: str | None = None
    """The one array that holds all slots, each in bits of its own, if there is one."""

    def needs_noise(self, *, writes_weight: bool) -> bool:
        rounds_slot = any(format.dtype.itemsize < 4 for _, format in self.slots)
        return self.stochastic and (rounds_slot or (writes_weight and self.weight.loses_digits))

    def layout(self, shape: tuple[int, ...]) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
        """The shape and dtype of each stored array."""
        layout = {MASTER: (shape, self.weight.master.dtype)} if self.weight.master else {}
        for slot, format in self.slots:
            layout[self.shared_array or slot.name] = shape, format.dtype
            if format.scale_dtype is not None:
                layout[scale_name(slot.name)] = blocks_shape(shape), format.scale_dtype
        return layout

    def decode(self, stored: Arrays, tile: Tile) -> Arrays:
        """The slots, as floats."""
        values: Arrays = {}
        for slot, format in self.slots:
            scale, bound = stored.get(scale_name(slot.name)), values.get(slot.bounded_by or "")
            values[slot.name] = format.decode(
                stored[self.shared_array or slot.name], scale, tile, bound
            )
        return values

    def encode(
        self,
        values: Arrays,
        noise: Noise,
        tile: Tile,
        scalars: Scalars,
        *,
        counter: Noise = None,
    ) -> Arrays:
        """The values, with stored arrays in place of those that are slots."""
        stored = dict(values)
        bounds: dict[str | None, MaybeArray] = {}
        for number, (slot, format) in enumerate(self.slots, 1):
            if slot.name not in values:
                continue
            own_noise = None if noise is None or slot.is_maximum else stream(noise, number)
            bound = bounds.get(slot.bounded_by, scalars.get(slot.added_to or ""))
            if isinstance(format, OctaveCodes):
                own_noise, bound = counter, values[self.slots[-1][0].name]
            encoded = format.encode(values[slot.name], own_noise, tile, bound)
            stored[slot.name] = encoded.stored
            bounds[slot.name] = encoded.bound
            if encoded.scale is not None:
                stored[scale_name(slot.name)] = encoded.scale
        if self.shared_array:
            shares = (stored.pop(slot.name) for slot, _ in self.slots)
            stored[self.shared_array] = functools.reduce(operator.or_, shares).astype(jnp.int8)
        return stored


@dataclasses.dataclass(frozen=True)
class Storage:
    """The options that decide a leaf's formats. Dtypes are given by name."""

    master_weights: str | None
    state_dtype: str | None
    stochastic: bool
    slot_dtypes: tuple[tuple[str, str | None], ...] = ()
    """The slots that have an option of their own. With None, one follows `state_dtype`."""

    @property
    def tags(self) -> dict[str, str]:
        """Orbax would cast one kind of bits to another, so the state names its kinds."""
        options = {"master_weights": self.master_weights} if self.has_master_bits else {}
        options |= {"state_dtype": "int4"} if self.state_dtype == "int4" else {}
        return {name: str(value) for name, value in options.items()}

    @property
    def has_master_bits(self) -> bool:
        return self.master_weights in ("int16", "int8")

    def narrow_dtype(self, shape: tuple[int, ...], *, has_scales: bool = False) -> str | None:
        """`state_dtype`, for a leaf of this shape. Codes would gain too little on a small one.

        One whose state `has_scales` keeps its codes, since it may be a shard of a large one.
        """
        # The size matters only to codes, and may be symbolic under jax.export.
        is_small = self.state_dtype in CODES and math.prod(shape) < _FEWEST_FOR_CODES
        return None if is_small and not has_scales else self.state_dtype

    def weight_formats(self, dtype: np.dtype, path: str) -> Formats:
        """The formats of a leaf that has no slots."""
        if dtype == jnp.float16 and self.has_master_bits:
            raise ValueError(
                f'Parameter {path} is float16, but master_weights="{self.master_weights}" extends '
                'only bfloat16. Use master_weights="float32", or make the parameter bfloat16.'
            )
        return Formats(WeightFormat.of(dtype, self.master_weights), (), self.stochastic)

    def formats(
        self,
        rule: HasSlots,
        shape: tuple[int, ...],
        dtype: np.dtype,
        path: str,
        *,
        stored: Iterable[str] = (),
    ) -> Formats:
        """The formats of a floating-point or complex leaf, whose state has the `stored` arrays."""
        for slot, name in self.slot_dtypes:
            if name and dtype.kind == "c" != jnp.dtype(name).kind:
                warnings.warn(
                    f'{slot}_dtype="{name}" would lose the imaginary part of {path}, so its {slot} '
                    f'stays {dtype}. Pass {slot}_dtype="complex64" for complex leaves.',
                    stacklevel=2,
                )
        coded = self.narrow_dtype(shape, has_scales=any(map(is_scale, stored))) in CODES
        return _formats(self, rule, self.weight_formats(dtype, path).weight, coded)


def _slot_format(rule: HasSlots, slot: Slot, name: str | None, dtype: np.dtype) -> SlotFormat:
    asked = widened(dtype) if name is None else jax.dtypes.canonicalize_dtype(name)
    if dtype.kind == "c":
        is_real = rule.couples_complex_parts and not slot.signed
        return Floats(jnp.finfo(dtype).dtype if is_real else asked if asked.kind == "c" else dtype)
    if name == "int8":
        return RatioCodes() if slot.signed else LogCodes()
    if name == "int4":
        return StepCodes() if slot.signed else OctaveCodes()
    return Floats(jnp.finfo(asked).dtype)


@functools.lru_cache(maxsize=1024)
def _formats(storage: Storage, rule: HasSlots, weight: WeightFormat, coded: bool) -> Formats:
    usual, dtype = storage.state_dtype, weight.dtype
    usual = (
        None
        if usual in CODES and (not coded or dtype == jnp.float64 or dtype.kind == "c")
        else usual
    )
    slots = sorted(rule.slots, key=lambda slot: slot.bounded_by is not None)
    names = dict(storage.slot_dtypes)
    formats = ((x, _slot_format(rule, x, names.get(x.name) or usual, dtype)) for x in slots)
    shared_array = rule.slots[0].name if usual == "int4" else None
    return Formats(weight, tuple(formats), storage.stochastic, shared_array)


BY_LEAF = "by_leaf"
"""The `state_dtype` of a storage that stands for several."""
