"""What `explain` returns, and how it prints."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from optax_ext._src.inputs.tables import table
from optax_ext._src.steps.value_and_step.plan import Timing


class LeafReport(NamedTuple):
    path: str
    shape: tuple[int, ...]
    dtype: str
    backend: str
    state_bytes: int
    reason: str


def _names(paths: Sequence[str]) -> str:
    return paths[0] if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1} more"


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """One entry for each leaf. Print it for a summary, and a table of the leaves that are alike."""

    leaves: tuple[LeafReport, ...]
    timings: tuple[Timing, ...] = ()
    backward_passes: int = 1
    device_bytes: int = 0
    host_bytes: int = 0
    fetches: Mapping[str, str] = dataclasses.field(default_factory=dict, hash=False)
    """By path, how a leaf's arrays in host memory reach the device."""

    @property
    def saved_bytes(self) -> int:
        return sum(x.saved_bytes for x in self.timings)

    def _backends(self) -> list[str]:
        groups = collections.defaultdict(list)
        for entry in self.leaves:
            groups[entry.dtype, entry.backend, entry.reason].append(entry)
        rows = [["leaves", "parameters", "state bytes", "dtype", "backend", "why"]]
        for likeness, entries in groups.items():
            totals = (f"{total:,}" for total in _totals(entries))
            rows.append([_names([x.path for x in entries]), *totals, *likeness])
        size, state = _totals(self.leaves)
        counts = collections.Counter(x.backend for x in self.leaves)
        backends = ", ".join(f"{count} {backend}" for backend, count in counts.items())
        total = f"{size:,} parameters, {state:,} bytes of state ({state / max(size, 1):.2f} each)"
        return [f"{total}; leaves: {backends or 'none'}", *table(rows)]

    def _early_updates(self) -> list[str]:
        groups = collections.defaultdict(list)
        for timing in self.timings:
            groups["early" if timing.is_early else "ordinary", timing.reason].append(timing)
        rows = [["leaves", "bytes saved", "update", "why"]]
        for likeness, timings in groups.items():
            saved = sum(x.saved_bytes for x in timings)
            rows.append([_names([x.path for x in timings]), f"{saved:,}", *likeness])
        early = sum(x.is_early for x in self.timings)
        passes = "one backward pass" if self.backward_passes == 1 else "two backward passes"
        summary = (
            f"value_and_step updates {early} leaves early and saves {self.saved_bytes:,} bytes, "
            f"with {passes}"
        )
        return ["", summary, *table(rows)]

    def _memory(self) -> list[str]:
        groups = collections.defaultdict(list)
        for path, how in self.fetches.items():
            groups[how].append(path)
        rows = [["leaves", "fetched"], *([_names(paths), how] for how, paths in groups.items())]
        summary = (
            f"The parameters and the state take {self.device_bytes:,} bytes on the device and "
            f"{self.host_bytes:,} on the host"
        )
        return ["", summary, *table(rows)]

    def __repr__(self) -> str:
        early = self._early_updates() if self.timings else []
        return "\n".join(self._backends() + early + (self._memory() if self.host_bytes else []))


def _totals(entries: Sequence[LeafReport]) -> tuple[int, int]:
    return sum(math.prod(x.shape) for x in entries), sum(x.state_bytes for x in entries)
