"""Adam, with its AMSGrad and Nesterov variants, in the conventions of four frameworks."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from optax_ext import _checks
from optax_ext._state import state_type
from optax_ext._transformation import transformation
from optax_ext.rules.base import Arithmetic, Rule, Slot, average, root
from pallas_kernels.task import Arrays, Scalars

AdamState = state_type("AdamState", ("mu", "nu", "nu_max"), module=__name__)


@dataclasses.dataclass(frozen=True)
class Adam(Rule):
    amsgrad: bool
    nesterov: bool
    convention: str

    state_type = AdamState
    decay_rates = ("b1", "b2")
    offsets = ("eps", "eps_root")
    optional_slots: ClassVar[Mapping[str, str]] = {"nu_max": "amsgrad"}
    corrects_bias = True

    def __post_init__(self) -> None:
        _checks.one_of("convention", self.convention, ("torch", "paddle", "mindspore", "optax"))

    @property
    def slots(self) -> tuple[Slot, ...]:
        maximum = (Slot("nu_max", is_maximum=True),) if self.amsgrad else ()
        return (Slot("mu", bounded_by="nu"), Slot("nu"), *maximum)

    @property
    def _corrects_before_maximum(self) -> bool:
        return self.amsgrad and self.convention == "optax"

    @property
    def tags(self) -> Mapping[str, str]:
        return {"convention": "optax"} if self._corrects_before_maximum else {}

    @property
    def couples_complex_parts(self) -> bool:
        return self.convention == "optax"

    @property
    def tally_names(self) -> tuple[str, ...]:
        """Logarithms of the running products of each β. Paddle's run one factor ahead."""
        has_products = self.convention in ("paddle", "mindspore")
        return tuple(f"{self.convention}_{rate}" for rate in self.decay_rates if has_products)

    def tallies(self, hyper: Scalars, count: Any) -> Scalars:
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
        unbias_mu, unbias_nu = (-1 / jnp.expm1(log_power[rate]) for rate in self.decay_rates)
        scalars = hyper | {"mu_weight": unbias_mu, "unbias_nu": unbias_nu}
        if self.convention == "mindspore":
            scalars["eps"] = hyper["eps"] * jnp.sqrt(unbias_nu)
        if self.nesterov:
            if self.convention != "mindspore":
                scalars["mu_weight"] = -1 / jnp.expm1(log_power["b1"] + _log(hyper, "b1"))
            scalars["mu_weight"] *= hyper["b1"]
            scalars["grad_weight"] = hyper["one_minus_b1"] * unbias_mu
        return scalars, new_tallies

    def direction(
        self,
        grad: jax.Array,
        slots: Arrays,
        scalars: Scalars,
        ops: Arithmetic,
    ) -> tuple[jax.Array, Arrays]:
        mu = average(slots["mu"], grad, scalars, "b1")
        nu = average(slots["nu"], ops.square(grad), scalars, "b2")
        new = {"mu": mu, "nu": nu}
        if self._corrects_before_maximum:
            variance = new["nu_max"] = jnp.maximum(slots["nu_max"], nu * scalars["unbias_nu"])
        else:
            if self.amsgrad:
                nu = new["nu_max"] = jnp.maximum(slots["nu_max"], nu)
            variance = nu * scalars["unbias_nu"]
        numerator = mu * scalars["mu_weight"]
        if self.nesterov:
            numerator += grad * scalars["grad_weight"]
        return ops.divide(numerator, root(variance + scalars["eps_root"]) + scalars["eps"]), new


def _log(hyper: Scalars, rate: str) -> jax.Array:
    return jnp.log1p(-hyper[f"one_minus_{rate}"])


def adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    weight_decay: optax.ScalarOrSchedule | None = None,
    mask: Any = None,
    amsgrad: bool = False,
    nesterov: bool = False,
    convention: str = "torch",
    maximize: bool = False,
    lr_scale: Any = None,
    per_leaf_count: bool = False,
    clip_norm: ArrayLike | None = None,
    skip_nonfinite: bool = False,
    lazy: bool = False,
    master_weights: DTypeLike | None = "float32",
    state_dtype: DTypeLike | None = None,
    rounding: str = "stochastic",
    seed: ArrayLike = 0,
    backend: str = "auto",
    interpret: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Adam, with optional L2 decay. Update `t` computes::

        g = g + weight_decay * p
        mu = b1 * mu + (1 - b1) * g
        nu = b2 * nu + (1 - b2) * g**2
        p = p - learning_rate * (mu / (1 - b1**t)) / (sqrt(nu / (1 - b2**t) + eps_root) + eps)

    Args:
        learning_rate: A number, or a schedule of the count of updates made so far.
        b1: Decay of the mean of the gradients.
        b2: Decay of the mean of their squares.
        eps: Added to the denominator, outside the root.
        eps_root: Added to the denominator, inside the root.
        mu_dtype: Storage of `mu`, if it differs from `state_dtype`.
        weight_decay: Strength of the decay: a number or a schedule.
        mask: Which leaves decay: a tree prefix of booleans, or a function that returns one.
        amsgrad: Divide by the largest `nu` so far.
        nesterov: Use Nesterov momentum.
        convention: Whom to follow where frameworks differ: "torch", "paddle", "mindspore" or
            "optax".
        maximize: Ascend. Decay still pulls towards zero.
        lr_scale: Factors on the rate: a tree prefix of numbers, or a function that returns one.
        per_leaf_count: Correct each leaf's bias by the number of gradients it has had.
        clip_norm: Clip the unscaled gradients to this global norm.
        skip_nonfinite: Skip any step whose gradients hold an inf or a NaN.
        lazy: A `RowGrad` changes only the rows that it names.
        master_weights: Extra precision for 16-bit leaves: "float32", "int16", "int8" or None.
        state_dtype: Storage of the moments: None (float32 or wider), "bfloat16" or "int8".
        rounding: "stochastic" or "nearest", for whatever is stored in fewer than 32 bits.
        seed: Seed of the stochastic rounding.
        backend: "auto", or "xla", "gpu" or "tpu" to force a path.
        interpret: Run a forced kernel in the Pallas interpreter.

    Returns:
        A transformation whose `update` also takes `grad_scale` and `skip_update`.

    Examples:
        >>> import jax.numpy as jnp, optax_ext
        >>> tx, params = optax_ext.adam(0.1), jnp.ones(2)
        >>> params, state = optax_ext.step(tx, jnp.array([3.0, -5.0]), tx.init(params), params)
        >>> print(f"{params[0]:.3f} {params[1]:.3f}")
        0.900 1.100
    """
    return transformation(Adam, locals())


def adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Any = None,
    *,
    amsgrad: bool = False,
    nesterov: bool = False,
    convention: str = "torch",
    maximize: bool = False,
    lr_scale: Any = None,
    per_leaf_count: bool = False,
    clip_norm: ArrayLike | None = None,
    skip_nonfinite: bool = False,
    lazy: bool = False,
    master_weights: DTypeLike | None = "float32",
    state_dtype: DTypeLike | None = None,
    rounding: str = "stochastic",
    seed: ArrayLike = 0,
    backend: str = "auto",
    interpret: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Adam with decoupled decay: `p = p - learning_rate * (direction + weight_decay * p)`.

    The arguments are those of `adam`.
    """
    return transformation(Adam, locals(), decoupled=True)


def scale_by_adam(
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    amsgrad: bool = False,
    nesterov: bool = False,
    convention: str = "torch",
    maximize: bool = False,
    per_leaf_count: bool = False,
    clip_norm: ArrayLike | None = None,
    skip_nonfinite: bool = False,
    lazy: bool = False,
    state_dtype: DTypeLike | None = None,
    rounding: str = "stochastic",
    seed: ArrayLike = 0,
    backend: str = "auto",
    interpret: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Adam's direction, with no rate, sign or decay. The arguments are those of `adam`."""
    return transformation(Adam, locals())
