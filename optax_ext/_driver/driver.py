"""Takes one update from its plans to its jobs, and from their results to its report."""

import dataclasses
import functools
import warnings
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from optax_ext._driver.body import GRAD_NORM, UPDATE_NORM, Body, Maths
from optax_ext._driver.jobs import Job
from optax_ext._driver.listener import Call, Move, Work, current
from optax_ext._driver.plan import Leaves, Plan
from optax_ext._driver.scalars import StepScalars
from optax_ext._frontend.options import Guards
from optax_ext._frontend.row_grad import RowGrad
from optax_ext._frontend.trees import Leaf, Name, PyTree, is_array, is_inexact
from optax_ext.formats.floats import widened
from optax_ext.formats.storage import Formats
from optax_ext.formats.weight import MASTER, PARAM, UPDATE
from pallas_kernels.dispatch import Request
from pallas_kernels.origin import origin_of
from pallas_kernels.places import split_like
from pallas_kernels.task import Arrays

AIMED = "an update of optax_ext"
"""What a rehearsal calls an update that moves a 16-bit weight correctly."""


class Usage(NamedTuple):
    """What a wrapped transformation does without."""

    unread: Container[Name] = ()
    """The gradients that it never reads."""
    frozen: Container[Name] = ()
    """Among those, the leaves that it never moves."""


def trained_plans(leaves: Leaves, usage: Usage, request: Request, *, normed: bool) -> list[Plan]:
    """The plans of the leaves that can move, with each gradient taken at its origin."""
    plans = []
    for position, plan in leaves.plans.items():
        name = leaves.tree.names[position]
        grad = None if name in usage.unread else plan.grad
        if plan.dtype.itemsize == 1 and grad is not None:
            raise TypeError(
                f"Parameter {leaves.tree.paths[position]} is {plan.dtype}, too narrow to train. "
                "Use bfloat16, or pass None as its gradient to leave it alone."
            )
        if plan.dtype.itemsize > 1 and name not in usage.frozen:
            array, factor, source = origin_of(grad, request, is_read_twice=normed)
            plans.append(dataclasses.replace(plan, grad=array, grad_factor=factor, source=source))
    return plans


@functools.partial(jax.jit, static_argnums=2)
def _difference(new: jax.Array, old: jax.Array, dtype: np.dtype) -> jax.Array:
    """The update of a parameter that was written already. XLA drops it if nothing reads it."""
    return (new.astype(widened(new.dtype)) - old.astype(widened(old.dtype))).astype(dtype)


class Driver:
    """One call of the `update` of `owner`, which is a `Transformation`."""

    def __init__(
        self,
        owner: Any,
        leaves: Leaves,
        state: PyTree,
        guards: Guards,
        request: Request,
        usage: Usage = Usage(),  # noqa: B008
    ) -> None:
        self.leaves = leaves
        self.guards = guards
        self.request = request.in_environment()
        self.plans = trained_plans(leaves, usage, self.request, normed=guards.needs_norm)
        self.listener = current.get()
        self._moves_weights = leaves.has_params and owner.aims_at_weights
        self.writes_params = self._moves_weights and self.listener.wants_params()
        self._call = Call(owner=owner, state=state, guards=guards, request=self.request)

    def job(
        self, plan: Plan, maths: Maths, formats: Formats, arrays: Arrays, written: Sequence[str]
    ) -> Job:
        """The job that moves a leaf. Of the `arrays`, it replaces the master and the `written`."""
        if self._moves_weights:
            arrays = arrays | {PARAM: self.leaves.param(plan.position)}
        update_dtype = None if self.writes_params else plan.update_dtype
        noisy = formats.needs_noise(writes_weight=PARAM in arrays)
        results = (*written, *arrays.keys() & {MASTER}, PARAM if self.writes_params else UPDATE)
        if self.writes_params and self.listener.per_leaf:
            results += (UPDATE_NORM,)
        return Job(plan, arrays, Body(maths, formats, update_dtype, noisy), results, noisy=noisy)

    def work(self, job: Job, scalars: StepScalars, state: Iterable[Leaf], note: str = "") -> Work:
        path = self.leaves.tree.paths[job.plan.position]
        return Work(path, sum(x.nbytes for x in state), job, scalars, self.request, note)

    def no_update(self, position: int) -> Leaf:
        """What `optax.apply_updates` adds to a leaf without changing a bit."""
        like = self.leaves.tree.leaves[position]
        if not is_array(like) or jnp.issubdtype(jax.typeof(like).dtype, jax.dtypes.extended):
            return None
        plan = self.leaves.plans.get(position)
        if plan is None or not is_inexact(like):
            return jnp.zeros_like(like, plan and plan.update_dtype)
        return jnp.full_like(like, -0.0, plan.update_dtype if plan.dtype.itemsize > 1 else None)

    def _move(self, position: int, result: Arrays) -> Move:
        param = self.leaves.param(position)
        path = self.leaves.tree.paths[position]
        norms = {name: result.get(name) for name in (GRAD_NORM, UPDATE_NORM)}
        move = functools.partial(Move, path, param, self.leaves.grads[position], **norms)
        if PARAM in result:
            dtype = self.leaves.plans[position].update_dtype
            return move(update=_difference(result[PARAM], param, dtype), new_param=result[PARAM])
        if UPDATE not in result:
            return move(update=self.no_update(position), new_param=param)
        if result[UPDATE].dtype == jnp.float16 != (dtype := self.leaves.plans[position].dtype):
            warnings.warn(
                f"The update of the {dtype} parameter {path} is float16, like its gradient, and "
                "so underflows below 6e-8. Cast the gradients to float32, or call optax_ext.step "
                "with this library's optimizer last.",
                stacklevel=2,
            )
        return move(update=result[UPDATE], new_param=None)

    def report(self, results: Mapping[int, Arrays], **facts: Any) -> PyTree:
        """Tells the listener these fields of a `Call`, and returns the tree of updates."""
        moves = [self._move(i, results.get(i, {})) for i in range(len(self.leaves.grads))]
        self.listener.updated(self._call._replace(moves=moves, **facts))
        return self.leaves.tree.build(move.update for move in moves)

    def rehearse(self, plans: Sequence[Plan], **facts: Any) -> PyTree:
        """Reports stand-ins for the updates, which depend on the gradients and on nothing else."""
        results = {}
        for plan in plans:
            update: Leaf = self.leaves.plans[plan.position].grad if plan.grad is not None else None
            if isinstance(update, RowGrad | None):
                level = 1 if update is None else update.rows.sum().real.astype(plan.update_dtype)
                update = self.no_update(plan.position) + level
            like = self.leaves.tree.leaves[plan.position]
            update = split_like(jnp.asarray(update, plan.update_dtype), like)
            name = AIMED if self._call.owner.aims_at_weights else "a direction"
            stand_in = checkpoint_name(update, name)
            results[plan.position] = {UPDATE: stand_in}
        with warnings.catch_warnings(action="ignore"):
            return self.report(results, **facts)
