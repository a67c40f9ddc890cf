"""Lets `value_and_step` see the jobs of a step, by tracing placeholders in place of their work.

That happens only in the very trace that asks for it. Within a `jit` or a `cond` of the user's,
and so in anything that JAX caches, the work is traced as usual.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import jax

from optax_ext._frontend.trees import PyTree
from pallas_kernels.dispatch import Request
from pallas_kernels.jax_internals import current_trace, placeholder

Function = TypeVar("Function", bound=Callable[..., Any])

_trace = contextvars.ContextVar[object]("deferring_trace", default=None)


@dataclasses.dataclass(frozen=True, eq=False)
class Deferred:
    """The call that a placeholder stands for."""

    function: Callable[..., PyTree]
    arguments: jax.tree_util.PyTreeDef
    """The structure of all but the last, whose leaves are the placeholder's inputs."""
    request: Request
    results: jax.tree_util.PyTreeDef


@contextlib.contextmanager
def deferring() -> Iterator[None]:
    token = _trace.set(current_trace())
    try:
        yield
    finally:
        _trace.reset(token)


def _is_deferring() -> bool:
    return _trace.get() is not None and _trace.get() == current_trace()


def deferrable(function: Function) -> Function:
    """For a function of arrays, and then of a `Request`."""

    @functools.wraps(function)
    def call(*args: Any) -> PyTree:
        if not _is_deferring():
            return function(*args)
        *arrays, request = args
        jaxpr, results = jax.make_jaxpr(lambda: function(*args), return_shape=True)()
        inputs, arguments = jax.tree.flatten(arrays)
        deferred = Deferred(call, arguments, request, jax.tree.structure(results))
        return jax.tree.unflatten(deferred.results, placeholder(deferred, inputs, jaxpr.out_avals))

    return cast(Function, call)


def jit_unless_deferring(*, static_argnums: Sequence[int]) -> Callable[[Function], Function]:
    """`jax.jit`, for a function whose deferrable calls have to stay in sight."""

    def decorate(function: Function) -> Function:
        jitted = jax.jit(function, static_argnums=static_argnums)

        @functools.wraps(function)
        def call(*args: Any) -> PyTree:
            return function(*args) if _is_deferring() else jitted(*args)

        return cast(Function, call)

    return decorate
