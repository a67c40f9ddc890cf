"""Makes a job of each leaf's tail, and runs the jobs that share a body together."""

import collections
import dataclasses
from collections.abc import Collection, Container, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._frontend.origin import Origin
from optax_ext._frontend.trees import Leaf, is_inexact
from optax_ext._update import jobs
from optax_ext._update.jobs import GRAD, Job
from optax_ext._update.scalars import StepScalars, noise_keys
from optax_ext.formats.weight import MASTER, PARAM, UPDATE
from optax_ext.wrappers.fuse.body import FusedBody
from optax_ext.wrappers.fuse.graph import Node
from optax_ext.wrappers.fuse.inputs import Weight
from optax_ext.wrappers.fuse.tail import Tail
from pallas_kernels.dispatch import Request
from pallas_kernels.task import Arrays, Body


class Entry(NamedTuple):
    """An array of the inner state."""

    stored: Leaf
    old: Node
    new: Node

    @property
    def is_narrowed(self) -> bool:
        return self.stored.dtype != self.old.aval.dtype

    @property
    def is_float_throughout(self) -> bool:
        old, new = self.old.aval, self.new.aval
        return is_inexact(self.stored) and (old.shape, old.dtype) == (new.shape, new.dtype)


@dataclasses.dataclass
class FusedLeaf:
    """One leaf's arrays as they are stored, beside the nodes that stand for them in the graph."""

    position: int
    weight: Weight
    param_node: Node | None
    grad: Origin
    grad_node: Node | None
    update: Node
    entries: Sequence[Entry]
    left_to_xla: Collection[Node] = ()
    """The new values of the entries that the body does not write."""

    def __post_init__(self) -> None:
        self.shape, dtype = self.weight.home.shape, self.weight.format.working_dtype
        kept = (entry for entry in self.entries if entry.new not in self.left_to_xla)
        self.named = {f"state{number}": entry for number, entry in enumerate(kept)}
        own = {entry.old: name for name, entry in self.named.items()}
        for node, name in (self.grad_node, GRAD), (self.param_node, PARAM):
            own |= {node: name} if node and node.aval.shape == self.shape else {}
        self.changed = {name: x.new for name, x in self.named.items() if x.new is not x.old}
        roots = self.changed | {UPDATE: self.update}
        self.tail = Tail(roots, own, self.left_to_xla, self.shape, dtype)

    def without(self, computed: Container[Node]) -> "FusedLeaf":
        """Leaves to XLA the entries that it computes in any case, and can write as they are.

        It would otherwise hold them twice: once for itself, and once as the body's results.
        """
        nodes = [x.new for x in self.entries if x.new in computed and not x.is_narrowed]
        return dataclasses.replace(self, left_to_xla=nodes) if nodes else self

    @property
    def needs(self) -> list[Node]:
        return [*self.tail.needs, *self.left_to_xla]

    @property
    def state_bytes(self) -> int:
        masters = [x for name, x in self.weight.stored.items() if name == MASTER]
        return sum(x.nbytes for x in (*masters, *(entry.stored for entry in self.entries)))

    def job(self, params: Collection[Node], *, writes_param: bool, stochastic: bool) -> Job:
        """`params` are those of all leaves. The nodes that the tail needs must have values."""
        tail, weight = self.tail, self.weight
        entries = {k: x for k, x in self.named.items() if k in tail.reads or k in self.changed}
        narrowed = tuple(name for name, entry in entries.items() if entry.is_narrowed)
        noisy = stochastic and bool(narrowed or (weight.stored and weight.format.loses_digits))
        grad_dtype = self.grad_node.aval.dtype if self.grad_node and GRAD in tail.reads else None
        update_dtype = None if writes_param else weight.update_dtype
        arrays = weight.stored | {name: entry.stored for name, entry in entries.items()}
        arrays |= {k: jnp.broadcast_to(node.value, self.shape) for k, node in tail.arrays.items()}
        # XLA would copy another leaf's parameter, to save it from the kernel that overwrites it.
        reads_another = any(node in params for node in tail.arrays.values())
        return Job(
            arrays,
            None if grad_dtype is None else self.grad.array,
            FusedBody(tail.program, weight.format, narrowed, grad_dtype, update_dtype, noisy),
            self.shape,
            weight.placement,
            (*self.changed, *weight.stored.keys() & {MASTER}, PARAM if writes_param else UPDATE),
            noisy,
            source=self.grad.source,
            fusible=tail.splits_a_fusion or reads_another,
        )


class Result(NamedTuple):
    leaf: FusedLeaf
    job: Job
    scalars: StepScalars
    arrays: Arrays


def _one_for_each(nodes: Sequence[Node]) -> jax.Array:
    values = {node: jnp.asarray(node.value, node.aval.dtype).reshape(()) for node in nodes}
    return values[nodes[0]] if len(values) == 1 else jnp.stack([values[node] for node in nodes])


_run = jax.jit(jobs.run, static_argnums=2)


def run(
    leaves: Sequence[FusedLeaf],
    work: Sequence[Job],
    step: StepScalars,
    seed: np.uint32 | jax.Array,
    count: jax.Array,
    request: Request,
) -> dict[int, Result]:
    """The results, by each leaf's position."""
    groups, results = collections.defaultdict[Body, list[tuple[FusedLeaf, Job]]](list), {}
    for leaf, job in zip(leaves, work, strict=True):
        groups[job.body].append((leaf, job))
    for group in groups.values():
        members, own_jobs = zip(*group, strict=True)
        names, positions = members[0].tail.scalars, [leaf.position for leaf in members]
        own = step._replace(
            own={k: _one_for_each([x.tail.scalars[k] for x in members]) for k in names}
        )
        own = own.times_each([leaf.grad.factor for leaf in members], np.dtype("float32"))
        if own_jobs[0].noisy:
            own = own._replace(noise_key=noise_keys(seed, count, positions))
        for (leaf, job), arrays in zip(group, _run(own_jobs, own, request), strict=True):
            results[leaf.position] = Result(leaf, job, own, arrays)
    return results
