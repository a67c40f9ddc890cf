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
from optax_ext._driver.guards import sum_of_squares
from optax_ext._driver.plan import is_trainable, plan_leaves
from optax_ext._driver.scalars import next_count
from optax_ext._driver.transformation import Driven, Transformation, owner_of
from optax_ext._frontend import checks
from optax_ext._frontend.checks import Number
from optax_ext._frontend.options import DROPS_OVERFLOW, Extra, Guards, handed_on
from optax_ext._frontend.row_grad import RowGrad
from optax_ext._frontend.trees import Leaf, PyTree, Tree
from optax_ext._step.metrics import GradientNorms
from optax_ext._step.parts import find, is_weighted
from optax_ext._step.recorded import Call
from optax_ext._step.traced import TracedStep
from optax_ext.formats.floats import widened
from optax_ext.wrappers.gate import Gate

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


def _is_empty(state: PyTree, extra: Extra) -> jax.Array:
    """Whether the call has no weight, so that its gradient counts for nothing."""
    weight = extra.get("batch_weight") if find(is_weighted, state) else None
    return jnp.asarray(weight is not None and checks.batch_weight(weight) == 0)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _LossScaler(Transformation):
    tx: optax.GradientTransformation
    initial_scale: Number
    growth_interval: Number

    needs_jit = True
    drops_overflows = False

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

    def drive(self, grads: PyTree, state: LossScaleState, params: PyTree, extra: Extra) -> Driven:
        check_type(state, LossScaleState)
        if extra.get("grad_scale") is not None:
            raise ValueError("dynamic_loss_scale unscales by its own scale. Drop grad_scale=.")
        if (owner := owner_of(self.tx)) and owner.drops_overflows:
            # It unscales and skips within its own kernel, and reads the gradients once for both.
            own = {"grad_scale": state.loss_scale, DROPS_OVERFLOW: True}
            inner = owner.drive(grads, state.inner_state, params, {**extra, **own})
        else:
            inner = self._behind_a_gate(grads, state, params, extra)
        assert inner.overflowed is not None
        new = self._adjusted(state, inner.overflowed, _is_empty(state, extra))
        return Driven(inner.updates, new._replace(inner_state=inner.state))

    def _behind_a_gate(
        self, grads: PyTree, state: LossScaleState, params: PyTree, extra: Extra
    ) -> Driven:
        def unscaled(grads: PyTree) -> PyTree:
            tree = Tree.of(grads)
            return tree.build(_unscaled(x, state.loss_scale) for x in tree.leaves)

        guards = Guards().for_call(extra)
        call = Call(
            tx=self.tx, grads=grads, state=state.inner_state, params=params, extra=handed_on(extra)
        )
        inner = TracedStep(call, prepare=unscaled)
        read = GradientNorms(call, inner.usage, inner.request).plans
        is_finite = sum_of_squares(list(read.values()), inner.request).are_finite()
        is_finite |= _is_empty(state, extra)
        leaves = plan_leaves(grads if params is None else None, params, template=grads)
        leaves = leaves.with_wide_updates()
        driver = Driver(
            self, leaves, state, guards=guards, request=inner.request, usage=inner.usage
        )
        gate = Gate(driver, inner)
        conditions = (~jnp.asarray(flag, bool) for flag in guards.skips)
        ending = gate.run(functools.reduce(jnp.logical_and, conditions, is_finite), grads)
        updates = driver.updates(ending.results, norm=ending.norm, **gate.facts)
        return Driven(updates, ending.inner_state, overflowed=~is_finite)

    def _adjusted(
        self, state: LossScaleState, overflowed: jax.Array, is_empty: jax.Array
    ) -> LossScaleState:
        finite_calls = jnp.where(overflowed, 0, state.finite_calls + ~is_empty)
        grows = finite_calls >= self.growth_interval
        factor = jnp.where(overflowed, 0.5, jnp.where(grows, 2, 1)).astype(jnp.float32)
        return state._replace(
            loss_scale=jnp.clip(state.loss_scale * factor, 1 / _LARGEST, _LARGEST),
            finite_calls=jnp.where(grows, 0, finite_calls),
            overflows=jnp.where(overflowed, next_count(state.overflows), state.overflows),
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
            Under `accumulate` each micro-batch is a call, whereas PyTorch counts optimizer steps.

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
