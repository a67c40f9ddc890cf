"""Hands jobs their arrays from where those come, which saves XLA from copying them.

An array that was fetched from host memory is taken from there, a layer at a time. A gradient that
was widened or scaled is taken as it was before. JAX then drops the fetch or the product as unused.
"""

import dataclasses
from collections.abc import Sequence

import jax

from optax_ext._src.engine import work
from optax_ext._src.engine.job import Job
from optax_ext._src.engine.scalars import StepScalars
from pallas_kernels.running.dispatch import Request
from pallas_kernels.tasks.memory import before_fetch, in_device_memory, mapped
from pallas_kernels.tasks.origin import origin_of
from pallas_kernels.tasks.task import Arrays

_run = jax.jit(work.run, static_argnums=2)
_total = jax.jit(work.total, static_argnums=1)


def _at_its_sources(job: Job, *, is_read_twice: bool) -> Job:
    array, factor, source = origin_of(job.plan.grad, is_read_twice=is_read_twice)
    plan = dataclasses.replace(job.plan, grad=array, grad_factor=factor, source=source)
    return dataclasses.replace(job, plan=plan, arrays=mapped(before_fetch, job.arrays))


def results_of(
    jobs: Sequence[Job], step: StepScalars, request: Request, *, is_read_twice: bool
) -> dict[int, Arrays]:
    """By each leaf's position, on the device. `is_read_twice` if a norm has read the gradients."""
    results = _run(
        [_at_its_sources(job, is_read_twice=is_read_twice) for job in jobs], step, request
    )
    return {job.plan.position: in_device_memory(x) for job, x in zip(jobs, results, strict=True)}


def total_of(jobs: Sequence[Job], request: Request, *, carried: Arrays) -> Arrays:
    jobs = [_at_its_sources(job, is_read_twice=True) for job in jobs]
    return _total(jobs, request, carried=carried)
