"""Finds the learning rates that a step has used."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from optax_ext._src.chains.listener import Record
from optax_ext._src.inputs.checks import Number
from optax_ext._src.inputs.optax_internals import injected_rate
from optax_ext._src.inputs.trees import PyTree, is_array
from optax_ext._src.state.search import OwnState


def _recorded_rates(state: PyTree, new: PyTree, records: Sequence[Record]) -> Sequence[Number]:
    """The rates of the one of our transformations whose state this is."""
    for record in records:
        if record.state is state and record.is_at_hand(new):
            return record.finished.rates
    if not isinstance(state, OwnState):
        return ()
    # Within a `cond` or a `jit`, a call gets a copy of its state.
    structure: object = jax.tree.structure(state)
    owners = {x.owner for x in records if structure == jax.tree.structure(x.state)}
    return owners.pop().rates_at(state) if len(owners) == 1 else ()


def rates_used(old: PyTree, new: PyTree, records: Sequence[Record]) -> tuple[jax.Array, ...]:
    """Those that can be known, in the order of the chain's states."""
    if own := _recorded_rates(old, new, records):
        return tuple(map(_as_rate, own))
    if is_array(rate := injected_rate(new)):
        return rates_used(old.inner_state, new.inner_state, records) or (_as_rate(rate),)
    pairs = []
    if isinstance(old, dict) and isinstance(new, dict):
        # `jax.tree` would sort the groups of `optax.partition`, which run in their dict's order.
        pairs = [(old[key], new[key]) for key in new if key in old]
    elif isinstance(old, tuple) and isinstance(new, tuple):
        pairs = list(zip(old, new, strict=False))
    return tuple(rate for pair in pairs for rate in rates_used(*pair, records))


def _as_rate(x: Number) -> jax.Array:
    return jnp.asarray(x, jnp.result_type(x, "float32"))
