"""Chooses each task's backend, and hands the task to it."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
from jax import lax

from pallas_kernels import backends
from pallas_kernels.jax_internals import for_target
from pallas_kernels.target import Target
from pallas_kernels.task import Arrays, Scalars, Task, add

T = TypeVar("T")


class Choice(NamedTuple):
    backend: str
    reason: str


@dataclasses.dataclass(frozen=True)
class Request:
    """The backend that the caller wants: "auto", "xla", "cpu", "gpu" or "tpu"."""

    backend: str = "auto"
    interpret: bool = False

    def choose(self, task: Task, scalars: Scalars, target: Target) -> Choice:
        """Raises if a forced backend cannot run on the target at all."""
        if self.backend == "xla":
            return Choice("xla", 'backend="xla"')
        forced = self.backend != "auto"
        name = self.backend if forced else backends.KERNEL_OF_PLATFORM.get(target.platform or "")
        if name is None or target.platform is None:
            return Choice("xla", f"no kernel for {target.platform or 'a portable program'}")
        if target.device is None and not forced:
            return Choice("xla", "an exported program may run on any chip")
        kernel = backends.load(name)
        reason = kernel.obstacle(target)
        if reason and forced:
            raise ValueError(f'backend="{name}" cannot run: {reason}. Or use backend="auto".')
        reason = (
            reason
            or _beyond_any_kernel(task, target)
            or (None if forced else kernel.drawback(task, target))
            or kernel.objection(task, scalars, target)
        )
        if reason:
            return Choice("xla", reason)
        how = "interpreted" if target.interpret else "in place"
        return Choice(name, f"{name.upper()} kernel, {how}")


def _beyond_any_kernel(task: Task, target: Target) -> str | None:
    if target.partitioned:
        return "a kernel would gather it: use an explicit mesh or pass shardings= to step"
    if not all(isinstance(side, int) for side in task.shape):
        return "its shape is symbolic"
    return None if task.size else "it is empty"


def _positions_by_backend(
    request: Request, target: Target, tasks: Sequence[Task], scalars: Scalars
) -> dict[str, list[int]]:
    positions = collections.defaultdict(list)
    for position, task in enumerate(tasks):
        positions[request.choose(task, scalars, target).backend].append(position)
    return positions


def _run(request: Request, target: Target, tasks: Sequence[Task], scalars: Scalars) -> list[Arrays]:
    results: dict[int, Arrays] = {}
    for name, positions in _positions_by_backend(request, target, tasks, scalars).items():
        share = [tasks[position] for position in positions]
        results.update(zip(positions, backends.load(name).run(share, scalars, target), strict=True))
    return [results[position] for position in range(len(tasks))]


def _total(request: Request, target: Target, tasks: Sequence[Task]) -> Arrays:
    terms = []
    for name, positions in _positions_by_backend(request, target, tasks, {}).items():
        terms += backends.load(name).sums([tasks[position] for position in positions], target)
    return add(terms)


def targeted(function: Callable[..., T], request: Request, *args: Any) -> T:
    """Calls `function(target, *args)`, with as much known of the target as the request allows."""
    if request.backend != "xla":
        return for_target(function, *args, interpret=request.interpret)
    cpu = Target("cpu", partitioned=jax.device_count() > 1)
    return lax.platform_dependent(
        *args, cpu=functools.partial(function, cpu), default=functools.partial(function, Target())
    )


def run(tasks: Sequence[Task], scalars: Scalars, request: Request) -> list[Arrays]:
    """Each task's results. If `ENABLED` is false, those that overwrite nothing are arbitrary."""
    return targeted(functools.partial(_run, request), request, tasks, scalars)


def total(tasks: Sequence[Task], request: Request) -> Arrays:
    """The sum of each result over all elements of one or more tasks."""
    return targeted(functools.partial(_total, request), request, tasks)
