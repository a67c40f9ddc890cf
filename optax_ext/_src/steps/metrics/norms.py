"""The norms of a step's gradients and of its updates."""

import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from optax_ext._src.chains.call import Call
from optax_ext._src.chains.listener import Measures
from optax_ext._src.engine.body import squared_change
from optax_ext._src.engine.guards import sum_of_squares
from optax_ext._src.engine.plan import Plan, Usage, trained_plans
from optax_ext._src.engine.shardings import told
from optax_ext._src.formats.weight import WeightFormat
from optax_ext._src.inputs.extra import Guards
from optax_ext._src.inputs.trees import Leaf, PyTree, is_trainable
from optax_ext._src.state.masters import read_masters
from optax_ext._src.state.search import find
from optax_ext.states import LossScaleState
from pallas_kernels.running.dispatch import Request
from pallas_kernels.tasks.sharding import Placement

Norms = dict[str, jax.Array]
"""By the leaf's path."""


class GradientNorms:
    """The unscaled norms of the gradients that a call reads."""

    def __init__(self, call: Call, usage: Usage, request: Request) -> None:
        self._request = request
        plans = trained_plans(call.gradients(), usage)
        self.plans = {plan.path: plan for plan in plans if plan.grad is not None}
        scales = [x.loss_scale for x in find(LossScaleState, call.state)]
        self._scale = scales[-1] if scales else Guards().for_call(call.extra).grad_scale

    def _of(self, plans: Sequence[Plan]) -> jax.Array:
        return sum_of_squares(plans, self._request).unscaled_norm(self._scale)

    def together(self, known: Measures) -> jax.Array:
        left = dict(self.plans)
        norms = []
        for (paths, altered), norm in known.norms.items():
            if left.keys() & paths and not left.keys() & altered:
                norms.append(norm)
                left = {path: left[path] for path in left.keys() - set(paths)}
        if left or not norms:
            norms.append(self._of([plan for path, plan in self.plans.items() if path in left]))
        return functools.reduce(jnp.hypot, norms)

    def by_leaf(self, known: Measures) -> Norms:
        return {
            path: known.grad_norms[path] if path in known.grad_norms else self._of([plan])
            for path, plan in self.plans.items()
        }


def update_norms(call: Call, weights: Mapping[int, Leaf], state: PyTree, known: Norms) -> Norms:
    """How far each master has moved, or each weight that has none.

    A leaf that one of our jobs writes is `known`, since XLA would have to copy it.
    """
    tree = call.tree
    masters_before = read_masters(call.state, call.params)
    masters_after = read_masters(state, tree.filled(weights))
    norms = dict(known)
    for position, new in weights.items():
        name, path, old = tree.names[position], tree.paths[position], tree.leaves[position]
        if path not in known and is_trainable(old) and new is not old:
            format = WeightFormat(jax.typeof(old).dtype)
            before = masters_before.get(name, format.as_stored(jnp.asarray(old), None))
            after = masters_after.get(name, format.as_stored(new, None))
            placement = Placement.of(old, told().get(path))
            axes = placement.splitting_axes if placement.mesh.manual_axes else ()
            norms[path] = jnp.sqrt(lax.psum(squared_change(before, after).sum(), axes))
    return norms
