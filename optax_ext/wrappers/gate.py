"""Steps a wrapped transformation only if a traced condition holds."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_ext._driver.body import GRAD_NORM, UPDATE_NORM
from optax_ext._driver.driver import Driver
from optax_ext._driver.listener import Call, Work
from optax_ext._frontend.trees import Leaf, PyTree, is_inexact
from optax_ext._step import norms
from optax_ext._step.application import Application
from optax_ext._step.rehearsal import Rehearsal
from optax_ext.formats.weight import PARAM, UPDATE
from optax_ext.wrappers.inner import with_old_entries
from pallas_kernels.places import split_like
from pallas_kernels.task import Arrays


class Ending(NamedTuple):
    """What either branch returns."""

    results: dict[int, Arrays]
    """For each trained leaf, what `Driver.report` takes."""
    inner_state: PyTree
    norm: jax.Array | None


def _typed_like(x: Leaf, like: Leaf) -> Leaf:
    """Both branches must return the same types, but Optax widens a moment to its gradient."""
    return split_like(jnp.asarray(x, jax.typeof(like).dtype), like) if is_inexact(like) else x


@dataclasses.dataclass(kw_only=True)
class Gate:
    driver: Driver
    inner: Callable[[], Application]
    """It is called within each branch, so that no gradient that it converts is stored."""
    rehearsal: Rehearsal
    untouched: Callable[[], dict[int, jax.Array]] = dict
    """Which leaves, or which of their rows, stay as they are even so."""
    work: Sequence[Work] = ()
    """That of the wrapped transformation, as types alone, since no value may leave a branch."""

    @property
    def facts(self) -> dict[str, Any]:
        """For the driver's report."""
        return {"rates": self.rehearsal.rates(), "lazy": self.rehearsal.lazy, "is_window": True}

    def run(self, is_open: jax.Array) -> Ending:
        return lax.cond(is_open, self._step, self._wait)

    def _unmoved(self) -> dict[int, jax.Array]:
        unmoved = self.driver.leaves.param if self.driver.writes_params else self.driver.no_update
        return {plan.position: unmoved(plan.position) for plan in self.driver.plans}

    def _ending(
        self,
        inner: Application,
        leaves: dict[int, jax.Array],
        state: PyTree,
        calls: Sequence[Call] = (),
        update_norms: norms.Norms | None = None,
    ) -> Ending:
        kind = PARAM if self.driver.writes_params else UPDATE
        results = {position: {kind: x} for position, x in leaves.items()}
        if inner.per_leaf:
            grad_norms = norms.gradient_norms(inner, self.rehearsal, calls)
            for position, result in results.items():
                path = self.driver.leaves.tree.paths[position]
                if path in grad_norms:
                    result[GRAD_NORM] = grad_norms[path]
                if kind == PARAM:
                    result[UPDATE_NORM] = jnp.float32((update_norms or {}).get(path, 0))
        norm = norms.gradient_norm(inner, self.rehearsal, calls) if inner.measures else None
        return Ending(results, state, norm)

    def _wait(self) -> Ending:
        inner = self.inner()
        return self._ending(inner, self._unmoved(), inner.state)

    def _step(self) -> Ending:
        inner = self.inner()
        writes_params = self.driver.writes_params
        outcome = inner.apply(self.rehearsal.writers) if writes_params else inner.update()
        self.work = [work.abstract() for call in outcome.calls for work in call.work]
        unmoved = self._unmoved()
        untouched = self.untouched()

        def choose(position: int, old: Leaf, new: Leaf) -> Leaf:
            if position not in unmoved:
                return old
            new = _typed_like(old if new is None else new, old)
            if (mask := untouched.get(position)) is None:
                return new
            return jnp.where(mask if np.shape(new)[:1] == mask.shape[:1] else mask.all(), old, new)

        state = with_old_entries(self.driver.leaves.tree, inner.state, outcome.state, choose)
        state = jax.tree.map(_typed_like, state, inner.state)
        leaves = {i: choose(i, old, outcome.leaves[i]) for i, old in unmoved.items()}
        update_norms = None
        if inner.per_leaf and writes_params:
            kept = [leaves[i] if i in untouched else x for i, x in enumerate(outcome.leaves)]
            update_norms = norms.update_norms(inner, outcome._replace(leaves=kept, state=state))
        return self._ending(inner, leaves, state, outcome.calls, update_norms)
