"""Records what our transformations do within any Optax wrapper, for a step and its metrics.

It is a context variable rather than an extra argument, which some wrappers drop or reject.
"""

import contextlib
import contextvars
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax

from optax_ext._src.contract.pending import Finished
from optax_ext._src.contract.transformation import Transformation
from optax_ext._src.engine.shardings import Shardings
from optax_ext._src.inputs.trees import Leaf, PyTree
from pallas_kernels.running.dispatch import Request
from pallas_kernels.tasks.task import Arrays


class Move(NamedTuple):
    """What a transformation did with one leaf that it trains."""

    path: str
    param: Leaf
    grad: Leaf
    update: Leaf
    """The very object that it handed out."""
    results: Arrays
    """All that is on offer, such as the new weight."""


class Record(NamedTuple):
    """One call of the `update` of one of our transformations."""

    owner: Transformation
    state: PyTree
    """The one that it was given."""
    has_skip_flag: bool
    request: Request
    shardings: Shardings
    moves: Sequence[Move]
    norm: jax.Array | None
    """The unscaled norm of its gradients, if its guards took that."""
    finished: Finished

    def is_at_hand(self, state: PyTree) -> bool:
        """Whether its values are valid beside this new state, and not only in a `cond` or `jit`."""
        written = set(map(id, jax.tree.leaves(self.finished.state)))
        written -= set(map(id, jax.tree.leaves(self.state)))
        return any(id(x) in written for x in jax.tree.leaves(state))


OwnerT = TypeVar("OwnerT", bound=Transformation)


class Part(NamedTuple, Generic[OwnerT]):
    """One of our transformations in a chain, with its share of the parameters and a fresh state."""

    owner: OwnerT
    params: PyTree
    state: PyTree


class Measures(NamedTuple):
    """What the transformations in a chain have measured in any case. Keys are the leaves' paths."""

    rates: tuple[jax.Array, ...]
    norms: dict[tuple[tuple[str, ...], ...], jax.Array]
    """By the leaves whose gradients it covers as they were given, and as altered on the way."""
    grad_norms: dict[str, jax.Array]
    update_norms: dict[str, jax.Array]


NOTHING = Measures((), {}, {}, {})


class Meter:
    """What `step_with_metrics` sends into a chain, since values within a `cond` have to be measured
    there. This one measures nothing."""

    is_on = False
    per_leaf = False

    def rates(self, old: PyTree, new: PyTree, records: Sequence[Record]) -> tuple[jax.Array, ...]:
        """Those of the update between these two states."""
        return ()

    def known(self, call: Any, heard: Any, weights: Mapping[int, Leaf]) -> Measures:
        """From a `Call` and its `HeardUpdate`, in the trace that made them."""
        return NOTHING

    def behind_a_gate(self, step: Any, call: Any, ending: Finished, known: Measures) -> Finished:
        """The end of a `TracedStep`'s call, with the norms of its gradients and its updates."""
        return ending


@dataclasses.dataclass
class Listener:
    meter: Meter = dataclasses.field(default_factory=Meter)
    records: list[Record] = dataclasses.field(default_factory=list)
    parts: list[Part] = dataclasses.field(default_factory=list)

    def note_move(self, state: PyTree, *, to: PyTree) -> None:
        """A part is found by its state's arrays, which a wrapper may move to host memory."""
        moved = dict(zip(map(id, jax.tree.leaves(state)), jax.tree.leaves(to), strict=True))
        self.parts = [
            part._replace(state=jax.tree.map(lambda x: moved.get(id(x), x), part.state))
            for part in self.parts
        ]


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
