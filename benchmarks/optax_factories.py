"""The Optax side of each comparison: two chains, and every optimizer that inspection finds."""

import inspect
import re
from typing import Any

import jax
import jax.numpy as jnp
import optax


def clipped(tx: optax.GradientTransformation) -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(1.0), tx)


def adam_chain(rate: float) -> optax.GradientTransformation:
    """AdamW with a schedule, as large trainers assemble it."""
    return optax.chain(
        optax.scale_by_adam(),
        optax.add_decayed_weights(1e-4),
        optax.scale_by_schedule(optax.cosine_decay_schedule(-rate, 10_000)),
    )


def _is_optimizer(name: str, member: Any) -> bool:
    function = getattr(member, "func", member)
    if (
        not inspect.isfunction(function)
        or name.startswith(("_", "scale_by"))
        or name.endswith("_params")
    ):
        return False
    returns = str(inspect.signature(member).return_annotation)
    is_transformation = "GradientTransformation" in returns or "empty" in returns
    return is_transformation and bool(
        re.search(r"\.(alias|lookahead|contrib)\b", function.__module__)
    )


FACTORIES = {
    name: member
    for module in (optax, optax.contrib)
    for name, member in vars(module).items()
    if _is_optimizer(name, member)
}
ARGUMENTS = {
    "learning_rate": 0.01,
    "base_optimizer": optax.adam(0.01),
    "inner": optax.adam(0.01),
    "optimizer": optax.adam(0.01),
    "adv_optimizer": optax.sgd(0.01),
    "fast_optimizer": optax.adam(0.01),
    "sync_period": 2,
    "slow_step_size": 0.5,
    "l2_norm_clip": 1.0,
    "noise_multiplier": 0.1,
}


def build(name: str) -> optax.GradientTransformation:
    parameters = inspect.signature(FACTORIES[name]).parameters
    needed = {k for k, x in parameters.items() if x.default is x.empty or x.default is None}
    arguments = ARGUMENTS | {"key": jax.random.key(0)}  # On import, a key would start the backend.
    return FACTORIES[name](**{k: x for k, x in arguments.items() if k in needed})


def _loss(params: Any) -> Any:
    return sum(jnp.sum(x.astype("float32") ** 2) for x in jax.tree.leaves(params))


def fitted(name: str, params: Any, grads: Any) -> tuple[Any, Any]:
    """The parameters and gradients in the form that this optimizer wants."""
    if name in ("dpsgd", "differentially_private_aggregate"):
        return params, jax.tree.map(lambda x: jnp.stack([x, x * 2]), grads)
    return optax.LookaheadParams.init_synced(params) if name == "lookahead" else params, grads


def extra_arguments(name: str, grads: Any) -> dict[str, Any]:
    if name == "lbfgs":
        return {
            "value": jnp.float32(9),
            "grad": optax.tree.cast(grads, "float32"),
            "value_fn": _loss,
        }
    return {} if name in ("sam", "lookahead") else {"value": jnp.float32(9), "obj_fn": _loss}
