"""Elementwise code that every backend can run, in a form that equal leaves share."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._src.engine.scalars import StepScalars
from pallas_kernels.tasks.task import Arrays, Tile


def _power(x: jax.Array, exponent: int) -> jax.Array:
    product = functools.reduce(operator.mul, [x] * abs(exponent))
    return 1 / product if exponent < 0 else product


def _sign(x: jax.Array) -> jax.Array:
    one = np.ones((), x.dtype)
    return jnp.where(x > 0, one, jnp.where(x < 0, -one, x * 0))


ON_FLOATS: dict[str, Callable[..., jax.Array]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    "div": operator.truediv,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "sqrt": jnp.sqrt,
    # The rest is spelt out, so that no backend needs to know it.
    "add_any": operator.add,
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "copy": lambda x: x,
    "integer_pow": _power,
    "is_finite": lambda x: abs(x) < np.inf,
    "rsqrt": lambda x: 1 / jnp.sqrt(x),
    "sign": _sign,
    "square": lambda x: x * x,
}
ON_BOOLEANS: dict[str, Callable[..., jax.Array]] = {
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
}
OPERATIONS: dict[str, Callable[..., jax.Array]] = {
    **ON_FLOATS,
    **ON_BOOLEANS,
    "select_n": lambda which, no, yes: jnp.where(which, yes, no),
    "convert_element_type": lambda x, dtype: x.astype(dtype),
}


class Instruction(NamedTuple):
    result: str
    operation: str
    inputs: tuple[str, ...]
    options: tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Program:
    """The maths of a fused leaf. Names stand for operands, scalars and earlier results."""

    scalars: tuple[tuple[str, np.dtype], ...]
    instructions: tuple[Instruction, ...]
    results: tuple[tuple[str, str], ...]
    """Each result's name, and the name of its value."""

    def __call__(self, arrays: Arrays, step: StepScalars, tile: Tile) -> Arrays:
        values = dict(arrays)
        for name, dtype in self.scalars:  # A kernel gets a boolean as an integer.
            scalar = step.own[name]
            values[name] = scalar.astype(jnp.int32) > 0 if dtype.kind == "b" else scalar
        for result, operation, inputs, options in self.instructions:
            values[result] = OPERATIONS[operation](*(values[name] for name in inputs), *options)
        return {name: values[value] for name, value in self.results}
