"""Takes a job a layer at a time, where the device should not hold what it needs all at once.

That is so for arrays in host memory. A job takes such an array as it is, and writes the result that
replaces it to the host too. It is also so for the temporary arrays of a large stack's prelude.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from optax_ext._src.engine.job import Job
from optax_ext._src.engine.layering import Layering, rounds_and_next
from optax_ext._src.inputs.row_grad import RowGrad
from optax_ext._src.inputs.trees import PyTree
from pallas_kernels.tasks.barriers import fenced
from pallas_kernels.tasks.memory import any_on_host, back_in_memory_of, fetched, in_device_memory
from pallas_kernels.tasks.placing import split_like
from pallas_kernels.tasks.sharding import is_stack
from pallas_kernels.tasks.task import Arrays

Perform = Callable[[list[int], list[Job], jax.Array | None], list[Arrays]]
"""Runs jobs on the device. It gets their numbers, and the layer that they were cut from, if any."""

_FEWEST_ALONE = 2**12
MOST_IN_A_ROUND = 2**23
"""Elements. Small layers are taken together, since alone they would leave an accelerator idle."""


def _is_streamed(job: Job) -> bool:
    """Small leaves are fetched all at once instead."""
    if job.layering:
        return False
    if any_on_host(job):
        return any(x.size >= _FEWEST_ALONE for x in jax.tree.leaves(job))
    is_large = job.prelude is not None and math.prod(job.plan.shape) > MOST_IN_A_ROUND
    return is_large and not against_layers(job)


def _layer_axis(job: Job) -> int | None:
    axes = job.prelude.free_axes(job.plan.placement) if job.prelude else (0,)
    return next((x for x in axes if is_stack(job.plan.shape, job.plan.placement, axis=x)), None)


def against_layers(job: Job) -> str | None:
    """Why a streamed job needs its whole leaf on the device."""
    if _layer_axis(job) is None:
        if job.prelude and is_stack(job.plan.shape, job.plan.placement):
            return "its matrices are shared out among the devices, or span its layers"
        return "it is no stack of layers, or its layers are split over devices"
    return "its gradient is a RowGrad" if isinstance(job.plan.grad, RowGrad) else None


def _layering(job: Job) -> Layering:
    axis = _layer_axis(job)
    assert axis is not None
    layers = job.plan.shape[axis]
    most = 1 if any_on_host(job) else MOST_IN_A_ROUND * layers // math.prod(job.plan.shape)
    size = max((n for n in range(1, most + 1) if layers % n == 0), default=1)
    return Layering(rounds=layers // size, size=size, axis=axis)


def _in_place(number: int, job: Job, layering: Layering, perform: Perform) -> Arrays:
    """For arrays on the device, whose layers a backend can update within their stacks."""

    def run_round(stacks: Arrays, round: jax.Array) -> tuple[Arrays, Arrays]:
        own = dataclasses.replace(job, arrays=job.arrays | stacks, layering=layering)
        (results,) = perform([number], [own.with_grad(layering.part(job.plan.grad, round))], round)
        written = {name: results.pop(name) for name in stacks}
        return written, results

    rounds = jnp.arange(layering.rounds, dtype=jnp.int32)
    stacks, terms = lax.scan(run_round, job.overwritten, rounds)
    return stacks | jax.tree.map(jnp.sum, terms)


def _by_layers(number: int, job: Job, perform: Perform) -> Arrays:
    """Each layer's arrays go into their stacks, and its scalars are added up."""
    layering = _layering(job)
    if job.works_in_place and not layering.axis and not any_on_host(job):
        return _in_place(number, job, layering, perform)
    first = layering.part(job, 0)
    (types,) = jax.eval_shape(lambda: perform([number], [first.cut_out(layering)], jnp.int32(0)))

    def stack(name: str) -> jax.Array:
        if name in job.arrays:
            return job.arrays[name]
        like = fetched(next(x for x in jax.tree.leaves(job) if x.shape == job.plan.shape))
        return split_like(jnp.zeros_like(like, types[name].dtype), like)

    def run_round(carry: tuple[Arrays, Job], numbers: tuple[jax.Array, jax.Array]) -> PyTree:
        stacks, current = carry
        round, next_round = numbers
        arrays = {name: stacks.get(name, x) for name, x in job.arrays.items()}
        following = layering.part(dataclasses.replace(job, arrays=arrays), next_round)
        (results,) = perform([number], [current.cut_out(layering)], round)
        # Unless it is certain that a stack is read before it is written, XLA copies it.
        following, results = fenced((following, results))
        written = {name: results.pop(name) for name in stacks}
        return (layering.with_part(stacks, written, round), following), results

    stacks = {name: stack(name) for name, x in types.items() if x.ndim}
    (stacks, _), terms = lax.scan(run_round, (stacks, first), rounds_and_next(layering.rounds))
    return stacks | jax.tree.map(jnp.sum, terms)


def through_device(jobs: Sequence[Job], perform: Perform) -> list[Arrays]:
    """Each job's results, in the memory of the arrays that they replace."""
    results: dict[int, Arrays] = {}
    streamed = [number for number, job in enumerate(jobs) if _is_streamed(job)]
    for turn, number in enumerate(streamed):
        job = jobs[number]
        if turn > 1:  # A leaf is fetched while the one before it is updated, and no sooner.
            earlier = streamed[turn - 2]
            job, results[earlier] = fenced((job, results[earlier]))
        if against_layers(job):
            (written,) = perform([number], [in_device_memory(job)], None)
        else:
            written = _by_layers(number, job, perform)
        results[number] = back_in_memory_of(written, job.arrays)
    if rest := [number for number in range(len(jobs)) if number not in results]:
        together = perform(rest, in_device_memory([jobs[number] for number in rest]), None)
        for number, written in zip(rest, together, strict=True):
            results[number] = back_in_memory_of(written, jobs[number].arrays)
    return [results[number] for number in range(len(jobs))]
