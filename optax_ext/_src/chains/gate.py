"""Steps a wrapped transformation only if a traced condition holds."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_ext._src.chains import listener
from optax_ext._src.chains import measures as metrics
from optax_ext._src.chains.driver import Driver
from optax_ext._src.chains.traced import TracedStep
from optax_ext._src.engine.body import GRAD_NORM, UPDATE_NORM
from optax_ext._src.engine.plan import needs_params, values_of
from optax_ext._src.formats.weight import PARAM, STEP, UPDATE
from optax_ext._src.inputs.dtypes import is_half
from optax_ext._src.inputs.trees import Leaf, PyTree, is_half_array, is_inexact
from pallas_kernels.tasks.memory import back_in_memory_of, before_fetch, fetched, mapped
from pallas_kernels.tasks.placing import split_like
from pallas_kernels.tasks.task import Arrays


class Ending(NamedTuple):
    """What either branch returns."""

    results: dict[int, Arrays]
    """For each trained leaf, what `Driver.updates` takes."""
    inner_state: PyTree
    norm: jax.Array | None = None


def _typed_like(x: Leaf, like: Leaf) -> Leaf:
    """Both branches must return the same types, but Optax widens a moment to its gradient."""
    return split_like(jnp.asarray(x, jax.typeof(like).dtype), like) if is_inexact(like) else x


def _warn_of_lost_steps(driver: Driver, inner: TracedStep) -> None:
    is_rearranged = bool(inner.moved.keys() - set(driver.leaves.tree.paths))
    halves = [x.path for x in driver.plans if is_half(x.dtype) and driver.offers_weight(x)]
    if (lost := [path for path in halves if path not in inner.moved]) and not is_rearranged:
        warnings.warn(
            f"{len(lost)} 16-bit weights, such as {lost[0]}, get their updates from a "
            "transformation that keeps no master weights, so their small steps are lost. Use an "
            "optax_ext optimizer, or wrap the chain in optax_ext.fuse.",
            stacklevel=2,
        )


class Gate:
    def __init__(self, driver: Driver, inner: TracedStep) -> None:
        self._driver = driver
        self._inner = inner
        self.facts: dict[str, Any] = {"rates": inner.rates(), "lazy": inner.lazy, "is_window": True}
        """For the driver's record."""
        # Behind the gate all gradients are float32, so only masters would show a 16-bit weight.
        has_halves = any(is_half_array(values_of(grad)) for grad in driver.leaves.grads)
        if has_halves and not inner.keeps_masters and not driver.leaves.has_params:
            raise needs_params("A 16-bit weight")
        _warn_of_lost_steps(driver, inner)

    def run(
        self,
        is_open: jax.Array,
        grads: PyTree,
        untouched: Callable[[], dict[int, jax.Array]] = dict,
    ) -> Ending:
        """`untouched` says which leaves, or which of their rows, stay as they are even so."""
        # What lies in host memory has to leave the branches there.
        homes = Ending(self._unmoved(), self._inner.call_with(grads).state)
        homes = mapped(before_fetch, homes)
        return lax.cond(
            is_open,
            lambda: back_in_memory_of(self._step(grads, untouched()), homes),
            lambda: back_in_memory_of(self._wait(grads), homes),
        )

    def _unmoved(self) -> dict[int, Arrays]:
        driver = self._driver
        results = {x.position: {UPDATE: driver.no_update(x.position)} for x in driver.plans}
        for plan in driver.plans:
            result = results[plan.position]
            if driver.offers_weight(plan):
                result[PARAM] = jnp.asarray(fetched(driver.leaves.param(plan.position)))
            if driver.offers_step(plan):
                result[STEP] = result[UPDATE].astype(jnp.float32)
        return results

    def _wait(self, grads: PyTree) -> Ending:
        ending = Ending(self._unmoved(), self._inner.call_with(grads).state)
        return self._measured(ending, grads, weights={}, known=metrics.NOTHING)

    def _step(self, grads: PyTree, untouched: dict[int, jax.Array]) -> Ending:
        outcome = self._inner.run(grads)
        unmoved = self._unmoved()

        def choose(position: int, old: Leaf, new: Leaf) -> Leaf:
            if position not in unmoved or new is None:
                return old
            new = _typed_like(new, old)
            if (mask := untouched.get(position)) is None:
                return new
            return jnp.where(mask if np.shape(new)[:1] == mask.shape[:1] else mask.all(), old, new)

        old = self._inner.call_with(grads).state
        state = self._driver.leaves.tree.with_entries(old, outcome.state, choose)
        moved = {UPDATE: outcome.updates, STEP: outcome.steps, PARAM: outcome.weights}
        results = {
            position: {
                kind: choose(position, x, moved[kind].get(position)) for kind, x in own.items()
            }
            for position, own in unmoved.items()
        }
        paths = {self._driver.leaves.tree.paths[position] for position in untouched}
        norms = {k: x for k, x in outcome.measures.update_norms.items() if k not in paths}
        return self._measured(
            Ending(results, jax.tree.map(_typed_like, state, old)),
            grads,
            weights={i: result[PARAM] for i, result in results.items() if PARAM in result},
            known=outcome.measures._replace(update_norms=norms),
        )

    def _measured(
        self, ending: Ending, grads: PyTree, weights: dict[int, Leaf], known: metrics.Measures
    ) -> Ending:
        """The ending with its norms, as far as they are wanted."""
        if not listener.current().measures:
            return ending
        call = self._inner.call_with(grads)
        norms = metrics.GradientNorms(call, self._inner.usage, self._inner.request)
        if listener.current().per_leaf:
            grad_norms = norms.by_leaf(known)
            moved = metrics.update_norms(call, weights, ending.inner_state, known.update_norms)
            for position, result in ending.results.items():
                path = call.tree.paths[position]
                result[UPDATE_NORM] = jnp.float32(moved.get(path, 0))
                if path in grad_norms:
                    result[GRAD_NORM] = grad_norms[path]
        return ending._replace(norm=norms.together(known))
