"""The jobs in a traced step, and the gradients that they read."""

from collections.abc import Iterable
from typing import NamedTuple

import jax

from optax_ext._src.engine.guards import SHARES
from optax_ext._src.engine.job import Job
from optax_ext._src.engine.scalars import StepScalars
from optax_ext._src.engine.work import Updating
from optax_ext._src.inputs.trees import PyTree
from optax_ext._src.steps.value_and_step.view import THROUGH_VIEWS
from pallas_kernels.running import primitive
from pallas_kernels.tracing.graph import Node, Operation


def values_of(nodes: PyTree) -> PyTree:
    return jax.tree.map(lambda node: node.value, nodes)


def source_of(gradient: Node) -> Node:
    """The node that first holds the gradient's values, in whatever shape and dtype."""
    return gradient.path(THROUGH_VIEWS)[0]


class Batch:
    """The jobs of one equation of the primitive, with nodes in place of their arrays."""

    def __init__(self, operation: Operation) -> None:
        work, self.request, self.results = primitive.read(
            operation.equation.params, operation.inputs, operation.outputs
        )
        self.updates = isinstance(work, Updating)
        """Whether it updates leaves, rather than add them up."""
        self.jobs: list[Job] = work.jobs
        self.scalars: StepScalars = work.step if self.updates else StepScalars(work.carried)

    @property
    def may_be_forecast(self) -> bool:
        """Whether it takes the norm for `clip_in_one_pass`."""
        return not self.updates and SHARES in self.scalars.own


class Use(NamedTuple):
    """One job of a batch, which reads a gradient."""

    batch: Batch
    number: int

    @property
    def job(self) -> Job:
        return self.batch.jobs[self.number]

    @property
    def path(self) -> list[Node]:
        """The nodes that the gradient passes through, from its source to the job."""
        return self.job.plan.grad.path(THROUGH_VIEWS)  # type: ignore[union-attr]

    @property
    def needs(self) -> list[Node]:
        """What the job reads beside the gradient."""
        return jax.tree.leaves((self.job.with_grad(None), self.batch.scalars))


def by_batch(uses: Iterable[Use]) -> dict[Batch, list[Use]]:
    groups: dict[Batch, list[Use]] = {}
    for use in uses:
        groups.setdefault(use.batch, []).append(use)
    return groups


class BackwardStage(NamedTuple):
    """The jobs of gradients that appear together: in each round of a scan, or else at one time."""

    uses: list[Use]
    scan: Operation | None

    @property
    def rounds(self) -> int:
        return self.scan.equation.params["length"] if self.scan else 1
