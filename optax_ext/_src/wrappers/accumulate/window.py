"""The state of `accumulate`, and what one call does to its window."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optax_ext._src.chains.measures import has_skipped
from optax_ext._src.chains.parts import find, is_own, is_window, replace
from optax_ext._src.engine.scalars import next_count
from optax_ext._src.inputs import checks
from optax_ext._src.inputs.trees import PyTree
from optax_ext._src.optimizers.settings import Extra, Guards


class AccumulateState(NamedTuple):
    inner_state: PyTree
    total: PyTree
    """The sum of the window's gradients. Between windows it is left over, and never read."""
    micro_step: jax.Array
    """How many gradients the window has had."""
    windows: jax.Array
    """How many windows have ended in an update."""
    spoiled: jax.Array
    """Whether the window has had a `skip_update`."""
    skipped_windows: jax.Array


class WeightedAccumulateState(NamedTuple):
    inner_state: PyTree
    total: PyTree
    micro_step: jax.Array
    windows: jax.Array
    spoiled: jax.Array
    skipped_windows: jax.Array
    total_weight: jax.Array
    """The sum of the window's `batch_weight`s."""


State = AccumulateState | WeightedAccumulateState

for _kind in (AccumulateState, WeightedAccumulateState):
    jax.export.register_namedtuple_serialization(
        _kind, serialized_name=f"optax_ext.{_kind.__name__}"
    )


def _batch_weight(state: State, extra: Extra) -> jax.Array | None:
    given = extra.get("batch_weight")
    is_weighted = isinstance(state, WeightedAccumulateState)
    if is_weighted and given is None:
        raise ValueError(
            "accumulate(weighted=True) needs each call's weight. Pass batch_weight=, such as the "
            "number of tokens in the micro-batch."
        )
    if given is not None and not is_weighted:
        raise ValueError("accumulate would ignore batch_weight=. Build it with weighted=True.")
    return None if given is None else jnp.asarray(checks.batch_weight(given), jnp.float32)


def _is_asked_to_close(extra: Extra) -> jax.Array:
    given = extra.get("close_window")
    return jnp.asarray(
        given is not None and checks.scalar("close_window", checks.single(given)), bool
    )


def _counted(count: jax.Array, happened: jax.Array) -> jax.Array:
    return jnp.where(happened, next_count(count), count)


def _with_a_skip(state: PyTree, happened: jax.Array) -> PyTree:
    return replace(is_own, lambda x: x._replace(skipped=_counted(x.skipped, happened)), state)


def with_windows_given_up(state: PyTree, extra: Extra, *, is_dropped: jax.Array) -> PyTree:
    """If a call that was to close its windows never reached them, they end as skips."""
    if extra.get("close_window") is None:
        return state
    ends = is_dropped & _is_asked_to_close(extra)

    def ended(old: State) -> State:
        names = {"micro_step", "spoiled", "total_weight"} & set(old._fields)
        fields = {
            k: jnp.where(ends, jnp.zeros_like(x), x) for k, x in old._asdict().items() if k in names
        }
        inner = replace(is_window, ended, old.inner_state)
        return old._replace(
            inner_state=inner if find(is_window, inner) else _with_a_skip(inner, ends),
            skipped_windows=_counted(old.skipped_windows, ends),
            **fields,
        )

    return replace(is_window, ended, state)


class Window:
    """The window, as it stands once the gradient of this call is added."""

    def __init__(self, state: State, length: ArrayLike, guards: Guards, extra: Extra) -> None:
        self._state = state
        self.overflowed: jax.Array | None = None
        self.number = state.micro_step + 1
        self.closes = (self.number >= length) | _is_asked_to_close(extra)
        self.spoiled = functools.reduce(jnp.logical_or, guards.skips, state.spoiled)
        self.batch_weight = _batch_weight(state, extra)
        self.total_weight = self.number
        if isinstance(state, WeightedAccumulateState) and self.batch_weight is not None:
            # A traced weight cannot raise an error, so a bad one costs its window.
            is_valid = (self.batch_weight >= 0) & (self.batch_weight < jnp.inf)
            self.total_weight = state.total_weight + jnp.where(is_valid, self.batch_weight, 0)
            self.spoiled |= ~is_valid | (self.closes & (self.total_weight == 0))

    def drop_unless(self, is_finite: jax.Array) -> None:
        """A call that overflows changes nothing. One of weight 0 has no gradient to overflow."""
        is_empty = self.batch_weight is not None and self.batch_weight == 0
        self.overflowed = ~(is_finite | is_empty)
        self.closes &= ~self.overflowed

    @property
    def divisor(self) -> jax.Array:
        """What turns the sum into the mean."""
        return jnp.where(self.total_weight > 0, self.total_weight, 1)

    def next_state(self, total: PyTree, inner: PyTree) -> State:
        """A spoiled window counts as a skip of the optimizer too."""
        old, closes, spoiled = self._state, self.closes, self.spoiled
        skipped = closes & (spoiled | has_skipped(old.inner_state, inner))
        inner = _with_a_skip(inner, closes & spoiled)
        counters = {
            "micro_step": jnp.where(closes, 0, self.number),
            "windows": _counted(old.windows, closes & ~skipped),
            "spoiled": spoiled & ~closes,
            "skipped_windows": _counted(old.skipped_windows, skipped),
        }
        if isinstance(old, WeightedAccumulateState):
            counters["total_weight"] = jnp.where(closes, 0, self.total_weight)
        if (dropped := self.overflowed) is not None:
            counters = {k: jnp.where(dropped, getattr(old, k), x) for k, x in counters.items()}
        return old._replace(inner_state=inner, total=total, **counters)
