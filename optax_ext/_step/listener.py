"""How our transformations report to `step`, `explain` and `interop` through any Optax wrapper.

It is a context variable rather than an extra argument, which some wrappers drop or reject.
"""

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from optax_ext._frontend.checks import Number
from optax_ext._frontend.options import Guards
from optax_ext._frontend.trees import Leaf, PyTree, is_array
from optax_ext._update.jobs import Job
from optax_ext._update.scalars import StepScalars
from pallas_kernels.dispatch import Request


class Move(NamedTuple):
    """What a transformation did with one leaf."""

    path: str
    param: Leaf
    grad: Leaf
    update: Leaf
    new_param: Leaf
    """None unless the transformation wrote the parameter itself, or left it alone."""

    @classmethod
    def idle(cls, path: str, param: Leaf, grad: Leaf) -> "Move":
        """Its update is what `optax.apply_updates` adds without changing a bit."""
        like = grad if param is None else param
        if not is_array(like) or jnp.issubdtype(jax.typeof(like).dtype, jax.dtypes.extended):
            return cls(path, param, grad, None, param)
        zeros = jnp.zeros_like(like)
        return cls(
            path, param, grad, -zeros if jnp.issubdtype(zeros.dtype, jnp.inexact) else zeros, param
        )


class Work(NamedTuple):
    """What `explain` needs to know of one leaf."""

    path: str
    state_bytes: int
    job: Job
    scalars: StepScalars
    request: Request
    note: str = ""

    def abstract(self) -> "Work":
        def kind(x: jax.Array) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(jnp.shape(x), jax.typeof(x).dtype)

        return self._replace(
            job=jax.tree.map(kind, self.job), scalars=jax.tree.map(kind, self.scalars)
        )


class Call(NamedTuple):
    """One call of the `update` of one of our transformations."""

    moves: Sequence[Move]
    guards: Guards
    request: Request
    work: Callable[[], list[Work]]
    aims_at_weights: bool
    norm: jax.Array | None
    """The unscaled norm of its gradients, if it took that."""
    rates: tuple[Number, ...]
    schedule: Callable[[jax.Array], Leaf] | None = None
    is_window: bool = False
    """Whether the norm is that of the mean of several gradients."""
    trace: object = None
    """The trace in which its values are valid."""


class Part(NamedTuple):
    """One of our transformations in a chain, with its share of the parameters and a fresh state."""

    owner: Any
    """A `Transformation`, whose module imports this one."""
    params: PyTree
    state: PyTree


class Listener:
    """The default, under a plain `init` or `update`."""

    measures: bool = False
    """Whether metrics are wanted."""

    def initialised(self, part: Part) -> None:
        pass

    def wants_params(self) -> bool:
        """Whether the update that now begins should write the parameters itself."""
        return False

    def sharding(self, path: str) -> object:
        return None

    def updated(self, call: Call) -> Call:
        """The call, with the updates that it must hand on."""
        return call


L = TypeVar("L", bound=Listener)
NOBODY = Listener()
current = contextvars.ContextVar("listener", default=NOBODY)

# A listener changes what is traced, so each gets a number of its own in the key of jit's cache.
_cache_key, _numbers = jax.make_user_context(0), itertools.count(1)


@contextlib.contextmanager
def listening(listener: L) -> Iterator[L]:
    token = current.set(listener)
    try:
        with _cache_key(0 if listener is NOBODY else next(_numbers)):
            yield listener
    finally:
        current.reset(token)
