"""Adadelta, on which PyTorch, Paddle, MindSpore and Optax agree."""

import dataclasses

import jax

from optax_ext._src.formats.base import Slot
from optax_ext._src.optimizers.rules.base import Arithmetic, Rule, average_square
from optax_ext.states import AdadeltaState
from pallas_kernels.tasks.task import Arrays, Scalars


@dataclasses.dataclass(frozen=True)
class Adadelta(Rule):
    state_type = AdadeltaState
    decay_rates = ("rho",)
    terms = ("eps",)

    @property
    def slots(self) -> tuple[Slot, ...]:
        return tuple(Slot(name, signed=False, added_to="eps") for name in ("e_g", "e_x"))

    def direction(
        self, grad: jax.Array, slots: Arrays, scalars: Scalars, ops: Arithmetic
    ) -> tuple[jax.Array, Arrays]:
        e_g = average_square(slots["e_g"], grad, scalars, "rho", ops)
        direction = ops.divide(
            grad * ops.root(slots["e_x"] + scalars["eps"]), ops.root(e_g + scalars["eps"])
        )
        e_x = average_square(slots["e_x"], direction, scalars, "rho", ops)
        return direction, {"e_g": e_g, "e_x": e_x}
