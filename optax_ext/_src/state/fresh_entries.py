"""Learns what the arrays of any transformation's state are, from a trace of its `init`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ext._src.inputs.trees import Leaf, Name, PyTree, Tree, is_inexact
from pallas_kernels.tracing.dependence import dependents
from pallas_kernels.tracing.graph import HANDS_ON, Graph


class FreshEntries:
    """What a trace of an `init` shows about the arrays of its state, by their names."""

    def __init__(self, make: optax.TransformInitFn, params: PyTree) -> None:
        tree = Tree.of(params)
        weights = {i: x for i, x in enumerate(tree.leaves) if is_inexact(x)}

        def init(weights: dict[int, Leaf]) -> PyTree:
            return make(tree.filled(weights))

        graph = Graph(init, weights)
        positions = {node: position for position, node in graph.inputs[0].items()}
        nodes = {k: node for k, node in Tree.of(graph.outputs).by_name.items() if node is not None}
        self.like_parameter: dict[Name, tuple[int, Leaf]] = {}
        """For those that belong to a parameter and have its shape, its position and their type."""
        self.copies: dict[Name, int] = {}
        """For those that start as a copy of a parameter, its position."""
        for (name, node), owner in zip(nodes.items(), tree.owners(graph.outputs), strict=True):
            if owner is not None and node.aval.shape == np.shape(tree.leaves[owner]):
                self.like_parameter[name] = owner, node.aval
            if (source := node.path(HANDS_ON | {"device_put"})[0]) in positions:
                self.copies[name] = positions[source]
        if not graph.is_readable and weights:
            moving = _moving_with(init, weights)
            self.copies = {k: x for k, (x, _) in self.like_parameter.items() if moving.get(k)}


def _moving_with(init: Callable[[PyTree], PyTree], weights: PyTree) -> dict[Name, bool]:
    """Whether each float array of the state has a derivative by the weights, as a copy has."""

    def tangents(directions: PyTree) -> PyTree:
        ones = jax.tree.map(jnp.ones_like, weights)
        found = jax.jvp(init, (ones,), (directions,))[1]
        return jax.tree.map(lambda x: x if is_inexact(x) else None, found)

    return Tree.of(dependents(tangents, weights)).by_name
