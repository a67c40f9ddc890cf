"""The one body that every backend runs on a leaf: decode, apply the rule, encode."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optax_ext._storage import MASTER, Formats, is_half
from optax_ext.formats.bits import Noise, round_to, scramble, straight_through
from optax_ext.formats.master_bits import MasterBits
from optax_ext.rules.base import Arithmetic, Rule
from pallas_kernels.task import Arrays, Scalars, Tile


@dataclasses.dataclass(frozen=True)
class LeafStep:
    """Maps "grad", "param" and the stored arrays to new stored arrays and "param" or "update".

    A stage whose scalar is absent is left out: "grad_shrink" and "grad_factor", "l2_decay",
    "decoupled_decay", "mask" and "rate". Without a rate, the update is the rule's direction.
    """

    rule: Rule
    formats: Formats
    noisy: bool
    update_dtype: str | None
    """None to write the parameter itself. A name, because NumPy's float64 equals None."""

    def __call__(self, values: Arrays, scalars: Scalars, tile: Tile) -> Arrays:
        if jnp.issubdtype(self.formats.dtype, jnp.complexfloating):
            return self._complex(values, scalars, tile)
        return self._real(values, scalars, tile, lambda x: x * x)

    def _complex(self, values: Arrays, scalars: Scalars, tile: Tile) -> Arrays:
        """Runs on the two parts, stacked along a new first axis."""
        real = {slot.name for slot, format in self.formats.moments if format.dtype.kind != "c"}
        parts = {
            k: x[None] if k in real else jnp.stack([x.real, x.imag]) for k, x in values.items()
        }
        formats = dataclasses.replace(self.formats, dtype=self.formats.working_dtype)
        update_dtype = self.update_dtype and jnp.finfo(self.update_dtype).dtype.name
        step = dataclasses.replace(self, formats=formats, update_dtype=update_dtype)

        def square(x: jax.Array) -> jax.Array:
            return (x * x).sum(0, keepdims=True) if real else x * x

        results = step._real(parts, scalars, tile, square)
        return {k: x[0] if k in real else lax.complex(x[0], x[1]) for k, x in results.items()}

    def _real(self, values: Arrays, scalars: Scalars, tile: Tile, square: Any) -> Arrays:
        formats, working = self.formats, self.formats.working_dtype
        noise = None
        if self.noisy:
            index = values["index"] if "index" in values else tile.index()
            noise = scramble(index + scalars["noise_key"])
        scalars = {name: x.astype(working) for name, x in scalars.items() if x.dtype.kind == "f"}

        weight = exact = None
        if "param" in values:
            weight = exact = values["param"].astype(working)
        if formats.master:
            weight = round_to(values[MASTER], formats.dtype) if weight is None else weight
            exact = formats.master.decode(weight, values[MASTER])

        grad = values["grad"].astype(working)
        for factor in ("grad_shrink", "grad_factor"):
            grad = grad * scalars[factor] if factor in scalars else grad
        grad = self._decayed(grad, exact, scalars, "l2_decay")

        moments = {name: x.astype(working) for name, x in formats.decode(values, tile).items()}
        direction, moments = self.rule.direction(
            grad, moments, scalars, Arithmetic(square, tile.divide)
        )
        results = formats.encode(moments, noise, tile, scalars)

        if "rate" not in scalars:
            return results | {"update": direction.astype(self.update_dtype)}
        rate = scalars["rate"]
        change = -rate * self._decayed(direction, exact, scalars, "decoupled_decay")
        aims_at_weight = is_half(formats.dtype) and (formats.master or noise is not None)
        if exact is None or weight is None or (self.update_dtype and not aims_at_weight):
            return results | {"update": change.astype(self.update_dtype)}
        if self.update_dtype:
            return results | self._half_update(weight, exact + change, noise)
        if is_half(formats.dtype) and not formats.master and "decoupled_decay" in scalars:
            # This form is cheaper, and the digits that it loses are far below a 16-bit weight's.
            kept = 1 - rate * scalars["decoupled_decay"] * scalars.get("mask", 1)
            return results | self._write(exact * kept - rate * direction, noise)
        return results | self._write(exact + change, noise)

    def _decayed(self, x: jax.Array, weight: Any, scalars: Scalars, decay: str) -> jax.Array:
        if decay not in scalars:
            return x
        # Decay would turn an infinite weight, such as the logarithm of zero, into NaN. That must
        # not happen outside the mask, nor in a format that promises to keep infinities.
        if "mask" in scalars or isinstance(self.formats.master, MasterBits):
            weight = jnp.where(jnp.abs(weight) == jnp.inf, jnp.zeros((), x.dtype), weight)
        return x + scalars[decay] * scalars.get("mask", 1) * weight

    def _write(self, exact: jax.Array, noise: Noise) -> Arrays:
        """The new parameter, and its master if it has one."""
        master, dtype = self.formats.master, self.formats.dtype
        if not isinstance(master, MasterBits) and (master or noise is None):
            # The conversion rounds to nearest by itself.
            return {"param": exact.astype(dtype)} | ({MASTER: exact} if master else {})
        weight, stored = self._store(exact, noise)
        return {"param": weight.astype(dtype)} | stored

    def _store(self, exact: jax.Array, noise: Noise) -> tuple[jax.Array, Arrays]:
        """The new weight, still in the working dtype, and its master if it has one."""
        if self.formats.master:
            weight, master = self.formats.master.encode(exact, noise)
            return weight, {MASTER: master}
        return round_to(exact, self.formats.dtype, noise), {}

    def _half_update(self, weight: jax.Array, exact: jax.Array, noise: Noise) -> Arrays:
        """The update that `optax.apply_updates` turns into the new 16-bit weight."""

        def towards(wanted: jax.Array) -> jax.Array:
            return round_to(
                _unless(wanted - weight, wanted == weight), jnp.dtype(self.update_dtype)
            )

        wanted, master = self._store(exact, noise)
        if master:
            # A 16-bit update cannot reach every weight near zero, so aim where it would land.
            landed = round_to(weight + towards(wanted), self.formats.dtype)
            wanted, master = self._store(jnp.where(landed == wanted, exact, landed), noise)
        return master | {"update": towards(wanted).astype(self.update_dtype)}


@straight_through
def _unless(update: jax.Array, arrived: jax.Array) -> jax.Array:
    # Adding -0 changes no weight, not even -0, and inf - inf would be NaN.
    return jnp.where(arrived, jnp.float32(-0.0), update)
