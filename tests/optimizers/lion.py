"""A rule that only the tests have, written as "Adding a rule" in docs/architecture.md says."""

import dataclasses
import inspect

import jax.numpy as jnp

import optax_ext
from optax_ext._src.formats.base import Slot
from optax_ext._src.optimizers.descent import Descent
from optax_ext._src.optimizers.rules.base import Rule, average
from optax_ext._src.optimizers.rules.optimizer import optimizer
from optax_ext.states import rule_state_type

LionState = rule_state_type("LionState", ("mu",), doc="The state of `lion`.")
LionState.__module__ = __name__  # For pickle, since it is not in optax_ext.states.


@dataclasses.dataclass(frozen=True)
class Lion(Rule):
    state_type = LionState
    decay_rates = ("b1", "b2")

    @property
    def slots(self):
        return (Slot("mu", signed=True),)

    def direction(self, grad, slots, scalars, ops):
        blend = average(slots["mu"], grad, scalars, "b1")
        sign = jnp.where(blend > 0, 1.0, jnp.where(blend < 0, -1.0, blend))
        return sign, {"mu": average(slots["mu"], grad, scalars, "b2")}


def lion(learning_rate, **options):
    parameters = inspect.signature(optax_ext.adam).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    arguments = defaults | dict(learning_rate=learning_rate, b2=0.99) | options
    return optimizer(Lion(), arguments, Descent.of(arguments))
