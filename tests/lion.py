"""A rule that only the tests have, written as "Adding a rule" in docs/architecture.md says."""

import dataclasses

import jax.numpy as jnp

from optax_ext._frontend import options
from optax_ext._frontend.descent import checked_descent
from optax_ext._transformation import transformation
from optax_ext.rules.base import Rule, Slot, average, state_type

LionState = state_type("LionState", ("mu",), module=__name__)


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


def lion(
    learning_rate,
    *,
    master_weights="float32",
    state_dtype=None,
    rounding="stochastic",
    backend="auto",
    interpret=False,
):
    return transformation(
        Lion(),
        {"b1": 0.9, "b2": 0.99},
        checked_descent(learning_rate, None, None, None),
        options.checked_storage(master_weights, state_dtype, rounding),
        options.Guards(),
        options.checked_request(backend, interpret),
        options.Switches(maximize=False, per_leaf_count=False, lazy=False),
        seed=0,
    )
