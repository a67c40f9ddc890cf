"""Chooses each task's backend, and hands the task to it."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

from pallas_kernels.backends import interface, layers
from pallas_kernels.running import trust
from pallas_kernels.tasks.task import Arrays, Scalars, Task, add
from pallas_kernels.tracing.lowering import apart
from pallas_kernels.tracing.target import Target


class Choice(NamedTuple):
    backend: str
    reason: str


@dataclasses.dataclass(frozen=True)
class Request:
    """The backend that the caller wants: "auto", "xla", "cpu", "gpu" or "tpu"."""

    backend: str = "auto"
    interpret: bool = False
    is_switched_off: bool = False
    """Whether it is the environment that asks for XLA."""

    @property
    def is_forced(self) -> bool:
        return self.backend not in ("auto", "xla")

    def in_environment(self) -> "Request":
        """The request, with what "auto" means in this environment."""
        switch = trust.switch()
        if switch not in ("auto", "xla"):
            raise ValueError(
                f"{trust.SWITCH}={switch} is not supported. Set it to xla or auto, or force a "
                "kernel with the optimizer's backend argument."
            )
        is_off = (self.backend, switch) == ("auto", "xla")
        return Request("xla", is_switched_off=True) if is_off else self

    def choose(self, task: Task, scalars: Scalars, target: Target) -> Choice:
        """Raises if a forced backend cannot run on the target at all."""
        if self.backend == "xla":
            return Choice("xla", f"{trust.SWITCH}=xla" if self.is_switched_off else 'backend="xla"')
        forced = self.is_forced
        name = self.backend if forced else interface.KERNEL_OF_PLATFORM.get(target.platform or "")
        if name is None or target.platform is None:
            return Choice("xla", f"no kernel for {target.platform or 'a portable program'}")
        reason = (_against_forced if forced else _against_auto)(name, task, scalars, target)
        if reason:
            return Choice("xla", reason)
        how = "interpreted" if target.interpret else "in place"
        return Choice(name, f"{name.upper()} kernel, {how}")


def _is_stacked(task: Task) -> bool:
    """Whether it needs the code for blocks or layers, which is proved only once it is needed."""
    return bool(task.blocks or task.stacked or task.broadcasts)


def _against_forced(name: str, task: Task, scalars: Scalars, target: Target) -> str | None:
    kernel = interface.load(name)
    if reason := kernel.why_not_on_target(target):
        raise ValueError(f'backend="{name}" cannot run: {reason}. Or use backend="auto".')
    if reason := _beyond_any_kernel(task, scalars, target):
        return reason
    if reason := kernel.why_not_for_task(*layers.as_a_kernel_gets_it(task, scalars), target):
        return reason
    trust.prove(name, target, forced=True, stacked=_is_stacked(task))
    return None


def _against_auto(name: str, task: Task, scalars: Scalars, target: Target) -> str | None:
    if target.device is None:
        return "an exported program may run on any chip"
    if reason := trust.failure(name):
        return reason
    kernel = interface.load(name)
    reason = (
        kernel.why_not_on_target(target)
        or _beyond_any_kernel(task, scalars, target)
        or kernel.why_xla_is_faster(task, target)
    )
    if reason:
        return reason
    task, scalars = layers.as_a_kernel_gets_it(task, scalars)
    if reason := kernel.why_not_for_task(task, scalars, target):
        return reason
    trust.prove(name, target, forced=False, stacked=_is_stacked(task))
    if name in interface.UNTRIED_COMPILERS and not trust.failure(name):
        return trust.fails_to_compile(name, task, scalars, target)
    return trust.failure(name)


def _beyond_any_kernel(task: Task, scalars: Scalars, target: Target) -> str | None:
    if target.partitioned:
        return "a kernel would gather it: use optax_ext.with_shardings, or an explicit mesh"
    if not all(isinstance(side, int) for side in task.shape):
        return "its shape is symbolic"
    return layers.why_not_for_task(task, scalars) if task.size else "it is empty"


def _positions_by_backend(
    request: Request, target: Target, tasks: Sequence[Task], scalars: Scalars
) -> dict[str, list[int]]:
    positions = collections.defaultdict(list)
    for position, task in enumerate(tasks):
        positions[request.choose(task, scalars, target).backend].append(position)
    return positions


def run(tasks: Sequence[Task], scalars: Scalars, request: Request, target: Target) -> list[Arrays]:
    """Each task's results. If `ENABLED` is false, those that overwrite nothing are arbitrary."""
    results: dict[int, Arrays] = {}
    for name, positions in _positions_by_backend(request, target, tasks, scalars).items():
        share = [tasks[position] for position in positions]
        backend = interface.load(name)
        run = backend.run if name == "xla" else functools.partial(layers.run, backend)
        results.update(zip(positions, run(share, scalars, target), strict=True))
    return [results[position] for position in range(len(tasks))]


def total(tasks: Sequence[Task], request: Request, target: Target) -> Arrays:
    """The sum of each result over all elements of one or more tasks."""
    terms = []
    for name, positions in _positions_by_backend(request, target, tasks, {}).items():
        terms += interface.load(name).sums([tasks[position] for position in positions], target)
    return add(terms)


def foresee(
    request: Request, task: Task, scalars: Scalars, target: Target, *, lowers: bool
) -> Choice:
    """The choice that `run` will end up with. If it `lowers` the task, it meets any failure."""
    if request.backend != "auto":
        return request.choose(task, scalars, target)
    try:
        if lowers and request.choose(task, scalars, target).backend != "xla":
            function = functools.partial(run, request=request, target=target)
            apart(lambda: trust.lowered(function, ([task], scalars), target.device))
        return request.choose(task, scalars, target)
    except Exception as error:
        trust.give_up(target, error)
        return request.choose(task, scalars, target)
