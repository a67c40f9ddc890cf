"""Takes one update from its plans to its jobs, and from their results to the tree of updates."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._src.chains import listener
from optax_ext._src.chains.listener import Move, Record
from optax_ext._src.chains.owner import Owner
from optax_ext._src.engine.body import GRAD_NORM, UPDATE_NORM, LeafBody, Maths
from optax_ext._src.engine.changed_sum import counters_in, stochastic_sum
from optax_ext._src.engine.job import Job
from optax_ext._src.engine.plan import Leaves, Plan, Usage, trained_plans
from optax_ext._src.formats.storage import Formats
from optax_ext._src.formats.weight import MASTER, PARAM, STEP, UPDATE
from optax_ext._src.inputs.dtypes import is_half
from optax_ext._src.inputs.extra import Guards
from optax_ext._src.inputs.trees import Leaf, PyTree, is_inexact, is_numeric
from pallas_kernels.dispatch import Request
from pallas_kernels.places import before_fetch, fetched, in_memory_of
from pallas_kernels.task import Arrays
from pallas_kernels.tracing.primitive import sees_sums
from pallas_kernels.tracing.tracers import current_trace
from pallas_kernels.tracing.update_tracer import Destination, destination_of, with_destination


class Driver:
    """One call of the `update` of `owner`."""

    def __init__(
        self,
        owner: Owner,
        leaves: Leaves,
        state: PyTree,
        *,
        guards: Guards,
        request: Request,
        usage: Usage = Usage(),  # noqa: B008
        seed: np.uint32 | jax.Array = np.uint32(0),  # noqa: B008
    ) -> None:
        self._seed = seed
        self._counters = counters_in(state)
        self._owner = owner
        self._state = state
        self.leaves = leaves
        self.guards = guards
        self.request = request.in_environment()
        self.plans = trained_plans(leaves, usage, normed=guards.needs_norm)
        self._moves_weights = leaves.has_params and owner.aims_at_weights
        self._sees_sums = leaves.has_params and sees_sums()
        self.offers_weights = self._moves_weights and self._sees_sums
        """Whether each leaf has its new weight among its results, beside its update."""

    def offers_step(self, plan: Plan) -> bool:
        """Whether the leaf has its exact step among its results."""
        return self._sees_sums and is_half(plan.dtype) and bool(self._counters)

    def job(
        self, plan: Plan, maths: Maths, formats: Formats, arrays: Arrays, written: Sequence[str]
    ) -> Job:
        """The job that moves a leaf. Of the `arrays`, it replaces the master and the `written`."""
        results = [*written, *arrays.keys() & {MASTER}, UPDATE]
        state_bytes = sum(x.nbytes for x in arrays.values())
        if self._moves_weights:
            arrays = arrays | {PARAM: before_fetch(self.leaves.param(plan.position))}
        if self.offers_weights:
            results += [PARAM, UPDATE_NORM] if listener.current().per_leaf else [PARAM]
        # Rounding to nearest, with no master, is asked to lose small steps as PyTorch does.
        writes_step = self.offers_step(plan) and bool(formats.stochastic or formats.weight.master)
        results += [STEP] if writes_step else []
        body = LeafBody(
            maths=maths,
            formats=formats,
            noisy=formats.needs_noise(writes_weight=PARAM in arrays),
            writes_param=self.offers_weights,
            update_dtype=plan.update_dtype,
            writes_step=writes_step,
        )
        return Job(plan, arrays, body, tuple(results), state_bytes=state_bytes)

    def no_update(self, position: int) -> Leaf:
        """What `optax.apply_updates` adds to a leaf without changing a bit."""
        like = fetched(self.leaves.tree.leaves[position])
        if not is_numeric(like):
            return None
        plan = self.leaves.plans.get(position)
        if plan is None or not is_inexact(like):
            return jnp.zeros_like(like, plan and plan.update_dtype)
        return jnp.full_like(like, -0.0, plan.update_dtype if plan.dtype.itemsize > 1 else None)

    def _update(self, position: int, result: Arrays | None) -> Leaf:
        old = self.leaves.param(position)
        update = self.no_update(position) if result is None else result[UPDATE]
        update = in_memory_of(
            update, old if self.leaves.has_params else self.leaves.grads[position]
        )
        new = old if result is None else in_memory_of(result.get(PARAM), old)
        if result is None or STEP not in result:
            return (
                with_destination(update, Destination(old, new)) if self.offers_weights else update
            )
        after = functools.partial(
            stochastic_sum,
            weight=old,
            seed=self._seed,
            position=position,
            counters=self._counters,
        )
        destination = Destination(
            old, new, exact=result[STEP], after=after, is_aimed=self._moves_weights
        )
        return with_destination(update, destination)

    def updates(self, results: Mapping[int, Arrays], **facts: Any) -> PyTree:
        """From the results of the leaves that have moved. The `facts` are fields of a `Record`."""
        tree = self.leaves.tree
        updates = [self._update(i, results.get(i)) for i in range(len(tree.leaves))]
        moves = [
            Move(
                path=tree.paths[position],
                param=self.leaves.param(position),
                grad=self.leaves.grads[position],
                weight=getattr(destination_of(updates[position]), "new", None),
                grad_norm=result.get(GRAD_NORM),
                update_norm=result.get(UPDATE_NORM),
            )
            for position, result in results.items()
        ]
        record = Record(
            self._owner, self._state, self.guards, self.request, moves, current_trace(), **facts
        )
        listener.current().records.append(record)
        return tree.build(updates)
