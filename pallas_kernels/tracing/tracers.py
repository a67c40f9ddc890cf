"""Reads a trace that is still being recorded."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_kernels.tracing.jaxprs import MOVED, body_of, is_literal


def is_left_to_host() -> bool:
    """Whether this is traced under `compute_on("device_host")`. If JAX has changed, it is False."""
    try:
        context = body_of(jax.make_jaxpr(lambda x: -x)(np.float32(0))).eqns[0].ctx
        settings = context.configs if hasattr(context, "configs") else [context.compute_type]
    except MOVED:
        return False
    return "device_host" in (x for x in settings if isinstance(x, str))


@dataclasses.dataclass(frozen=True)
class _Inner:
    """A value inside a function that the traced program calls."""

    variable: Any
    jaxpr: Any
    argument: Callable[[int], Any]
    """The caller's value for an argument. A call may have thousands, so none is made early."""

    @property
    def dtype(self) -> np.dtype:
        return self.variable.aval.dtype


Value = jax.Array | _Inner


class Producer(NamedTuple):
    name: str
    input: Callable[[int], Value]
    count: int  # type: ignore[assignment]
    """The number of inputs."""
    position: int = 0
    """That of the value among the operation's results."""


_originals = contextvars.ContextVar[Mapping[int, jax.Array]]("originals")


@contextlib.contextmanager
def standing_for(pairs: Iterable[tuple[jax.Array, jax.Array]]) -> Iterator[None]:
    """Lets `producer` see past each argument of the current trace, to the value paired with it."""
    originals = {id(x): value for x, value in pairs if x is not value}
    token = _originals.set({**_originals.get({}), **originals})
    try:
        yield
    finally:
        _originals.reset(token)


@functools.lru_cache(maxsize=8)
def _makers(jaxpr: Any) -> dict[Any, tuple[Any, int]]:
    """For each variable, its equation, or None for an argument, and its position there."""
    makers = {x: (eqn, i) for eqn in jaxpr.eqns for i, x in enumerate(eqn.outvars)}
    return makers | {x: (None, i) for i, x in enumerate(jaxpr.invars)}


_recent_results: dict[int, dict[int, int]] = {}


def _position_among_results(eqn: Any, variable: Any) -> int:
    """`eqn.outvars.index(variable)`, without a search for each of a call's many results."""
    position = _recent_results.get(id(eqn), {}).get(id(variable), 0)
    if position >= len(eqn.outvars) or eqn.outvars[position] is not variable:
        if len(_recent_results) > 8:
            _recent_results.clear()
        positions = _recent_results[id(eqn)] = {id(x): i for i, x in enumerate(eqn.outvars)}
        position = positions[id(variable)]
    return position


def _producer(x: Value) -> Producer | None:
    eqn: Any
    if isinstance(x, _Inner):
        if is_literal(x.variable) or x.variable not in _makers(x.jaxpr):
            return None
        eqn, position = _makers(x.jaxpr)[x.variable]
        if eqn is None:
            return Producer("copy", lambda _: x.argument(position), 1)
        operation = Producer(
            eqn.primitive.name,
            lambda i: dataclasses.replace(x, variable=eqn.invars[i]),
            len(eqn.invars),
            position,
        )
    elif id(x) in _originals.get({}):
        return _producer(_originals.get()[id(x)])
    elif hasattr(x, "get_const") and isinstance(captured := x.get_const(), jax.core.Tracer):
        return _producer(captured)
    else:
        eqn = getattr(x, "parent", None)
        if not (inputs := getattr(eqn, "in_tracers", [])):
            return None
        position = _position_among_results(eqn, x.val)  # type: ignore[attr-defined]
        operation = Producer(eqn.primitive.name, inputs.__getitem__, len(inputs), position)
    if operation.name not in ("jit", "remat2", "checkpoint"):
        return operation
    callee = body_of(eqn.params["jaxpr"])
    return _producer(_Inner(callee.outvars[position], callee, operation.input))


def producer(x: Value) -> Producer | None:
    """The operation that computes a value, looking into calls and out of closures.

    It is None for an argument, and if JAX has changed.
    """
    try:
        return _producer(x)
    except MOVED:
        return None


def comes_from(x: Any, scalar: jax.Array, depth: int = 4) -> bool:
    """Whether `x` is that scalar, or another that is seen to be computed from it."""
    if x is scalar or not depth or getattr(x, "shape", None) != ():
        return x is scalar
    operation = producer(x)
    inputs = map(operation.input, range(operation.count)) if operation else ()
    return any(comes_from(each, scalar, depth - 1) for each in inputs)
