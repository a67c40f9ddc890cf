"""What an update rule provides, and the pieces of maths that rules share."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax

from optax_ext._src.formats.base import Slot
from optax_ext._src.state.search import State
from pallas_kernels.tasks.task import Arrays, Scalars


class Arithmetic(NamedTuple):
    """Operations that depend on the leaf or on the backend."""

    product: Callable[[jax.Array, jax.Array], jax.Array]
    """For a complex leaf, this may add up the products of the two parts."""
    divide: Callable[[jax.Array, jax.Array], jax.Array]
    """Quicker than `/`, for a divisor of moderate size, such as a root."""
    root: Callable[[jax.Array], jax.Array]


class Rule:
    """An update rule. Subclasses are frozen dataclasses of the options that change the code."""

    state_type: ClassVar[type[State]]
    decay_rates: ClassVar[tuple[str, ...]]
    """Hyperparameters in [0, 1). Each arrives with its exact complement, as `one_minus_<name>`."""
    terms: ClassVar[tuple[str, ...]] = ()
    """The other hyperparameters, which are at least 0."""
    optional_slots: ClassVar[Mapping[str, str]] = {}
    """For each slot that only some states have, the boolean option that adds it."""
    optional_terms: ClassVar[tuple[str, ...]] = ()
    """Hyperparameters that are left out where they are a plain 0."""
    corrects_bias: ClassVar[bool] = False
    """Whether the direction depends on the number of updates."""

    @property
    def slots(self) -> tuple[Slot, ...]:
        raise NotImplementedError

    @property
    def tags(self) -> Mapping[str, str]:
        """Options that change what the state means but not its shape."""
        return {}

    def against_int4(self, hyper: Mapping[str, Any]) -> str | None:
        """What keeps it from training in 4 bits, which take a signed slot and its bound."""
        return type(self).__name__

    @property
    def couples_complex_parts(self) -> bool:
        """Whether a complex gradient's square is |g|², rather than that of each part."""
        return False

    @property
    def tally_names(self) -> tuple[str, ...]:
        """Running scalars that the rule keeps beside the count. They start at zero."""
        return ()

    def tallies(self, hyper: Scalars, count: int) -> Scalars:
        """The tallies as they stand after `count` updates with constant hyperparameters."""
        return {}

    def scalars(
        self, hyper: Scalars, number: jax.Array, tallies: Scalars
    ) -> tuple[Scalars, Scalars]:
        """What `direction` needs for update `number` (from 1), and the new tallies."""
        return hyper, tallies

    def direction(
        self, grad: jax.Array, slots: Arrays, scalars: Scalars, ops: Arithmetic
    ) -> tuple[jax.Array, Arrays]:
        """The direction of ascent, and the new slots."""
        raise NotImplementedError


def average(old: jax.Array, new: jax.Array, scalars: Scalars, rate: str) -> jax.Array:
    """One step of the exponential moving average whose decay is the hyperparameter `rate`."""
    return scalars[rate] * old + scalars[f"one_minus_{rate}"] * new


def average_square(
    old: jax.Array, new: jax.Array, scalars: Scalars, rate: str, ops: Arithmetic
) -> jax.Array:
    """The same for the square of `new`, which could overflow if it were taken first."""
    return scalars[rate] * old + ops.product(scalars[f"one_minus_{rate}"] * new, new)
