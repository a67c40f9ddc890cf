"""The state of `accumulate`, and what one call does to its window."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optax_ext._src.engine.guards import Verdict
from optax_ext._src.inputs import checks
from optax_ext._src.inputs.extra import Extra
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


def _is_valid(weight: jax.Array) -> jax.Array:
    """A traced weight cannot raise an error, so a bad one costs its window."""
    return (weight >= 0) & (weight < jnp.inf)


def total_weight(state: WindowState, extra: Extra) -> jax.Array:
    """That of the window, with this call."""
    weight = _batch_weight(state, extra)
    if not isinstance(state, WeightedAccumulateState) or weight is None:
        return state.micro_step + 1
    return state.total_weight + jnp.where(_is_valid(weight), weight, 0)


class Window:
    """The window, as it stands once the gradient of this call is added."""

    def __init__(
        self, state: WindowState, length: ArrayLike, verdict: Verdict, extra: Extra
    ) -> None:
        self._state = state
        self.overflowed = verdict.overflowed
        self.number = state.micro_step + 1
        self.closes = (self.number >= length) | is_asked_to_close(extra)
        self.spoiled = state.spoiled | verdict.is_skipped
        self.batch_weight = _batch_weight(state, extra)
        self.total_weight = total_weight(state, extra)
        if self.batch_weight is not None:
            is_empty = self.closes & (self.total_weight == 0)
            self.spoiled |= ~_is_valid(self.batch_weight) | is_empty
        if self.overflowed is not None:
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
