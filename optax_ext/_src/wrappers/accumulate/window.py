"""The state of `accumulate`, and what one call does to its window."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optax_ext._src.inputs import checks
from optax_ext._src.inputs.extra import Extra, Guards
from optax_ext._src.inputs.trees import PyTree
from optax_ext._src.state.counts import has_skipped
from optax_ext._src.state.search import WindowState
from optax_ext._src.state.windows import counted, is_asked_to_close, with_a_skip
from optax_ext.states import WeightedAccumulateState


def _batch_weight(state: WindowState, extra: Extra) -> jax.Array | None:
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


class Window:
    """The window, as it stands once the gradient of this call is added."""

    def __init__(self, state: WindowState, length: ArrayLike, guards: Guards, extra: Extra) -> None:
        self._state = state
        self.overflowed: jax.Array | None = None
        self.number = state.micro_step + 1
        self.closes = (self.number >= length) | is_asked_to_close(extra)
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

    def next_state(self, total: PyTree, inner: PyTree) -> WindowState:
        """A spoiled window counts as a skip of the optimizer too."""
        old, closes, spoiled = self._state, self.closes, self.spoiled
        skipped = closes & (spoiled | has_skipped(old.inner_state, inner))
        inner = with_a_skip(inner, closes & spoiled)
        counters = {
            "micro_step": jnp.where(closes, 0, self.number),
            "windows": counted(old.windows, closes & ~skipped),
            "spoiled": spoiled & ~closes,
            "skipped_windows": counted(old.skipped_windows, skipped),
        }
        if isinstance(old, WeightedAccumulateState):
            counters["total_weight"] = jnp.where(closes, 0, self.total_weight)
        if (dropped := self.overflowed) is not None:
            counters = {k: jnp.where(dropped, getattr(old, k), x) for k, x in counters.items()}
        return old._replace(inner_state=inner, total=total, **counters)
