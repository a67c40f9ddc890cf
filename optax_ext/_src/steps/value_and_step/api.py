"""`value_and_step`, and its way back to the ordinary step."""

import warnings
from collections.abc import Callable

import optax

from optax_ext._src.chains.eager import is_traced
from optax_ext._src.inputs import checks
from optax_ext._src.inputs.trees import PyTree
from optax_ext._src.steps.step import step, step_with_metrics
from optax_ext._src.steps.value_and_step.execution import execute
from optax_ext._src.steps.value_and_step.objective import Objective, shared_out
from optax_ext._src.steps.value_and_step.plan import UNKNOWN_FORM, EarlyPlan
from optax_ext._src.steps.value_and_step.training_graph import TrainingGraph
from pallas_kernels.running import trust
from pallas_kernels.tracing.jaxprs import MOVED


def trained_once(
    objective: Objective, update: Callable[[PyTree, PyTree], tuple[PyTree, ...]], *, is_traced: bool
) -> tuple[PyTree, ...]:
    """What the loss returns, and then the results of `update`, which also gets that."""
    objective.check_is_unscaled()
    reason: str | None = "it has to run under jax.jit, with the parameters and the state donated"
    results = None
    if is_traced:
        try:
            graph = TrainingGraph(objective, update)
            plan = EarlyPlan(graph)
        except (*MOVED, TypeError):  # The ordinary way raises the caller's own error again.
            reason = UNKNOWN_FORM
        else:
            reason = plan.why_none_is_early()
            results = execute(graph, plan) if plan.loops or not reason else None
    if results is None:
        grads, value = objective.gradients()
        results = value, *update(grads, value)
    if reason and not trust.failure(None):  # A JAX that has changed gets one warning.
        message = f"value_and_step updates no leaf early, and so saves no memory: {reason}."
        warnings.warn(message, stacklevel=3)
    return results


def value_and_step(
    loss_fn: Callable[..., PyTree],
    tx: optax.GradientTransformation,
    *,
    has_aux: bool = False,
    with_metrics: bool = False,
) -> Callable[..., tuple[PyTree, ...]]:
    """`jax.value_and_grad` and then `step`, without storing the gradients of all layers at once.

    Each layer is updated as its gradient appears, whether the loss scans or loops over them. The
    results are those of the ordinary step, which any other leaf takes. If `tx` needs the global
    norm, a further backward pass finds it first, unless that would save under a tenth of the
    gradients' bytes. Call the result under `jax.jit`, and donate the parameters and the state.
    `explain` shows what it does with each leaf.

    Args:
        loss_fn: A function of the parameters and then any other arguments.
        tx: Any Optax transformation. If it has a `dynamic_loss_scale`, return the plain loss: the
            scale is applied here.
        has_aux: As for `jax.value_and_grad`.
        with_metrics: Add the dict of `step_with_metrics` as a fourth result.

    Returns:
        A function `(params, state, *args, **extra) -> (value, params, state)`. It passes `args` to
        `loss_fn`, with those of `extra` that `loss_fn` names. The others go to `step`.

    Examples:
        >>> import jax, jax.numpy as jnp, optax_ext
        >>> def loss(layers, x):
        ...     return jax.lax.scan(lambda x, w: (x @ w, None), x, layers)[0].sum()
        >>> tx, params = optax_ext.adam(0.25), jnp.ones((3, 2, 2))
        >>> train_step = jax.jit(optax_ext.value_and_step(loss, tx), donate_argnums=(0, 1))
        >>> value, params, state = train_step(params, tx.init(params), jnp.ones(2))
        >>> print(value, f"{params.max():.2f}")
        16.0 0.75
    """
    if not callable(loss_fn) or not callable(getattr(tx, "update", None)):
        raise TypeError(
            "value_and_step takes the loss function first, and then a transformation such as "
            "optax_ext.adamw(1e-3)."
        )
    has_aux = checks.flag("has_aux", has_aux)
    apply = step_with_metrics if checks.flag("with_metrics", with_metrics) else step

    def train_step(
        params: PyTree, state: PyTree, *args: object, **extra: PyTree
    ) -> tuple[PyTree, ...]:
        for_loss, for_step = shared_out(loss_fn, len(args), extra)

        def loss(params: PyTree) -> PyTree:
            return loss_fn(params, *args, **for_loss)

        def update(grads: PyTree, _: PyTree) -> tuple[PyTree, ...]:
            return apply(tx, grads, state, params, **for_step)  # type: ignore[arg-type]

        objective = Objective(loss=loss, params=params, state=state, has_aux=has_aux)
        return trained_once(objective, update, is_traced=is_traced(params, state, args, extra))

    return train_step
