"""How our transformations report to `step`, `explain` and `interop` through any Optax wrapper.

It is a context variable rather than an extra argument, which some wrappers drop or reject.
"""

import contextlib
import contextvars
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax

from optax_ext._driver.scalars import StepScalars
from optax_ext._frontend.checks import Number
from optax_ext._frontend.options import Guards
from optax_ext._frontend.trees import Leaf, PyTree, type_of
from pallas_kernels.dispatch import Request


class Move(NamedTuple):
    """What a transformation did with one leaf."""

    path: str
    param: Leaf
    grad: Leaf
    update: Leaf
    new_param: Leaf
    """None unless the transformation wrote the parameter itself, or left it alone."""
    grad_norm: jax.Array | None = None
    """That of the window's mean, where metrics for each leaf are wanted."""
    update_norm: jax.Array | None = None


class Work(NamedTuple):
    """What `explain` needs to know of one leaf."""

    path: str
    state_bytes: int
    job: Any
    """A `Job`, whose module imports this one."""
    scalars: StepScalars
    request: Request
    note: str = ""

    def abstract(self) -> "Work":
        job, scalars = jax.tree.map(type_of, (self.job, self.scalars))
        return self._replace(job=job, scalars=scalars)


class Call(NamedTuple):
    """One call of the `update` of one of our transformations."""

    owner: Any
    state: PyTree
    """The one that it was given."""
    guards: Guards
    request: Request
    moves: Sequence[Move] = ()
    work: Sequence[Work] = ()
    norm: jax.Array | None = None
    """The unscaled norm of its gradients, if it took that."""
    is_window: bool = False
    """Whether the norm is that of the mean of several gradients."""
    rates: tuple[Number, ...] = ()
    lazy: Collection[str] = ()
    """The paths of the leaves in which only the rows that have a gradient move."""
    trace: object = None
    """The trace in which its values are valid."""


class Part(NamedTuple):
    """One of our transformations in a chain, with its share of the parameters and a fresh state."""

    owner: Any
    params: PyTree
    state: PyTree


class Listener:
    """The default, under a plain `init` or `update`."""

    measures: bool = False
    """Whether metrics are wanted."""
    per_leaf: bool = False
    """Whether they are wanted for each leaf too."""
    rehearses: bool = False
    """Whether stand-ins for the updates will do."""

    def initialised(self, part: Part) -> None:
        pass

    def wants_params(self) -> bool:
        """Whether the update that now begins should write the parameters itself."""
        return False

    def sharding(self, path: str) -> object:
        return None

    def updated(self, call: Call) -> None:
        pass


L = TypeVar("L", bound=Listener)
NOBODY = Listener()
current = contextvars.ContextVar("listener", default=NOBODY)

# A listener changes what is traced, so each gets a number of its own in the key of jit's cache.
_cache_key = jax.make_user_context(0)
_numbers = itertools.count(1)


@contextlib.contextmanager
def listening(listener: L) -> Iterator[L]:
    token = current.set(listener)
    try:
        with _cache_key(0 if listener is NOBODY else next(_numbers)):
            yield listener
    finally:
        current.reset(token)


@contextlib.contextmanager
def sharing_traces() -> Iterator[None]:
    """For our own jitted functions, which no listener changes, so that one trace serves all."""
    with _cache_key(0):
        yield
