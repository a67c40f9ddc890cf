"""Gives each device whole matrices to orthogonalise, and hands the results back.

Matrices of one shape and split form one stack. An all-to-all moves the split from their rows and
columns to the stack's axis, so a device sends and receives only as much as it holds.
"""

import collections
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_ext._src.inputs.dtypes import widened
from optax_ext._src.optimizers.muon.matrices import Axes
from optax_ext._src.optimizers.muon.newton_schulz import Polynomial, orthogonalised
from pallas_kernels.sharding import Placement, on_shards

_MOST_IN_A_BATCH = 2**23  # Elements. Small matrices alone would leave an accelerator idle.

_WIDEST_EXPONENT = 120

Names = tuple[str, ...]


class Method(NamedTuple):
    steps: tuple[Polynomial, ...]
    adjust_lr: str
    compute_dtype: str | None

    def gain(self, inputs: int, outputs: int) -> float:
        if self.adjust_lr == "original":
            return math.sqrt(max(1, outputs / inputs))
        return 0.2 * math.sqrt(max(inputs, outputs))


class _Split(NamedTuple):
    """The mesh axes that split a matrix, and those along which devices hold copies of it."""

    rows: Names = ()
    columns: Names = ()
    copies: Names = ()

    @classmethod
    def of(cls, placement: Placement, axes: Axes) -> "_Split":
        if (by_axis := placement.axes) is None:
            return cls()
        mesh = placement.mesh
        stack, rows, columns = (
            tuple(name for axis in group for name in by_axis[axis] if mesh.shape[name] > 1)
            for group in axes
        )
        used = {*stack, *rows, *columns, *mesh.manual_axes}
        return cls(
            rows, columns, tuple(k for k, n in mesh.shape.items() if n > 1 and k not in used)
        )

    def to_owners(self, stack: jax.Array) -> jax.Array:
        devices = math.prod(lax.axis_size(name) for names in self for name in names)
        stack = jnp.pad(stack, ((0, -len(stack) % devices), (0, 0), (0, 0)))
        if self.copies:
            share = len(stack) // lax.axis_size(self.copies)
            stack = lax.dynamic_slice_in_dim(stack, lax.axis_index(self.copies) * share, share)
        for axis, names in ((1, self.rows), (2, self.columns)):
            stack = lax.all_to_all(stack, names, 0, axis, tiled=True) if names else stack
        return stack

    def from_owners(self, stack: jax.Array) -> jax.Array:
        for axis, names in ((2, self.columns), (1, self.rows)):
            stack = lax.all_to_all(stack, names, axis, 0, tiled=True) if names else stack
        return lax.all_gather(stack, self.copies, tiled=True) if self.copies else stack


def _in_dtype(
    stacks: Sequence[jax.Array], *, dtype: str, split: _Split, method: Method
) -> list[jax.Array]:
    def normalised(stack: jax.Array) -> jax.Array:
        names = split.rows + split.columns
        largest = lax.pmax(jnp.abs(lax.stop_gradient(stack)).max((1, 2), keepdims=True), names)
        # A power of two first brings the values near 1, where their squares stay in range.
        exponent = jnp.clip(jnp.frexp(largest)[1], -_WIDEST_EXPONENT, _WIDEST_EXPONENT)
        stack *= jnp.ldexp(jnp.ones_like(largest), -exponent)
        squares = lax.psum(jnp.sum(stack**2, (1, 2), keepdims=True), names)
        return (stack / jnp.sqrt(jnp.where(squares == 0, 1, squares))).astype(dtype)

    def finished(matrix: jax.Array) -> jax.Array:
        result = orthogonalised(matrix, method.steps).astype(widened(matrix.dtype))
        return (method.gain(*matrix.shape) * result).astype(method.compute_dtype or "bfloat16")

    owned = split.to_owners(jnp.concatenate(list(map(normalised, stacks))))
    most = _MOST_IN_A_BATCH // owned[0].size
    batch = max((size for size in range(2, most + 1) if len(owned) % size == 0), default=None)
    results = split.from_owners(lax.map(finished, owned, batch_size=batch))
    return jnp.split(results, np.cumsum([len(stack) for stack in stacks]))[:-1]


def _on_device(
    shards: Sequence[jax.Array], *, axes: Sequence[Axes], split: _Split, method: Method
) -> list[jax.Array]:
    def computing_in(dtype: str) -> functools.partial[list[jax.Array]]:
        return functools.partial(_in_dtype, dtype=dtype, split=split, method=method)

    stacks = list(map(Axes.as_stack, axes, shards))
    if method.compute_dtype:
        results = computing_in(method.compute_dtype)(stacks)
    else:
        results = lax.platform_dependent(
            stacks,
            cpu=computing_in("float32"),
            tpu=computing_in("bfloat16"),
            default=computing_in("float16"),
        )
    return list(map(Axes.as_leaf, axes, results, (shard.shape for shard in shards)))


class Direction(NamedTuple):
    array: jax.Array
    axes: Axes
    placement: Placement


def orthogonalise_all(directions: dict[int, Direction], method: Method) -> dict[int, jax.Array]:
    """Each matrix of each leaf, orthogonalised and multiplied by its gain."""
    groups = collections.defaultdict[tuple, dict[int, Direction]](dict)
    results = {key: x.array for key, x in directions.items() if not x.array.size}
    for key, direction in directions.items():
        array, axes, placement = direction
        # Under `shard_map`, leaves in one stack would come to vary over each other's axes.
        varying = jax.typeof(array).manual_axis_type
        alike = axes.sides(array.shape)[1:], placement.mesh, placement.needs_shard_map, varying
        if array.size:
            groups[_Split.of(placement, axes), alike][key] = direction
    for (split, _), group in groups.items():
        arrays, all_axes, placements = zip(*group.values(), strict=True)
        function = functools.partial(_on_device, axes=all_axes, split=split, method=method)
        specs = [placement.spec for placement in placements]
        own = on_shards(function, placements[0], [list(arrays)], in_specs=[specs], out_specs=specs)
        results.update(zip(group, own, strict=True))
    return results
