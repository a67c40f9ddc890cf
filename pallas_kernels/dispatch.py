"""Hands each task to its backend. Pallas is imported only once a kernel is chosen."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from pallas_kernels import cpu, xla
from pallas_kernels.choice import Request
from pallas_kernels.target import Target, for_target
from pallas_kernels.task import Arrays, Scalars, Task

T = TypeVar("T")


def _targeted(function: Callable[..., T], request: Request, *args: Any) -> T:
    if not request.interpret:
        return for_target(functools.partial(function, request), *args)
    # The interpreters have side effects, which JAX must see while it traces.
    meshes = {jax.typeof(x).sharding.mesh for x in jax.tree.leaves(args)}
    partitioned = any(mesh.size > 1 and not mesh.are_all_axes_manual for mesh in meshes)
    return function(request, Target(partitioned=partitioned), *args)


def _run(request: Request, target: Target, tasks: Sequence[Task], scalars: Scalars) -> list[Arrays]:
    backends = [request.choose(task, target).backend for task in tasks]

    def share(backend: str) -> list[Task]:
        return [task for task, chosen in zip(tasks, backends, strict=True) if chosen == backend]

    plain = cpu if target.platform == "cpu" and not target.partitioned else xla
    results = {"xla": iter(plain.run(share("xla"), scalars))}
    mode = {"in_place": target.in_place, "interpret": request.interpret}
    if "gpu" in backends:
        from pallas_kernels import gpu

        results["gpu"] = iter(gpu.run(share("gpu"), scalars, **mode))
    if "tpu" in backends:
        from pallas_kernels import tpu

        results["tpu"] = iter(tpu.run(share("tpu"), scalars, target.device, **mode))
    return [next(results[backend]) for backend in backends]


def add(sums: Sequence[Arrays]) -> Arrays:
    def add_terms(*terms: jax.Array) -> jax.Array:
        dtype = max((term.dtype for term in terms), key=lambda dtype: dtype.itemsize)
        return jnp.stack([term.astype(dtype) for term in terms]).sum()

    return jax.tree.map(add_terms, *sums)


def _total(request: Request, target: Target, tasks: Sequence[Task]) -> Arrays:
    on_gpu, sums = [], []
    for task in tasks:
        # On TPU, XLA already reads each array once, and launches cost little.
        if request.choose(task, target).backend == "gpu":
            on_gpu.append(task)
        else:
            sums.append(xla.total(task))
    if on_gpu:
        from pallas_kernels import gpu

        sums.append(gpu.total(on_gpu, interpret=request.interpret))
    if target.platform == "cpu":  # Or each leaf's loop would add up all leaves' sums again.
        return {name: cpu.stored(x, x) for name, x in add(sums).items()}
    return add(sums)


def run(tasks: Sequence[Task], scalars: Scalars, request: Request) -> list[Arrays]:
    """Each task's results. If `ENABLED` is false, those that overwrite nothing are arbitrary."""
    return _targeted(_run, request, tasks, scalars)


def total(tasks: Sequence[Task], request: Request) -> Arrays:
    """The sum of each result over all elements of one or more tasks."""
    return _targeted(_total, request, tasks)
