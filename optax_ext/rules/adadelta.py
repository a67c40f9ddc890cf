"""Adadelta, on which PyTorch, Paddle, MindSpore and Optax agree."""

import dataclasses
from typing import Any

import jax
import optax
from jax.typing import ArrayLike, DTypeLike

from optax_ext._state import state_type
from optax_ext._transformation import transformation
from optax_ext.rules.base import Arithmetic, Rule, Slot, average, root
from pallas_kernels.task import Arrays, Scalars

AdadeltaState = state_type("AdadeltaState", ("e_g", "e_x"), module=__name__)


@dataclasses.dataclass(frozen=True)
class Adadelta(Rule):
    state_type = AdadeltaState
    decay_rates = ("rho",)
    offsets = ("eps",)

    @property
    def slots(self) -> tuple[Slot, ...]:
        return Slot("e_g", added_to="eps"), Slot("e_x", added_to="eps")

    def direction(
        self,
        grad: jax.Array,
        slots: Arrays,
        scalars: Scalars,
        ops: Arithmetic,
    ) -> tuple[jax.Array, Arrays]:
        e_g = average(slots["e_g"], ops.square(grad), scalars, "rho")
        direction = ops.divide(
            grad * root(slots["e_x"] + scalars["eps"]), root(e_g + scalars["eps"])
        )
        e_x = average(slots["e_x"], ops.square(direction), scalars, "rho")
        return direction, {"e_g": e_g, "e_x": e_x}


def adadelta(
    learning_rate: optax.ScalarOrSchedule | None = 1.0,
    rho: ArrayLike = 0.9,
    eps: ArrayLike = 1e-6,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Any = None,
    *,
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
    """Adadelta, with optional L2 decay. Each update computes::

        g = g + weight_decay * p
        e_g = rho * e_g + (1 - rho) * g**2
        d = g * sqrt(e_x + eps) / sqrt(e_g + eps)
        e_x = rho * e_x + (1 - rho) * d**2
        p = p - learning_rate * d

    A rate of None means 1, so unlike `optax.adadelta()` this descends by default.
    `weight_decay_mask` is the `mask` of `adam`, which describes the other options too.

    Examples:
        >>> import jax.numpy as jnp, optax_ext
        >>> tx, params = optax_ext.adadelta(), jnp.zeros(1)
        >>> params, state = optax_ext.step(tx, jnp.ones(1), tx.init(params), params)
        >>> print(params.round(5))
        [-0.00316]
    """
    learning_rate = 1.0 if learning_rate is None else learning_rate
    return transformation(Adadelta, locals(), mask_name="weight_decay_mask")


def scale_by_adadelta(
    rho: ArrayLike = 0.9,
    eps: ArrayLike = 1e-6,
    *,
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
    """Adadelta's direction, with no rate, sign or decay. The arguments are those of `adadelta`."""
    return transformation(Adadelta, locals())
