"""Warns when a chain alters the updates of 16-bit weights, which then lose their small steps."""

import functools
import warnings
from collections.abc import Mapping, Sequence

import jax

from optax_ext._driver.driver import AIMED
from optax_ext._driver.listener import Call
from optax_ext._frontend.trees import Leaf, Tree, is_array
from optax_ext.formats.floats import is_half
from pallas_kernels.graph import Graph, Node

_HANDS_ON = {"select_n", "convert_element_type", "reshape", "split", "slice", "squeeze"}


def _is_half(param: Leaf) -> bool:
    return is_array(param) and is_half(jax.typeof(param).dtype)


def _is_flag(node: Node) -> bool:
    return node.operation == "convert_element_type" and node.inputs[0].aval.dtype == bool


def moved_halves(calls: Sequence[Call]) -> set[str]:
    moves = (move for call in calls for move in call.moves)
    return {x.path for x in moves if _is_half(x.param) and x.new_param is not x.param}


def warn_of_lost_steps(
    rehearsal: Graph, params: Tree, updates: Mapping[int, Node], ours: set[str]
) -> None:
    """Follows the final update of each leaf in `ours` back, to see whether one of ours made it."""
    branches = functools.cache(rehearsal.branches)

    def is_aimed(node: Node) -> bool:
        if node.operation == "cond":
            return any(is_aimed(results[node.position]) for results in branches(node.step))
        # optax.MultiSteps hands an update on by multiplying it with a flag.
        is_switched = node.operation == "mul" and any(map(_is_flag, node.inputs))
        if is_switched or node.operation in _HANDS_ON:
            return any(map(is_aimed, node.inputs))
        return node.params.get("name") == AIMED

    if ours - set(params.paths):  # A wrapper has rearranged the leaves.
        ours = set(params.paths)
    lost = [
        params.paths[i]
        for i, node in updates.items()
        if params.paths[i] in ours and _is_half(params.leaves[i]) and not is_aimed(node)
    ]
    if lost and rehearsal.is_readable:
        warnings.warn(
            f"{len(lost)} 16-bit weights, such as {lost[0]}, get their last update from a "
            "transformation that keeps no master weights, so their small steps are lost. Put an "
            "optax_ext optimizer with a learning rate last, or wrap the chain in optax_ext.fuse.",
            stacklevel=2,
        )
