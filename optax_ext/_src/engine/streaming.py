"""Passes arrays that lie in host memory through the device, a layer or a leaf at a time.

The rest of the library sees such an array fetched whole. A job takes it from before that fetch, and
writes its result to the host. JAX then drops each fetch that nothing else reads.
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
from pallas_kernels.sharding import Placement
from pallas_kernels.task import Arrays

Perform = Callable[[Job, jax.Array | None], Arrays]
"""Runs a job whose arrays are on the device. It gets the layer that they were cut from, if any."""

_FEWEST_ALONE = 2**12
_MOST_LAYERS = 256


def is_streamed(job: Job) -> bool:
    """Small leaves are fetched all at once instead."""
    return places.any_on_host(job) and any(x.size >= _FEWEST_ALONE for x in jax.tree.leaves(job))


def is_stack(shape: tuple[int, ...], placement: Placement) -> bool:
    return len(shape) > 2 and 1 < shape[0] <= _MOST_LAYERS and not any(placement.spec[:1])


def against_layers(job: Job) -> str | None:
    """Why a streamed job needs its whole leaf on the device."""
    if not is_stack(job.plan.shape, job.plan.placement):
        return "it is no stack of layers along a first axis that each device holds whole"
    if isinstance(job.plan.grad, RowGrad):
        return "its gradient is a RowGrad"
    return "per_leaf=True reads it whole" if UPDATE_NORM in job.results else None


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


def _by_layers(job: Job, perform: Perform) -> Arrays:
    layers = job.plan.shape[0]
    first = layer_of(job, 0)
    types = jax.eval_shape(lambda: perform(cut_out(first), jnp.int32(0)))

    def stack(name: str) -> jax.Array:
        if name in job.arrays:
            return job.arrays[name]
        like = places.fetched(next(x for x in jax.tree.leaves(job) if x.shape == job.plan.shape))
        return places.split_like(jnp.zeros_like(like, types[name].dtype), like)

    def update(carry: tuple[Arrays, Job], numbers: tuple[jax.Array, jax.Array]) -> PyTree:
        stacks, current = carry
        layer, next_layer = numbers
        latest = dataclasses.replace(
            job, arrays={k: stacks.get(k, x) for k, x in job.arrays.items()}
        )
        following = layer_of(latest, next_layer)
        results = perform(cut_out(current), layer)
        # Unless it is certain that a stack is read before it is written, XLA copies it.
        following, results = places.fenced((following, results))
        return (with_layer(stacks, results, layer), following), None

    stacks = {name: stack(name) for name in job.results}
    return lax.scan(update, (stacks, first), layers_and_next(layers))[0][0]


def update(jobs: Sequence[Job], perform: Sequence[Perform]) -> list[Arrays]:
    """Each job's results, in the memory of the arrays that they replace."""
    results: list[Arrays] = []
    for job, own in zip(jobs, perform, strict=True):
        if len(results) > 1:  # A leaf is fetched while the one before it is updated, and no sooner.
            job, results[-2] = places.fenced((job, results[-2]))
        whole = against_layers(job)
        written = own(places.in_device_memory(job), None) if whole else _by_layers(job, own)
        results.append(places.back_in_memory_of(written, job.arrays))
    return results


def total(jobs: Sequence[Job], perform: Perform) -> list[Arrays]:
    """Each job's sums."""
    sums: list[Arrays] = []
    for job in jobs:
        if len(sums) > 1:
            job, sums[-2] = places.fenced((job, sums[-2]))
        if against_layers(job):
            sums.append(perform(places.in_device_memory(job), None))
        else:
            layers = jnp.arange(job.plan.shape[0], dtype=jnp.int32)
            each = lax.map(lambda i, job=job: perform(cut_out(layer_of(job, i)), i), layers)
            sums.append(jax.tree.map(jnp.sum, each))
    return sums
