"""Checks of single arguments. Traced values pass, since nothing is known about them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def one_of(name: str, value: Any, allowed: Sequence[Any]) -> Any:
    if isinstance(value, jax.core.Tracer) or value not in allowed:
        raise ValueError(f"{name}={value!r} is not supported. Pass one of {list(allowed)}.")
    return value


def dtype_name(name: str, value: Any, allowed: Sequence[str | None]) -> str | None:
    """The name of a dtype that was given by name or as an object."""
    if isinstance(value, jax.Array):
        raise TypeError(
            f"{name} must be a dtype, but is an array. optax.inject_hyperparams takes a dtype "
            f'object for a schedule: pass the dtype\'s name, or static_args="{name}".'
        )
    is_dtype = isinstance(value, np.dtype | type)
    return one_of(name, jnp.dtype(value).name if is_dtype else value, allowed)


def scalar(name: str, value: Any) -> Any:
    """A real scalar: a Python number if the host holds it, else the array."""
    if not isinstance(value, int | float | np.generic | np.ndarray | jax.Array):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if np.ndim(value):
        raise ValueError(f"{name} must be a scalar, but has shape {np.shape(value)}.")
    # optax.inject_hyperparams gives hyperparameters the dtype of complex parameters.
    return value.real if isinstance(value, jax.Array) else np.asarray(value).real.item()


def single(value: Any) -> Any:
    """Accepts shape (1,) for a scalar, as PyTorch's and Paddle's loss scalers give it."""
    return value.reshape(()) if getattr(value, "shape", None) == (1,) else value


def non_negative(name: str, value: Any, remedy: str = "") -> Any:
    value = scalar(name, value)
    if not isinstance(value, jax.core.Tracer) and not 0 <= float(value) < np.inf:
        raise ValueError(f"{name}={value} must be finite and at least 0. {remedy}".strip())
    return value


def positive(name: str, value: Any) -> Any:
    value = scalar(name, value)
    if not isinstance(value, jax.core.Tracer) and not float(value) > 0:
        raise ValueError(f"{name}={value} must be above 0. Pass None to go without.")
    return value


def decay_rate(name: str, value: Any) -> Any:
    if getattr(value, "dtype", None) in (jnp.bfloat16, jnp.float16):
        raise ValueError(
            f"{name} is {value.dtype}, which is too coarse for a decay rate (0.999 becomes 1 in "
            "bfloat16). Pass a float32; with optax.inject_hyperparams, set "
            "hyperparam_dtype=jnp.float32."
        )
    value = scalar(name, value)
    if not isinstance(value, jax.core.Tracer) and not 0 <= float(value) < 1:
        raise ValueError(f"{name}={value} is a decay rate: pass a value from 0 up to, but not, 1.")
    return value


def seed(value: Any) -> Any:
    if isinstance(value, int | np.integer):
        return np.uint32(int(value) % 2**32)
    if (
        not (isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.integer))
        or value.ndim
    ):
        raise TypeError(f"seed must be one integer, not {value!r}.")
    return value
