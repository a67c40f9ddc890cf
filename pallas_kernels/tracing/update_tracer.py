"""A tracer for an update, which remembers the weight that it belongs to.

Optax hands back an update, and the caller adds it to the weight. Our kernels write the new weight
themselves. So `weight + update` returns that new weight, and JAX drops the update as unused.

A later transformation may change the update first. In 16 bits its sum with the weight would then
lose every small step. So the tracer repeats Python's arithmetic on the exact float32 step, and
rounds the final sum stochastically. To any other operation it is an ordinary array.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.tracing.jaxprs import body_of

Operation = Callable[[Any, Any], Any]


class Destination(NamedTuple):
    """Where an update takes its weight."""

    old: Any
    new: jax.Array | None
    """The weight after the update as it was made. A bare direction has none."""
    exact: jax.Array | None = None
    """For a 16-bit weight, the update in float32, with all changes since it was made."""
    after: Callable[[jax.Array], jax.Array] | None = None
    """The weight after any such float32 step."""
    is_unchanged: bool | jax.Array = True
    """It stays true through factors of one, such as the flag in `optax.MultiSteps`."""

    def weight(self) -> jax.Array:
        if self.new is not None and self.is_unchanged is True:
            return self.new
        assert self.after is not None and self.exact is not None
        changed = self.after(self.exact)
        if self.new is None:
            return changed
        # Even where it is never chosen, this use of `new` tells the job that the sum is taken.
        return jnp.where(self.is_unchanged, self.new, changed)


def destination_of(update: Any) -> Destination | None:
    return getattr(update, "destination", None)


def _plain(x: Any) -> Any:
    return x.plain if destination_of(x) else x


def exact_step(x: Any) -> Any:
    """An update, or any other operand, in float32."""
    destination = destination_of(x)
    if destination and destination.exact is not None:
        return destination.exact
    return x if isinstance(x, int | float) else jnp.asarray(x, jnp.float32)


def _changed(update: Any, other: Any, operation: Operation, *, is_factor: bool = False) -> Any:
    """`operation(update, other)`, with its exact step if that can be followed."""
    destination: Destination = update.destination
    result = operation(update.plain, _plain(other))
    if destination.exact is None or not isinstance(result, jax.Array):
        return result
    if result.shape != update.shape or not jnp.issubdtype(result.dtype, jnp.floating):
        return result
    exact = operation(destination.exact, exact_step(other))
    is_unchanged = False
    if is_factor and destination.is_unchanged is not False:
        is_unchanged = destination.is_unchanged & (exact_step(other) == 1)
    value = exact.astype(result.dtype)
    if is_unchanged is not False:
        value = jnp.where(is_unchanged, result, value)
    return with_destination(value, destination._replace(exact=exact, is_unchanged=is_unchanged))


@functools.cache
def _update_type() -> Any:
    from jax.interpreters.partial_eval import DynamicJaxprTracer

    class Update(DynamicJaxprTracer):
        """Python asks the right operand first, if its class derives from the left one's."""

        __slots__ = ("destination", "plain")

        def __init__(self, plain: Any, destination: Destination) -> None:
            super().__init__(
                trace=plain._trace,
                aval=plain.aval,
                val=plain.val,
                line_info=plain._line_info,
                parent=plain.parent,
            )
            self.plain = plain
            self.destination = destination

        def __add__(self, other: Any) -> Any:
            if other is not self.destination.old:
                return _changed(self, other, operator.add)
            return jnp.asarray(self.destination.weight(), jnp.result_type(other, self))

        def __radd__(self, other: Any) -> Any:
            return self + other

        def __sub__(self, other: Any) -> Any:
            return _changed(self, other, operator.sub)

        def __rsub__(self, other: Any) -> Any:
            return -self + other

        def __neg__(self) -> Any:
            return _changed(self, 0, lambda x, _: -x)

        def __mul__(self, other: Any) -> Any:
            return _changed(self, other, operator.mul, is_factor=True)

        def __rmul__(self, other: Any) -> Any:
            return self * other

        def __truediv__(self, other: Any) -> Any:
            return _changed(self, other, operator.truediv, is_factor=True)

        def __pow__(self, other: Any) -> Any:
            return _changed(self, other, operator.pow)

        def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:
            result = self.plain.astype(dtype, *args, **kwargs)
            if self.destination.exact is None or not jnp.issubdtype(result.dtype, jnp.floating):
                return self if result is self.plain else result
            return with_destination(result, self.destination)

    def probe(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        update = Update(jax.lax.neg(x), Destination(old=x, new=jax.lax.sin(x)))
        return x + update, jax.lax.abs(update)

    traced = body_of(jax.make_jaxpr(probe)(np.float32(1)))
    negation, sine, absolute = traced.eqns
    if traced.outvars[0] is not sine.outvars[0] or absolute.invars[0] is not negation.outvars[0]:
        raise TypeError("a subclass of JAX's tracer is no longer traced as one")
    return Update


def sees_sums() -> bool:
    """Whether `with_destination` works in the current trace. It raises if JAX has changed."""
    from jax.extend.core import find_top_trace

    _update_type()
    return type(find_top_trace(())).__name__ == "DynamicJaxprTrace"


def with_destination(update: Any, destination: Destination) -> Any:
    """Use it only where JAX `sees_sums`."""
    kind = _update_type()
    return kind(_plain(update), destination) if isinstance(update, kind.__base__) else update


def leads_from(weight: Any, update: Any) -> bool:
    """Whether the update knows its sum with this weight."""
    destination = destination_of(update)
    return destination is not None and destination.old is weight
