"""Forecasts the norm for `clip_in_one_pass`, at each stage of the backward pass.

The traced step clips exactly: its jobs' scalars are computed from the sum of all squares. For a
stage's jobs, that part of the trace runs again, with a forecast in place of the sum.
"""

import functools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from optax_ext._src.engine.guards import SHARES, Squares
from optax_ext._src.engine.job import Job
from optax_ext._src.engine.scalars import StepScalars
from optax_ext._src.steps.value_and_step.shares import Shares
from optax_ext._src.steps.value_and_step.uses import BackwardStage, Batch, values_of
from pallas_kernels.tasks.task import Arrays, add
from pallas_kernels.tracing.graph import Graph, Node, Operation

Progress = list[tuple[Arrays, jax.Array]]
"""For each clip, its sums so far, and how many places they cover."""


def _elements(job: Job) -> int:
    return math.prod(job.plan.placement.whole_shape(job.plan.shape))


def _zero(node: Node) -> jax.Array:
    """Within `shard_map`, a loop's carry has to vary over the devices as its terms do."""
    zero, axes = jnp.zeros((), node.aval.dtype), tuple(node.aval.manual_axis_type.varying)
    return lax.pcast(zero, axes, to="varying") if axes else zero


class _Clip:
    def __init__(self, batch: Batch, stages: Sequence[BackwardStage]) -> None:
        self.batch = batch
        self.sum_nodes: dict[str, Node] = {name: batch.results[0][name] for name in Squares._fields}
        self.terms: list[Arrays] = []
        """The sums at each place so far, as vectors."""
        self._sizes: list[float] = []
        left = dict(enumerate(batch.jobs))
        for stage in stages:
            if jobs := [left.pop(use.number) for use in stage.uses if use.batch is batch]:
                self._sizes += [max(sum(map(_elements, jobs)) / stage.rounds, 1)] * stage.rounds
        # The gradients that are stored in any case come last.
        self._sizes += [max(sum(map(_elements, left.values())), 1)] if left else []

    def read_shares(self) -> None:
        self.shares = Shares(values_of(self.batch.scalars.own[SHARES]), self._sizes)


class Forecasts:
    """Those of all clips in a step. With none, a job gets the scalars that it was traced with."""

    def __init__(
        self, graph: Graph, batches: Sequence[Batch], stages: Sequence[BackwardStage]
    ) -> None:
        self._graph = graph
        self._clips = [_Clip(batch, stages) for batch in batches]
        self._results = set(jax.tree.leaves([batch.results for batch in batches]))

    @functools.cached_property
    def dependents(self) -> set[Operation]:
        """The operations that need a sum which is forecast."""
        return self._graph.depending_on(self._results, self._graph.operations)

    def start(self) -> Progress:
        for clip in self._clips:
            clip.read_shares()
        return [(jax.tree.map(_zero, clip.sum_nodes), jnp.int32(0)) for clip in self._clips]

    def advanced(self, progress: Progress, sums: Mapping[Batch, Arrays]) -> Progress:
        """After one more place, with these sums. A loop that is no stage has no progress."""
        if not progress:
            return progress
        return [
            (add([so_far, sums[clip.batch]]), places + 1)
            if clip.batch in sums
            else (so_far, places)
            for clip, (so_far, places) in zip(self._clips, progress, strict=True)
        ]

    def scalars(self, batch: Batch, progress: Progress) -> StepScalars:
        if not progress:
            return values_of(batch.scalars)
        read = self._graph.read_by(jax.tree.leaves(batch.scalars))
        given = {node: node.value for node in read if node.maker not in self.dependents}
        for clip, (so_far, places) in zip(self._clips, progress, strict=True):
            share = clip.shares.reached[places - 1]
            for name, node in clip.sum_nodes.items():
                given[node] = so_far[name] / share.astype(node.aval.dtype)
            given[clip.batch.results[0][SHARES]] = values_of(clip.batch.scalars.own[SHARES])
        return self._graph.evaluate(batch.scalars, given)

    def record(self, sums: Mapping[Batch, Arrays]) -> None:
        """Those of a stage: scalars, or one for each round in the order in which they ran."""
        for clip in (x for x in self._clips if x.batch in sums):
            clip.terms.append(jax.tree.map(jnp.atleast_1d, sums[clip.batch]))

    def results(self, batch: Batch) -> Arrays:
        """The exact sums and the new shares, once all stages are recorded."""
        (clip,) = (x for x in self._clips if x.batch is batch)
        sums = {
            name: jnp.concatenate([x[name].astype(node.aval.dtype) for x in clip.terms])
            for name, node in clip.sum_nodes.items()
        }
        return jax.tree.map(jnp.sum, sums) | {SHARES: clip.shares.after(Squares(**sums).plain)}
