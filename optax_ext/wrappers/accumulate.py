"""`accumulate`: one step of a transformation for the mean of several gradients."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import ArrayLike

from optax_ext._frontend import checks
from optax_ext._frontend.options import Guards, handed_on
from optax_ext._frontend.plan import update_dtype, values_of, warn_of_underflow
from optax_ext._frontend.row_grad import RowGrad
from optax_ext._frontend.state import by_leaf, check_type
from optax_ext._frontend.trees import (
    GRADIENT_REMEDY,
    Leaf,
    Name,
    PyTree,
    Tree,
    float_leaves,
    is_inexact,
)
from optax_ext._step import metrics
from optax_ext._step.base import Transformation
from optax_ext._step.listener import NOBODY, Call, Move, Work, current, listening
from optax_ext._step.parts import initialise, is_own, replace
from optax_ext._step.rehearsal import Application
from optax_ext._update import sums
from optax_ext._update.advance import difference
from optax_ext._update.fresh import as_array, zero, zeros_from
from optax_ext._update.scalars import next_count
from optax_ext.formats.floats import widened
from optax_ext.wrappers.window import Window
from pallas_kernels.dispatch import Request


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

    def start(self, params: PyTree) -> AccumulateState:
        with jax.ensure_compile_time_eval():
            self._length(jnp.int32(0))
        tree = Tree.of(params)
        arrays = (as_array(x) if is_inexact(x) else None for x in tree.leaves)
        totals = [x if x is None else zeros_from(x, widened(x.dtype)) for x in arrays]
        return AccumulateState(
            self.tx.init(params), tree.build(totals), zero(), zero(), zero("bool"), zero()
        )

    def _inner_options(self, params: PyTree) -> tuple[Request, set[Name]]:
        """The backend that our optimizers in `tx` ask for, and the leaves that are lazy."""
        requests, lazy = list[Request](), set[Name]()

        def look() -> None:
            for part in filter(None, initialise(is_own, self.tx.init, params)[1]):
                requests.append(part.owner.request)
                lazy.update(float_leaves(part.params) if part.owner.is_lazy else ())

        jax.eval_shape(look)
        return next(iter(requests), Request()), lazy

    def proceed(
        self, grads: PyTree, state: AccumulateState, params: PyTree, extra: dict[str, object]
    ) -> tuple[PyTree, AccumulateState]:
        check_type(state, AccumulateState)
        listener, guards = current.get(), Guards().for_call(extra)
        tree = Tree.of(state.total if params is None else params)
        given = tree.leaves_of(grads, "The gradient tree", GRADIENT_REMEDY)
        shardings = {path: listener.sharding(path) for path in tree.paths}
        request, lazy = self._inner_options(tree.build(tree.leaves))

        number = state.micro_step + 1
        closes = number >= self._length(state.windows)
        spoiled = functools.reduce(jnp.logical_or, guards.skips, state.spoiled)
        old = [own.get(sums.TOTAL) for own in by_leaf(tree, {sums.TOTAL: state.total})]
        addition = sums.Addition.of(tree, old, given, shardings, request)
        with listening(NOBODY):
            totals, scalars = sums.add(addition, request, number, closes, guards.grad_scale)

        means = tree.build(totals.get(i, grad) for i, grad in enumerate(given))
        inner = Application(
            self.tx,
            means,
            state.inner_state,
            Tree.of(params),
            shardings,
            handed_on(extra),
            listener.measures,
        )
        writes_params = listener.wants_params() and params is not None
        weights = [None] * len(given) if params is None else tree.leaves
        idle = list(map(_idle, tree.paths, weights, given, old))
        sparse = {
            i: tree.names[i] in lazy
            for i in totals
            if not is_inexact(values_of(given[i]))
            or (isinstance(given[i], RowGrad) and tree.names[i] in lazy)
        }
        still = [move.param if writes_params else move.update for move in idle]
        window = Window(inner, tree, still, sparse, writes_params)
        ending = lax.cond(closes & ~spoiled, window.close, window.wait)

        def moved(move: Move, x: Leaf) -> Move:
            if not is_inexact(move.update):
                return move
            if writes_params:
                return move._replace(
                    update=difference(x, move.param, move.update.dtype), new_param=x
                )
            warn_of_underflow(
                x.dtype, jax.typeof(x if move.param is None else move.param).dtype, move.path
            )
            return move._replace(update=x, new_param=None)

        def work() -> list[Work]:
            note = "only the sum of its gradients is ours"
            own = [
                Work(tree.paths[i], totals[i].nbytes, job, scalars, request, note)
                for i, job in addition.jobs.items()
            ]
            return [*own, *window.work]

        norm = ending.norm
        if norm is not None:  # An open window holds a sum, and not yet a mean.
            norm /= jnp.where(closes, 1, number).astype(norm.dtype)
        moves = list(map(moved, idle, ending.moved))
        call = Call(moves, guards, request, work, True, norm, ending.rates, is_window=True)
        updates = tree.build(move.update for move in listener.updated(call).moves)
        total = tree.build(map(totals.get, range(len(given))))
        return updates, _counted(state._replace(total=total), ending.inner_state, closes, spoiled)


def _idle(path: str, param: Leaf, grad: Leaf, total: jax.Array | None) -> Move:
    move = Move.idle(path, total if param is None else param, grad)._replace(param=param)
    if total is None or not is_inexact(values_of(grad)):
        return move
    return move._replace(update=move.update.astype(update_dtype(grad, total.dtype)))


def _counted(
    old: AccumulateState, inner: PyTree, closes: jax.Array, spoiled: jax.Array
) -> AccumulateState:
    """The state after one more gradient. A spoiled window counts as a skip of the optimizer too."""

    def counted(count: jax.Array, happened: jax.Array) -> jax.Array:
        return jnp.where(happened, next_count(count), count)

    skipped = closes & (spoiled | metrics.has_skipped(old.inner_state, inner))
    return old._replace(
        inner_state=replace(
            is_own, lambda own: own._replace(skipped=counted(own.skipped, closes & spoiled)), inner
        ),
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
