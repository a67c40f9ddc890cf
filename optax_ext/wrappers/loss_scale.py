"""`dynamic_loss_scale`: keeps float16 gradients within their range."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optax_ext._driver.driver import Driver
from optax_ext._driver.fit import check_type
from optax_ext._driver.fresh import zero
from optax_ext._driver.guards import Squares, sum_of_squares
from optax_ext._driver.plan import Leaves, is_trainable, plan_leaves
from optax_ext._driver.scalars import next_count
from optax_ext._driver.transformation import Transformation, owner_of
from optax_ext._frontend import checks
from optax_ext._frontend.checks import Number
from optax_ext._frontend.options import SQUARES, Extra, Guards, handed_on
from optax_ext._frontend.row_grad import RowGrad
from optax_ext._frontend.trees import Leaf, PyTree, Tree
from optax_ext._step.application import Application
from optax_ext._step.norms import gradients_of, read_gradients
from optax_ext._step.rehearsal import Rehearsal
from optax_ext.formats.floats import widened
from optax_ext.wrappers.gate import Gate
from optax_ext.wrappers.inner import application_within

_LARGEST = 2.0**126  # Both it and its reciprocal are normal numbers.


class LossScaleState(NamedTuple):
    inner_state: PyTree
    loss_scale: jax.Array
    """What to multiply the next loss by."""
    finite_calls: jax.Array
    """How many calls in a row have had finite gradients, since the scale last changed."""
    overflows: jax.Array
    """How many calls were skipped."""


jax.export.register_namedtuple_serialization(
    LossScaleState, serialized_name="optax_ext.LossScaleState"
)


def _unscaled(grad: Leaf, scale: jax.Array) -> Leaf:
    if isinstance(grad, RowGrad):
        return grad._replace(rows=_unscaled(grad.rows, scale))
    if not is_trainable(grad):
        return grad
    dtype = widened(jax.typeof(grad).dtype)
    return jnp.asarray(grad, dtype) * (1 / scale).astype(dtype)


def _with_wide_updates(leaves: Leaves) -> Leaves:
    """The wrapped transformation answers float32 gradients with float32 updates."""
    plans = {
        position: dataclasses.replace(plan, update_dtype=widened(plan.update_dtype))
        for position, plan in leaves.plans.items()
    }
    return dataclasses.replace(leaves, plans=plans)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _LossScaler(Transformation):
    tx: optax.GradientTransformation
    initial_scale: Number
    growth_interval: Number

    needs_jit = True

    @property
    def aims_at_weights(self) -> bool:
        owner = owner_of(self.tx)
        return owner is None or owner.aims_at_weights

    def fresh_state(self, params: PyTree) -> LossScaleState:
        return LossScaleState(
            inner_state=self.tx.init(params),
            loss_scale=jnp.array(self.initial_scale, jnp.float32),
            finite_calls=zero(),
            overflows=zero(),
        )

    def drive(
        self, grads: PyTree, state: LossScaleState, params: PyTree, extra: Extra
    ) -> tuple[PyTree, LossScaleState]:
        check_type(state, LossScaleState)
        if extra.get("grad_scale") is not None:
            raise ValueError("dynamic_loss_scale unscales by its own scale. Drop grad_scale=.")
        owner = owner_of(self.tx)
        application = application_within(self.tx, grads, state.inner_state, params, extra)
        rehearsal = Rehearsal(application)
        plans = read_gradients(gradients_of(application), rehearsal)
        squares = sum_of_squares(list(plans.values()), rehearsal.request)
        run = self._through_guards if owner and owner.has_guards else self._behind_a_gate
        updates, inner = run(grads, state, params, extra, squares)
        return updates, self._adjusted(state, squares.are_finite())._replace(inner_state=inner)

    def _through_guards(
        self, grads: PyTree, state: LossScaleState, params: PyTree, extra: Extra, squares: Squares
    ) -> tuple[PyTree, PyTree]:
        """One of our optimizers unscales and skips within its kernel, and reuses the norm."""
        is_finite = squares.are_finite()
        flags = (jnp.asarray(flag, bool) for flag in Guards().for_call(extra).skips)
        own = {
            "grad_scale": state.loss_scale,
            "skip_update": functools.reduce(jnp.logical_or, flags, ~is_finite),
            SQUARES: squares,
        }
        updates, inner = self.tx.update(grads, state.inner_state, params, **handed_on(extra), **own)
        skipped = jnp.where(is_finite, inner.skipped, state.inner_state.skipped)
        return updates, inner._replace(skipped=skipped)

    def _behind_a_gate(
        self, grads: PyTree, state: LossScaleState, params: PyTree, extra: Extra, squares: Squares
    ) -> tuple[PyTree, PyTree]:
        guards = Guards().for_call(extra)
        # `accumulate` has its own meaning for a skip. Any other transformation may ignore it.
        skips = () if owner_of(self.tx) else guards.skips
        passed = extra if owner_of(self.tx) else handed_on(extra)
        given = Tree.of(grads)

        def inner() -> Application:
            unscaled = given.build(_unscaled(x, state.loss_scale) for x in given.leaves)
            return application_within(self.tx, unscaled, state.inner_state, params, passed)

        rehearsal = Rehearsal(inner())
        leaves = plan_leaves(grads if params is None else None, params, template=grads)
        driver = Driver(
            self, _with_wide_updates(leaves), state, guards, rehearsal.request, rehearsal.usage
        )
        gate = Gate(driver=driver, inner=inner, rehearsal=rehearsal)
        if driver.listener.rehearses:
            return driver.rehearse(driver.plans, **gate.facts), state.inner_state
        conditions = (~jnp.asarray(flag, bool) for flag in skips)
        ending = gate.run(functools.reduce(jnp.logical_and, conditions, squares.are_finite()))
        updates = driver.report(ending.results, work=gate.work, norm=ending.norm, **gate.facts)
        return updates, ending.inner_state

    def _adjusted(self, state: LossScaleState, is_finite: jax.Array) -> LossScaleState:
        finite_calls = jnp.where(is_finite, state.finite_calls + 1, 0)
        grows = finite_calls >= self.growth_interval
        factor = jnp.where(is_finite, jnp.where(grows, 2, 1), 0.5).astype(jnp.float32)
        return state._replace(
            loss_scale=jnp.clip(state.loss_scale * factor, 1 / _LARGEST, _LARGEST),
            finite_calls=jnp.where(grows, 0, finite_calls),
            overflows=jnp.where(is_finite, state.overflows, next_count(state.overflows)),
        )


def dynamic_loss_scale(
    tx: optax.GradientTransformation,
    initial_scale: ArrayLike = 2.0**16,
    growth_interval: ArrayLike = 2000,
) -> optax.GradientTransformationExtraArgs:
    """Loss scaling for float16, as in PyTorch's `GradScaler`. Put it outermost.

    Multiply the loss by `state.loss_scale`. This unscales the gradients. If any is not finite, it
    leaves the weights and all of the state of `tx` as they were, and halves the scale.

    Args:
        tx: Any Optax transformation.
        initial_scale: The first scale. The scale never reaches 0 or infinity.
        growth_interval: The scale doubles after this many calls in a row with finite gradients.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_ext
        >>> tx, params = optax_ext.dynamic_loss_scale(optax.sgd(1.0), 8.0), jnp.zeros(1)
        >>> state = tx.init(params)
        >>> for grad in (jnp.inf, 2.0):
        ...     params, state = optax_ext.step(tx, jnp.full(1, grad), state, params)
        >>> print(params, state.loss_scale)
        [-0.5] 4.0
    """
    scaler = _LossScaler(
        tx=checks.transformation(tx),
        initial_scale=checks.within("initial_scale", initial_scale, 1 / _LARGEST, _LARGEST),
        growth_interval=checks.count("growth_interval", growth_interval),
    )
    return scaler.for_optax()
