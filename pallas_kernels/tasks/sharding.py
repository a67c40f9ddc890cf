"""Runs a function on each device's own shards, where it is known how the arrays are split."""

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec, Sharding

from pallas_kernels.tasks.task import BLOCK, row_major_strides, wrap_int32


@dataclasses.dataclass(frozen=True)
class Placement:
    """How an array is split. Without `axes`, it is whole or its split is left to XLA."""

    mesh: AbstractMesh
    axes: tuple[tuple[str, ...], ...] | None = None
    """For each axis of the array, the mesh axes that split it."""
    explicit: PartitionSpec = dataclasses.field(default_factory=PartitionSpec)
    """Without `axes`: the part of the split that the array's type shows."""
    manual: tuple[str, ...] | None = None
    """Without `axes`: the axes of a `shard_map` that split it, if we were told."""

    @classmethod
    def of(cls, array: Any, given: Sharding | PartitionSpec | None = None) -> "Placement":
        """The placement that an array's type shows on an explicit mesh, or else the one given."""
        sharding = jax.typeof(array).sharding
        mesh = jax.sharding.get_abstract_mesh() if sharding.mesh.empty else sharding.mesh
        if isinstance(given, NamedSharding):
            mesh, given = given.mesh.abstract_mesh if mesh.empty else mesh, given.spec
        if isinstance(given, PartitionSpec) and mesh.empty and any(given):
            raise ValueError(
                "a PartitionSpec needs a mesh. Pass a NamedSharding, or use jax.set_mesh."
            )
        spec = sharding.spec if mesh.are_all_axes_explicit else given
        if not isinstance(spec, PartitionSpec):
            return cls(mesh, explicit=sharding.spec)
        if len(spec) > len(sharding.spec):
            raise ValueError(f"{spec} has more entries than the array has axes. Shorten it.")
        entries = [*spec, *[None] * (len(sharding.spec) - len(spec))]
        axes = tuple((e,) if isinstance(e, str) else tuple(e or ()) for e in entries)
        if mesh.empty or (mesh.manual_axes and not mesh.are_all_axes_manual):
            manual = tuple(name for names in axes for name in names if name in mesh.manual_axes)
            return cls(mesh, explicit=sharding.spec, manual=manual)
        return cls(mesh, axes)

    @property
    def needs_shard_map(self) -> bool:
        return self.axes is not None and not self.mesh.manual_axes

    @property
    def spec(self) -> PartitionSpec:
        if self.axes is None:
            return self.explicit
        return PartitionSpec(*(names or None for names in self.axes))

    def shards(self, axis: int) -> int:
        return math.prod(self.mesh.shape[name] for name in self.axes[axis]) if self.axes else 1

    def local_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape that a function sees under `on_shards`."""
        if not self.needs_shard_map:
            return shape
        return tuple(side // self.shards(axis) for axis, side in enumerate(shape))

    def whole_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """For an array of this shape, which within the caller's `shard_map` is only a shard."""
        return tuple(n * self.shards(axis) for axis, n in enumerate(self.local_shape(shape)))

    def keeps_blocks_whole(self, shape: tuple[int, ...]) -> bool:
        return self.shards(-1) == 1 or self.local_shape(shape)[-1] % BLOCK == 0

    def blocks_spec(self, shape: tuple[int, ...]) -> PartitionSpec:
        """Per-block arrays are split alike, except along a last axis whose shards cut blocks."""
        return self.spec if self.keeps_blocks_whole(shape) else PartitionSpec(*self.spec[:-1], None)

    def broadcast_spec(self, array: jax.Array) -> PartitionSpec:
        """An array that broadcasts to this one is split alike, along the axes where it varies."""
        pairs = zip(self.spec, array.shape, strict=False)
        return PartitionSpec(*(names if side > 1 else None for names, side in pairs))

    def for_blocks(self, shape: tuple[int, ...]) -> "Placement":
        """This placement, or if it cuts through blocks, one that leaves the split to XLA."""
        return self if self.keeps_blocks_whole(shape) else Placement(self.mesh)

    def strides(self, local_shape: tuple[int, ...]) -> tuple[int, ...]:
        """The strides of the whole array."""
        return row_major_strides(tuple(n * self.shards(a) for a, n in enumerate(local_shape)))

    def shard_index(self, axis: int) -> jax.Array | int:
        return lax.axis_index(self.axes[axis]) if self.axes and self.axes[axis] else 0

    @property
    def splitting_axes(self) -> tuple[str, ...]:
        """The mesh axes over which a sum of a shard has to be completed."""
        return tuple(sorted({name for names in self.axes or [self.manual or ()] for name in names}))

    def may_hide_a_split(self, arrays: Any) -> bool:
        """Whether these may be shards within a `shard_map` or `pmap` that we were not told of."""
        manual = {name for name in self.mesh.manual_axes if self.mesh.shape[name] > 1}
        if self.axes is not None or self.manual is not None or not manual:
            return False
        if not jax.typeof(lax.axis_index(min(manual))).manual_axis_type.varying:
            return True  # Nothing records which values differ between devices.
        return any(jax.typeof(x).manual_axis_type.varying & manual for x in jax.tree.leaves(arrays))


def origins(shards: dict[int, tuple[Placement, tuple[int, ...]]], tasks: int) -> Any:
    """For each task, where this device's shard of that shape starts in the whole flat array."""
    steps: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(tasks, np.int32))
    for number, (placement, shape) in shards.items():
        for names, side, stride in zip(
            placement.axes or (), shape, placement.strides(shape), strict=False
        ):
            step = side * stride
            for name in reversed(names):
                steps[name][number] = wrap_int32(step)
                step *= placement.mesh.shape[name]
    return sum(lax.axis_index(name) * jnp.asarray(step) for name, step in steps.items())


def _as_specified(tree: Any, specs: Any, mesh: AbstractMesh) -> Any:
    if not mesh.are_all_axes_explicit:
        return tree
    return jax.tree.map(lambda s, x: jax.reshard(x, NamedSharding(mesh, s)), specs, tree)


def on_shards(
    function: Callable[..., Any],
    placement: Placement,
    args: Sequence[Any],
    in_specs: Sequence[Any],
    out_specs: Any,
) -> Any:
    """Calls `function` on each device's shards if the placement is known, else on whole arrays."""
    mesh = placement.mesh
    if placement.needs_shard_map:
        mapped = jax.shard_map(
            function, mesh=mesh, in_specs=tuple(in_specs), out_specs=out_specs, check_vma=False
        )
        return mapped(*_as_specified(tuple(args), tuple(in_specs), mesh))
    if AxisType.Explicit in mesh.axis_types:
        with jax.sharding.use_abstract_mesh(mesh):
            automatic = jax.sharding.auto_axes(
                function, axes=mesh.explicit_axes, out_sharding=out_specs
            )
            return automatic(*args)
    return function(*args)


_MOST_LAYERS = 256


def is_stack(shape: tuple[int, ...], placement: Placement, *, axis: int = 0) -> bool:
    """Whether this may be a stack of layers along that axis, which each device holds whole."""
    if len(shape) <= 2 or axis == len(shape) - 1:
        return False
    return 1 < shape[axis] <= _MOST_LAYERS and not any(placement.spec[axis : axis + 1])
