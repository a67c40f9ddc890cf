"""The learning rates that a step has used."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from optax_ext._driver.listener import Call
from optax_ext._frontend.checks import Number
from optax_ext._frontend.optax_internals import injected_rate
from optax_ext._frontend.trees import PyTree, is_array
from optax_ext._step.parts import is_own, is_scaler, is_window
from pallas_kernels.jax_internals import current_trace


def is_at_hand(call: Call) -> bool:
    """Whether the call's values can be used here, rather than only within a `cond` or a `jit`."""
    return call.trace == current_trace()


def _reported(state: PyTree, calls: Sequence[Call]) -> Sequence[Number]:
    """The rates of the one of our transformations whose state this is."""
    for call in calls:
        if call.state is state and is_at_hand(call):
            return call.rates
    # Within a `cond` or a `jit`, a call gets a copy of its state.
    structure: object = jax.tree.structure(state)
    owners = {call.owner for call in calls if structure == jax.tree.structure(call.state)}
    return owners.pop().rates_at(state) if len(owners) == 1 else ()


def _rates(old: PyTree, new: PyTree, calls: Sequence[Call]) -> Sequence[Number]:
    if (is_own(old) or is_window(old) or is_scaler(old)) and (rates := _reported(old, calls)):
        return rates
    if is_array(rate := injected_rate(new)):
        return _rates(old.inner_state, new.inner_state, calls) or [rate]
    # `jax.tree` would sort the groups of `optax.partition`, which run in the order of their dict.
    if isinstance(old, dict) and isinstance(new, dict):
        return [x for key in new if key in old for x in _rates(old[key], new[key], calls)]
    if isinstance(old, tuple) and isinstance(new, tuple):
        return [x for pair in zip(old, new, strict=False) for x in _rates(pair[0], pair[1], calls)]
    return ()


def rates_used(old: PyTree, new: PyTree, calls: Sequence[Call]) -> tuple[jax.Array, ...]:
    """Those that can be known, in the order of the chain's states."""
    return tuple(jnp.asarray(x, jnp.result_type(x, "float32")) for x in _rates(old, new, calls))
