"""Takes one update from its plans to its jobs, and from their results to the tree of updates."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._src.chains import listener, stepping
from optax_ext._src.chains.listener import Move, Record
from optax_ext._src.chains.owner import Owner
from optax_ext._src.engine.body import GRAD_NORM, UPDATE_NORM, LeafBody, Maths
from optax_ext._src.engine.changed_sum import counters_in, stochastic_sum
from optax_ext._src.engine.job import Job
from optax_ext._src.engine.plan import Leaves, Plan, Usage, trained_plans
from optax_ext._src.engine.shardings import told
from optax_ext._src.formats.storage import Formats
from optax_ext._src.formats.weight import MASTER, PARAM, STEP, UPDATE, WeightFormat
from optax_ext._src.inputs.dtypes import is_half
from optax_ext._src.inputs.extra import Guards
from optax_ext._src.inputs.trees import Leaf, PyTree, is_half_array, is_inexact, is_numeric
from pallas_kernels.running.dispatch import Request
from pallas_kernels.running.primitive import sees_sums
from pallas_kernels.tasks.memory import before_fetch, fetched, in_memory_of
from pallas_kernels.tasks.task import Arrays
from pallas_kernels.tracing.tracers import current_trace
from pallas_kernels.tracing.update_tracer import Destination, with_destination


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
        self._is_stepping = stepping.is_stepping()
        self._plain = stepping.plain_leaves()
        self.can_offer = self._sees_sums or (leaves.has_params and self._is_stepping)
        """Whether anyone can take a new weight or an exact step from beside an update."""
        self._loses_small_steps: set[int] = set()

    def _is_plain(self, plan: Plan) -> bool:
        return plan.path in self._plain and is_half(plan.dtype)

    def offers_weight(self, plan: Plan) -> bool:
        """Whether the leaf has its new weight among its results."""
        return self.can_offer and self._moves_weights and not self._is_plain(plan)

    def offers_step(self, plan: Plan) -> bool:
        """Whether the leaf has its exact step among its results."""
        is_rounded = is_half(plan.dtype) and not self._is_plain(plan)
        return self.can_offer and is_rounded and bool(self._counters)

    def job(
        self, plan: Plan, maths: Maths, formats: Formats, arrays: Arrays, written: Sequence[str]
    ) -> Job:
        """The job that moves a leaf. Of the `arrays`, it replaces the master and the `written`."""
        is_aimed = self._moves_weights and not self._is_plain(plan)
        results = [*written, *(arrays.keys() & {MASTER} if is_aimed else ()), UPDATE]
        state_bytes = sum(x.nbytes for x in arrays.values())
        if self._moves_weights:
            arrays = arrays | {PARAM: before_fetch(self.leaves.param(plan.position))}
        if self.offers_weight(plan):
            results += [PARAM, UPDATE_NORM] if listener.current().per_leaf else [PARAM]
        # Rounding to nearest, with no master, is asked to lose small steps as PyTorch does.
        if not formats.stochastic and not formats.weight.master:
            self._loses_small_steps.add(plan.position)
        elif self.offers_step(plan):
            results.append(STEP)
        body = LeafBody(
            maths=maths,
            formats=formats,
            noisy=formats.needs_noise(writes_weight=is_aimed),
            writes_param=PARAM in results,
            update_dtype=plan.update_dtype,
            is_aimed=is_aimed,
            writes_step=STEP in results,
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

    def _destination(self, position: int, result: Arrays) -> Destination | None:
        """What lets the caller's own sum of the weight and the update take the job's results."""
        old = self.leaves.param(position)
        new = in_memory_of(result.get(PARAM), old)
        if STEP not in result:
            return None if new is None else Destination(old, new)

        def after(step: jax.Array) -> jax.Array:
            results = stochastic_sum(
                step,
                weight=old,
                format=WeightFormat(old.dtype),
                seed=self._seed,
                position=position,
                counters=self._counters,
            )
            return results[PARAM]

        return Destination(
            old,
            new,
            exact=result[STEP],
            after=after,
            old_on_device=fetched(old),
            is_aimed=self._moves_weights,
        )

    def _update(self, position: int, result: Arrays | None) -> Leaf:
        old = self.leaves.param(position)
        update = self.no_update(position) if result is None else result[UPDATE]
        update = in_memory_of(
            update, old if self.leaves.has_params else self.leaves.grads[position]
        )
        if not self._sees_sums:
            return update
        if result is None:
            return with_destination(update, Destination(old, old))
        destination = None if self._is_stepping else self._destination(position, result)
        return with_destination(update, destination) if destination else update

    def _move(self, position: int, result: Arrays, update: Leaf) -> Move:
        param = self.leaves.param(position)
        keeps_small_steps = is_half_array(param) and position not in self._loses_small_steps
        return Move(
            path=self.leaves.tree.paths[position],
            param=param,
            grad=self.leaves.grads[position],
            update=update,
            weight=in_memory_of(result.get(PARAM), param),
            step=result.get(STEP),
            half_dtype=param.dtype if keeps_small_steps else None,
            grad_norm=result.get(GRAD_NORM),
            update_norm=result.get(UPDATE_NORM),
        )

    def updates(self, results: Mapping[int, Arrays], **facts: Any) -> PyTree:
        """From the results of the leaves that have moved. The `facts` are fields of a `Record`."""
        tree = self.leaves.tree
        updates = [self._update(i, results.get(i)) for i in range(len(tree.leaves))]
        record = Record(
            owner=self._owner,
            state=self._state,
            guards=self.guards,
            request=self.request,
            moves=[self._move(i, result, updates[i]) for i, result in results.items()],
            trace=current_trace(),
            seed=self._seed,
            shardings=told(),
            **facts,
        )
        listener.current().records.append(record)
        return tree.build(updates)
