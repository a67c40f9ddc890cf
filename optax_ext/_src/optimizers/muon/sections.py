"""Matrices that lie side by side in one leaf, as a fused query, key and value do."""

import dataclasses
import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sections:
    """A cut of a matrix's outputs, which may fall anywhere among the devices' shards of them."""

    sizes: tuple[int, ...]
    sides: tuple[int, ...]
    """Those of the whole leaf's output axes."""
    shards: tuple[int, ...]
    """How many each of those axes has."""

    @functools.cached_property
    def by_shard(self) -> np.ndarray:
        """The section of each column of each shard, in the order in which they are gathered."""
        numbers = np.repeat(np.arange(len(self.sizes), dtype=np.int32), self.sizes)
        pairs = [(n, side // n) for side, n in zip(self.sides, self.shards, strict=True)]
        numbers = numbers.reshape(list(itertools.chain(*pairs)))
        order = [*range(0, numbers.ndim, 2), *range(1, numbers.ndim, 2)]
        return numbers.transpose(order).reshape(np.prod(self.shards), -1)

    def map(self, function: Callable[[jax.Array], jax.Array], matrix: jax.Array) -> jax.Array:
        """Applies the function to each section of a gathered matrix."""
        order = np.argsort(self.by_shard.ravel(), kind="stable")
        is_in_order = np.array_equal(order, np.arange(len(order)))
        matrix = matrix if is_in_order else matrix[:, order]
        results, start = [], 0
        for size, run in itertools.groupby(self.sizes):
            count = len(list(run))
            alike = matrix[:, start : start + count * size].reshape(-1, count, size)
            results.append(jax.vmap(function, in_axes=1, out_axes=1)(alike).reshape(len(alike), -1))
            start += count * size
        result = jnp.concatenate(results, axis=1)
        return result if is_in_order else result[:, np.argsort(order)]
