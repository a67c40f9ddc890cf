"""Traces a chain with stand-ins for our transformations, to learn what it does with them."""

import dataclasses
from collections.abc import Container, Iterable, Mapping

import jax
import numpy as np

from optax_ext._driver.driver import Usage
from optax_ext._driver.listener import Call
from optax_ext._driver.transformation import owner_of
from optax_ext._frontend.trees import Leaf, Name, PyTree, Tree, is_array, is_inexact
from optax_ext._step.application import Application
from optax_ext._step.lost_steps import moved_halves, warn_of_lost_steps
from optax_ext._step.rates import rates_used
from pallas_kernels.dispatch import Request
from pallas_kernels.graph import Graph, Node


def _is_zero(node: Node) -> bool:
    while node.operation in ("broadcast_in_dim", "convert_element_type", "pvary", "reshard"):
        node = node.inputs[0]
    is_constant = not node.step and not node.aval.ndim and not isinstance(node.value, jax.Array)
    return is_constant and not np.any(node.value)


def usage_in(
    graph: Graph, grads: Mapping[Name, Node], updates: Mapping[Name, Node], state: Iterable[Node]
) -> Usage:
    read = graph.read_by([*updates.values(), *state])
    unread = {name for name, node in grads.items() if node not in read}
    return Usage(unread, {name for name in unread if name in updates and _is_zero(updates[name])})


def request_of(calls: Iterable[Call]) -> Request:
    """The backend for work beside that of these calls: the first that any of them asks for."""
    requests = (call.request for call in calls if call.request.backend != "auto")
    return next(requests, Request().in_environment())


class Rehearsal:
    """Nothing of it reaches the program, except for the `rates` if they are asked for."""

    request: Request
    lazy: set[str]
    writers: set[int]
    """The numbers of the calls whose updates come out of the chain untouched. Only those may write
    parameters: for any other, that would add a pass over memory."""

    def __init__(self, application: Application) -> None:
        self._application = application
        self._grads = Tree.of(application.grads)
        dense = {i: x for i, x in enumerate(self._grads.leaves) if is_inexact(x)}
        self._graph = Graph(self._trace, dense)
        updates, state, self._rates = self._graph.outputs
        names = application.tree.names
        grads = {self._grads.names[i]: node for i, node in self._graph.inputs[0].items()}
        self.usage = usage_in(self._graph, grads, {names[i]: x for i, x in updates.items()}, state)
        if application.params is not None:
            warn_of_lost_steps(self._graph, application.tree, updates, self._moved)

    def _trace(self, dense: Mapping[int, Leaf]) -> PyTree:
        application = dataclasses.replace(self._application, grads=self._grads.filled(dense))
        updates, state, calls = application.update(rehearses=True)
        self.request = request_of(calls)
        self.lazy = {path for call in calls for path in call.lazy}
        self._moved = moved_halves(calls)
        final = set(zip(map(id, application.tree.leaves), map(id, updates), strict=True))
        self.writers = {
            number
            for number, call in enumerate(calls)
            if all((id(move.param), id(move.update)) in final for move in call.moves)
        }
        rates = rates_used(application.state, state, calls) if application.measures else ()
        arrays = {i: x for i, x in enumerate(updates) if is_array(x)}
        return arrays, list(filter(is_array, jax.tree.leaves(state))), rates

    def rates(self) -> tuple[jax.Array, ...]:
        self._graph.compute(self._rates)
        return tuple(node.value for node in self._rates)


def writers_of(application: Application) -> Container[int]:
    owner = owner_of(application.tx)
    if owner and owner.aims_at_weights:
        return {0}
    return Rehearsal(application).writers
