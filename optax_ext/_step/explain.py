"""`explain`: which backend `step` takes for each leaf, and why."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import AbstractMesh, Sharding

from optax_ext._driver.listener import Work
from optax_ext._driver.plan import is_trainable
from optax_ext._frontend.trees import PyTree, Tree, is_array, is_inexact, type_of
from optax_ext._step.application import Application, shardings_by_path
from optax_ext._step.early.plan import EarlyPlan
from optax_ext._step.early.trace import StepTrace
from optax_ext._step.masters import check_one_keeper
from optax_ext._step.rehearsal import writers_of
from optax_ext._step.step import step
from optax_ext.formats.weight import UPDATE
from pallas_kernels.dispatch import Choice, foresee
from pallas_kernels.places import in_device_memory
from pallas_kernels.sharding import Placement
from pallas_kernels.target import Target
from pallas_kernels.task import Body, Source


class Entry(NamedTuple):
    path: str
    shape: tuple[int, ...]
    dtype: str
    backend: str
    state_bytes: int
    reason: str


class Timing(NamedTuple):
    """When `value_and_step` updates a leaf."""

    path: str
    is_early: bool
    saved_bytes: int
    reason: str


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in rows]


def _names(paths: Sequence[str]) -> str:
    return paths[0] if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1} more"


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """One entry for each leaf. Print it for a summary, and a table of the leaves that are alike."""

    leaves: tuple[Entry, ...]
    timings: tuple[Timing, ...] = ()

    @property
    def saved_bytes(self) -> int:
        return sum(x.saved_bytes for x in self.timings)

    def _backends(self) -> list[str]:
        groups = collections.defaultdict(list)
        for entry in self.leaves:
            groups[entry.dtype, entry.backend, entry.reason].append(entry)
        rows = [["leaves", "parameters", "state bytes", "dtype", "backend", "why"]]
        for likeness, entries in groups.items():
            totals = (f"{total:,}" for total in _totals(entries))
            rows.append([_names([x.path for x in entries]), *totals, *likeness])
        size, state = _totals(self.leaves)
        counts = collections.Counter(x.backend for x in self.leaves)
        backends = ", ".join(f"{count} {backend}" for backend, count in counts.items())
        total = f"{size:,} parameters, {state:,} bytes of state ({state / max(size, 1):.2f} each)"
        return [f"{total}; leaves: {backends or 'none'}", *_table(rows)]

    def _early_updates(self) -> list[str]:
        groups = collections.defaultdict(list)
        for timing in self.timings:
            groups["early" if timing.is_early else "ordinary", timing.reason].append(timing)
        rows = [["leaves", "bytes saved", "update", "why"]]
        for likeness, timings in groups.items():
            saved = sum(x.saved_bytes for x in timings)
            rows.append([_names([x.path for x in timings]), f"{saved:,}", *likeness])
        early = sum(x.is_early for x in self.timings)
        summary = (
            f"value_and_step updates {early} leaves early and saves {self.saved_bytes:,} bytes"
        )
        return ["", summary, *_table(rows)]

    def __repr__(self) -> str:
        return "\n".join(self._backends() + (self._early_updates() if self.timings else []))


def _totals(entries: Sequence[Entry]) -> tuple[int, int]:
    return sum(math.prod(x.shape) for x in entries), sum(x.state_bytes for x in entries)


def _devices(params: Tree, shardings: PyTree) -> list[jax.Device]:
    placed = [x for x in params.leaves if not isinstance(x, jax.core.Tracer)]
    known = [*(getattr(x, "sharding", None) for x in placed), *jax.tree.leaves(shardings)]
    concrete = [x for x in known if not isinstance(getattr(x, "mesh", None), AbstractMesh)]
    devices = {device for x in concrete if isinstance(x, Sharding) for device in x.device_set}
    default = jax.config.jax_default_device
    return [*devices] or [jax.devices(default)[0] if isinstance(default, str | None) else default]


def _shard_shape(placement: Placement, shape: tuple[int, ...]) -> tuple[int, ...]:
    """An axis of 1 only broadcasts, and a scalar has none."""
    return tuple(map(max, placement.local_shape(shape), (min(side, 1) for side in shape)))


def _choice(
    work: Work, devices: list[jax.Device], tried: set[Hashable], *, may_fuse: bool
) -> Choice:
    """`tried` has the kinds of task that were lowered already."""
    job, placement = work.job, work.job.runs_on
    shard = jax.tree.map(lambda x: x.update(shape=_shard_shape(placement, x.shape)), job)
    scalars = work.scalars.flat()
    partitioned = len(devices) > 1 and not placement.needs_shard_map
    target = Target.of_device(devices[0], partitioned=partitioned, interpret=work.request.interpret)
    task, _ = shard.task(0, work.request)
    choice = foresee(work.request, task, scalars, target, lowers=task.kind not in tried)
    if choice.backend != "xla":
        tried.add(task.kind)
    if may_fuse:
        after_product = dataclasses.replace(task, source=Source.PRODUCT)
        if (fused := work.request.choose(after_product, scalars, target)) != choice:
            choice = Choice(choice.backend, f"{choice.reason}; but in a whole step, {fused.reason}")
    if work.note:
        choice = Choice(choice.backend, f"{choice.reason}; {work.note}")
    if placement != job.plan.placement:
        return Choice(choice.backend, "its shards cut through blocks of 32 along the last axis")
    if UPDATE in job.results:
        return Choice(choice.backend, f"its update is applied in a second pass; {choice.reason}")
    return choice


def _in_one_layer(work: Work) -> Work:
    plan = work.job.plan
    plan = dataclasses.replace(plan, grad=plan.grad.update(shape=(1, *plan.shape[1:])))
    job = dataclasses.replace(work.job, plan=plan, in_one_layer=True)
    return work._replace(job=job, scalars=work.scalars._replace(layer=type_of(np.int32(0))))  # type: ignore[arg-type]


def _timings(
    tx: optax.GradientTransformation,
    params: PyTree,
    loss_of: Callable[[PyTree], jax.Array],
    shardings: PyTree,
    extra: Mapping[str, PyTree],
) -> tuple[Timing, ...]:
    timings: list[Timing] = []

    def trace(params: PyTree, state: PyTree) -> None:
        backward = functools.partial(jax.value_and_grad(loss_of), params)
        update = functools.partial(
            step, tx, state=state, params=params, shardings=shardings, **extra
        )
        plan = EarlyPlan(StepTrace(backward, update))
        timings.extend(Timing(path, *plan.outcome(path)) for path in plan.paths)

    jax.eval_shape(lambda params: trace(params, tx.init(params)), params)
    return tuple(timings)


def _as_gradients(params: PyTree) -> PyTree:
    return jax.tree.map(lambda x: None if is_inexact(x) and not is_trainable(x) else x, params)


def explain(
    tx: optax.GradientTransformation,
    params: PyTree,
    *,
    shardings: PyTree = None,
    gradient_of: Callable[[PyTree], PyTree] | None = None,
    loss_of: Callable[[PyTree], jax.Array] | None = None,
    **extra: object,
) -> Report:
    """Reports for each leaf the backend that a jitted `step` takes, why, and its state bytes.

    Nothing is computed. The platform is that of the parameters' devices, or else the default one.

    Args:
        tx: Any Optax transformation.
        params: The parameters, as arrays or as `jax.ShapeDtypeStruct`s.
        shardings: As for `step`.
        gradient_of: A function from the parameters to their gradients. Pass it if the jitted step
            computes them too, since XLA takes a leaf whose update it can fuse into that work.
        loss_of: A function from the parameters to the loss. Pass it to learn what
            `value_and_step` does.
        **extra: Any arguments that `tx.update` requires.

    Returns:
        A report to print. Its `leaves` has each leaf's `path`, `shape`, `dtype`, `backend`,
        `state_bytes` and `reason`. With `loss_of`, its `timings` has each leaf's `path`,
        `is_early`, `saved_bytes` and `reason`, and its `saved_bytes` is their sum.
    """
    tree = Tree.of(params)
    devices = _devices(tree, shardings)
    choices: dict[str, Choice] = {}
    sizes = collections.defaultdict[str, dict[Body, int]](dict)
    tried: set[Hashable] = set()
    timings = _timings(tx, params, loss_of, shardings, extra) if loss_of else ()
    early = {timing.path for timing in timings if timing.is_early}
    if loss_of and not gradient_of:
        gradient_of = jax.grad(loss_of)

    def trace(params: PyTree) -> None:
        params = in_device_memory(params)
        application = Application(
            tx=tx,
            grads=gradient_of(params) if gradient_of else _as_gradients(params),
            state=tx.init(params),
            params=params,
            shardings=shardings_by_path(Tree.of(params), shardings),
            extra=extra,
        )
        check_one_keeper(application.state)
        for call in application.apply(writers_of(application)).calls:
            may_fuse = not (gradient_of or call.guards.needs_norm)
            for work in call.work:
                is_early = work.path in early and not call.is_window
                abstract = _in_one_layer(work.abstract()) if is_early else work.abstract()
                choices[work.path] = _choice(abstract, devices, tried, may_fuse=may_fuse)
                # A wrapper may trace the same call twice.
                sizes[work.path][work.job.body] = work.state_bytes

    jax.eval_shape(trace, tree.build(x if is_array(x) else None for x in tree.leaves))
    foreign = Choice("xla", "no optax_ext transformation takes it, so its state is not counted")
    idle = Choice("none", "it is not a float of 16 bits or more, so it is left alone")
    entries = []
    for path, param in zip(tree.paths, tree.leaves, strict=True):
        if is_array(param):
            kind = jax.typeof(param)
            backend, reason = choices.get(path, foreign if is_trainable(param) else idle)
            size = sum(sizes[path].values())
            entries.append(Entry(path, kind.shape, str(kind.dtype), backend, size, reason))
    return Report(tuple(entries), timings)
