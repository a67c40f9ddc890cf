"""Compiles a call that was made outside `jit`, whatever its arguments hold."""

import dataclasses
import functools
from collections.abc import Callable, Container

import jax
import numpy as np

from optax_ext._src.inputs.extra import KNOWN_ARGUMENTS, Extra
from optax_ext._src.inputs.trees import Leaf, PyTree, is_array, is_numeric

_NEEDS_A_VALUE = jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError


@dataclasses.dataclass(frozen=True)
class _Static:
    value: object
    kind: type
    """True and 1 are equal, but must not share a program."""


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
        leaves = [x.value if isinstance(x, _Static) else x for x in leaves]
        results = function(*structure.unflatten(leaves))
        return jax.tree.map(lambda x: x if _is_operand(x) else None, results)

    return jax.jit(call)


def _with_static(extra: Extra, kinds: Container[str]) -> Extra:
    """Makes the scalars of these NumPy kinds static, in arguments that are not this library's."""

    def static(x: Leaf) -> Leaf:
        if not is_numeric(x) or np.ndim(x) or jax.typeof(x).dtype.kind not in kinds:
            return x
        value = np.asarray(x).item()
        return _Static(value, type(value))

    return {k: x if k in KNOWN_ARGUMENTS else jax.tree.map(static, x) for k, x in extra.items()}


def compiled_with_extra(function: Callable[..., PyTree], *args: PyTree, extra: Extra) -> PyTree:
    """`compiled(function, *args, extra)`, where `function` may branch on the extra arguments.

    Numbers are static only if they have to be, since each new value then compiles anew.
    """
    try:
        return compiled(function, *args, _with_static(extra, {"b"}))
    except _NEEDS_A_VALUE:
        return compiled(function, *args, _with_static(extra, {"b", "i", "u", "f"}))


def compiled(function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """Calls `function` under `jit`. Leaves that are no arrays are static, and come back as None."""
    leaves, structure = jax.tree.flatten(args)
    operands = [leaf if _is_operand(leaf) else None for leaf in leaves]
    # A float0 gradient, the one array that is no operand, means the same as None.
    constants = tuple(None if _is_operand(x) or isinstance(x, np.ndarray) else x for x in leaves)
    return _jitted(function, structure, constants)(operands)
