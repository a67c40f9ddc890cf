"""Decides which jobs move into which scan, and says why the others cannot."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax

from optax_ext._src.engine.body import UPDATE_NORM
from optax_ext._src.engine.job import Job
from optax_ext._src.engine.scalars import StepScalars
from optax_ext._src.engine.work import Updating
from optax_ext._src.formats.storage import is_scale
from optax_ext._src.steps.value_and_step.training_graph import TrainingGraph, fetch_of
from pallas_kernels.tracing import primitive
from pallas_kernels.tracing.graph import HANDS_ON, Node, Operation
from pallas_kernels.tracing.jaxprs import Scan, scan_of

_NO_SCAN = "its gradient does not come straight from a scan over stacked layers"
UNKNOWN_FORM = f"the form of JAX {jax.__version__}'s backward scan is not known"


class Batch:
    """The jobs of one equation of the primitive, with nodes in place of their arrays."""

    def __init__(self, operation: Operation) -> None:
        work, self.request, self.results = primitive.read(
            operation.equation.params, operation.inputs, operation.outputs
        )
        self.updates = isinstance(work, Updating)
        """Whether it updates leaves, rather than add them up."""
        self.jobs: list[Job] = work.jobs
        self.scalars: StepScalars = work.step if self.updates else StepScalars({})


class Use(NamedTuple):
    """One job of a batch, which reads a gradient."""

    batch: Batch
    number: int

    @property
    def job(self) -> Job:
        return self.batch.jobs[self.number]

    @property
    def path(self) -> list[Node]:
        """The nodes that the gradient passes through on its way to the job."""
        return self.job.plan.grad.path(HANDS_ON)  # type: ignore[union-attr]

    @property
    def needs(self) -> list[Node]:
        """What the job reads beside the gradient."""
        rest = dataclasses.replace(self.job, plan=dataclasses.replace(self.job.plan, grad=None))
        return jax.tree.leaves((rest, self.batch.scalars))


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
    """Those of the gradient that are never stored."""
    reason: str


def _splits_layers(spec: jax.P) -> bool:
    return any(spec.partitions[:1])  # JAX refuses to index a spec that has reduced axes.


def _against_update(use: Use) -> str | None:
    job = use.job
    arrays: dict[str, Node] = job.arrays  # type: ignore[assignment]
    if UPDATE_NORM in job.results:
        return "per_leaf=True reads it whole before it is updated"
    if not arrays.keys() >= set(job.results):
        return "its update passes through another transformation before it is applied"
    if len(job.plan.shape) == 1 and any(map(is_scale, arrays)):
        return "it has one value for each layer, and those share their 8-bit or 4-bit scales"
    specs = {x.aval.sharding.spec for name, x in arrays.items() if not is_scale(name)}
    results = use.batch.results[use.number].items()
    changes_type = any(
        x.aval.manual_axis_type != arrays[k].aval.manual_axis_type for k, x in results
    )
    if len(specs) > 1 or changes_type:
        return "it is split over the devices in another way than its state"
    return None


class EarlyPlan:
    def __init__(self, trace: TrainingGraph) -> None:
        self._trace = trace
        self.paths = trace.paths
        results = jax.tree.leaves(trace.results)
        self.operations = trace.operations_for(results, with_effects=True)
        self.batches = {x: Batch(x) for x in self.operations if x.equation.name == primitive.NAME}
        self._reads = collections.Counter(
            node for operation in self.operations for node in operation.inputs
        )
        self._reads.update(results)
        self._uses = collections.defaultdict[Node, list[Use]](list)
        for batch in self.batches.values():
            for number, job in enumerate(batch.jobs):
                if isinstance(job.plan.grad, Node):
                    use = Use(batch, number)
                    self._uses[use.path[0]].append(use)

        sources = dict.fromkeys(node.path(HANDS_ON)[0] for node in trace.gradients.values())
        self._reasons = {source: self._why_stored(source) for source in sources}
        early = collections.defaultdict[Operation, list[Node]](list)
        for source, reason in self._reasons.items():
            if reason is None and source.maker:
                early[source.maker].append(source)
        rebuilt = dict.fromkeys([*early, *filter(self._slices_host_memory, self.operations)])
        self.loops = {
            operation: self._loop(operation, early.get(operation, ()), early)
            for operation in rebuilt
        }

    def _slices_host_memory(self, operation: Operation) -> bool:
        scan = self._scan(operation) if operation.equation.name == "scan" else None
        return scan is not None and any(
            map(fetch_of, operation.inputs[scan.constants + scan.carries :])
        )

    def _scan(self, operation: Operation) -> Scan | None:
        return scan_of(operation.equation, [node.aval for node in operation.inputs])

    def _prerequisites(self, uses: Iterable[Use]) -> list[Operation]:
        return self._trace.operations_for(node for use in uses for node in use.needs)

    def _why_stored(self, source: Node) -> str | None:
        """Why the gradient that this node holds has to be stored, if it has."""
        if not self._trace.is_readable:
            return UNKNOWN_FORM
        if source.maker is None or source.operation != "scan" or not source.aval.size:
            return _NO_SCAN
        if (scan := self._scan(source.maker)) is None:
            return UNKNOWN_FORM
        if source.position < scan.carries:
            return "all rounds of the scan share it"
        if not self._reads[source]:
            return "tx does not read its gradient"
        uses = self._uses[source]
        nodes = {source, *(node for use in uses for node in use.path)}
        if sum(self._reads[node] for node in nodes) != len(nodes) - 1 + len(uses):
            return (
                "tx needs its whole gradient. Only an elementwise update by this library's "
                "optimizers, fuse or accumulate does not. To clip, pass them clip_norm"
            )
        for use in uses:
            specs = use.job.plan.placement.spec, *(x.aval.sharding.spec for x in use.path)
            if any(map(_splits_layers, specs)):
                return "its layers are split over devices"
            if use.batch.updates and (reason := _against_update(use)):
                return reason
        return self._against_order(source.maker, self._prerequisites(uses))

    def _against_order(self, scan: Operation, prerequisites: Sequence[Operation]) -> str | None:
        if any(
            operation in self.batches and self.batches[operation].updates
            for operation in prerequisites
        ):
            return "its update depends on another one"
        if scan.equation.has_effects and any(x.equation.name == "scan" for x in prerequisites):
            return "a second backward pass would repeat the side effects of the loss"
        if any(operation.equation.has_effects for operation in prerequisites):
            earlier = set(self.operations[: self.operations.index(scan)])
            if any(x.equation.has_effects and x not in earlier for x in prerequisites):
                return "its update depends on a side effect that comes after the scan"
        return None

    def _loop(
        self, operation: Operation, sources: Sequence[Node], scans: Iterable[Operation]
    ) -> LoopPlan:
        scan = self._scan(operation)
        assert scan is not None
        uses = [use for source in sources for use in self._uses[source]]
        kept = [x for x in operation.outputs[scan.carries :] if self._reads[x] and x not in sources]
        runs_twice = not set(self._prerequisites(uses)).isdisjoint(scans)
        return LoopPlan(scan, uses, kept, runs_twice)

    def timing(self, path: str) -> Timing:
        source = self._trace.gradients[path].path(HANDS_ON)[0]
        if (reason := self._reasons[source]) or source.maker is None:
            return Timing(path, is_early=False, saved_bytes=0, reason=str(reason))
        layers = source.aval.shape[0]
        saved = source.aval.size // layers * (layers - 1) * source.aval.dtype.itemsize
        how = "it is updated inside the backward scan"
        if self.loops[source.maker].runs_twice:
            how += ", after a first pass for the norm"
        return Timing(path, is_early=True, saved_bytes=saved, reason=how)

    def main_reason(self) -> str:
        """The reason of the largest leaf, among those that a scan does compute if there are any."""
        gradients = self._trace.gradients
        scanned = [path for path in gradients if self.timing(path).reason != _NO_SCAN]
        if not scanned:
            return "no gradient comes straight from a scan over stacked layers"
        path = max(scanned, key=lambda path: gradients[path].aval.size)
        return f"for {path}, {self.timing(path).reason}"
