"""The one JAX primitive, which stands for a piece of `Work` until JAX lowers it.

Two things are not known while a step is traced. One is which results the caller uses: JAX drops
the others, and the work is narrowed to match. The other is the target, which the lowering sees.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import jax

from pallas_kernels.running import trust
from pallas_kernels.running.dispatch import Request
from pallas_kernels.tasks.task import Arrays
from pallas_kernels.tracing import hooks, lowering, tracers, update_tracer
from pallas_kernels.tracing.jaxprs import MOVED
from pallas_kernels.tracing.target import Target

NAME = "fused_work"
_XLA = Request("xla")


class Work(Protocol):
    """A pytree of operands, whose other fields are hashable."""

    def perform(self, request: Request, target: Target) -> list[Arrays]:
        """The results, in groups. Their types must not depend on either argument."""

    def narrowed(self, used: Sequence[Collection[str]]) -> tuple[Self, Sequence[Collection[str]]]:
        """Work that gives at least these results of each group, and the names that it gives."""


class Staged(NamedTuple):
    """An equation of the primitive, with anything in place of its operands and results."""

    work: Any
    request: Request
    results: list[dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class _WorkForm:
    work: jax.tree_util.PyTreeDef
    request: Request
    results: jax.tree_util.PyTreeDef
    types: tuple[Any, ...]
    callbacks: frozenset[Any]
    is_left_to_host: bool

    def perform(self, request: Request, target: Target, *operands: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(self.work.unflatten(operands).perform(request, target))

    def portable(self, *operands: jax.Array) -> list[jax.Array]:
        return self.perform(self.request, Target(), *operands)

    def narrowed(self, used: Sequence[bool]) -> tuple["_WorkForm", list[int]]:
        positions = self.results.unflatten(range(len(used)))
        wanted = [{name for name, i in group.items() if used[i]} for group in positions]
        work, names = self.work.unflatten(range(self.work.num_leaves)).narrowed(wanted)
        groups = zip(positions, names, strict=True)
        kept, results = jax.tree.flatten([{k: group[k] for k in own} for group, own in groups])
        types = tuple(self.types[position] for position in kept)
        narrow = dataclasses.replace(
            self, work=jax.tree.structure(work), results=results, types=types
        )
        return narrow, kept


def read(params: Mapping[str, Any], operands: Sequence[Any], results: Sequence[Any]) -> Staged:
    form: _WorkForm = params["form"]
    return Staged(form.work.unflatten(operands), form.request, form.results.unflatten(results))


def stage(work: Work, request: Request) -> list[Arrays]:
    """The results of the work. An error in the work itself is raised at once."""
    operands, structure = jax.tree.flatten(work)

    def trace(work: Work, target: Target) -> Any:
        return jax.make_jaxpr(lambda work: work.perform(request, target), return_shape=True)(work)

    typed, results = trace(work, Target(needs_only_types=True))
    effects: Collection[Any] = ()
    if request.interpret:
        # An interpreter runs through ordered callbacks, which JAX must know of before it lowers.
        least, _ = work.narrowed([()] * len(results))
        effects = trace(least, Target("cpu", interpret=True))[0].effects
    form = _WorkForm(
        work=structure,
        request=request,
        results=jax.tree.structure(results),
        types=tuple(typed.out_avals),
        callbacks=frozenset(x for x in effects if "IOEffect" in type(x).__name__),
        is_left_to_host=tracers.is_left_to_host(),
    )
    # A program on a mesh may be lowered for no devices at all, and then cannot be asked for them.
    has_mesh = any(not jax.typeof(x).sharding.mesh.empty for x in operands)
    try:
        asking = None if has_mesh else lowering.asking_for_devices()
        outputs = _primitive().bind(*operands, form=form, asking_for_devices=asking)
    except (*MOVED, TypeError) as error:
        trust.give_up(Target(), error, forced=request.is_forced)
        return work.perform(_XLA, Target())
    return form.results.unflatten(outputs)


def sees_sums() -> bool:
    """Whether an update that is made now can know its sum with its weight."""
    try:
        return update_tracer.sees_sums()
    except Exception as error:
        trust.give_up(Target(), error)
        return False


def _lower(context: Any, *operands: Any, form: _WorkForm, **_: Any) -> Any:
    """Unless a kernel is forced, a failure leads to a second attempt on XLA."""
    lowering.check_memory_is_in_types(context)
    target = Target()
    try:
        target = lowering.target_of(
            context, interpret=form.request.interpret, is_left_to_host=form.is_left_to_host
        )
        perform = functools.partial(form.perform, form.request, target)
        # Mosaic GPU compiles for the default device's generation.
        is_gpu = target.platform == "cuda"
        with jax.default_device(target.device) if is_gpu else contextlib.nullcontext():
            return lowering.lower_with_kernels(context, perform, operands)
    except Exception as error:
        results = lowering.lower(context, functools.partial(form.perform, _XLA, target), operands)
        trust.give_up(target, error, forced=form.request.is_forced)
        return results


@functools.cache
def _primitive() -> Any:
    return hooks.define(NAME, lower=_lower, give_up=functools.partial(trust.give_up, Target()))
