"""Every optimizer of `optax` and `optax.contrib`, found by inspection."""

import inspect
import re

import jax
import jax.numpy as jnp
import optax


def _is_optimizer(name, member):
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
    "key": jax.random.key(0),
}


def build(name):
    parameters = inspect.signature(FACTORIES[name]).parameters
    needed = {k for k, x in parameters.items() if x.default is x.empty or x.default is None}
    return FACTORIES[name](**{k: x for k, x in ARGUMENTS.items() if k in needed})


def _loss(params):
    return sum(jnp.sum(x.astype("float32") ** 2) for x in jax.tree.leaves(params))


def extra_arguments(name, grads):
    if name == "lbfgs":
        return dict(value=jnp.float32(9), grad=optax.tree.cast(grads, "float32"), value_fn=_loss)
    return {} if name in ("sam", "lookahead") else dict(value=jnp.float32(9), obj_fn=_loss)
