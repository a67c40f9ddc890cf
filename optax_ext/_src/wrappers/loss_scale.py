"""`dynamic_loss_scale`: keeps float16 gradients within their range."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optax_ext._src.chains.driver import for_optax
from optax_ext._src.chains.foreign import ours
from optax_ext._src.contract.pending import Finished, Pending
from optax_ext._src.contract.transformation import Wrapper
from optax_ext._src.engine.guards import Verdict
from optax_ext._src.inputs import checks
from optax_ext._src.inputs.checks import Number
from optax_ext._src.inputs.extra import Extra
from optax_ext._src.inputs.trees import PyTree
from optax_ext._src.state.counts import next_count, zero
from optax_ext._src.state.fit import check_type
from optax_ext._src.state.search import find
from optax_ext._src.state.windows import with_windows_given_up
from optax_ext.states import LossScaleState, WeightedAccumulateState

_LARGEST = 2.0**126  # Both it and its reciprocal are normal numbers.


def _is_empty(state: PyTree, extra: Extra) -> jax.Array:
    weight = extra.get("batch_weight") if find(WeightedAccumulateState, state) else None
    return jnp.asarray(weight is not None and checks.batch_weight(weight) == 0)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _LossScaler(Wrapper):
    initial_scale: Number
    growth_interval: Number

    def fresh_state(self, params: PyTree) -> LossScaleState:
        return LossScaleState(
            inner_state=self.tx.init(params),
            loss_scale=jnp.array(self.initial_scale, jnp.float32),
            finite_calls=zero(),
            overflows=zero(),
        )

    def rates_at(self, state: LossScaleState) -> tuple[Number, ...]:
        return ours(self.tx).rates_at(state.inner_state)

    def prepare(
        self, grads: PyTree, state: LossScaleState, params: PyTree, extra: Extra
    ) -> Pending:
        check_type(state, LossScaleState)
        inner = ours(self.tx).prepare(grads, state.inner_state, params, extra)
        inner = inner.behind_its_guards() if inner.guards.drops_overflow else inner
        is_empty = _is_empty(state, extra)

        def finish(verdict: Verdict) -> Finished:
            finished, overflowed = inner.finish(verdict), verdict.overflowed
            assert overflowed is not None
            inner_state = with_windows_given_up(finished.state, extra, is_dropped=overflowed)
            new = self._adjusted(state, overflowed, is_empty)._replace(inner_state=inner_state)
            return dataclasses.replace(finished, state=new)

        guards = dataclasses.replace(
            inner.guards, grad_scale=state.loss_scale, drops_overflow=True, is_empty=is_empty
        )
        return dataclasses.replace(inner, guards=guards, finish=finish)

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

    Multiply the loss by `state.loss_scale`, unless `value_and_step` takes it, which does so itself.
    This unscales the gradients. If any is not finite, it leaves the weights and all of the state of
    `tx` as they were, and halves the scale.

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
    return for_optax(scaler)
