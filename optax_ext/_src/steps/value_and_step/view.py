"""The way between a stored array and the form in which a scan slices or stacks it."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from optax_ext._src.engine.layering import Layering
from pallas_kernels.tasks.memory import is_on_host
from pallas_kernels.tracing.graph import HANDS_ON, Node

_RESHAPES = frozenset({"reshape", "transpose"})
THROUGH_VIEWS = HANDS_ON | _RESHAPES


class View(NamedTuple):
    """Nodes that each come from the one before, and how the scan's rounds share each of them."""

    nodes: Sequence[Node]
    layerings: Sequence[Layering]

    def along(self, part: jax.Array) -> jax.Array:
        """One round's part of the last node, from its part of the first."""
        for node, layering in zip(self.nodes[1:], self.layerings[1:], strict=True):
            if node.operation == "reshape":
                shape = layering.part_shape(node.aval.shape)
                part = lax.reshape(part, shape, out_sharding=node.params.get("sharding"))
            # A constraint may split the layers, and the part is on the device already.
            elif node.maker and node.operation not in ("sharding_constraint", "device_put"):
                (part,) = node.maker.equation.run(part)
        return part

    @property
    def needs_a_copy(self) -> bool:
        """Whether XLA would store the last node beside the first, unless a round cuts its own."""
        return is_on_host(self.nodes[0].aval) or any(
            x.operation == "transpose" for x in self.nodes[1:]
        )


def _across(layering: Layering, node: Node, *, is_backwards: bool) -> Layering | None:
    """The layering on the other side of the operation that makes the node, if it has one."""
    if node.operation == "transpose":
        order = node.params["permutation"]
        axis = order[layering.axis] if is_backwards else np.argsort(order)[layering.axis]
        return dataclasses.replace(layering, axis=int(axis))
    if node.operation != "reshape":
        return layering
    here, there = node.inputs[0].aval.shape, node.aval.shape
    here, there = (there, here) if is_backwards else (here, there)
    axis = layering.axis
    keeps_order = node.params["dimensions"] is None and here[:axis] == there[:axis]
    if not keeps_order or len(there) <= axis or there[axis] % layering.rounds:
        return None
    return dataclasses.replace(layering, size=there[axis] // layering.rounds)


def _layerings(
    scanned: Node, steps: Sequence[Node], *, is_backwards: bool
) -> list[Layering] | None:
    layerings = [Layering(rounds=scanned.aval.shape[0])]
    for node in steps:
        if (layering := _across(layerings[-1], node, is_backwards=is_backwards)) is None:
            return None
        layerings.append(layering)
    return layerings


def from_scan(path: Sequence[Node]) -> View | None:
    """For a path that starts at a stacked result of a scan."""
    layerings = _layerings(path[0], path[1:], is_backwards=False)
    return View(path, layerings) if layerings else None


def into_scan(node: Node) -> View | None:
    """For a scan's input that comes from host memory, or from an argument of another shape."""
    path = node.path(THROUGH_VIEWS | {"device_put"})
    on_host = [i for i, x in enumerate(path) if is_on_host(x.aval)]
    is_reshaped = path[0].maker is None and any(x.operation in _RESHAPES for x in path)
    if not (on_host or is_reshaped) or not node.aval.ndim or not node.aval.size:
        return None
    path = path[max(on_host, default=0) :]
    layerings = _layerings(node, path[:0:-1], is_backwards=True)
    return View(path, layerings[::-1]) if layerings else None
