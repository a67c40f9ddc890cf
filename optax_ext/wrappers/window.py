"""The two branches of a call of `accumulate`: it closes the window, or it waits."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._driver.driver import Driver
from optax_ext._driver.listener import Call, Work
from optax_ext._driver.plan import values_of
from optax_ext._frontend.row_grad import RowGrad
from optax_ext._frontend.trees import Leaf, PyTree, is_inexact
from optax_ext._step.application import Application
from optax_ext._step.metrics import gradient_norm
from optax_ext._step.rehearsal import Rehearsal
from optax_ext.wrappers import sums
from optax_ext.wrappers.inner import with_old_entries
from pallas_kernels.places import split_like


class Ending(NamedTuple):
    """What either branch returns."""

    leaves: dict[int, jax.Array]
    """Each trained leaf's new value if the call writes the parameters, and else its update."""
    inner_state: PyTree
    norm: jax.Array | None


def _typed_like(x: Leaf, like: Leaf) -> Leaf:
    """Both branches must return the same types, but Optax widens a moment to its gradient."""
    return split_like(jnp.asarray(x, jax.typeof(like).dtype), like) if is_inexact(like) else x


@dataclasses.dataclass(kw_only=True)
class Window:
    """The two ways in which a call can end, once its gradient is added."""

    driver: Driver
    inner: Application
    """The wrapped transformation, with the sums as its gradients."""
    rehearsal: Rehearsal
    work: Sequence[Work] = ()
    """That of the wrapped transformation, as types alone, since no value may leave a branch."""

    def _unmoved(self) -> dict[int, jax.Array]:
        unmoved = self.driver.leaves.param if self.driver.writes_params else self.driver.no_update
        return {plan.position: unmoved(plan.position) for plan in self.driver.plans}

    def _norm(self, calls: Sequence[Call]) -> jax.Array | None:
        if not self.inner.measures:
            return None
        return gradient_norm(self.inner, self.rehearsal, calls)

    def _untouched(self) -> dict[int, jax.Array]:
        """Which leaves, or which of their rows, have had no gradient, where that is possible."""
        leaves = self.driver.leaves
        totals = leaves.tree.leaves_of(self.inner.grads, "The sum", "")
        lazy = self.rehearsal.lazy
        masks = {}
        for position in (plan.position for plan in self.driver.plans):
            grad = leaves.grads[position]
            is_lazy = leaves.tree.paths[position] in lazy
            if not is_inexact(values_of(grad)) or (is_lazy and isinstance(grad, RowGrad)):
                masks[position] = sums.untouched(totals[position], by_rows=is_lazy)
        return masks

    def wait(self) -> Ending:
        return Ending(self._unmoved(), self.inner.state, self._norm(calls=()))

    def close(self) -> Ending:
        if self.driver.writes_params:
            leaves, state, calls = self.inner.apply(self.rehearsal.writers)
        else:
            leaves, state, calls = self.inner.update()
        self.work = [work.abstract() for call in calls for work in call.work]
        unmoved = self._unmoved()
        untouched = self._untouched()

        def choose(position: int, old: Leaf, new: Leaf) -> Leaf:
            if position not in unmoved:
                return old
            new = _typed_like(old if new is None else new, old)
            if (mask := untouched.get(position)) is None:
                return new
            return jnp.where(mask if np.shape(new)[:1] == mask.shape[:1] else mask.all(), old, new)

        state = with_old_entries(self.driver.leaves.tree, self.inner.state, state, choose)
        return Ending(
            leaves={i: choose(i, old, leaves[i]) for i, old in unmoved.items()},
            inner_state=jax.tree.map(_typed_like, state, self.inner.state),
            norm=self._norm(calls),
        )
