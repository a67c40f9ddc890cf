"""Finds what depends on what through `jax.vmap`, for traces that cannot be read."""

from collections.abc import Callable
from typing import Any

import jax
from jax.custom_batching import custom_vmap


def dependents(function: Callable[[Any], Any], argument: Any) -> Any:
    """For each array among the function's results, whether it depends on the argument."""
    found = []

    @custom_vmap
    def observe(argument: Any, results: Any) -> Any:
        return argument

    @observe.def_vmap
    def note_which_are_mapped(size: int, is_mapped: list[Any], argument: Any, results: Any) -> Any:
        found.append(is_mapped[1])
        return argument, is_mapped[0]

    def mapped(argument: Any) -> Any:
        batch = jax.tree.map(lambda x: x[None], argument)
        return jax.vmap(lambda x: observe(x, function(x)))(batch)

    jax.eval_shape(mapped, argument)
    return found[0]
