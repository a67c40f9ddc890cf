"""What `explain_matrices` returns, and how it prints."""

import dataclasses
import math
from typing import NamedTuple

from optax_ext._src.inputs.tables import table
from optax_ext._src.optimizers.muon.matrices import Matrix


class WeightReport(NamedTuple):
    name: str
    """As `by_path` matches it."""
    shape: tuple[int, ...]
    mark: Matrix | bool | None
    """It is None if the trace cannot tell."""
    reason: str


@dataclasses.dataclass(frozen=True, repr=False)
class MatrixReport:
    """One entry for each weight. Print it for a summary and a table."""

    leaves: tuple[WeightReport, ...]

    def __repr__(self) -> str:
        marked = [x for x in self.leaves if x.mark]
        own, total = (sum(math.prod(x.shape) for x in part) for part in (marked, self.leaves))
        summary = (
            f"Muon takes {len(marked)} of {len(self.leaves)} weights, "
            f"with {own:,} of {total:,} parameters"
        )
        rows = [
            [x.name, str(x.shape), "unknown" if x.mark is None else str(x.mark), x.reason]
            for x in self.leaves
        ]
        return "\n".join([summary, *table([["weight", "shape", "mark", "why"], *rows])])
