"""`accumulate`: one step of a transformation for the mean of several gradients."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import ArrayLike

from optax_ext._driver.driver import Driver
from optax_ext._driver.fit import by_leaf, check_leaf, check_type
from optax_ext._driver.fresh import as_array, fresh_leaf, zero
from optax_ext._driver.listener import current, sharing_traces
from optax_ext._driver.plan import Leaves, is_trainable, plan_leaves
from optax_ext._driver.scalars import next_count
from optax_ext._driver.transformation import Transformation
from optax_ext._frontend import checks
from optax_ext._frontend.options import Extra, Guards, handed_on
from optax_ext._frontend.trees import PyTree, Tree
from optax_ext._step.application import Application
from optax_ext._step.metrics import has_skipped
from optax_ext._step.parts import is_own, replace
from optax_ext._step.rehearsal import Rehearsal
from optax_ext.formats.weight import PARAM, UPDATE
from optax_ext.wrappers import sums
from optax_ext.wrappers.inner import shardings_of, visible_params, warn_of_frozen, with_zeros
from optax_ext.wrappers.sums import TOTAL
from optax_ext.wrappers.window import Window


class AccumulateState(NamedTuple):
    inner_state: PyTree
    total: PyTree
    """The sum of the window's gradients. Between windows it is left over, and never read."""
    micro_step: jax.Array
    """How many gradients the window has had."""
    windows: jax.Array
    """How many windows have ended in an update."""
    spoiled: jax.Array
    """Whether the window has had a `skip_update`."""
    skipped_windows: jax.Array


jax.export.register_namedtuple_serialization(
    AccumulateState, serialized_name="optax_ext.AccumulateState"
)


@dataclasses.dataclass(frozen=True, eq=False)
class _Accumulator(Transformation):
    tx: optax.GradientTransformation
    every: ArrayLike | Callable[[jax.Array], ArrayLike]

    needs_jit = True

    def _length(self, windows: jax.Array) -> ArrayLike:
        return checks.count("every", self.every(windows) if callable(self.every) else self.every)

    def fresh_state(self, params: PyTree) -> AccumulateState:
        with jax.ensure_compile_time_eval():
            self._length(jnp.int32(0))
        tree = Tree.of(params)
        arrays = (as_array(x) if is_trainable(x) else None for x in tree.leaves)
        totals = (x if x is None else fresh_leaf(sums.formats(x.dtype), x)[TOTAL] for x in arrays)
        return AccumulateState(
            inner_state=self.tx.init(visible_params(tree)),
            total=tree.build(totals),
            micro_step=zero(),
            windows=zero(),
            spoiled=zero("bool"),
            skipped_windows=zero(),
        )

    def _inner(
        self, leaves: Leaves, totals: Mapping[int, jax.Array], state: AccumulateState, extra: Extra
    ) -> Application:
        return Application(
            tx=self.tx,
            grads=with_zeros(leaves, totals),
            state=state.inner_state,
            params=visible_params(leaves.tree) if leaves.has_params else None,
            shardings=shardings_of(leaves),
            extra=handed_on(extra),
            measures=current.get().measures,
        )

    def drive(
        self, grads: PyTree, state: AccumulateState, params: PyTree, extra: Extra
    ) -> tuple[PyTree, AccumulateState]:
        check_type(state, AccumulateState)
        leaves = plan_leaves(grads, params, template=state.total, state=state.total)
        tree = leaves.tree
        stored = by_leaf(tree, {TOTAL: state.total})
        for i, plan in leaves.plans.items():
            if is_trainable(tree.leaves[i]):
                check_leaf(sums.formats(plan.dtype), plan.shape, stored[i], tree.paths[i])
        totals = {i: arrays[TOTAL] for i, arrays in enumerate(stored) if arrays}

        rehearsal = Rehearsal(self._inner(leaves, totals, state, extra))
        guards = Guards().for_call(extra)
        request = rehearsal.request
        driver = Driver(self, leaves, state, guards=guards, request=request, usage=rehearsal.usage)
        facts = {"rates": rehearsal.rates(), "lazy": rehearsal.lazy, "is_window": True}
        if driver.listener.rehearses:
            return driver.rehearse(driver.plans, **facts), state
        warn_of_frozen("accumulate", tree, rehearsal.usage, stored)

        number = state.micro_step + 1
        closes = number >= self._length(state.windows)
        spoiled = functools.reduce(jnp.logical_or, guards.skips, state.spoiled)
        jobs = [sums.job(plan, stored[plan.position]) for plan in driver.plans]
        with sharing_traces():
            added, scalars = sums.add(jobs, request, number, closes, guards.grad_scale)
        totals |= added

        inner = self._inner(leaves, totals, state, extra)
        window = Window(driver=driver, inner=inner, rehearsal=rehearsal)
        ending = lax.cond(closes & ~spoiled, window.close, window.wait)

        norm = ending.norm
        if norm is not None:  # An open window holds a sum, and not yet a mean.
            norm /= jnp.where(closes, 1, number).astype(norm.dtype)
        note = "only the sum of its gradients is ours"
        work = [driver.work(job, scalars, job.arrays.values(), note) for job in jobs]
        result = PARAM if driver.writes_params else UPDATE
        results = {position: {result: x} for position, x in ending.leaves.items()}
        updates = driver.report(results, work=[*work, *window.work], norm=norm, **facts)
        state = state._replace(total=tree.build(map(totals.get, range(len(stored)))))
        return updates, _counted(state, ending.inner_state, closes, spoiled)


def _counted(
    old: AccumulateState, inner: PyTree, closes: jax.Array, spoiled: jax.Array
) -> AccumulateState:
    """The state after one more gradient. A spoiled window counts as a skip of the optimizer too."""

    def counted(count: jax.Array, happened: jax.Array) -> jax.Array:
        return jnp.where(happened, next_count(count), count)

    skipped = closes & (spoiled | has_skipped(old.inner_state, inner))
    inner = replace(
        is_own, lambda x: x._replace(skipped=counted(x.skipped, closes & spoiled)), inner
    )
    return old._replace(
        inner_state=inner,
        micro_step=jnp.where(closes, 0, old.micro_step + 1),
        windows=counted(old.windows, closes & ~skipped),
        spoiled=spoiled & ~closes,
        skipped_windows=counted(old.skipped_windows, skipped),
    )


def accumulate(
    tx: optax.GradientTransformation, every: ArrayLike | Callable[[jax.Array], ArrayLike]
) -> optax.GradientTransformationExtraArgs:
    """Lets `tx` step once in `every` calls, on the mean of their gradients.

    The sum is kept in float32. `grad_scale` applies to each gradient as it arrives. A window that
    has a `skip_update`, or that `tx` skips, counts as one skip, and the next one starts clean.

    Args:
        tx: Any Optax transformation. It clips and checks the mean.
        every: The number of calls in a window, or a function of the count of updates made so far.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_ext
        >>> tx, params = optax_ext.accumulate(optax.sgd(1.0), every=2), jnp.zeros(1)
        >>> state = tx.init(params)
        >>> for grad in (1.0, 3.0):
        ...     params, state = optax_ext.step(tx, jnp.full(1, grad), state, params)
        >>> print(params)
        [-2.]
    """
    every = every if callable(every) else checks.count("every", every)
    return _Accumulator(checks.transformation(tx), every).for_optax()
