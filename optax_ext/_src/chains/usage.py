"""Reads in the graph of an `update` which leaves it does without."""

from collections.abc import Iterable, Mapping

import jax
import numpy as np

from optax_ext._src.chains.listener import Record
from optax_ext._src.engine.plan import Usage
from optax_ext._src.inputs.trees import Name
from pallas_kernels.running.dispatch import Request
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
    unused = graph.unused(grads.values())
    unread = {name for name, node in grads.items() if node in unused}
    frozen = {name for name in unread & updates.keys() if _is_zero(graph, updates[name])}
    return Usage(unread, frozen)
