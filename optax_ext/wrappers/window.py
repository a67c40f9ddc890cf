"""The two branches of a call of `accumulate`: it closes the window, or it waits."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._frontend.places import split_like
from optax_ext._frontend.trees import (
    GRADIENT_REMEDY,
    Leaf,
    PyTree,
    Tree,
    is_inexact,
)
from optax_ext._step import metrics
from optax_ext._step.listener import Call, Work
from optax_ext._step.rehearsal import Application
from optax_ext._update import sums


class Ending(NamedTuple):
    """What either branch of a call returns."""

    moved: list[Leaf]
    """Each leaf's new value if the call writes the parameters, and else its update."""
    inner_state: PyTree
    norm: jax.Array | None = None
    rates: tuple[jax.Array, ...] = ()


def _typed_like(new: Leaf, old: Leaf) -> Leaf:
    """Both branches must return the same types, but Optax widens a moment to its gradient."""
    if not is_inexact(old):
        return new
    return split_like(jnp.asarray(new, jax.typeof(old).dtype), old)


@dataclasses.dataclass
class Window:
    """The two ways in which a call can end, once its gradient is added."""

    inner: Application
    """The inner transformation, with the sums as its gradients."""
    tree: Tree
    still: list[Leaf]
    """What `Ending.moved` holds if nothing moves."""
    sparse: dict[int, bool]
    """The leaves that may have had no gradient, and whether that goes row by row."""
    writes_params: bool
    work: Sequence[Work] = ()
    """That of the inner optimizer, as types alone, since no value may leave a branch."""

    def _measured(self, ending: Ending, state: PyTree, calls: Sequence[Call]) -> Ending:
        if not self.inner.measures:
            return ending
        rates = metrics.rates_used(self.inner.state, state, calls)
        return ending._replace(norm=metrics.gradient_norm(self.inner, calls), rates=rates)

    def wait(self) -> Ending:
        ending = Ending(self.still, self.inner.state)
        # XLA keeps only the norm and the rates of this update.
        return self._measured(ending, *self.inner.call(())[1:]) if self.inner.measures else ending

    def close(self) -> Ending:
        if self.writes_params:
            moved, state, calls = self.inner.apply()
        else:
            updates, state, calls = self.inner.call(())
            moved = self.tree.leaves_of(updates, "The update tree", GRADIENT_REMEDY)
        moved = [
            _typed_like(x, old) if is_inexact(old) else old
            for x, old in zip(moved, self.still, strict=True)
        ]
        state = jax.tree.map(_typed_like, state, self.inner.state)
        totals = Tree.of(self.inner.grads).leaves
        untouched = {i: sums.untouched(totals[i], by_rows=rows) for i, rows in self.sparse.items()}

        def unless_untouched(owner: int | None, new: Leaf, old: Leaf) -> Leaf:
            if owner not in untouched:
                return new
            mask = untouched[owner]
            return jnp.where(mask if np.shape(new)[:1] == mask.shape[:1] else mask.all(), old, new)

        moved = list(map(unless_untouched, range(len(moved)), moved, self.still))
        kept = jax.tree.map_with_path(
            lambda path, *both: unless_untouched(self.tree.owner(path), *both),
            state,
            self.inner.state,
        )
        self.work = [work.abstract() for call in calls for work in call.work()]
        return self._measured(Ending(moved, kept), state, calls)
