"""Passes arrays that lie in host memory through the device, a layer or a leaf at a time.

A job takes such an array as it is, and writes the result that replaces it to the host too.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_ext._src.engine.body import UPDATE_NORM
from optax_ext._src.engine.job import Job
from optax_ext._src.inputs.row_grad import RowGrad
from optax_ext._src.inputs.trees import PyTree
from pallas_kernels import places
from pallas_kernels.sharding import is_stack
from pallas_kernels.task import Arrays

Perform = Callable[[list[int], list[Job], jax.Array | None], list[Arrays]]
"""Runs jobs on the device. It gets their numbers, and the layer that they were cut from, if any."""

_FEWEST_ALONE = 2**12


def _is_streamed(job: Job) -> bool:
    """Small leaves are fetched all at once instead."""
    return places.any_on_host(job) and any(x.size >= _FEWEST_ALONE for x in jax.tree.leaves(job))


def against_layers(job: Job) -> str | None:
    """Why a streamed job needs its whole leaf on the device."""
    if not is_stack(job.plan.shape, job.plan.placement):
        return "it is no stack of layers, or its layers are split over devices"
    if isinstance(job.plan.grad, RowGrad):
        return "its gradient is a RowGrad"
    return "per_leaf=True reads it whole" if UPDATE_NORM in job.results else None


@jax.named_scope("optax_ext_fetch")
def layer_of(tree: PyTree, layer: jax.Array | int) -> PyTree:
    """That layer of each array, on the device. It keeps its first axis, of length 1."""

    def cut(x: jax.Array) -> jax.Array:
        own = lax.dynamic_slice_in_dim(x, layer, 1) if x.ndim and len(x) > 1 else x
        return jax.device_put(own, jax.memory.Space.Device) if places.is_on_host(x) else own

    return jax.tree.map(cut, tree)


def with_layer(stacks: Arrays, layers: Arrays, layer: jax.Array) -> Arrays:
    def put(stack: jax.Array, x: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(stack, places.in_memory_of(x, stack), layer, 0)

    return jax.tree.map(put, stacks, layers)


def layers_and_next(layers: int, *, reverse: bool = False) -> tuple[jax.Array, jax.Array]:
    """What a scan slices to learn each round's layer, and the one to fetch meanwhile.

    A loop must not compute the second from its counter: the XLA of JAX 0.10.2 and 0.11.0 replaces
    the index `min(i + 1, last)` of a slice by `i`.
    """
    numbers = np.arange(layers, dtype=np.int32)
    following = np.clip(numbers + (-1 if reverse else 1), 0, layers - 1)
    return jnp.asarray(numbers), jnp.asarray(following)


def cut_out(job: Job) -> Job:
    """For a job whose arrays hold one layer of its leaf."""
    plan = dataclasses.replace(job.plan, shape=(1, *job.plan.shape[1:]))
    return dataclasses.replace(job, plan=plan, in_one_layer=False, is_cut_out=True)


def _by_layers(number: int, job: Job, perform: Perform) -> Arrays:
    """Each layer's arrays go into their stacks, and its scalars are added up."""
    first = layer_of(job, 0)
    (types,) = jax.eval_shape(lambda: perform([number], [cut_out(first)], jnp.int32(0)))

    def stack(name: str) -> jax.Array:
        if name in job.arrays:
            return job.arrays[name]
        like = places.fetched(next(x for x in jax.tree.leaves(job) if x.shape == job.plan.shape))
        return places.split_like(jnp.zeros_like(like, types[name].dtype), like)

    def run_layer(carry: tuple[Arrays, Job], numbers: tuple[jax.Array, jax.Array]) -> PyTree:
        stacks, current = carry
        layer, next_layer = numbers
        arrays = {name: stacks.get(name, x) for name, x in job.arrays.items()}
        following = layer_of(dataclasses.replace(job, arrays=arrays), next_layer)
        (results,) = perform([number], [cut_out(current)], layer)
        # Unless it is certain that a stack is read before it is written, XLA copies it.
        following, results = places.fenced((following, results))
        written = {name: results.pop(name) for name in stacks}
        return (with_layer(stacks, written, layer), following), results

    stacks = {name: stack(name) for name, x in types.items() if x.ndim}
    (stacks, _), terms = lax.scan(run_layer, (stacks, first), layers_and_next(job.plan.shape[0]))
    return stacks | jax.tree.map(jnp.sum, terms)


def through_device(jobs: Sequence[Job], perform: Perform) -> list[Arrays]:
    """Each job's results, in the memory of the arrays that they replace."""
    results: dict[int, Arrays] = {}
    streamed = [number for number, job in enumerate(jobs) if _is_streamed(job)]
    for turn, number in enumerate(streamed):
        job = jobs[number]
        if turn > 1:  # A leaf is fetched while the one before it is updated, and no sooner.
            earlier = streamed[turn - 2]
            job, results[earlier] = places.fenced((job, results[earlier]))
        if against_layers(job):
            (written,) = perform([number], [places.in_device_memory(job)], None)
        else:
            written = _by_layers(number, job, perform)
        results[number] = places.back_in_memory_of(written, job.arrays)
    if rest := [number for number in range(len(jobs)) if number not in results]:
        together = perform(rest, places.in_device_memory([jobs[number] for number in rest]), None)
        for number, written in zip(rest, together, strict=True):
            results[number] = places.back_in_memory_of(written, jobs[number].arrays)
    return [results[number] for number in range(len(jobs))]
