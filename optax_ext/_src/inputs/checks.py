"""Checks of single arguments. Traced values pass, since nothing is known about them."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

T = TypeVar("T")
Number = float | jax.Array


def one_of(name: str, value: T, allowed: Sequence[object]) -> T:
    if isinstance(value, jax.core.Tracer) or value not in allowed:
        raise ValueError(f"{name}={value!r} is not supported. Pass one of {list(allowed)}.")
    return value


def flag(name: str, value: object) -> bool:
    return bool(one_of(name, value, (False, True)))


def dtype_name(name: str, value: object, *allowed: str) -> str | None:
    """The name of a dtype that was given by name or as an object."""
    if isinstance(value, jax.Array):
        raise TypeError(
            f"{name} must be a dtype, but is an array. optax.inject_hyperparams takes a dtype "
            f'object for a schedule: pass the dtype\'s name, or static_args="{name}".'
        )
    value = jnp.dtype(value).name if isinstance(value, np.dtype | type) else value
    return None if one_of(name, value, (None, *allowed)) is None else str(value)


def scalar(name: str, value: object) -> Number:
    """A real scalar: a Python number if the host holds it, else the array."""
    if jax.export.is_symbolic_dim(value):  # type: ignore[arg-type]
        return jnp.asarray(value)
    if not isinstance(value, int | float | np.generic | np.ndarray | jax.Array):
        remedy = " To give it a schedule, use optax.inject_hyperparams." if callable(value) else ""
        raise TypeError(f"{name} must be a number, not {value!r}.{remedy}")
    if np.ndim(value):
        raise ValueError(f"{name} must be a scalar, but has shape {np.shape(value)}.")
    # optax.inject_hyperparams gives hyperparameters the dtype of complex parameters.
    return value.real if isinstance(value, jax.Array) else np.asarray(value).real.item()


def single(value: object) -> object:
    """Accepts shape (1,) for a scalar, as PyTorch's and Paddle's loss scalers give it."""
    return value[0] if isinstance(value, np.ndarray | jax.Array) and value.shape == (1,) else value


def _such_that(name: str, value: object, holds: Callable[[float], bool], demand: str) -> Number:
    value = scalar(name, value)
    if not isinstance(value, jax.core.Tracer) and not holds(float(value)):
        raise ValueError(f"{name}={value} {demand}".strip())
    return value


def non_negative(name: str, value: object, remedy: str = "") -> Number:
    demand = f"must be finite and at least 0. {remedy}"
    return _such_that(name, value, lambda x: 0 <= x < np.inf, demand)


def positive(name: str, value: object) -> Number:
    return _such_that(name, value, lambda x: x > 0, "must be above 0. Pass None to go without.")


def within(name: str, value: object, low: float, high: float) -> Number:
    demand = f"is out of range. Pass a value from {low:.2g} to {high:.2g}."
    return _such_that(name, value, lambda x: low <= x <= high, demand)


def batch_weight(value: object) -> Number:
    return non_negative("batch_weight", single(value), "Pass a count, such as that of the tokens.")


def factors(name: str, value: np.ndarray | jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Factors on the elements of an array of this shape, with as many axes as it has."""
    sides = zip(value.shape[::-1], shape[::-1], strict=False)
    if value.ndim > len(shape) or any(own not in (1, side) for own, side in sides):
        example = (shape[0], *[1] * (len(shape) - 1)) if shape else ()
        raise ValueError(
            f"{name} has shape {value.shape}, which does not broadcast to the parameter's shape "
            f"{shape}. For one value in each stacked layer, reshape it to {example}."
        )
    if not isinstance(value, jax.core.Tracer) and value.size:
        for extreme in (np.min(np.asarray(value)), np.max(np.asarray(value))):
            non_negative(name, extreme)
    return jnp.expand_dims(value.real, range(len(shape) - value.ndim))


def count(name: str, value: object) -> Number:
    demand = "counts calls. Pass a whole number of at least 1."
    return _such_that(name, value, lambda x: x >= 1 and x % 1 == 0, demand)


def transformation(tx: object) -> optax.GradientTransformation:
    if not all(callable(getattr(tx, name, None)) for name in ("init", "update")):
        remedy = "Call it first, as in" if callable(tx) else "Pass one such as"
        raise TypeError(f"{tx!r} is not an Optax transformation. {remedy} optax.lion(1e-4).")
    return tx


def decay_rate(name: str, value: object) -> Number:
    if (dtype := getattr(value, "dtype", None)) in (jnp.bfloat16, jnp.float16):
        raise ValueError(
            f"{name} is {dtype}, which is too coarse for a decay rate (0.999 becomes 1 in "
            "bfloat16). Pass a float32; with optax.inject_hyperparams, set "
            "hyperparam_dtype=jnp.float32."
        )
    demand = "is a decay rate: pass a value from 0 up to, but not, 1."
    return _such_that(name, value, lambda x: 0 <= x < 1, demand)


def seed(value: object) -> np.uint32 | jax.Array:
    if isinstance(value, int | np.integer):
        return np.uint32(int(value) % 2**32)
    if not isinstance(value, jax.Array) or value.dtype.kind not in "iu" or value.ndim:
        raise TypeError(f"seed must be one integer, not {value!r}.")
    return value
