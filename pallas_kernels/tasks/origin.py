"""Looks at how the caller's program computes a gradient, to spare XLA from writing it out.

XLA converts and scales a gradient within its own update, for free. It cannot do that within a
kernel or across a barrier, so a job takes the gradient as it was before, and does both itself.
"""

from collections.abc import Container
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.tasks.memory import before_fetch, is_on_host
from pallas_kernels.tasks.task import Source
from pallas_kernels.tracing.graph import REARRANGES
from pallas_kernels.tracing.tracers import Value, producer

_PRODUCTS = {"dot_general", "conv_general_dilated"}
_FUSES = {"add_any", "add", "sub", "mul", "div", "neg", "max", "min", "clamp", "select_n", "pad"}
_SCALES = {"select_n", "mul", "div", "convert_element_type"}
_HALVES = (jnp.bfloat16, jnp.float16)
_DEEPEST = 6


class Origin(NamedTuple):
    """A gradient is `array` times `factor`."""

    array: Any
    factor: jax.Array | None = None
    source: Source = Source.ARGUMENT


def _unscaled(
    x: jax.Array, through: Container[str], depth: int = _DEEPEST
) -> tuple[jax.Array, jax.Array | float]:
    """An array and a scalar whose product is `x`. This sees through Optax's global clipping."""
    operation = producer(x)
    if not depth or not operation or operation.name not in through:
        return x, 1.0
    name = operation.name
    inputs: list[Any] = [operation.input(i) for i in range(operation.count)]
    if not all(isinstance(y, jax.Array) for y in inputs):
        return x, 1.0
    if name == "convert_element_type":
        widens = inputs[0].dtype in _HALVES and x.dtype == jnp.float32
        return _unscaled(inputs[0], through, depth - 1) if widens else (x, 1.0)
    arrays = [y for y in inputs if jax.typeof(y) == jax.typeof(x)]
    scalars = [y for y in inputs if not y.ndim and not jax.typeof(y).manual_axis_type.varying]
    if name == "select_n" and len(arrays) == 2 and scalars and scalars[0].dtype == bool:
        (array, no), (other, yes) = (_unscaled(y, through, depth - 1) for y in arrays)
        return (array, jnp.where(scalars[0], yes, no)) if array is other else (x, 1.0)
    if len(arrays) == len(scalars) == 1 and (name == "mul" or (name == "div" and inputs[0].ndim)):
        array, factor = _unscaled(arrays[0], through, depth - 1)
        scalar = scalars[0].astype(jnp.float32)
        return array, factor * scalar if name == "mul" else factor / scalar
    return x, 1.0


def _beginning(x: Value) -> tuple[np.dtype, Source]:
    """The narrowest dtype that the values have passed through, and what made them."""
    operation = producer(x)
    name = operation.name if operation else ""
    if operation and name in REARRANGES and operation.count == 1:
        dtype, source = _beginning(operation.input(0))
        return dtype if dtype in _HALVES and x.dtype not in _HALVES else x.dtype, source
    kind = Source.PRODUCT if name in _PRODUCTS else Source.FUSIBLE if name in _FUSES else None
    return x.dtype, kind or (Source.STORED if name else Source.ARGUMENT)


def origin_of(grad: Any, *, is_read_twice: bool) -> Origin:
    """`is_read_twice` says that the norm reads the gradient first, and knows of no factor."""
    if is_on_host(stored := before_fetch(grad)):
        return Origin(stored)
    if (
        not isinstance(grad, jax.Array)
        or not producer(grad)
        or not grad.ndim
        or grad.dtype.kind == "c"
    ):
        return Origin(grad)
    sees_through = {"convert_element_type"} if is_read_twice else _SCALES
    array, factor = (grad, 1.0) if grad.dtype == jnp.float64 else _unscaled(grad, sees_through)
    dtype, source = _beginning(array)
    if is_read_twice and source == Source.PRODUCT:  # XLA has to store it too.
        source = Source.STORED
    # This is exact, and XLA cancels it against the conversion that widened the values.
    narrow = array if array.dtype == dtype else array.astype(dtype)
    return Origin(narrow, factor if isinstance(factor, jax.Array) else None, source)
