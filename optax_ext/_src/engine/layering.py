"""How the rounds of a loop share a leaf of stacked layers."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from optax_ext._src.inputs.trees import PyTree
from pallas_kernels.tasks.barriers import fenced
from pallas_kernels.tasks.memory import fetched, in_memory_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layering:
    """Each round takes the next `size` layers along one axis."""

    rounds: int
    size: int = 1
    axis: int = 0

    def part_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[: self.axis], self.size, *shape[self.axis + 1 :])

    def whole_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[: self.axis], self.rounds * self.size, *shape[self.axis + 1 :])

    def part(self, tree: PyTree, round: jax.Array | int) -> PyTree:
        """That round's part of each array, on the device. One that is no stack stays whole."""

        def cut(x: jax.Array) -> jax.Array:
            if x.shape != self.whole_shape(x.shape):
                return fetched(x)
            return fetched(lax.dynamic_slice_in_dim(x, round * self.size, self.size, self.axis))

        return jax.tree.map(cut, tree)

    def with_part(self, stacks: PyTree, parts: PyTree, round: jax.Array) -> PyTree:
        def put(stack: jax.Array, part: jax.Array) -> jax.Array:
            part = in_memory_of(part, stack)
            return lax.dynamic_update_slice_in_dim(stack, part, round * self.size, self.axis)

        return jax.tree.map(put, stacks, parts)


def rounds_and_next(rounds: int, *, reverse: bool = False) -> tuple[jax.Array, jax.Array]:
    """What a scan slices to learn each round's number, and that of the one to fetch meanwhile.

    A loop must not compute the second from its counter: the XLA of JAX 0.10.2 and 0.11.0 replaces
    the index `min(i + 1, last)` of a slice by `i`. The barrier keeps it out of the loop.
    """
    numbers = jnp.arange(rounds, dtype=jnp.int32)
    return fenced((numbers, jnp.clip(numbers + (-1 if reverse else 1), 0, rounds - 1)))
