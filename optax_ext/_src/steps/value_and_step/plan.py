"""Decides which leaves are updated as their gradients appear, and says why the others are not."""

import collections
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jax

from optax_ext._src.engine.layering import Layering
from optax_ext._src.formats.storage import is_scale
from optax_ext._src.steps.value_and_step.lifetimes import Lifetimes, nbytes
from optax_ext._src.steps.value_and_step.training_graph import TrainingGraph
from optax_ext._src.steps.value_and_step.uses import BackwardStage, Batch, Use, source_of
from optax_ext._src.steps.value_and_step.view import from_scan, into_scan
from pallas_kernels.running import primitive
from pallas_kernels.tasks.memory import is_on_host
from pallas_kernels.tracing.graph import Node, Operation
from pallas_kernels.tracing.jaxprs import Scan, scan_of

_SMALLEST_SAVING = 0.1
"""As a share of all gradients' bytes. A smaller one is not worth a second backward pass."""
_OUTSIDE_LAYERS = (
    "its gradient does not come straight from a scan, and those that do not would save under a "
    "tenth of the gradients' bytes"
)
_NOT_WORTH_IT = "a second backward pass would save under a tenth of the gradients' bytes"
_REPEATS_EFFECTS = "a second backward pass would repeat the side effects of the loss"
UNKNOWN_FORM = f"the form of JAX {jax.__version__}'s backward scan is not known"


class LoopPlan(NamedTuple):
    scan: Scan
    uses: list[Use]
    kept: list[Node]
    """The stacked results of the scan that are still needed."""
    runs_twice: bool


class Timing(NamedTuple):
    """When `value_and_step` updates a leaf."""

    path: str
    is_early: bool
    saved_bytes: int
    """Those of the gradient that the step no longer holds at its peak."""
    reason: str


def _against_parts(use: Use) -> str | None:
    """Why the job cannot take its leaf one round of the scan at a time."""
    if (view := from_scan(use.path)) is None:
        return "the loss reshapes it so that its layers do not lie side by side"
    layering = view.layerings[-1]
    specs = [use.job.plan.placement.spec, *(node.aval.sharding.spec for node in view.nodes)]
    for spec, own in zip(specs, [layering, *view.layerings], strict=True):
        # JAX refuses to index a spec that has reduced axes.
        if any(spec.partitions[own.axis : own.axis + 1]):
            return "its layers are split over devices"
    return _against_update(use, layering) if use.batch.updates else None


def _against_update(use: Use, layering: Layering) -> str | None:
    job = use.job
    arrays: dict[str, Node] = job.arrays  # type: ignore[assignment]
    if layering.axis == len(job.plan.shape) - 1 and any(map(is_scale, arrays)):
        return "its layers lie along the last axis, where they share their 8-bit or 4-bit scales"
    if not job.can_be_cut_along(layering.axis):
        return "Muon shares its matrices out among the devices, or they span its layers"
    specs = {x.aval.sharding.spec for name, x in arrays.items() if not is_scale(name)}
    results = use.batch.results[use.number]
    changes_type = any(
        results[k].aval.manual_axis_type != arrays[k].aval.manual_axis_type for k in job.overwritten
    )
    if len(specs) > 1 or changes_type:
        return "it is split over the devices in another way than its state"
    return None


class EarlyPlan:
    """A gradient is early in one of two ways.

    If a scan stacks it, its jobs move into that scan. If not, XLA runs its jobs as soon as it
    exists. Either way a job may first need the norm of all gradients, and then what computes the
    gradient runs twice: once for the norm, and once for the job.
    """

    def __init__(self, graph: TrainingGraph) -> None:
        self._graph = graph
        results = jax.tree.leaves(graph.results)
        self.operations = graph.operations_for(results, with_effects=True)
        self.batches = {x: Batch(x) for x in self.operations if x.equation.name == primitive.NAME}
        self._reads = collections.Counter(node for x in self.operations for node in x.inputs)
        self._reads.update(results)
        self._uses = collections.defaultdict[Node, list[Use]](list)
        for batch in self.batches.values():
            for number, job in enumerate(batch.jobs):
                if isinstance(job.plan.grad, Node):
                    self._uses[source_of(job.plan.grad)].append(Use(batch, number))
        self._scans = {
            x: scan_of(x.equation, [node.aval for node in x.inputs])
            for x in self.operations
            if x.equation.name == "scan"
        }
        self.forecast: list[Batch] = []
        """The batches whose sums are forecast, so that no job waits for them."""
        self._reasons: dict[Node, str | None] = {}
        """For the source of each gradient, why it is stored, or None if it is early."""
        self._assume_forecasts([x for x in self.batches.values() if x.may_be_forecast])
        if self.forecast and self._needs_an_exact_norm():
            self._assume_forecasts([])
        self._lifetimes = Lifetimes(self._early(stacked=False), graph)
        self.repeats_backward_pass = False
        """Whether the gradients that no scan stacks are computed twice."""
        self._drop_small_savings()

        early = collections.defaultdict[Operation | None, list[Node]](list)
        for source in self._early(stacked=True):
            early[source.maker].append(source)
        rebuilt = [x for x in self._scans if x in early or self._slices_a_copy(x, bool(early))]
        self.loops = {x: self._loop(x, early.get(x, ()), early) for x in rebuilt}

        self.forecast = self.forecast if None in self._reasons.values() else []
        self.stages = self._stages(early)

    def _assume_forecasts(self, batches: list[Batch]) -> None:
        """Finds what can be early if no job has to wait for the sums of these batches."""
        self.forecast = batches
        self._unawaited = set(jax.tree.leaves([batch.results for batch in batches]))
        self._prerequisites: dict[tuple[Operation | None, ...], list[Operation]] = {}
        sources = dict.fromkeys(map(source_of, self._graph.gradients.values()))
        self._reasons = {source: self._why_stored(source) for source in sources}

    def _needs_an_exact_norm(self) -> bool:
        early = [source for source, reason in self._reasons.items() if reason is None]
        makers = {source.maker for source in early}
        waits = not makers.isdisjoint(self.prerequisites(self._uses_of(early)))
        return waits or _REPEATS_EFFECTS in self._reasons.values()

    def _stages(self, in_scans: Mapping[Operation | None, list[Node]]) -> list[BackwardStage]:
        groups = list(in_scans.values())
        if self.forecast or self._early(stacked=False):
            groups += self._lifetimes.groups()
        groups = sorted(filter(None, groups), key=lambda group: self._lifetimes.end(group[-1]))
        return [
            BackwardStage(
                self._uses_of(group), group[0].maker if self._is_stacked(group[0]) else None
            )
            for group in groups
        ]

    def _uses_of(self, sources: Iterable[Node]) -> list[Use]:
        return [use for source in sources for use in self._uses[source]]

    def _is_stacked(self, source: Node) -> bool:
        scan = self._scans.get(source.maker) if source.maker else None
        return scan is not None and source.position >= scan.carries and source.aval.size > 0

    def _early(self, *, stacked: bool) -> list[Node]:
        early = (source for source, reason in self._reasons.items() if reason is None)
        return [source for source in early if self._is_stacked(source) == stacked]

    def _slices_a_copy(self, operation: Operation, has_early: bool) -> bool:
        if (scan := self._scans[operation]) is None:
            return False
        views = filter(None, map(into_scan, operation.inputs[scan.constants + scan.carries :]))
        return any(x.needs_a_copy and (has_early or is_on_host(x.nodes[0].aval)) for x in views)

    def prerequisites(self, uses: Iterable[Use]) -> list[Operation]:
        """What has to run before these jobs, apart from what makes their gradients."""
        needs = [node for use in uses for node in use.needs]
        key = tuple(dict.fromkeys(node.maker for node in needs))  # Most jobs need the same.
        if key not in self._prerequisites:
            self._prerequisites[key] = self._graph.operations_for(needs, given=self._unawaited)
        return self._prerequisites[key]

    def _waits_for_a_norm(self, source: Node) -> bool:
        return source.maker in self.prerequisites(self._uses[source])

    def _why_stored(self, source: Node) -> str | None:
        """Why the gradient that this node holds has to be stored, if it has."""
        if not self._graph.is_readable or self._scans.get(source.maker, ...) is None:  # type: ignore[arg-type]
            return UNKNOWN_FORM
        if not self._reads[source]:
            return "tx does not read its gradient"
        uses = self._uses[source]
        nodes = {source, *(node for use in uses for node in use.path)}
        if sum(self._reads[node] for node in nodes) != len(nodes) - 1 + len(uses):
            return self._why_read_whole(nodes)
        for use in uses:
            if use.batch.updates and not use.job.works_in_place:
                return "its update passes through another transformation before it is applied"
            if self._is_stacked(source) and (reason := _against_parts(use)):
                return reason
            if use.job.prelude and not self._is_stacked(source) and use.job.runs_on.mesh.size > 1:
                return "Muon shares its matrices out among the devices"
        return self._against_order(source) if source.maker else _OUTSIDE_LAYERS

    def _why_read_whole(self, nodes: set[Node]) -> str:
        """For a gradient that more than its jobs read. The nodes hold it on its way to them."""
        known = {*self.batches, *(node.maker for node in nodes)}
        readers = [x for x in self.operations if x not in known and not nodes.isdisjoint(x.inputs)]
        if any(x in self._graph.of_the_loss or not x.outputs for x in readers):
            return "the backward pass itself goes on to read its gradient"
        if any(x.equation.name.startswith("psum") for x in readers):
            return (
                "tx adds up its whole gradient across devices. Drop that pmean or psum, and take "
                "the mean in the loss instead"
            )
        return (
            "tx needs its whole gradient. Only Muon, and an elementwise update by this "
            "library's optimizers, fuse or accumulate, do not. To clip, pass them clip_norm, or "
            "wrap them in clip_in_one_pass"
        )

    def _against_order(self, source: Node) -> str | None:
        before = self.prerequisites(self._uses[source])
        if any(x in self.batches and self.batches[x].updates for x in before):
            return "its update depends on another one"
        assert source.maker is not None
        effects = [x for x in before if x.equation.has_effects]
        if not self._is_stacked(source):
            repeats = source.maker in before and not self._graph.backward.isdisjoint(effects)
            return _REPEATS_EFFECTS if repeats else None
        if source.maker.equation.has_effects and any(x in self._scans for x in before):
            return _REPEATS_EFFECTS
        if not set(effects) <= set(self.operations[: self.operations.index(source.maker)]):
            return "its update depends on a side effect that comes after the scan"
        return None

    @functools.cached_property
    def _saved_in_a_loop(self) -> dict[Node, int]:
        runs_twice = any(map(self._waits_for_a_norm, self._early(stacked=False)))
        has_norm = runs_twice or bool(self.forecast)
        return self._lifetimes.saved_bytes(has_norm=has_norm, runs_twice=runs_twice)

    def _saved_bytes(self, source: Node) -> int:
        if not self._is_stacked(source):
            return self._saved_in_a_loop[source]
        rounds = source.aval.shape[0]
        return nbytes(source) // rounds * (rounds - 1)

    def _drop_small_savings(self) -> None:
        least = _SMALLEST_SAVING * sum(nbytes(x) for x in self._reasons if self._reads[x])
        unstacked = self._early(stacked=False)
        if sum(self._lifetimes.passing_bytes.values()) < least:
            self._reasons |= dict.fromkeys(unstacked, _OUTSIDE_LAYERS)
        for stacked in (False, True):
            twice = list(filter(self._waits_for_a_norm, self._early(stacked=stacked)))
            if sum(map(self._saved_bytes, twice)) < least and not self.repeats_backward_pass:
                self._reasons |= dict.fromkeys(twice, _NOT_WORTH_IT)
            elif twice and not stacked:
                self.repeats_backward_pass = True

    def _loop(
        self, operation: Operation, sources: Sequence[Node], scans: Iterable[Operation | None]
    ) -> LoopPlan:
        scan = self._scans[operation]
        assert scan is not None
        uses = self._uses_of(sources)
        kept = [x for x in operation.outputs[scan.carries :] if self._reads[x] and x not in sources]
        runs_twice = not set(self.prerequisites(uses)).isdisjoint(scans)
        return LoopPlan(scan, uses, kept, runs_twice)

    @property
    def backward_passes(self) -> int:
        return (
            2
            if self.repeats_backward_pass or any(loop.runs_twice for loop in self.loops.values())
            else 1
        )

    def timings(self) -> list[Timing]:
        return [self._timing(path, source_of(x)) for path, x in self._graph.gradients.items()]

    def _timing(self, path: str, source: Node) -> Timing:
        if reason := self._reasons[source]:
            return Timing(path, is_early=False, saved_bytes=0, reason=reason)
        how = "it is updated as soon as its gradient is complete"
        runs_twice = self.repeats_backward_pass
        if source.maker and self._is_stacked(source):
            how = "it is updated inside the backward scan"
            runs_twice = self.loops[source.maker].runs_twice
        how += ", after a first pass for the norm" if runs_twice else ""
        if any(use.batch in self.forecast for use in self._uses[source]):
            how += ", and clipped by a forecast of the norm"
        return Timing(path, is_early=True, saved_bytes=self._saved_bytes(source), reason=how)

    def why_none_is_early(self) -> str | None:
        """The reason of the largest leaf, among those that lie in layers if there are any."""
        if None in self._reasons.values():
            return None
        timings = [x for x in self.timings() if x.reason != _OUTSIDE_LAYERS]
        if not timings:
            return "no gradient comes straight from a scan, and nearly all appear at the same time"
        largest = max(timings, key=lambda x: self._graph.gradients[x.path].aval.size)
        return f"for {largest.path}, {largest.reason}"
