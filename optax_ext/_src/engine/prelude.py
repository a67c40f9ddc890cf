"""Work on whole matrices that has to precede a job's elementwise body, as in Muon."""

import abc
from collections.abc import Sequence
from typing import Self

import jax

from pallas_kernels.tasks.sharding import Placement
from pallas_kernels.tasks.task import Body
from pallas_kernels.tracing.target import Target

UNMIXED, MIXED = "unmixed", "mixed"
"""The result of a prelude's body, and the operand that `mix` makes of it for the job's own body."""


class Prelude(abc.ABC):
    """It is part of its job, so it runs on whichever layers the job does. It must be hashable."""

    body: Body
    """It reads the job's arrays, and overwrites none."""

    @abc.abstractmethod
    def free_axes(self, placement: Placement) -> tuple[int, ...]:
        """The axes along which a leaf can be worked on a part at a time."""

    @classmethod
    @abc.abstractmethod
    def mix(
        cls,
        preludes: Sequence[Self],
        arrays: Sequence[jax.Array],
        placements: Sequence[Placement],
        target: Target,
    ) -> list[jax.Array]:
        """For all jobs that run together, so that it can batch them."""
