"""`explain`: which backend `step` takes for each leaf, and why."""

import collections
import dataclasses
import math
from typing import Any, NamedTuple

import jax
import optax

from optax_ext._leaf import Leaf, to_task
from optax_ext._options import Options
from optax_ext._step import rehearse, shardings_by_path
from optax_ext._trees import Tree, type_of
from pallas_kernels.dispatch import Choice
from pallas_kernels.target import Target


class Entry(NamedTuple):
    path: str
    shape: tuple[int, ...]
    dtype: str
    backend: str
    state_bytes: int
    reason: str


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """One entry for each leaf. Print it for a table."""

    leaves: tuple[Entry, ...]

    def __repr__(self) -> str:
        rows = [("leaf", "shape", "dtype", "backend", "state bytes", "why")]
        rows += [
            (e.path, str(e.shape), e.dtype, e.backend, f"{e.state_bytes:,}", e.reason)
            for e in self.leaves
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        size = sum(math.prod(entry.shape) for entry in self.leaves)
        state = sum(entry.state_bytes for entry in self.leaves)
        counts = collections.Counter(entry.backend for entry in self.leaves)
        backends = ", ".join(f"{count} {backend}" for backend, count in counts.items())
        total = f"{size:,} parameters, {state:,} bytes of state ({state / max(size, 1):.2f} each)"
        return "\n".join([*lines, f"{total}; leaves: {backends or 'none'}"])


def _default_device() -> Any:
    default = jax.config.jax_default_device
    return jax.devices(default)[0] if default is None or isinstance(default, str) else default


def _choice(
    options: Options, leaf: Leaf, scalars: Any, devices: set[Any], *, fused: bool
) -> Choice:
    placement = leaf.runs_on
    shard = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(placement.local_shape(x.shape), x.dtype), leaf
    )
    task, _ = to_task(options, shard, scalars, 0, fused=fused)
    partitioned = len(devices) > 1 and not placement.needs_shard_map
    device = next(iter(devices), None) or _default_device()
    target = Target.of_device(device, partitioned=partitioned)
    target = dataclasses.replace(target, interpret=options.request.interpret)
    choice = options.request.choose(task, scalars, target)
    if placement != leaf.placement:
        return Choice(choice.backend, "its shards cut through blocks of 32 along the last axis")
    if not fused:
        return Choice(choice.backend, f"its update is applied in a second pass; {choice.reason}")
    return choice


def explain(
    tx: optax.GradientTransformation, params: Any, *, shardings: Any = None, **extra: Any
) -> Report:
    """Reports for each leaf the backend that a jitted `step` takes, why, and its state bytes.

    Nothing is computed. The platform is that of the parameters' devices, or else the default one.

    Args:
        tx: Any Optax transformation.
        params: The parameters, as arrays or as `jax.ShapeDtypeStruct`s.
        shardings: As for `step`.
        **extra: Any arguments that `tx.update` requires.
    """
    tree = Tree.of(params)
    placed = [
        x.sharding
        for x in tree.leaves
        if not isinstance(x, jax.core.Tracer) and getattr(x, "sharding", None)
    ]
    placed += [x for x in jax.tree.leaves(shardings) if isinstance(x, jax.sharding.Sharding)]
    concrete = [
        s for s in placed if not isinstance(getattr(s, "mesh", None), jax.sharding.AbstractMesh)
    ]
    devices = {device for sharding in concrete for device in sharding.device_set}
    found: dict[str, tuple[Choice, int]] = {}

    def trace(params: Any) -> None:
        traced = Tree.of(params)
        by_path = shardings_by_path(traced, shardings)
        collector, turns = rehearse(tx, params, tx.init(params), traced, by_path, extra)
        for turn, (optimizer, moves) in enumerate(collector.calls):
            for move in moves:
                found.setdefault(
                    move.path, (Choice("none", "it is not a float, so it is left alone"), 0)
                )
                if leaf := move.leaf:
                    fused = turn in turns and move.new_param is not None
                    stored = leaf.formats.layout(leaf.shape).values()
                    size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in stored)
                    choice = _choice(optimizer.options, leaf, move.scalars, devices, fused=fused)
                    found[move.path] = choice, found[move.path][1] + size

    jax.eval_shape(trace, tree.build(None if type_of(x) is None else x for x in tree.leaves))
    entries = []
    for path, param in zip(tree.paths, tree.leaves, strict=True):
        if (kind := type_of(param)) is not None:
            foreign = Choice(
                "xla", "no optax_ext transformation takes it, so its state is not counted"
            )
            choice, size = found.get(path, (foreign, 0))
            entries.append(
                Entry(path, kind.shape, str(kind.dtype), choice.backend, size, choice.reason)
            )
    return Report(tuple(entries))
