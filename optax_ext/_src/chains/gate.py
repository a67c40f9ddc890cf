"""Steps a wrapped transformation only if a traced condition holds."""

import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_ext._src.chains import listener
from optax_ext._src.chains.listener import NOTHING, Measures
from optax_ext._src.chains.offers import Offers
from optax_ext._src.chains.traced import TracedStep
from optax_ext._src.chains.whole_step import StepResults
from optax_ext._src.contract.pending import Finished
from optax_ext._src.engine.plan import Leaves, needs_params, trained_plans, values_of
from optax_ext._src.formats.weight import PARAM, STEP, UPDATE
from optax_ext._src.inputs.dtypes import is_half
from optax_ext._src.inputs.trees import Leaf, PyTree, is_half_array, is_inexact
from pallas_kernels.tasks.memory import (
    back_in_memory_of,
    before_fetch,
    in_device_memory,
    mapped,
)
from pallas_kernels.tasks.placing import split_like
from pallas_kernels.tasks.task import Arrays


def _typed_like(x: Leaf, like: Leaf) -> Leaf:
    """Both branches must return the same types, but Optax widens a moment to its gradient."""
    return split_like(jnp.asarray(x, jax.typeof(like).dtype), like) if is_inexact(like) else x


class Gate:
    def __init__(self, leaves: Leaves, inner: TracedStep, *, aims_at_weights: bool) -> None:
        self._leaves = leaves
        self._inner = inner
        self._offers = Offers(leaves, aims_at_weights=aims_at_weights)
        self.plans = trained_plans(leaves, inner.usage)
        # Behind the gate all gradients are float32, so only masters would show a 16-bit weight.
        has_halves = any(is_half_array(values_of(grad)) for grad in leaves.grads)
        if has_halves and not inner.keeps_masters and not leaves.has_params:
            raise needs_params("A 16-bit weight")
        self._warn_of_lost_steps()

    def _warn_of_lost_steps(self) -> None:
        moved = self._inner.moved
        is_rearranged = bool(moved.keys() - set(self._leaves.tree.paths))
        halves = [x.path for x in self.plans if is_half(x.dtype) and self._offers.new_weight(x)]
        if (lost := [path for path in halves if path not in moved]) and not is_rearranged:
            warnings.warn(
                f"{len(lost)} 16-bit weights, such as {lost[0]}, get their updates from a "
                "transformation that keeps no master weights, so their small steps are lost. Use "
                "an optax_ext optimizer, or wrap the chain in optax_ext.fuse.",
                stacklevel=2,
            )

    def run(
        self,
        is_open: jax.Array,
        grads: PyTree,
        *,
        factor: jax.Array | None = None,
        untouched: Callable[[], dict[int, jax.Array]] = dict,
    ) -> Finished:
        """`untouched` says which leaves, or which of their rows, stay as they are even so."""
        inner, meter = self._inner, listener.current().meter
        # What lies in host memory has to leave the branches there.
        homes = mapped(before_fetch, (self._unmoved(), inner.state))

        def branch(ending: Finished, known: Measures) -> PyTree:
            ending = meter.behind_a_gate(inner, inner.call_with(grads, factor), ending, known)
            return back_in_memory_of((ending.results, ending.state), homes), ending.window_norm

        ends, norm = lax.cond(
            is_open,
            lambda: branch(*self._step(inner.run(grads, factor), untouched())),
            lambda: branch(Finished(results=self._unmoved(), state=inner.state), NOTHING),
        )
        results, state = in_device_memory(ends)
        return Finished(
            results=results, state=state, rates=inner.rates(), window_norm=norm, lazy=inner.lazy
        )

    def _unmoved(self) -> dict[int, Arrays]:
        results = {x.position: {UPDATE: self._leaves.no_update(x.position)} for x in self.plans}
        for plan in self.plans:
            result = results[plan.position]
            if self._offers.new_weight(plan):
                result[PARAM] = jnp.asarray(self._leaves.param(plan.position))
            if self._offers.exact_step(plan):
                result[STEP] = result[UPDATE].astype(jnp.float32)
        return results

    def _step(
        self, stepped: StepResults, untouched: dict[int, jax.Array]
    ) -> tuple[Finished, Measures]:
        unmoved, tree, old = self._unmoved(), self._leaves.tree, self._inner.state

        def choose(position: int, old: Leaf, new: Leaf) -> Leaf:
            if position not in unmoved or new is None:
                return old
            new = _typed_like(new, old)
            if (mask := untouched.get(position)) is None:
                return new
            mask = mask if np.shape(new)[:1] == mask.shape[:1] else mask.all()
            return jnp.where(mask, old, new)

        state = jax.tree.map(_typed_like, tree.with_entries(old, stepped.state, choose), old)
        moved = {UPDATE: stepped.updates, STEP: stepped.steps, PARAM: stepped.weights}
        results = {
            position: {k: choose(position, x, moved[k].get(position)) for k, x in own.items()}
            for position, own in unmoved.items()
        }
        paths = {tree.paths[position] for position in untouched}
        norms = {k: x for k, x in stepped.measures.update_norms.items() if k not in paths}
        return Finished(results=results, state=state), stepped.measures._replace(update_norms=norms)
