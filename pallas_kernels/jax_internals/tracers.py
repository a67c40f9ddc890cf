"""Reads a trace that is still being recorded, and adds a tracer that knows its sum."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.jax_internals import MOVED
from pallas_kernels.jax_internals.jaxprs import body_of, is_literal


def current_trace() -> object:
    """Equal only within one trace. If JAX has changed, it is equal to nothing."""
    try:
        from jax.extend.core import get_opaque_trace_state

        return get_opaque_trace_state()
    except (*MOVED, TypeError):
        return object()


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
        )
    elif hasattr(x, "get_const") and isinstance(captured := x.get_const(), jax.core.Tracer):
        return _producer(captured)
    else:
        eqn = getattr(x, "parent", None)
        if not (inputs := getattr(eqn, "in_tracers", [])):
            return None
        operation = Producer(eqn.primitive.name, inputs.__getitem__, len(inputs))
    if operation.name not in ("jit", "remat2", "checkpoint"):
        return operation
    if not isinstance(x, _Inner):
        position = _position_among_results(eqn, x.val)  # type: ignore[attr-defined]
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


@functools.cache
def _update_type() -> Any:
    from jax.interpreters.partial_eval import DynamicJaxprTracer

    class Update(DynamicJaxprTracer):
        """An ordinary tracer, except that `old + update` is `new`."""

        __slots__ = ("new", "old")

        def __init__(self, update: Any, *, old: Any, new: jax.Array) -> None:
            super().__init__(
                trace=update._trace,
                aval=update.aval,
                val=update.val,
                line_info=update._line_info,
                parent=update.parent,
            )
            self.old = old
            self.new = new

        def __add__(self, other: Any) -> jax.Array:
            if other is not self.old:
                return super().__add__(other)
            return jnp.asarray(self.new, jnp.result_type(other, self))

        def __radd__(self, other: Any) -> jax.Array:
            """Python asks the right operand first, if its class derives from the left one's."""
            return self + other if other is self.old else super().__radd__(other)

    def probe(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        update = Update(jax.lax.neg(x), old=x, new=jax.lax.sin(x))
        return x + update, jax.lax.abs(update)

    traced = body_of(jax.make_jaxpr(probe)(np.float32(1)))
    negation, sine, absolute = traced.eqns
    if traced.outvars[0] is not sine.outvars[0] or absolute.invars[0] is not negation.outvars[0]:
        raise TypeError("a subclass of JAX's tracer is no longer traced as one")
    return Update


def sees_sums() -> bool:
    """Whether `knowing_its_sum` works in the current trace. It raises if JAX has changed."""
    from jax.extend.core import find_top_trace

    _update_type()
    return type(find_top_trace(())).__name__ == "DynamicJaxprTrace"


def knowing_its_sum(update: Any, *, old: Any, new: Any) -> Any:
    """The update, whose sum with `old` is `new`. Use it only where JAX `sees_sums`."""
    kind = _update_type()
    return kind(update, old=old, new=new) if isinstance(update, kind.__base__) else update


def known_sum(old: Any, update: Any) -> Any:
    """`old + update` in the dtype of `old`, if the update knows it, and else None."""
    return update.new if getattr(update, "old", update) is old is not update else None
