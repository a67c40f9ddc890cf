"""What every backend runs on each element of a leaf: decode, apply the rule, encode."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_ext._update.jobs import GRAD
from optax_ext._update.scalars import StepScalars
from optax_ext.formats.bits import round_to
from optax_ext.formats.master_bits import MasterBits
from optax_ext.formats.storage import Formats
from optax_ext.formats.weight import MASTER, PARAM, UPDATE, WeightFormat
from optax_ext.rules.base import Arithmetic, Rule
from pallas_kernels.task import Arrays, Scalars, Tile


@dataclasses.dataclass(frozen=True)
class RuleBody:
    """Maps the gradient, the parameter and the stored arrays to new stored arrays, and to either
    the new parameter or an update. Without a rate, the update is the rule's direction."""

    rule: Rule
    formats: Formats
    update_dtype: np.dtype
    writes_param: bool
    decoupled: bool
    noisy: bool

    def __call__(self, operands: Arrays, scalars: Scalars, tile: Tile) -> Arrays:
        working = self.formats.weight.working_dtype
        step = StepScalars.of(
            {k: x.astype(working) if x.dtype.kind == "f" else x for k, x in scalars.items()}
        )
        if self.formats.weight.dtype.kind == "c":
            return self._complex(operands, step, tile)
        return self._real(operands, step, tile, jnp.multiply)

    def _complex(self, operands: Arrays, step: StepScalars, tile: Tile) -> Arrays:
        """Runs on the two parts, stacked along a new first axis."""
        real = {slot.name for slot, format in self.formats.slots if format.dtype.kind != "c"}
        parts = {
            k: x[None] if k in real else jnp.stack([x.real, x.imag]) for k, x in operands.items()
        }
        formats = Formats(WeightFormat(self.formats.weight.working_dtype), self.formats.slots)
        body = dataclasses.replace(
            self, formats=formats, update_dtype=jnp.finfo(self.update_dtype).dtype
        )

        def product(a: jax.Array, b: jax.Array) -> jax.Array:
            return (a * b).sum(0, keepdims=True) if real else a * b

        results = body._real(parts, step, tile, product)
        return {k: x[0] if k in real else lax.complex(x[0], x[1]) for k, x in results.items()}

    def _real(
        self, operands: Arrays, step: StepScalars, tile: Tile, product: Callable[..., jax.Array]
    ) -> Arrays:
        format, working = self.formats.weight, self.formats.weight.working_dtype
        noise = step.noise(operands, tile) if self.noisy else None
        weight = operands[PARAM].astype(working) if PARAM in operands else None
        if weight is None and format.master:  # The caller passed no parameters.
            weight = round_to(operands[MASTER], format.dtype)
        exact = None if weight is None else format.read(weight, operands.get(MASTER))

        grad = step.prepared(operands[GRAD].astype(working))
        grad = grad if self.decoupled else self._decayed(grad, exact, step)
        slots = {k: x.astype(working) for k, x in self.formats.decode(operands, tile).items()}
        direction, slots = self.rule.direction(
            grad, slots, step.own, Arithmetic(product, tile.divide)
        )
        stored = self.formats.encode(slots, noise, tile, step.own)

        change = self._decayed(direction, exact, step) if self.decoupled else direction
        if step.rate is None:
            return stored | {UPDATE: change.astype(self.update_dtype)}
        aim = None if self.writes_param else self.update_dtype
        return stored | format.moved(weight, exact, -step.rate * change, noise, aim)

    def _decayed(self, x: jax.Array, weight: jax.Array | None, step: StepScalars) -> jax.Array:
        if step.decay is None or weight is None:
            return x
        # Decay would turn an infinite weight, such as the logarithm of zero, into NaN. That must
        # not happen outside the mask, nor in a format that promises to keep infinities.
        if step.mask is not None or isinstance(self.formats.weight.master, MasterBits):
            weight = jnp.where(jnp.abs(weight) == jnp.inf, jnp.zeros((), x.dtype), weight)
        return x + (step.decay if step.mask is None else step.decay * step.mask) * weight
