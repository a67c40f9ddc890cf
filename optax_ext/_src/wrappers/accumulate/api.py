"""`accumulate`: one step of a transformation for the mean of several gradients."""

import dataclasses
import functools
from collections.abc import Callable, Container, Mapping, Sequence

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from optax_ext._src.chains.call import Call
from optax_ext._src.chains.driver import Driver
from optax_ext._src.chains.gate import Ending, Gate
from optax_ext._src.chains.traced import TracedStep
from optax_ext._src.chains.transformation import Driven, Wrapper
from optax_ext._src.chains.visible import visible_params, warn_of_frozen, wide, with_zeros
from optax_ext._src.engine.body import GRAD_NORM
from optax_ext._src.engine.guards import sum_of_squares
from optax_ext._src.engine.plan import Leaves, Plan, plan_leaves, values_of
from optax_ext._src.inputs import checks
from optax_ext._src.inputs.extra import WINDOW_ARGUMENTS, Extra, Guards, handed_on
from optax_ext._src.inputs.row_grad import RowGrad
from optax_ext._src.inputs.trees import PyTree, Tree, is_inexact, is_trainable
from optax_ext._src.state.counts import zero
from optax_ext._src.state.fields import by_leaf, fresh_field, refilled
from optax_ext._src.state.fit import check_leaf, check_type, misfit
from optax_ext._src.state.fresh import as_array, fresh_leaf
from optax_ext._src.state.search import WindowState, find
from optax_ext._src.wrappers.accumulate import sums
from optax_ext._src.wrappers.accumulate.sums import TOTAL
from optax_ext._src.wrappers.accumulate.window import Window
from optax_ext.states import AccumulateState, WeightedAccumulateState
from pallas_kernels.tasks.memory import fetched
from pallas_kernels.tasks.task import Arrays


def _for_inner(extra: Extra, inner_state: PyTree, window: Window) -> Extra:
    """A window within this one is closed along with it, and takes it as one micro-batch."""
    passed = {k: x for k, x in handed_on(extra).items() if k not in WINDOW_ARGUMENTS}
    if find(WindowState, inner_state):
        passed["close_window"] = extra.get("close_window")
    if find(WeightedAccumulateState, inner_state):
        passed["batch_weight"] = window.total_weight
    return passed


def _untouched(
    driver: Driver, totals: Mapping[int, jax.Array], lazy: Container[str]
) -> dict[int, jax.Array]:
    """Which leaves, or which of their rows, have had no gradient, where that is possible."""
    masks = {}
    for plan in driver.plans:
        grad = driver.leaves.grads[plan.position]
        is_lazy = plan.path in lazy
        if not is_inexact(values_of(grad)) or (is_lazy and isinstance(grad, RowGrad)):
            masks[plan.position] = sums.untouched(fetched(totals[plan.position]), by_rows=is_lazy)
    return masks


def _with_norms_of_means(ending: Ending, window: Window, driver: Driver) -> Ending:
    """An open window holds a sum, and not yet a mean. A call that overflows reports its own."""

    def of_mean(norm: jax.Array, plans: Sequence[Plan]) -> jax.Array:
        norm /= jnp.where(window.closes, 1, window.divisor).astype(norm.dtype)
        if window.overflowed is None:
            return norm
        own = sum_of_squares(plans, driver.request).unscaled_norm(driver.guards.grad_scale)
        return jnp.where(window.overflowed, own, norm)

    for plan in driver.plans:
        if GRAD_NORM in (result := ending.results[plan.position]):
            result[GRAD_NORM] = of_mean(result[GRAD_NORM], [plan])
    return ending._replace(norm=None if ending.norm is None else of_mean(ending.norm, driver.plans))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _Accumulator(Wrapper):
    every: ArrayLike | Callable[[jax.Array], ArrayLike]
    weighted: bool
    sum_dtype: str | None

    needs_jit = True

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

    def drive(self, grads: PyTree, state: WindowState, params: PyTree, extra: Extra) -> Driven:
        if (
            isinstance(state, WindowState)
            and isinstance(state, WeightedAccumulateState) != self.weighted
        ):
            misfit("weighted", f"it was made with weighted={not self.weighted}")
        check_type(state, WeightedAccumulateState if self.weighted else AccumulateState)
        guards = Guards().for_call(extra)
        leaves = plan_leaves(grads, params, template=state.total, state=state.total)
        leaves = leaves.with_wide_updates() if guards.drops_overflow else leaves
        stored = self._checked_sums(leaves, state)
        window = Window(state, self._length(state.windows), guards, extra)
        totals = {i: arrays[TOTAL] for i, arrays in enumerate(stored) if arrays}
        call = Call(
            tx=self.tx,
            grads=with_zeros(leaves, totals),
            state=state.inner_state,
            params=visible_params(leaves.tree) if leaves.has_params else None,
            extra=_for_inner(extra, state.inner_state, window),
        )
        inner = TracedStep(call, prepare=functools.partial(jax.tree.map, wide))
        driver = Driver(
            self, leaves, state, guards=guards, request=inner.request, usage=inner.usage
        )
        warn_of_frozen("accumulate", leaves.tree, inner.usage, stored)
        if guards.drops_overflow:
            window.drop_unless(sum_of_squares(driver.plans, driver.request).are_finite())

        jobs = [sums.job(plan, stored[plan.position], self.sum_dtype) for plan in driver.plans]
        scalars = sums.scalars(jobs, window, state, guards)
        totals |= sums.add(jobs, scalars, driver.request)

        gate = Gate(driver, inner)
        untouched = functools.partial(_untouched, driver, totals, inner.lazy)
        ending = gate.run(window.closes & ~window.spoiled, with_zeros(leaves, totals), untouched)
        ending = _with_norms_of_means(ending, window, driver)
        updates = driver.updates(ending.results, norm=ending.norm, **gate.facts)
        total = refilled(state.total, leaves.tree, map(totals.get, range(len(stored))))
        return Driven(updates, window.next_state(total, ending.inner_state), window.overflowed)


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
    return accumulator.for_optax()
