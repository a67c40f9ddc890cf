"""The sum of a 16-bit weight and an update that another transformation has changed."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._src.engine.scalars import step_key
from optax_ext._src.formats.bits import noise_at
from optax_ext._src.formats.weight import WeightFormat
from optax_ext._src.inputs.trees import PyTree
from optax_ext.states import LossScaleState
from pallas_kernels.tasks.memory import in_device_memory
from pallas_kernels.tasks.placing import split_like
from pallas_kernels.tasks.task import Arrays, row_major_strides, strided_index


def counters_in(state: PyTree) -> list[jax.Array]:
    """The outermost counters of a state. In our states, at least one changes in each call."""
    fields = list(
        state.values() if isinstance(state, dict) else state if isinstance(state, tuple) else ()
    )
    own = [x for x in fields if getattr(x, "dtype", None) == jnp.int32 and not x.ndim]
    if isinstance(state, LossScaleState):  # Its own may come round to the same values.
        return own + counters_in(state.inner_state)
    return own or [counter for field in fields for counter in counters_in(field)]


@functools.partial(jax.jit, static_argnames="format")
def stochastic_sum(
    step: jax.Array,
    *,
    weight: jax.Array,
    format: WeightFormat,
    seed: np.uint32 | jax.Array,
    position: int,
    counters: list[jax.Array],
) -> Arrays:
    """The new weight, and its master if the format has one. `weight` is then the old master."""
    key = functools.reduce(
        step_key, in_device_memory(counters), step_key(seed, jnp.int32(position))
    )
    weight, step = in_device_memory((weight, step))
    index = split_like(strided_index(weight.shape, row_major_strides(weight.shape)), weight)
    exact = weight.astype(jnp.float32) + split_like(step, weight).astype(jnp.float32)
    return format.write(exact, noise_at(index + key))
