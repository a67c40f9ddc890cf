"""Compiles a call that was made outside `jit`, whatever its arguments hold."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from optax_ext._frontend.trees import Leaf, PyTree, is_array


def is_traced(*args: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(args))


def _is_operand(leaf: Leaf) -> bool:
    return is_array(leaf) or isinstance(leaf, jax.Ref)


@functools.lru_cache(maxsize=16)  # jit's own cache would keep every tx, and its program, alive.
def _jitted(
    function: Callable[..., PyTree], structure: jax.tree_util.PyTreeDef, constants: tuple[Leaf, ...]
) -> Callable[[list[Leaf]], PyTree]:
    def call(operands: list[Leaf]) -> PyTree:
        leaves = [c if x is None else x for c, x in zip(constants, operands, strict=True)]
        results = function(*structure.unflatten(leaves))
        return jax.tree.map(lambda x: x if _is_operand(x) else None, results)

    return jax.jit(call)


def compiled(function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """Calls `function` under `jit`. Leaves that are no arrays are static, and come back as None."""
    leaves, structure = jax.tree.flatten(args)
    operands = [leaf if _is_operand(leaf) else None for leaf in leaves]
    # A float0 gradient, the one array that is no operand, means the same as None.
    constants = tuple(None if _is_operand(x) or isinstance(x, np.ndarray) else x for x in leaves)
    return _jitted(function, structure, constants)(operands)
