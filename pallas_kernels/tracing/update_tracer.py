"""A tracer for an update, which remembers the weight that it belongs to.

Optax hands back an update, and the caller adds it to the weight. Our kernels write the new weight
themselves. So `weight + update` returns that new weight, and JAX drops the update as unused.

A later transformation may change the update first. In 16 bits its sum with the weight would then
lose every small step. So the tracer repeats Python's arithmetic on the exact float32 step, and
rounds the final sum stochastically.

The caller may also add the update in a way that is not seen here. So its plain value is aimed: it
is the new 16-bit weight less the old one, and is aimed again after each scale.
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
    old_on_device: Any = None
    """`old`, fetched if it lies in host memory."""
    is_unchanged: bool | jax.Array = True
    """It stays true through boolean factors that are true, such as that of `optax.MultiSteps`."""
    is_aimed: bool = True
    """False for a bare direction, until it is scaled."""
    is_step: bool | jax.Array = True
    """False where a copy of the weight was added. What is no step must not be aimed."""

    def weight(self) -> jax.Array:
        if self.new is not None and self.is_unchanged is True:
            return self.new
        assert self.after is not None and self.exact is not None
        changed = self.after(self.exact)
        if self.new is None or self.is_unchanged is False:
            return changed
        return jnp.where(self.is_unchanged, self.new, changed)


def aimed(old: jax.Array, new: jax.Array) -> jax.Array:
    """The float32 update that leads from one 16-bit weight to the other."""
    difference = new.astype(jnp.float32) - old.astype(jnp.float32)
    return jnp.where(new == old, -0.0, difference)  # Infinity less itself would be NaN.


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


def _is_followed(update: Any, result: Any) -> bool:
    """Whether the result of an operation on the update still has an exact step."""
    if update.destination.exact is None or not isinstance(result, jax.Array):
        return False
    return result.shape == update.shape and jnp.issubdtype(result.dtype, jnp.floating)


def _shifted(update: Any, term: Any, operation: Operation) -> Any:
    """The sum or the difference, whose plain value is that of plain arrays."""
    result = operation(update.plain, _plain(term))
    if not _is_followed(update, result):
        return result
    known: Destination = update.destination
    is_step = known.is_step
    if known.is_aimed:
        size = jnp.abs(known.old_on_device.astype(jnp.float32))
        is_like_weight = jnp.abs(jnp.abs(exact_step(term)) - size) <= size / 8
        is_step = is_step & ~is_like_weight
    exact = operation(known.exact, exact_step(term))
    return with_destination(
        result, known._replace(exact=exact, is_unchanged=False, is_step=is_step)
    )


def _scaled(update: Any, factor: Any, operation: Operation) -> Any:
    """The product or the quotient. After a scale, it is aimed at the stochastically rounded sum."""
    result = operation(update.plain, _plain(factor))
    if not _is_followed(update, result) or destination_of(factor):
        return result
    known: Destination = update.destination
    exact = operation(known.exact, exact_step(factor))
    if jnp.result_type(factor) == jnp.bool_ and not jnp.ndim(factor):
        is_unchanged = False if known.is_unchanged is False else known.is_unchanged & factor
        return with_destination(result, known._replace(exact=exact, is_unchanged=is_unchanged))
    known = known._replace(exact=exact, is_unchanged=False)
    if jnp.ndim(factor) and jnp.shape(factor) == update.shape:
        # This may be no step at all, but a term of a logged product with the gradient.
        return with_destination(result, known)
    known = known._replace(is_aimed=True)
    value = jnp.where(known.is_step, aimed(known.old_on_device, known.weight()), exact)
    return with_destination(value.astype(result.dtype), known)


def _is_being_recorded() -> bool:
    from jax.extend.core import find_top_trace

    return type(find_top_trace(())).__name__ == "DynamicJaxprTrace"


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
                return _shifted(self, other, operator.add)
            return jnp.asarray(self.destination.weight(), jnp.result_type(other, self))

        def __radd__(self, other: Any) -> Any:
            return self + other

        def __sub__(self, other: Any) -> Any:
            return _shifted(self, other, operator.sub)

        def __rsub__(self, other: Any) -> Any:
            return -self + other

        def __neg__(self) -> Any:
            if self.destination.exact is None:
                return -self.plain
            known = self.destination._replace(exact=-self.destination.exact, is_unchanged=False)
            return with_destination(-self.plain, known)

        def __mul__(self, other: Any) -> Any:
            return _scaled(self, other, operator.mul)

        def __rmul__(self, other: Any) -> Any:
            return self * other

        def __truediv__(self, other: Any) -> Any:
            return _scaled(self, other, operator.truediv)

        def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:
            result = self.plain.astype(dtype, *args, **kwargs)
            if self.destination.exact is None or not jnp.issubdtype(result.dtype, jnp.floating):
                return self if result is self.plain else result
            return with_destination(result, self.destination)

    def probe(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        if not _is_being_recorded():
            raise TypeError("the trace of jax.jit is no longer known")
        update = Update(jax.lax.neg(x), Destination(old=x, new=jax.lax.sin(x)))
        return x + update, jax.lax.abs(update)

    traced = body_of(jax.make_jaxpr(probe)(np.float32(1)))
    negation, sine, absolute = traced.eqns
    if traced.outvars[0] is not sine.outvars[0] or absolute.invars[0] is not negation.outvars[0]:
        raise TypeError("a subclass of JAX's tracer is no longer traced as one")
    return Update


def sees_sums() -> bool:
    """Whether `with_destination` works in the current trace. It raises if JAX has changed."""
    _update_type()
    return _is_being_recorded()


def with_destination(update: Any, destination: Destination) -> Any:
    """Use it only where JAX `sees_sums`."""
    kind = _update_type()
    return kind(_plain(update), destination) if isinstance(update, kind.__base__) else update


def leads_from(weight: Any, update: Any) -> bool:
    """Whether the update knows its sum with this weight."""
    destination = destination_of(update)
    return destination is not None and destination.old is weight
