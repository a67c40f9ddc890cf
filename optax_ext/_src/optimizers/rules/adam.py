"""Adam, with its AMSGrad and Nesterov variants, in the conventions of four frameworks."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from optax_ext._src.formats.base import Slot
from optax_ext._src.optimizers.rules.base import Arithmetic, Rule, average, average_square
from optax_ext.states import AdamState
from pallas_kernels.tasks.task import Arrays, Scalars

_LARGEST_B1_IN_4_BITS = 0.951  # With a longer memory, the rounding errors in mu outgrow mu itself.


@dataclasses.dataclass(frozen=True)
class Adam(Rule):
    amsgrad: bool
    nesterov: bool
    convention: str

    state_type = AdamState
    decay_rates = ("b1", "b2")
    terms = ("eps", "eps_root")
    optional_slots: ClassVar[Mapping[str, str]] = {"nu_max": "amsgrad"}
    optional_terms = ("eps_root",)
    corrects_bias = True

    @property
    def slots(self) -> tuple[Slot, ...]:
        maximum = (Slot("nu_max", signed=False, is_maximum=True),) if self.amsgrad else ()
        return (Slot("mu", signed=True, bounded_by="nu"), Slot("nu", signed=False), *maximum)

    @property
    def _corrects_before_maximum(self) -> bool:
        return self.amsgrad and self.convention == "optax"

    @property
    def tags(self) -> Mapping[str, str]:
        return {"convention": "optax"} if self._corrects_before_maximum else {}

    def against_int4(self, hyper: Mapping[str, Any]) -> str | None:
        b1 = hyper["b1"]
        if not isinstance(b1, jax.core.Tracer) and float(b1) > _LARGEST_B1_IN_4_BITS:
            return "a b1 above 0.95"
        return "amsgrad=True" if self.amsgrad else None

    @property
    def couples_complex_parts(self) -> bool:
        return self.convention == "optax"

    @property
    def tally_names(self) -> tuple[str, ...]:
        """Logarithms of the running products of each β. Paddle's run one factor ahead."""
        has_products = self.convention in ("paddle", "mindspore")
        return tuple(f"{self.convention}_{rate}" for rate in self.decay_rates if has_products)

    def tallies(self, hyper: Scalars, count: int) -> Scalars:
        factors = count + (self.convention == "paddle")
        return {
            name: jnp.where(count > 0, factors * _log(hyper, rate), 0)
            for name, rate in zip(self.tally_names, self.decay_rates, strict=False)
        }

    def scalars(
        self, hyper: Scalars, number: jax.Array, tallies: Scalars
    ) -> tuple[Scalars, Scalars]:
        log_power, new_tallies = {}, {}
        for rate in self.decay_rates:
            log, key = _log(hyper, rate), f"{self.convention}_{rate}"
            if self.convention == "paddle":
                log_power[rate] = jnp.where(number == 1, log, tallies[key])
                new_tallies[key] = log_power[rate] + log
            elif self.convention == "mindspore":
                log_power[rate] = new_tallies[key] = tallies[key] + log
            else:
                log_power[rate] = number * log

        # expm1 keeps the digits of 1 - β^t that a subtraction would cancel.
        kept_mu, kept_nu = (-jnp.expm1(log_power[rate]) for rate in self.decay_rates)
        scalars, size = dict(hyper), jnp.ones_like(kept_nu)
        if self._corrects_before_maximum:
            scalars["unbias_nu"] = 1 / kept_nu
        else:  # Shrinking all other terms cannot overflow, as enlarging nu could.
            size = jnp.sqrt(kept_nu)
        if "eps_root" in hyper:
            scalars["eps_root"] = hyper["eps_root"] * size * size
        if self.convention != "mindspore":
            scalars["eps"] = hyper["eps"] * size
        scalars["mu_weight"] = size / kept_mu
        if self.nesterov:
            scalars["grad_weight"] = hyper["one_minus_b1"] * scalars["mu_weight"]
            if self.convention != "mindspore":
                scalars["mu_weight"] = -size / jnp.expm1(log_power["b1"] + _log(hyper, "b1"))
            scalars["mu_weight"] *= hyper["b1"]
        return scalars, new_tallies

    def direction(
        self, grad: jax.Array, slots: Arrays, scalars: Scalars, ops: Arithmetic
    ) -> tuple[jax.Array, Arrays]:
        mu = average(slots["mu"], grad, scalars, "b1")
        nu = average_square(slots["nu"], grad, scalars, "b2", ops)
        new = {"mu": mu, "nu": nu}
        if self.amsgrad:
            nu = nu * scalars["unbias_nu"] if self._corrects_before_maximum else nu
            nu = new["nu_max"] = jnp.maximum(slots["nu_max"], nu)
        size = ops.root(nu + scalars["eps_root"] if "eps_root" in scalars else nu)
        numerator = mu * scalars["mu_weight"]
        if self.nesterov:
            numerator += grad * scalars["grad_weight"]
        return ops.divide(numerator, size + scalars["eps"]), new


def _log(hyper: Scalars, rate: str) -> jax.Array:
    return jnp.log1p(-hyper[f"one_minus_{rate}"])
