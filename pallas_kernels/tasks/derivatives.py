"""Custom derivatives for functions that also run inside kernels, where there are none."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

_in_kernel = contextvars.ContextVar("in_kernel", default=False)

Function = Callable[..., jax.Array]


@contextlib.contextmanager
def without_derivatives() -> Iterator[None]:
    """For tracing a Mosaic GPU kernel, which before JAX 0.12 rejects `jax.custom_jvp`."""
    token = _in_kernel.set(True)
    try:
        yield
    finally:
        _in_kernel.reset(token)


def with_slope(slope: Callable[[jax.Array], Any]) -> Callable[[Function], Function]:
    """Gives a function the derivative `slope(result)` in its first argument, and none in others."""

    def decorate(function: Function) -> Function:
        differentiable = jax.custom_jvp(function)

        @differentiable.defjvp
        def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
            result = differentiable(*primals)
            return result, tangents[0] * slope(result)

        @functools.wraps(function)
        def call(*args: Any) -> jax.Array:
            return function(*args) if _in_kernel.get() else differentiable(*args)

        return call

    return decorate


@with_slope(lambda y: jnp.where(y > 0, 0.5 / jnp.where(y > 0, y, 1), 0))
def root(x: jax.Array) -> jax.Array:
    """The square root, with a slope of zero at zero, so that a step can be differentiated."""
    return jnp.sqrt(x)
