"""Makes an Optax transformation of one of ours, and takes each update through its two phases."""

import dataclasses

import jax
import optax

from optax_ext._src.chains import listener
from optax_ext._src.chains.cover import scaled_again
from optax_ext._src.chains.eager import compiled, compiled_with_extra, is_traced
from optax_ext._src.chains.handing_out import updates_of
from optax_ext._src.chains.listener import Move, Part, Record
from optax_ext._src.chains.stepping import as_stored
from optax_ext._src.contract.pending import Finished
from optax_ext._src.contract.transformation import OwnTransformation, Transformation
from optax_ext._src.engine.plan import Leaves
from optax_ext._src.inputs.extra import Extra, check_weight, handed_on
from optax_ext._src.inputs.trees import Leaf, PyTree
from optax_ext._src.state.fresh import near, unshared
from pallas_kernels.running.primitive import sees_sums
from pallas_kernels.tasks.barriers import fenced
from pallas_kernels.tasks.memory import (
    any_on_host,
    back_in_memory_of,
    before_fetch,
    fetched,
    in_device_memory,
    mapped,
)
from pallas_kernels.tracing.tracers import is_left_to_host


def _moves(leaves: Leaves, finished: Finished, updates: list[Leaf]) -> list[Move]:
    return [
        Move(
            path=leaves.tree.paths[position],
            param=leaves.param(position),
            grad=leaves.grads[position],
            update=updates[position],
            results=results,
        )
        for position, results in finished.results.items()
    ]


def drive(
    owner: Transformation, grads: PyTree, state: PyTree, params: PyTree, extra: Extra
) -> tuple[PyTree, PyTree]:
    """Arrays in host memory are fetched here, and put back at the end."""
    grads, extra = scaled_again(grads, extra)
    own_grads, own_state, own_params = in_device_memory((grads, state, as_stored(params)))
    if is_traced(state) and is_left_to_host():
        # XLA aborts if it can simplify any of the host's operations to an argument.
        own_state = jax.tree.map(lambda x: fetched(fenced(before_fetch(x))), own_state)

    pending = owner.prepare(own_grads, own_state, own_params, handed_on(extra))
    guards = pending.guards.for_call(extra)
    verdict = pending.verdict(guards)
    finished = pending.finish(verdict)

    leaves = pending.leaves
    updates = updates_of(leaves, finished, state=state, params=params)
    record = Record(
        owner=owner,
        state=state,
        has_skip_flag=len(guards.skips) > len(pending.guards.skips),
        request=pending.request,
        shardings=leaves.shardings,
        moves=_moves(leaves, finished, updates),
        norm=verdict.norm,
        finished=finished,
    )
    listener.current().records.append(record)
    return leaves.tree.build(updates), back_in_memory_of(finished.state, state)


@dataclasses.dataclass(frozen=True)
class _Driver:
    owner: Transformation

    def _init(self, params: PyTree) -> PyTree:
        fresh = self.owner.fresh_state(in_device_memory(params))
        state = near(mapped(before_fetch, params), fresh)
        listener.current().note_move(fresh, to=state)
        return state

    def init(self, params: PyTree) -> PyTree:
        # Only within one program can arrays in host memory be taken a part at a time.
        is_eager = any_on_host(params) and not is_traced(params) and not listener.is_heard()
        state = near(params, compiled(self._init, params)) if is_eager else self._init(params)
        state = unshared(state, params)
        listener.current().parts.append(Part(self.owner, params, state))
        return state

    def update(
        self, updates: PyTree, state: PyTree, params: PyTree = None, **extra: object
    ) -> tuple[PyTree, PyTree]:
        check_weight(state, extra)
        arguments = self.owner, updates, state, params
        needs_jit = self.owner.needs_jit or any_on_host((state, params))
        if needs_jit and not is_traced(updates, state, params, extra) and not sees_sums():
            return compiled_with_extra(drive, *arguments, extra=extra)
        return drive(*arguments, extra)


def for_optax(owner: Transformation) -> optax.GradientTransformationExtraArgs:
    driver = _Driver(owner)
    return OwnTransformation.of(owner, init=driver.init, update=driver.update)
