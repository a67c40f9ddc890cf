"""A rule's direction, with the decay and the rate around it."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from optax_ext._src.engine.body import GRAD
from optax_ext._src.engine.scalars import StepScalars
from optax_ext._src.formats.weight import PARAM, UPDATE
from optax_ext._src.optimizers.rules.base import Arithmetic, Rule
from pallas_kernels.tasks.task import Arrays, Scalars, Tile

RATE, DECAY, MASK, LR_SCALE = "rate", "decay", "mask", "lr_scale"
"""Scalars beside the rule's own. A stage whose scalar is missing is left out."""


@dataclasses.dataclass(frozen=True)
class RuleMaths:
    rule: Rule
    decoupled: bool
    keeps_infinities: bool

    def __call__(self, values: Arrays, step: StepScalars, tile: Tile) -> Arrays:
        if values[GRAD].dtype.kind != "c":
            return self._real(values, step.own, tile, jnp.multiply)
        # A complex leaf runs as its two parts, stacked along a new first axis.
        real = {name for name, x in values.items() if x.dtype.kind != "c"}
        parts = {
            k: x[None] if k in real else jnp.stack([x.real, x.imag]) for k, x in values.items()
        }

        def product(a: jax.Array, b: jax.Array) -> jax.Array:
            return (a * b).sum(0, keepdims=True) if self.rule.couples_complex_parts else a * b

        scalars = {name: x[None] if x.ndim else x for name, x in step.own.items()}
        results = self._real(parts, scalars, tile, product)
        return {k: x[0] if k in real else lax.complex(x[0], x[1]) for k, x in results.items()}

    def _real(
        self, values: Arrays, scalars: Scalars, tile: Tile, product: Callable[..., jax.Array]
    ) -> Arrays:
        grad = values[GRAD]
        if DECAY in scalars and not self.decoupled:
            grad += decay_of(values[PARAM], scalars, keeps_infinities=self.keeps_infinities)
        slots = {slot.name: values[slot.name].astype(grad.dtype) for slot in self.rule.slots}
        ops = Arithmetic(product=product, divide=tile.divide, root=tile.root)
        change, slots = self.rule.direction(grad, slots, scalars, ops)
        if DECAY in scalars and self.decoupled:
            change += decay_of(values[PARAM], scalars, keeps_infinities=self.keeps_infinities)
        return slots | {UPDATE: step_along(change, scalars) if RATE in scalars else change}


def step_along(direction: jax.Array, scalars: Scalars) -> jax.Array:
    rate = scalars[RATE] * scalars[LR_SCALE] if LR_SCALE in scalars else scalars[RATE]
    return -rate * direction


def decay_of(weight: jax.Array, scalars: Scalars, *, keeps_infinities: bool) -> jax.Array:
    # Decay would turn an infinite weight, such as the logarithm of zero, into NaN. That must
    # not happen outside the mask, nor in a format that promises to keep infinities.
    if MASK in scalars or keeps_infinities:
        weight = jnp.where(jnp.abs(weight) == jnp.inf, jnp.zeros((), weight.dtype), weight)
    strength = scalars[DECAY] * scalars[MASK] if MASK in scalars else scalars[DECAY]
    return strength * weight
