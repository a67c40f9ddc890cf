"""`accumulate`: one step of a transformation for the mean of several gradients."""

import dataclasses
import functools
from collections.abc import Callable, Container, Mapping, Sequence

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from optax_ext._src.chains.call import Call
from optax_ext._src.chains.driver import for_optax
from optax_ext._src.chains.gate import Gate
from optax_ext._src.chains.traced import TracedStep
from optax_ext._src.chains.visible import visible_params, warn_of_frozen, with_zeros
from optax_ext._src.contract.pending import Finished, Pending
from optax_ext._src.contract.transformation import Wrapper
from optax_ext._src.engine.body import GRAD_NORM
from optax_ext._src.engine.guards import Verdict, sum_of_squares
from optax_ext._src.engine.plan import Leaves, Plan, plan_leaves, trained_plans, values_of
from optax_ext._src.engine.sources import results_of
from optax_ext._src.inputs import checks
from optax_ext._src.inputs.extra import WINDOW_ARGUMENTS, Extra
from optax_ext._src.inputs.row_grad import RowGrad
from optax_ext._src.inputs.trees import PyTree, Tree, is_inexact, is_trainable
from optax_ext._src.state.counts import zero
from optax_ext._src.state.fields import by_leaf, fresh_field, refilled
from optax_ext._src.state.fit import check_leaf, check_type, misfit
from optax_ext._src.state.fresh import as_array, fresh_leaf
from optax_ext._src.state.search import WindowState, find
from optax_ext._src.wrappers.accumulate import sums
from optax_ext._src.wrappers.accumulate.sums import TOTAL
from optax_ext._src.wrappers.accumulate.window import Window, total_weight
from optax_ext.states import AccumulateState, WeightedAccumulateState
from pallas_kernels.tasks.task import Arrays


def _for_inner(extra: Extra, state: WindowState) -> Extra:
    """A window within this one is closed along with it, and takes it as one micro-batch."""
    passed = {k: x for k, x in extra.items() if k not in WINDOW_ARGUMENTS}
    if find(WindowState, state.inner_state):
        passed["close_window"] = extra.get("close_window")
    if find(WeightedAccumulateState, state.inner_state):
        passed["batch_weight"] = total_weight(state, extra)
    return passed


def _untouched(
    pending: Pending, totals: Mapping[int, jax.Array], lazy: Container[str]
) -> dict[int, jax.Array]:
    """Which leaves, or which of their rows, have had no gradient, where that is possible."""
    masks = {}
    for plan in pending.plans:
        grad, is_lazy = pending.leaves.grads[plan.position], plan.path in lazy
        if not is_inexact(values_of(grad)) or (is_lazy and isinstance(grad, RowGrad)):
            masks[plan.position] = sums.untouched(totals[plan.position], by_rows=is_lazy)
    return masks


def _with_norms_of_means(
    finished: Finished, window: Window, pending: Pending, verdict: Verdict
) -> Finished:
    """An open window holds a sum, and not yet a mean. A call that overflows reports its own."""

    def of_mean(norm: jax.Array, plans: Sequence[Plan]) -> jax.Array:
        norm /= jnp.where(window.closes, 1, window.divisor).astype(norm.dtype)
        if verdict.overflowed is None:
            return norm
        own = verdict.step.prepared(sum_of_squares(plans, pending.request).unscaled_norm(None))
        return jnp.where(verdict.overflowed, own, norm)

    if finished.window_norm is None:
        return finished
    for plan in pending.plans:
        if GRAD_NORM in (result := finished.results[plan.position]):
            result[GRAD_NORM] = of_mean(result[GRAD_NORM], [plan])
    return dataclasses.replace(finished, window_norm=of_mean(finished.window_norm, pending.plans))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _Accumulator(Wrapper):
    every: ArrayLike | Callable[[jax.Array], ArrayLike]
    weighted: bool
    sum_dtype: str | None

    def _length(self, windows: jax.Array) -> ArrayLike:
        return checks.count("every", self.every(windows) if callable(self.every) else self.every)

    def fresh_state(self, params: PyTree) -> WindowState:
        with jax.ensure_compile_time_eval():
            self._length(jnp.int32(0))
        tree = Tree.of(params)
        arrays = (as_array(x) if is_trainable(x) else None for x in tree.leaves)
        totals = (
            x if x is None else fresh_leaf(sums.formats(x.dtype, self.sum_dtype), x)[TOTAL]
            for x in arrays
        )
        state = AccumulateState(
            inner_state=self.tx.init(visible_params(tree)),
            total=fresh_field(tree, totals),
            micro_step=zero(),
            windows=zero(),
            spoiled=zero("bool"),
            skipped_windows=zero(),
        )
        return WeightedAccumulateState(*state, zero("float32")) if self.weighted else state

    def _checked_sums(self, leaves: Leaves, state: WindowState) -> list[Arrays]:
        tree = leaves.tree
        stored = by_leaf(tree, {TOTAL: state.total})
        for i, plan in leaves.plans.items():
            if is_trainable(tree.leaves[i]):
                formats = sums.formats(plan.dtype, self.sum_dtype)
                check_leaf(formats, plan.shape, stored[i], tree.paths[i])
        return stored

    def prepare(self, grads: PyTree, state: WindowState, params: PyTree, extra: Extra) -> Pending:
        if (
            isinstance(state, WindowState)
            and isinstance(state, WeightedAccumulateState) != self.weighted
        ):
            misfit("weighted", f"it was made with weighted={not self.weighted}")
        check_type(state, WeightedAccumulateState if self.weighted else AccumulateState)
        leaves = plan_leaves(grads, params, template=state.total, state=state.total)
        stored = self._checked_sums(leaves, state)
        old_totals = {i: arrays[TOTAL] for i, arrays in enumerate(stored) if arrays}
        call = Call(
            tx=self.tx,
            grads=with_zeros(leaves, old_totals),
            state=state.inner_state,
            params=visible_params(leaves.tree) if leaves.has_params else None,
            extra=_for_inner(extra, state),
        )
        inner = TracedStep(call)
        plans = trained_plans(leaves, inner.usage)
        warn_of_frozen("accumulate", leaves.tree, inner.usage, stored)

        def finish(verdict: Verdict) -> Finished:
            window = Window(state, self._length(state.windows), verdict, extra)
            jobs = [sums.job(plan, stored[plan.position], self.sum_dtype) for plan in plans]
            step = sums.scalars(jobs, window, state, verdict)
            added = results_of(jobs, step, inner.request, is_read_twice=verdict.norm is not None)
            totals = old_totals | {position: x[TOTAL] for position, x in added.items()}

            # Under a loss scale the gradients are float16, which is too narrow for an update.
            own = leaves if verdict.overflowed is None else leaves.with_wide_updates()
            finished = Gate(own, inner, aims_at_weights=self.aims_at_weights).run(
                window.closes & ~window.spoiled,
                with_zeros(leaves, totals),
                untouched=functools.partial(_untouched, pending, totals, inner.lazy),
            )
            finished = _with_norms_of_means(finished, window, pending, verdict)
            total = refilled(state.total, leaves.tree, map(totals.get, range(len(stored))))
            return dataclasses.replace(finished, state=window.next_state(total, finished.state))

        pending = Pending(leaves=leaves, plans=plans, request=inner.request, finish=finish)
        return pending


def accumulate(
    tx: optax.GradientTransformation,
    every: ArrayLike | Callable[[jax.Array], ArrayLike],
    *,
    weighted: bool = False,
    sum_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Lets `tx` step once in `every` calls, on the mean of their gradients.

    `grad_scale` applies to each gradient as it arrives. A window that has a `skip_update`, or that
    `tx` skips, counts as one skip, and the next one starts clean. A call that passes a true
    `close_window` ends its window early, on the mean so far.

    Args:
        tx: Any Optax transformation. It clips and checks the mean.
        every: The number of calls in a window, or a function of the count of updates made so far.
        weighted: Weigh each gradient by its call's `batch_weight`, such as its number of tokens.
            A call of weight 0 adds nothing, and a window of weight 0 is a skip.
        sum_dtype: The storage of the sum: None (float32 or wider), or "bfloat16", which is
            rounded stochastically.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_ext
        >>> tx, params = optax_ext.accumulate(optax.sgd(1.0), 2, weighted=True), jnp.zeros(1)
        >>> state = tx.init(params)
        >>> for grad, tokens in ((4.0, 1), (1.0, 3)):
        ...     grads = jnp.full(1, grad)
        ...     params, state = optax_ext.step(tx, grads, state, params, batch_weight=tokens)
        >>> print(params)
        [-1.75]
    """
    accumulator = _Accumulator(
        tx=checks.transformation(tx),
        every=every if callable(every) else checks.count("every", every),
        weighted=checks.flag("weighted", weighted),
        sum_dtype=checks.dtype_name("sum_dtype", sum_dtype, "float32", "bfloat16"),
    )
    return for_optax(accumulator)
