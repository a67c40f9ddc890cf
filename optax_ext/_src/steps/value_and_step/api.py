"""`value_and_step`, and its way back to the ordinary step."""

import inspect
import warnings
from collections.abc import Callable

import jax
import optax

from optax_ext._src.chains.eager import is_traced
from optax_ext._src.inputs import checks
from optax_ext._src.inputs.extra import KNOWN_ARGUMENTS, Extra
from optax_ext._src.inputs.trees import PyTree
from optax_ext._src.steps.step import step, step_with_metrics
from optax_ext._src.steps.value_and_step.execution import execute
from optax_ext._src.steps.value_and_step.plan import UNKNOWN_FORM, EarlyPlan
from optax_ext._src.steps.value_and_step.training_graph import TrainingGraph
from pallas_kernels.places import in_device_memory
from pallas_kernels.tracing.jaxprs import MOVED


def _warn_of_misdirected(loss_fn: Callable[..., PyTree], extra: Extra) -> None:
    for name in extra.keys() - {*KNOWN_ARGUMENTS, "per_leaf"}:
        parameters = inspect.signature(loss_fn).parameters
        if name in parameters or any(x.kind == x.VAR_KEYWORD for x in parameters.values()):
            warnings.warn(
                f"value_and_step passes keyword arguments to the optimizer, so the loss does not "
                f"get {name}=. Pass it by position, or bind it with functools.partial.",
                stacklevel=3,
            )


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
        tx: Any Optax transformation.
        has_aux: As for `jax.value_and_grad`.
        with_metrics: Add the dict of `step_with_metrics` as a fourth result.

    Returns:
        A function `(params, state, *args, **extra) -> (value, params, state)`. It passes `args` to
        `loss_fn`, and `extra` to `step`.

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
    value_and_grad = jax.value_and_grad(loss_fn, has_aux=checks.flag("has_aux", has_aux))
    apply = step_with_metrics if checks.flag("with_metrics", with_metrics) else step

    def train_step(
        params: PyTree, state: PyTree, *args: object, **extra: PyTree
    ) -> tuple[PyTree, ...]:
        _warn_of_misdirected(loss_fn, extra)

        def loss(params: PyTree) -> PyTree:
            return loss_fn(params, *args)

        def update(grads: PyTree) -> tuple[PyTree, ...]:
            return apply(tx, grads, state, params, **extra)

        reason: str | None = (
            "it has to run under jax.jit, with the parameters and the state donated"
        )
        results = None
        if is_traced(params, state, args, extra):
            try:
                graph = TrainingGraph(loss, params, update, has_aux=has_aux)
                plan = EarlyPlan(graph)
            except (*MOVED, TypeError):  # The ordinary way raises the caller's own error again.
                reason = UNKNOWN_FORM
            else:
                reason = plan.why_none_is_early()
                results = execute(graph, plan) if plan.loops or not reason else None
        if results is None:
            value, grads = value_and_grad(in_device_memory(params), *args)
            results = value, *update(grads)
        if reason:
            message = f"value_and_step updates no leaf early, and so saves no memory: {reason}."
            warnings.warn(message, stacklevel=2)
        return results

    return train_step
