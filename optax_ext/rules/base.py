"""What an update rule provides, and the pieces of maths that rules share."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.derivatives import with_slope
from pallas_kernels.task import Arrays, Scalars


class Slot(NamedTuple):
    """One array of state for each parameter. Formats choose a code from these facts alone."""

    name: str
    bounded_by: str | None = None
    """For a signed slot, the slot whose root gives its size. Other slots are never negative."""
    is_maximum: bool = False
    """A running maximum would keep every upward error of stochastic rounding, so it gets none."""
    added_to: str | None = None
    """A scalar that the rule adds to the slot wherever it reads it. Far less is negligible."""


class Arithmetic(NamedTuple):
    """Operations that depend on the leaf or on the backend."""

    square: Callable[[jax.Array], jax.Array]
    """For a complex leaf, this may be the squared magnitude."""
    divide: Callable[[jax.Array, jax.Array], jax.Array]
    """Quicker than `/`, for a divisor of moderate size, such as a root."""


class Rule:
    """An update rule. Subclasses are frozen dataclasses of the options that change the code."""

    state_type: ClassVar[Any]
    decay_rates: ClassVar[tuple[str, ...]]
    """Hyperparameters in [0, 1). Each arrives with its exact complement, as `one_minus_<name>`."""
    offsets: ClassVar[tuple[str, ...]]
    """Hyperparameters that may be any non-negative number."""
    optional_slots: ClassVar[Mapping[str, str]] = {}
    """For each slot that only some states have, the boolean option that adds it."""
    corrects_bias: ClassVar[bool] = False
    """Whether the direction depends on the number of updates."""

    @property
    def slots(self) -> tuple[Slot, ...]:
        raise NotImplementedError

    @property
    def tags(self) -> Mapping[str, str]:
        """Options that change what the state means but not its shape."""
        return {}

    @property
    def couples_complex_parts(self) -> bool:
        """Whether a complex gradient's square is |g|², rather than that of each part."""
        return False

    @property
    def tally_names(self) -> tuple[str, ...]:
        """Running scalars that the rule keeps beside the count. They start at zero."""
        return ()

    def tallies(self, hyper: Scalars, count: Any) -> Scalars:
        """The tallies as they stand after `count` updates with constant hyperparameters."""
        return {}

    def scalars(
        self, hyper: Scalars, number: jax.Array, tallies: Scalars
    ) -> tuple[Scalars, Scalars]:
        """What `direction` needs for update `number` (from 1), and the new tallies."""
        return hyper, tallies

    def direction(
        self,
        grad: jax.Array,
        slots: Arrays,
        scalars: Scalars,
        ops: Arithmetic,
    ) -> tuple[jax.Array, Arrays]:
        """The direction of ascent, and the new slots."""
        raise NotImplementedError


def average(old: jax.Array, new: jax.Array, scalars: Scalars, rate: str) -> jax.Array:
    """One step of the exponential moving average whose decay is the hyperparameter `rate`."""
    return scalars[rate] * old + scalars[f"one_minus_{rate}"] * new


@with_slope(lambda y: jnp.where(y > 0, 0.5 / jnp.where(y > 0, y, 1), 0))
def root(x: jax.Array) -> jax.Array:
    """The square root, with a slope of zero at zero, so that a step can be differentiated."""
    return jnp.sqrt(x)
