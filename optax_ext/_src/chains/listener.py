"""Records what our transformations do within any Optax wrapper, for a step and its metrics.

It is a context variable rather than an extra argument, which some wrappers drop or reject.
"""

import contextlib
import contextvars
import dataclasses
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np

from optax_ext._src.chains.owner import Owner
from optax_ext._src.engine.shardings import Shardings
from optax_ext._src.inputs.checks import Number
from optax_ext._src.inputs.extra import Guards
from optax_ext._src.inputs.trees import Leaf, PyTree
from pallas_kernels.running.dispatch import Request


class Move(NamedTuple):
    """What a transformation did with one leaf that it trains."""

    path: str
    param: Leaf
    grad: Leaf
    update: Leaf
    """The very object that it handed out."""
    weight: jax.Array | None
    """The new one, if it is on offer."""
    step: jax.Array | None
    """The exact update of a 16-bit weight, if it is on offer."""
    half_dtype: np.dtype | None
    """That of a 16-bit weight whose small steps are to be kept."""
    grad_norm: jax.Array | None
    """That of the window's mean, where metrics for each leaf are wanted."""
    update_norm: jax.Array | None


class Record(NamedTuple):
    """One call of the `update` of one of our transformations."""

    owner: Owner
    state: PyTree
    """The one that it was given."""
    guards: Guards
    request: Request
    moves: Sequence[Move]
    trace: object
    """The trace in which its values are valid."""
    norm: jax.Array | None = None
    """The unscaled norm of its gradients, if it took that."""
    is_window: bool = False
    """Whether the norm is that of the mean of several gradients."""
    rates: tuple[Number, ...] = ()
    lazy: Collection[str] = ()
    """The paths of the leaves in which only the rows that have a gradient move."""
    seed: np.uint32 | jax.Array | None = None
    shardings: Shardings | None = None
    """Those that it was told."""


OwnerT = TypeVar("OwnerT", bound=Owner)


class Part(NamedTuple, Generic[OwnerT]):
    """One of our transformations in a chain, with its share of the parameters and a fresh state."""

    owner: OwnerT
    params: PyTree
    state: PyTree


@dataclasses.dataclass
class Listener:
    measures: bool = False
    """Whether metrics are wanted."""
    per_leaf: bool = False
    """Whether they are wanted for each leaf too."""
    records: list[Record] = dataclasses.field(default_factory=list)
    parts: list[Part] = dataclasses.field(default_factory=list)

    def fresh(self) -> "Listener":
        """One that wants the same, and has heard nothing yet."""
        return Listener(measures=self.measures, per_leaf=self.per_leaf)


_current = contextvars.ContextVar[Listener]("listener")
_cache_key = jax.make_user_context(0)
_numbers = itertools.count(1)


def current() -> Listener:
    """If nobody listens, one that is thrown away."""
    return _current.get(Listener())


def is_heard() -> bool:
    return _current.get(None) is not None


@contextlib.contextmanager
def listening(listener: Listener, *, retraces: bool = False) -> Iterator[Listener]:
    """If it `retraces`, it also hears a jitted function that JAX has traced before."""
    token = _current.set(listener)
    try:
        with _cache_key(next(_numbers) if retraces else _cache_key.value):
            yield listener
    finally:
        _current.reset(token)
