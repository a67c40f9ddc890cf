"""An update before its guards have run, and after it has finished."""

import dataclasses
from collections.abc import Callable, Collection, Sequence

import jax
import numpy as np

from optax_ext._src.engine.guards import Verdict, guard
from optax_ext._src.engine.plan import Leaves, Plan
from optax_ext._src.formats.storage import Formats
from optax_ext._src.inputs.checks import Number
from optax_ext._src.inputs.extra import Guards
from optax_ext._src.inputs.trees import PyTree
from pallas_kernels.running.dispatch import Request
from pallas_kernels.tasks.task import Arrays


@dataclasses.dataclass(frozen=True, kw_only=True)
class Finished:
    results: dict[int, Arrays]
    """By position, for each leaf that has moved: its update, and whatever else is on offer."""
    state: PyTree
    seed: np.uint32 | jax.Array = np.uint32(0)  # noqa: RUF009
    """For the rounding of an update that the caller changes."""
    rates: tuple[Number, ...] = ()
    window_norm: jax.Array | None = None
    """For the metrics, the norm of the mean of several gradients."""
    lazy: Collection[str] = ()
    """The paths of the leaves in which only the rows that have a gradient move."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pending:
    """A wrapper can add to its `guards`, and read the verdict on the way to `finish`."""

    leaves: Leaves
    plans: Sequence[Plan]
    """Those whose gradients it reads. The norm covers no others."""
    formats: Collection[Formats] = ()
    """They say how large a gradient the state can hold."""
    guards: Guards = dataclasses.field(default_factory=Guards)
    request: Request
    finish: Callable[[Verdict], Finished]

    def verdict(self, guards: Guards, *, outer: Verdict | None = None) -> Verdict:
        return guard(guards, self.plans, self.formats, self.request, outer=outer)

    def behind_its_guards(self) -> "Pending":
        """One with no guards. Its own ones then act on what those of a wrapper let through."""
        if not self.guards.needs_norm and not self.guards.skips:
            return self

        def finish(outer: Verdict) -> Finished:
            return self.finish(self.verdict(self.guards, outer=outer))

        return dataclasses.replace(self, guards=Guards(), finish=finish)
