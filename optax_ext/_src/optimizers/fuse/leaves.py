"""Makes a job of each leaf's tail, and runs the jobs that share a body together."""

import collections
import dataclasses
from collections.abc import Collection, Container, Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp

from optax_ext._src.engine.body import GRAD
from optax_ext._src.engine.guards import Verdict
from optax_ext._src.engine.job import Job
from optax_ext._src.engine.plan import Plan
from optax_ext._src.engine.scalars import StepScalars
from optax_ext._src.formats.base import Slot
from optax_ext._src.formats.storage import Formats
from optax_ext._src.formats.weight import PARAM, UPDATE
from optax_ext._src.optimizers.fuse.tail import Tail
from optax_ext._src.optimizers.fuse.update_graph import Entry, UpdateGraph
from optax_ext._src.optimizers.outline import Outline
from pallas_kernels.tasks.task import Arrays
from pallas_kernels.tracing.graph import Node


def _stored_arrays(slots: Mapping[str, Entry]) -> Arrays:
    return {k: x for name, entry in slots.items() for k, x in entry.stored.named(name).items()}


@dataclasses.dataclass(kw_only=True)
class FusedLeaf:
    """One leaf's arrays as they are stored, beside the nodes that stand for them in the graph."""

    plan: Plan
    trace: UpdateGraph
    formats: Formats
    """Those of the weight alone."""
    master: Arrays
    entries: Sequence[Entry]
    left_to_xla: Collection[Node] = ()
    """The new values of the entries that the body does not write."""

    def __post_init__(self) -> None:
        position = self.plan.position
        kept = (entry for entry in self.entries if entry.new not in self.left_to_xla)
        self.slots = {f"state{number}": entry for number, entry in enumerate(kept)}
        self.changed = {name: x.new for name, x in self.slots.items() if x.new is not x.old}
        operands = {entry.old: name for name, entry in self.slots.items()}
        if self.plan.grad is not None:
            operands[self.trace.grads[position]] = GRAD
        if position in self.trace.params:
            operands[self.trace.params[position]] = PARAM
        self.tail = Tail(
            roots=self.changed | {UPDATE: self.trace.updates[position]},
            operands=operands,
            stored=self.left_to_xla,
            shape=self.plan.shape,
            dtype=self.formats.weight.working_dtype,
        )

    def without(self, computed: Container[Node]) -> "FusedLeaf":
        """Leaves to XLA the entries that it computes in any case, and can write as they are.

        It would otherwise hold them twice: once for itself, and once as the body's results.
        """
        nodes = [x.new for x in self.entries if x.new in computed and not x.is_narrowed]
        return dataclasses.replace(self, left_to_xla=nodes) if nodes else self

    @property
    def needs(self) -> list[Node]:
        return [
            *(self.tail.arrays | self.tail.scalars | self.tail.factors).values(),
            *self.left_to_xla,
        ]

    def job(self, outline: Outline) -> Job:
        """The nodes that the tail needs must have values."""
        tail = self.tail
        slots = {k: x for k, x in self.slots.items() if k in tail.reads or k in self.changed}
        narrowed = tuple(
            (Slot(name, signed=True), entry.stored.format)
            for name, entry in slots.items()
            if entry.is_narrowed
        )
        arrays = self.master | _stored_arrays(slots)
        arrays |= {k: jnp.broadcast_to(x.value, self.plan.shape) for k, x in tail.arrays.items()}
        plan = self.plan if GRAD in tail.reads else dataclasses.replace(self.plan, grad=None)
        formats = dataclasses.replace(self.formats, slots=narrowed)
        written = _stored_arrays({name: slots[name] for name in self.changed})
        job = outline.job(plan, tail.program, formats, arrays, written=list(written))
        # XLA would copy another leaf's parameter, to save it from the kernel that overwrites it.
        reads_another = any(node in self.trace.weight_nodes for node in tail.arrays.values())
        factors = {name: jnp.asarray(x.value, x.aval.dtype) for name, x in tail.factors.items()}
        state = jax.tree.leaves((self.master, [entry.stored for entry in self.entries]))
        return dataclasses.replace(
            job,
            fusible=tail.splits_a_fusion or reads_another,
            broadcasts=factors,
            state_bytes=sum(x.nbytes for x in state),
            note=tail.describe(),
        )


def _one_for_each(nodes: Sequence[Node]) -> jax.Array:
    values = {node: jnp.asarray(node.value, node.aval.dtype).reshape(()) for node in nodes}
    return values[nodes[0]] if len(values) == 1 else jnp.stack([values[node] for node in nodes])


def run(
    leaves: Iterable[FusedLeaf], outline: Outline, step: StepScalars, verdict: Verdict
) -> dict[int, Arrays]:
    """The results, by each leaf's position."""
    groups = collections.defaultdict[object, list[tuple[FusedLeaf, Job]]](list)
    for leaf in leaves:
        job = leaf.job(outline)
        # Under shard_map, one leaf's scalar must not make another's results vary.
        varying = tuple(node.aval.manual_axis_type for node in leaf.tail.scalars.values())
        groups[job.body, varying].append((leaf, job))
    results: dict[int, Arrays] = {}
    for group in groups.values():
        tails = [leaf.tail for leaf, _ in group]
        scalars = {k: _one_for_each([x.scalars[k] for x in tails]) for k in tails[0].scalars}
        results |= outline.run([job for _, job in group], step._replace(own=scalars), verdict)
    return results
