"""The numbers that a training loop logs. What a step has measured in any case is reused."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_ext._src.chains import listener
from optax_ext._src.chains.call import Call, Recorded
from optax_ext._src.chains.listener import Record
from optax_ext._src.engine.body import squared_change
from optax_ext._src.engine.guards import sum_of_squares
from optax_ext._src.engine.plan import Leaves, Plan, Usage, plan_leaves, trained_plans
from optax_ext._src.engine.shardings import told
from optax_ext._src.formats.weight import WeightFormat
from optax_ext._src.inputs.checks import Number
from optax_ext._src.inputs.extra import Guards
from optax_ext._src.inputs.optax_internals import injected_rate
from optax_ext._src.inputs.trees import Leaf, Mismatch, PyTree, is_array, is_trainable
from optax_ext._src.state.masters import read_masters
from optax_ext._src.state.search import OwnState, find
from optax_ext.states import LossScaleState
from pallas_kernels.running.dispatch import Request
from pallas_kernels.tasks.memory import any_on_host, before_fetch
from pallas_kernels.tasks.sharding import Placement
from pallas_kernels.tracing.tracers import current_trace

Norms = dict[str, jax.Array]
"""By the leaf's path."""
Paths = tuple[str, ...]


class Measures(NamedTuple):
    """What the transformations in a chain have measured, as far as it is wanted."""

    rates: tuple[jax.Array, ...]
    norms: dict[tuple[Paths, Paths], jax.Array]
    """By the leaves whose gradients it covers as they were given, and as altered on the way."""
    grad_norms: Norms
    update_norms: Norms


NOTHING = Measures((), {}, {}, {})


def _is_at_hand(record: Record) -> bool:
    """Whether its values can be used here, rather than only within a `cond` or a `jit`."""
    return record.trace == current_trace()


def measures_of(call: Call, recorded: Recorded, weights: Mapping[int, Leaf]) -> Measures:
    """Call it in the trace that made the records."""
    if not listener.current().measures:
        return NOTHING
    leaves = gradients_of(call)
    given = dict(zip(leaves.tree.paths, leaves.grads, strict=True))
    records = list(filter(_is_at_hand, recorded.records))
    norms = {}
    for record in reversed(records):
        if record.norm is None:
            continue
        altered = [x.path for x in record.moves if x.grad is not given.get(x.path)]
        altered = [] if record.is_window else altered
        paths = [x.path for x in record.moves if x.path not in altered]
        norms[tuple(paths), tuple(altered)] = record.norm
    moves = {move.path: move for record in records for move in record.moves}
    paths = call.tree.paths
    final = [moves[paths[i]] for i in weights if paths[i] in moves]
    weights_by_path = {paths[i]: x for i, x in weights.items()}
    return Measures(
        rates=rates_used(call.state, recorded.state, recorded.records),
        norms=norms,
        grad_norms={k: x.grad_norm for k, x in moves.items() if x.grad_norm is not None},
        update_norms={
            x.path: x.update_norm
            for x in final
            if x.update_norm is not None and x.weight is weights_by_path[x.path]
        },
    )


def _is_same(state: PyTree, other: PyTree) -> bool:
    """Whether the two differ at most by fetches from host memory."""
    if state is other or type(state) is not type(other):
        return state is other
    structure: object = jax.tree.structure(state)
    if structure != jax.tree.structure(other) or not any_on_host((state, other)):
        return False
    pairs = zip(jax.tree.leaves(state), jax.tree.leaves(other), strict=True)
    return all(before_fetch(x) is before_fetch(y) for x, y in pairs)


def _recorded_rates(state: PyTree, records: Sequence[Record]) -> Sequence[Number]:
    """The rates of the one of our transformations whose state this is."""
    for record in records:
        if _is_at_hand(record) and _is_same(record.state, state):
            return record.rates
    if not isinstance(state, OwnState):
        return ()
    # Within a `cond` or a `jit`, a call gets a copy of its state.
    structure: object = jax.tree.structure(state)
    owners = {x.owner for x in records if structure == jax.tree.structure(x.state)}
    return owners.pop().rates_at(state) if len(owners) == 1 else ()


def rates_used(old: PyTree, new: PyTree, records: Sequence[Record]) -> tuple[jax.Array, ...]:
    """Those that can be known, in the order of the chain's states."""
    if own := _recorded_rates(old, records):
        return tuple(map(_as_rate, own))
    if is_array(rate := injected_rate(new)):
        return rates_used(old.inner_state, new.inner_state, records) or (_as_rate(rate),)
    pairs = []
    if isinstance(old, dict) and isinstance(new, dict):
        # `jax.tree` would sort the groups of `optax.partition`, which run in their dict's order.
        pairs = [(old[key], new[key]) for key in new if key in old]
    elif isinstance(old, tuple) and isinstance(new, tuple):
        pairs = list(zip(old, new, strict=False))
    return tuple(rate for pair in pairs for rate in rates_used(*pair, records))


def _as_rate(x: Number) -> jax.Array:
    return jnp.asarray(x, jnp.result_type(x, "float32"))


def gradients_of(call: Call) -> Leaves:
    try:
        return plan_leaves(call.grads, call.params, template=call.grads)
    except Mismatch:  # tx has taken them, so they are meant to differ from the parameters.
        return plan_leaves(call.grads, None, template=call.grads)


class GradientNorms:
    """The unscaled norms of the gradients that a call reads."""

    def __init__(self, call: Call, usage: Usage, request: Request) -> None:
        self._request = request
        plans = trained_plans(gradients_of(call), usage, normed=True)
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
