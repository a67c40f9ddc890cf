"""`clip_in_one_pass`: a global clip whose norm `value_and_step` may forecast."""

import dataclasses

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
from optax_ext._src.state.fit import check_type
from optax_ext.states import ClipState

_SHARES = 256
"""Their number is part of the state's format."""


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _Clipper(Wrapper):
    max_norm: Number

    def fresh_state(self, params: PyTree) -> ClipState:
        return ClipState(self.tx.init(params), shares=jnp.zeros(_SHARES, jnp.float32))

    def rates_at(self, state: ClipState) -> tuple[Number, ...]:
        return ours(self.tx).rates_at(state.inner_state)

    def prepare(self, grads: PyTree, state: ClipState, params: PyTree, extra: Extra) -> Pending:
        check_type(state, ClipState)
        inner = ours(self.tx).prepare(grads, state.inner_state, params, extra)

        def finish(verdict: Verdict) -> Finished:
            finished, shares = inner.finish(verdict), state.shares
            if verdict.shares is not None:
                shares = verdict.step.unless_skipped(verdict.shares, shares)
            return dataclasses.replace(finished, state=ClipState(finished.state, shares))

        guards = dataclasses.replace(inner.guards, clip_norm=self.max_norm, shares=state.shares)
        if inner.guards.clip_norm is not None:  # That clip is exact, so both together are.
            limit = jnp.minimum(self.max_norm, inner.guards.clip_norm)
            guards = dataclasses.replace(inner.guards, clip_norm=limit)
        return dataclasses.replace(inner, guards=guards, finish=finish)


def clip_in_one_pass(
    tx: optax.GradientTransformation, max_norm: ArrayLike
) -> optax.GradientTransformationExtraArgs:
    """Clips by the global norm, and never takes a second backward pass for it.

    Wherever all gradients are known together, it is the exact clip: through `update` and `step`,
    inside `accumulate`, and beside a guard that needs the exact norm. Under `value_and_step` it
    scales each stage of the backward pass by `min(1, max_norm / forecast)`, where::

        forecast**2 = (sum of squares so far) / (the share that these stages had in earlier steps)

    So its result depends on the route. No layer's clipped norm exceeds `max_norm`, and gradients
    that keep their proportions get the exact clip. The norm in the metrics is always exact.

    Args:
        tx: Any Optax transformation. Only one of this library's is updated early.
        max_norm: The largest norm of the unscaled gradients.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_ext
        >>> tx, params = optax_ext.clip_in_one_pass(optax.sgd(1.0), 1.0), jnp.zeros(2)
        >>> params, state = optax_ext.step(tx, jnp.array([3.0, 4.0]), tx.init(params), params)
        >>> print(f"{params[0]:.2f} {params[1]:.2f}")
        -0.60 -0.80
    """
    if max_norm is None:
        raise TypeError("max_norm is None. To go without a clip, use tx by itself.")
    clipper = _Clipper(tx=checks.transformation(tx), max_norm=checks.positive("max_norm", max_norm))
    return for_optax(clipper)
