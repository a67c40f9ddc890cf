"""The share of the squared norm that each place in the backward pass has had in earlier steps."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

_RATE = 0.1
_SMALLEST = 1e-12
"""A forecast divides by a share, and 0 marks an entry that is not in use."""


class Shares:
    def __init__(self, stored: jax.Array, sizes: Sequence[float]) -> None:
        """`sizes` are the elements at each place. If places are too many, neighbours share one."""
        self._stored = stored
        used = min(len(sizes), len(stored))
        self._entries = np.arange(len(sizes)) * used // len(sizes)
        by_entry = np.bincount(self._entries, sizes, minlength=len(stored))
        # Those of a backward pass with other places say nothing of this one.
        is_learnt = jnp.count_nonzero(stored) == used
        self._old = jnp.where(is_learnt, stored, np.float32(by_entry / sum(sizes)))
        reached = jnp.cumsum(self._old[self._entries] * np.float32(sizes / by_entry[self._entries]))
        self.reached = reached / reached[-1]
        """For each place, the share of it and of all before it."""

    def after(self, squares: jax.Array) -> jax.Array:
        """What to store after a step with this sum of squares at each place."""
        total = squares.sum()
        own = jax.ops.segment_sum(squares / total, self._entries, len(self._stored))
        mean = (1 - _RATE) * self._old + _RATE * own.astype(self._old.dtype)
        new = jnp.where(self._old > 0, jnp.maximum(mean, _SMALLEST), 0)
        return jnp.where(jnp.isfinite(total) & (total > 0), new, self._stored)
