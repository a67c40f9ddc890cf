"""The numbers that a step computes once, and then hands to the body of every leaf."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._src.formats.bits import noise_at, scramble, stream
from pallas_kernels.tasks.task import Arrays, Scalars, Tile

T = TypeVar("T")

_ROUND_BITS = 8
_STRIDE = 352
"""Times either turn of the 4-bit codes, it moves a dither evenly through its 256th of the range."""

INDEX = "index"
"""An operand that gives each element's position, where the tile cannot."""


class StepScalars(NamedTuple):
    """Each has shape (), or one value for each job. A stage whose scalar is None is left out."""

    own: Scalars
    """What only the maths in the body understands."""
    enabled: jax.Array | None = None
    grad_shrink: jax.Array | None = None
    grad_factor: jax.Array | None = None
    noise_key: jax.Array | None = None
    noise_phase: jax.Array | None = None
    """For `counter`."""
    layer: jax.Array | None = None

    def flat(self) -> Scalars:
        """As the backends take them."""
        return self.own | {k: x for k, x in self._asdict().items() if k != "own" and x is not None}

    @classmethod
    def of(cls, flat: Scalars, dtype: np.dtype) -> "StepScalars":
        """Undoes `flat`, for a body whose arithmetic is in `dtype`."""
        flat = {name: x.astype(dtype) if x.dtype.kind == "f" else x for name, x in flat.items()}
        own = {name: x for name, x in flat.items() if name not in cls._fields}
        return cls(own, **{name: x for name, x in flat.items() if name in cls._fields})

    def times(self, factor: jax.Array) -> "StepScalars":
        """With a further factor on the gradients."""
        return self._replace(
            grad_factor=factor * (1 if self.grad_factor is None else self.grad_factor)
        )

    def times_each(self, factors: Sequence[jax.Array | None], dtype: np.dtype) -> "StepScalars":
        """With a further factor on the gradients of some jobs."""
        if all(factor is None for factor in factors):
            return self
        return self.times(jnp.asarray([1 if x is None else x for x in factors], dtype))

    def only_if(self, condition: jax.Array) -> "StepScalars":
        return self._replace(
            enabled=condition if self.enabled is None else condition & self.enabled
        )

    def of_jobs(self, numbers: Sequence[int]) -> "StepScalars":
        return jax.tree.map(lambda x: x[np.array(numbers, int)] if jnp.ndim(x) else x, self)

    def prepared(self, grad: jax.Array) -> jax.Array:
        """The gradient, unscaled and clipped."""
        for factor in (self.grad_shrink, self.grad_factor):
            grad = grad if factor is None else grad * factor.astype(grad.dtype)
        return grad

    def unless_skipped(self, taken: T, skipped: T) -> T:
        if self.enabled is None:
            return taken
        return jax.tree.map(lambda a, b: jnp.where(self.enabled, a, b), taken, skipped)  # type: ignore[arg-type]

    def _keyed_index(self, operands: Arrays, tile: Tile) -> jax.Array:
        assert self.noise_key is not None
        return (operands[INDEX] if INDEX in operands else tile.index()) + self.noise_key

    def noise(self, operands: Arrays, tile: Tile) -> jax.Array:
        return noise_at(self._keyed_index(operands, tile))

    def counter(self, operands: Arrays, tile: Tile) -> jax.Array:
        """A number for each element, which moves with `step_phase` from step to step."""
        assert self.noise_phase is not None
        return stream(self._keyed_index(operands, tile), 1) + self.noise_phase


def step_key(seed: np.uint32 | jax.Array, count: jax.Array) -> jax.Array:
    """The `noise_key` of a step, from which `work.run` makes one for each leaf."""
    return scramble(scramble(jnp.asarray(seed).astype(jnp.int32)) + count)


def step_phase(seed: np.uint32 | jax.Array, count: jax.Array) -> jax.Array:
    """The `noise_phase` of a step. Times any odd number, it spreads evenly over the steps.

    Each round of 256 steps visits each 256th of the range once, in an order of its own. A fixed
    order would resonate with a periodic gradient. From round to round, the rest moves on evenly.
    """
    last = 2**_ROUND_BITS - 1
    round, place = count >> _ROUND_BITS, count & last
    key = step_key(seed, round)
    for byte in range(3):  # Each line is one-to-one, so together they shuffle the places.
        place = ((place + (key >> 8 * byte)) * 157) & last
        place ^= place >> _ROUND_BITS // 2
    return (place << 32 - _ROUND_BITS) + step_key(seed, jnp.int32(0)) + round * _STRIDE


def scalar_dtype(leaf_dtypes: Iterable[np.dtype]) -> np.dtype:
    is_double = any(jnp.finfo(dtype).bits == 64 for dtype in set(leaf_dtypes))
    return np.dtype("float64" if is_double else "float32")
