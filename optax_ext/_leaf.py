"""One leaf that a step updates, and its translation to and from a backend's task."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from optax_ext import _rows
from optax_ext._body import LeafStep
from optax_ext._options import Options
from optax_ext._rows import RowGrad
from optax_ext._state import scale_spec
from optax_ext._storage import Formats, is_half, is_scale
from pallas_kernels.sharding import Placement
from pallas_kernels.task import Arrays, Scalars, Task, strided_index, wrap_int32

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Leaf:
    grad: Any
    """An array or a `RowGrad`."""
    arrays: Arrays
    """The stored state, and "param" if the caller gave it."""
    formats: Formats = dataclasses.field(metadata=_STATIC)
    placement: Placement = dataclasses.field(metadata=_STATIC)
    runs_on: Placement = dataclasses.field(metadata=_STATIC)
    """The placement that the step works under, which is blank if `placement` cuts blocks."""
    position: int = dataclasses.field(metadata=_STATIC)
    """Among all leaves of the parameters. It seeds the leaf's noise."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.arrays[self.formats.moments[0][0].name].shape

    @property
    def update_dtype(self) -> Any:
        dtype = jax.tree.leaves(self.grad)[-1].dtype
        return self.formats.dtype if self.formats.dtype.kind == "c" != dtype.kind else dtype

    def spec_of(self, name: str) -> PartitionSpec:
        return scale_spec(self.placement, self.shape) if is_scale(name) else self.placement.spec

    def specs(self) -> "Leaf":
        """How each of the arrays is split. Every device gets all ids of a `RowGrad`."""
        grad: Any = self.placement.spec
        if isinstance(self.grad, RowGrad):
            rows: Any = PartitionSpec(*[None] * jnp.ndim(self.grad.ids), *grad[1:])
            grad = RowGrad(PartitionSpec(), rows)  # type: ignore[arg-type]
        arrays: Any = {name: self.spec_of(name) for name in self.arrays}
        return dataclasses.replace(self, grad=grad, arrays=arrays)

    def merged_rows(self) -> tuple[jax.Array, jax.Array]:
        height = self.shape[0]
        return _rows.merged(self.grad, height, self.runs_on.shard_index(0) * height)

    def is_noisy(self, options: Options, *, moves_weight: bool) -> bool:
        master = self.formats.master
        inexact_weight = is_half(self.formats.dtype) and not (master and master.is_exact)
        rounds = self.formats.has_narrow_moments or (inexact_weight and moves_weight)
        return options.stochastic and rounds


def by_placement(leaves: Sequence[Leaf]) -> list[tuple[Placement, list[int]]]:
    """The positions of the leaves that can share one call of `on_shards`."""
    groups: dict[Any, tuple[Placement, list[int]]] = {}
    for row, leaf in enumerate(leaves):
        placement = leaf.runs_on
        groups.setdefault((placement.mesh, placement.needs_shard_map), (placement, []))[1].append(
            row
        )
    return list(groups.values())


def to_task(
    options: Options, leaf: Leaf, scalars: Scalars, row: int, *, fused: bool
) -> tuple[Task, Any]:
    """The task for one device's shard, and the ids of its rows if it covers only some."""
    noisy = leaf.is_noisy(options, moves_weight="rate" in scalars)
    strides = leaf.runs_on.strides(leaf.shape) if noisy else None
    arrays, ids = leaf.arrays | {"grad": leaf.grad}, None
    if isinstance(leaf.grad, RowGrad):
        ids, rows = leaf.merged_rows()
        if options.lazy and leaf.shape[0]:
            arrays = {name: _rows.gather(x, ids) for name, x in leaf.arrays.items()} | {
                "grad": rows
            }
            if strides is not None:
                starts = ids.reshape(-1, *[1] * (rows.ndim - 1)) * wrap_int32(strides[0])
                arrays["index"] = starts + strided_index(rows.shape, (0, *strides[1:]))
                strides = None
        else:
            arrays["grad"] = _rows.scatter(
                jnp.zeros(leaf.shape, rows.dtype), ids, rows, options.request
            )
            ids = None
    update_dtype = None if fused else leaf.update_dtype.name
    body = LeafStep(options.rule, leaf.formats, noisy, update_dtype)
    task = Task(
        elements={name: x for name, x in arrays.items() if not is_scale(name)},
        blocks={name: x for name, x in arrays.items() if is_scale(name)},
        body=body,
        strides=strides,
        row=row,
        fusible=not fused or ids is not None,
    )
    return task, ids


def from_results(
    options: Options, leaf: Leaf, ids: Any, results: Arrays, enabled: jax.Array | None
) -> Arrays:
    """The leaf's new arrays, from its task's results."""
    tables = dict(leaf.arrays)
    if "update" in results:
        # Adding -0 leaves every parameter bit for bit as it was.
        nothing = -jnp.zeros((), leaf.update_dtype)
        if enabled is not None:
            results = results | {"update": jnp.where(enabled, results["update"], nothing)}
        if ids is not None:
            tables["update"] = jnp.full(leaf.shape, nothing)
    if ids is None:
        return results
    return {
        name: _rows.scatter(tables[name], ids, rows, options.request)
        for name, rows in results.items()
    }
