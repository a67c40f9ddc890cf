"""The ways to run a task. Each backend is a module with the functions of `Backend`."""

import importlib
from collections.abc import Sequence
from typing import Protocol, cast

from pallas_kernels.tasks.task import Arrays, Scalars, Task
from pallas_kernels.tracing.target import Target

KERNEL_OF_PLATFORM = {"cpu": "cpu", "cuda": "gpu", "tpu": "tpu"}
UNTRIED_COMPILERS = {"tpu"}
"""The kernels whose compiler no test can run, so that each is first compiled alone."""


class Backend(Protocol):
    """The first three functions give a reason to leave the work to XLA, or None."""

    def why_not_on_target(self, target: Target) -> str | None:
        """Why this backend cannot run on the target at all."""

    def why_not_for_task(self, task: Task, scalars: Scalars, target: Target) -> str | None:
        """Why it cannot take this task."""

    def why_xla_is_faster(self, task: Task, target: Target) -> str | None:
        """Why XLA would be faster on this task. A forced backend takes it all the same."""

    def run(self, tasks: Sequence[Task], scalars: Scalars, target: Target) -> list[Arrays]:
        """Each task's results."""

    def sums(self, tasks: Sequence[Task], target: Target) -> list[Arrays]:
        """Terms that add up to the sum of each result over all elements of all tasks."""


def load(name: str) -> Backend:
    """Imports a backend when it is first needed, since Pallas and LLVM are slow to import."""
    return cast(Backend, importlib.import_module(f"pallas_kernels.backends.{name}.backend"))
