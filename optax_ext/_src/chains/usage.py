"""Reads in the graph of an `update` which leaves it does without, and whose steps it loses."""

import warnings
from collections.abc import Iterable, Mapping

import jax
import numpy as np

from optax_ext._src.chains.listener import Record
from optax_ext._src.engine.plan import Usage
from optax_ext._src.formats.weight import PARAM, UPDATE
from optax_ext._src.inputs.trees import Name
from pallas_kernels.dispatch import Request
from pallas_kernels.tracing import primitive
from pallas_kernels.tracing.graph import REARRANGES, Graph, Node


def request_of(records: Iterable[Record]) -> Request:
    """The backend for work beside that of these calls: the first that any of them asks for."""
    requests = (x.request for x in records if x.request.backend != "auto")
    return next(requests, Request().in_environment())


def _is_zero(graph: Graph, node: Node) -> bool:
    node = node.path(REARRANGES)[0]
    if node.maker:
        inside = graph.inside(node)
        return bool(inside) and all(_is_zero(graph, x) for x in inside)
    return not node.aval.ndim and not isinstance(node.value, jax.Array) and not np.any(node.value)


def usage_in(graph: Graph, grads: Mapping[Name, Node], updates: Mapping[Name, Node]) -> Usage:
    read = graph.read_by(jax.tree.leaves(graph.outputs))
    unread = {name for name, node in grads.items() if node not in read}
    frozen = {name for name in unread & updates.keys() if _is_zero(graph, updates[name])}
    return Usage(unread, frozen)


def _is_flag(node: Node) -> bool:
    return node.operation == "convert_element_type" and node.inputs[0].aval.dtype == bool


def _is_aimed(graph: Graph, node: Node) -> bool:
    """Whether this is an update from one of our jobs that knows the weight, and so its master."""
    node = node.path(REARRANGES)[0]
    if node.maker and node.operation == primitive.NAME:
        work, _, results = primitive.read(node.params, node.inputs, node.maker.outputs)
        jobs = zip(work.jobs, results, strict=False)
        return any(PARAM in job.arrays and node is own.get(UPDATE) for job, own in jobs)
    # optax.MultiSteps hands an update on by multiplying it with a flag.
    is_switched = node.operation == "mul" and any(map(_is_flag, node.inputs))
    sources = node.inputs if is_switched or node.operation == "select_n" else graph.inside(node)
    return any(_is_aimed(graph, x) for x in sources)


def warn_of_lost_steps(graph: Graph, updates: Mapping[str, Node]) -> None:
    """For updates that are simply added to 16-bit weights, follows each back to see who made it."""
    if not graph.is_readable or not primitive.sees_sums():
        return
    if lost := [path for path, node in updates.items() if not _is_aimed(graph, node)]:
        warnings.warn(
            f"{len(lost)} 16-bit weights, such as {lost[0]}, get their last update from a "
            "transformation that keeps no master weights, so their small steps are lost. Put an "
            "optax_ext optimizer with a learning rate last, or wrap the chain in optax_ext.fuse.",
            stacklevel=2,
        )
