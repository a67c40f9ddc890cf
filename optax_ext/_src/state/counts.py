"""The counters of a state."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax

from optax_ext._src.inputs.trees import PyTree
from optax_ext._src.state.search import Kind, MasterKeeper, WindowState, find
from optax_ext.states import LossScaleState, RuleState

_LARGEST_COUNT = 2**31 - 1
_NOISE_PERIOD = 2**16


def next_count(count: jax.Array, *, seeds_noise: bool = False) -> jax.Array:
    """Stops at the int32 limit. Noise must not stop, so a count that seeds it circles there."""
    following = jnp.asarray(optax.safe_increment(count))
    if seeds_noise:
        return jnp.where(count == _LARGEST_COUNT, count - (_NOISE_PERIOD - 1), following)
    return following


def zero(dtype: str = "int32") -> jax.Array:
    return jnp.zeros((), dtype)


def which_have_counted(kind: Kind, field: str, old: PyTree, new: PyTree) -> list[jax.Array]:
    pairs = zip(find(kind, old), find(kind, new), strict=True)
    return [getattr(a, field) != getattr(b, field) for a, b in pairs]


def any_of(flags: Sequence[jax.typing.ArrayLike]) -> jax.Array:
    return functools.reduce(jnp.logical_or, flags, jnp.array(False))


def has_skipped(old: PyTree, new: PyTree) -> jax.Array:
    """Whether any guard held this step back. States show that through any wrapper."""
    counters: list[tuple[Kind, str]] = [
        (optax.ApplyIfFiniteState, "total_notfinite"),
        (MasterKeeper, "skipped"),
        (RuleState, "skipped"),
        (WindowState, "skipped_windows"),
        (LossScaleState, "overflows"),
    ]
    flags = [flag for kind, field in counters for flag in which_have_counted(kind, field, old, new)]
    return any_of([*flags, *(window.spoiled for window in find(WindowState, new))])
