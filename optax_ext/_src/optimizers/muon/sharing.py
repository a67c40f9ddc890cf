"""Gives each device whole matrices to orthogonalise, and hands the results back.

Matrices of one shape and split form one stack. An all-to-all moves the split from their rows and
columns to the stack's axis, so a device sends and receives only as much as it holds.
"""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_ext._src.engine.streaming import MOST_IN_A_ROUND
from optax_ext._src.inputs.dtypes import widened
from optax_ext._src.optimizers.muon.matrices import Axes
from optax_ext._src.optimizers.muon.newton_schulz import Polynomial, orthogonalised
from optax_ext._src.optimizers.muon.sections import Sections
from pallas_kernels.tasks.barriers import fenced
from pallas_kernels.tasks.sharding import Placement, on_shards
from pallas_kernels.tracing.target import Target

_WIDEST_EXPONENT = 120
_MOST_IN_A_BATCH = 2**25
"""Elements. Each batch is compiled by itself, and is stored as one stack."""
_DTYPES, _GPU_DTYPE = {"cpu": "float32", "tpu": "bfloat16"}, "float16"

Names = tuple[str, ...]


class Method(NamedTuple):
    steps: tuple[Polynomial, ...]
    adjust_lr: str
    compute_dtype: str | None

    def gain(self, inputs: int, outputs: int) -> float:
        if self.adjust_lr == "original":
            return math.sqrt(max(1, outputs / inputs))
        return 0.2 * math.sqrt(max(inputs, outputs))

    def describe(self, axes: Axes, shape: tuple[int, ...]) -> str:
        stacked, inputs, _ = axes.sides(shape)
        parts = []
        for outputs, sections in collections.Counter(axes.section_sizes(shape)).items():
            count = stacked * sections
            gain = self.gain(inputs, outputs) if inputs else 0
            parts.append(
                f"{count} {'matrix' if count == 1 else 'matrices'} of {inputs} inputs by {outputs} "
                f"outputs, with gain {gain:.3g}"
            )
        return ", and ".join(parts)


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
            for group in axes.groups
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


def _normalised(stack: jax.Array, split: _Split, sections: Sections | None) -> jax.Array:
    """Each matrix over its norm, which the devices find together."""

    names = split.rows + split.columns

    def by_matrix(values: jax.Array, reduce: Callable, collective: Callable) -> jax.Array:
        def across_devices(x: jax.Array) -> jax.Array:
            return collective(x, names) if names else x  # JAX 0.10 refuses a pmax over no axes.

        if sections is None:
            return across_devices(reduce(values, (1, 2), keepdims=True))
        own = jnp.asarray(sections.by_shard)[lax.axis_index(split.columns) if split.columns else 0]
        is_within = own[None] == jnp.arange(len(sections.sizes))[:, None]
        columns = reduce(values, 1, keepdims=True)
        totals = across_devices(reduce(jnp.where(is_within[None], columns, 0), 2))
        return totals[:, None, own]

    largest = by_matrix(jnp.abs(lax.stop_gradient(stack)), jnp.max, lax.pmax)
    # A power of two first brings the values near 1, where their squares stay in range.
    exponent = jnp.clip(jnp.frexp(largest)[1], -_WIDEST_EXPONENT, _WIDEST_EXPONENT)
    stack *= jnp.ldexp(jnp.ones_like(largest), -exponent)
    squares = by_matrix(stack**2, jnp.sum, lax.psum)
    return stack / jnp.sqrt(jnp.where(squares == 0, 1, squares))


class _Kind(NamedTuple):
    """What the matrices of one stack have in common."""

    split: _Split
    sections: Sections | None
    method: Method


def _in_dtype(stack: jax.Array, *, dtype: str, kind: _Kind, target: Target) -> jax.Array:
    split, sections, method = kind
    platform = target.platform or jax.default_backend()  # It only decides the speed.

    def finished(matrix: jax.Array) -> jax.Array:
        if not target.needs_only_types:
            matrix = orthogonalised(matrix, method.steps, platform=platform)
        result = method.gain(*matrix.shape) * matrix.astype(widened(matrix.dtype))
        return result.astype(method.compute_dtype or "bfloat16")

    owned = split.to_owners(_normalised(stack, split, sections).astype(dtype))
    most = MOST_IN_A_ROUND // owned[0].size
    batch = max((size for size in range(2, most + 1) if len(owned) % size == 0), default=None)
    each = functools.partial(sections.map, finished) if sections else finished
    return split.from_owners(lax.map(each, owned, batch_size=batch))[: len(stack)]


@functools.partial(jax.jit, static_argnames=("axes", "kind", "target"))  # Layers share a trace.
def _on_device(
    shards: Sequence[jax.Array], *, axes: Sequence[Axes], kind: _Kind, target: Target
) -> list[jax.Array]:
    def computing_in(dtype: str) -> functools.partial[jax.Array]:
        return functools.partial(_in_dtype, dtype=dtype, kind=kind, target=target)

    stacks = list(map(Axes.as_stack, axes, shards))
    stack = jnp.concatenate(stacks)
    if kind.method.compute_dtype or target.platform or target.needs_only_types:
        dtype = kind.method.compute_dtype or _DTYPES.get(target.platform or "", _GPU_DTYPE)
        stack = computing_in(dtype)(stack)
    else:
        by_platform = {platform: computing_in(dtype) for platform, dtype in _DTYPES.items()}
        stack = lax.platform_dependent(stack, **by_platform, default=computing_in(_GPU_DTYPE))
    results = jnp.split(stack, np.cumsum(list(map(len, stacks)))[:-1])
    return list(map(Axes.as_leaf, axes, results, (shard.shape for shard in shards)))


class Direction(NamedTuple):
    array: jax.Array
    axes: Axes
    placement: Placement

    @property
    def sections(self) -> Sections | None:
        if self.axes.sections == 1:
            return None
        shape = self.placement.whole_shape(self.array.shape)
        return Sections(
            sizes=self.axes.section_sizes(shape),
            sides=tuple(shape[axis] for axis in self.axes.outputs),
            shards=tuple(map(self.placement.shards, self.axes.outputs)),
        )


def is_shared_out(placement: Placement, axes: Axes) -> bool:
    """If so, the devices exchange fewer bytes for a whole stack than for its layers one by one."""
    return any(_Split.of(placement, axes))


def _batches(group: dict[int, Direction], split: _Split) -> Iterator[dict[int, Direction]]:
    """On one device, a batch would only keep more matrices in memory at once."""
    batch: dict[int, Direction] = {}
    for key, direction in group.items():
        size = direction.array.size + sum(x.array.size for x in batch.values())
        if batch and not any(split) and size > _MOST_IN_A_BATCH:
            yield batch
            batch = {}
        batch[key] = direction
    yield batch


def orthogonalise_all(
    directions: dict[int, Direction], method: Method, target: Target
) -> dict[int, jax.Array]:
    """Each matrix of each leaf, orthogonalised and multiplied by its gain."""
    groups = collections.defaultdict[tuple, dict[int, Direction]](dict)
    results = {key: x.array for key, x in directions.items() if not x.array.size}
    for key, direction in directions.items():
        array, axes, placement = direction
        # Under `shard_map`, leaves in one stack would come to vary over each other's axes.
        varying = jax.typeof(array).manual_axis_type
        alike = axes.sides(array.shape)[1:], placement.mesh, placement.needs_shard_map, varying
        if array.size:
            kind = _Kind(_Split.of(placement, axes), direction.sections, method)
            groups[kind, alike][key] = direction
    earlier: dict[int, jax.Array] = {}
    for (kind, _), group in groups.items():
        for batch in _batches(group, kind.split):
            arrays, all_axes, placements = zip(*batch.values(), strict=True)
            takes_turns = placements[0].mesh.size <= 1 and arrays[0].size > MOST_IN_A_ROUND
            if takes_turns:  # Or XLA would hold the temporary arrays of all matrices at once.
                arrays, earlier = fenced((arrays, earlier))
                results |= earlier
            function = functools.partial(_on_device, axes=all_axes, kind=kind, target=target)
            specs = [placement.spec for placement in placements]
            own = on_shards(function, placements[0], [list(arrays)], [specs], out_specs=specs)
            written = dict(zip(batch, own, strict=True))
            results |= written
            earlier = written if takes_turns else earlier
    return results
