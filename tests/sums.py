"""Ways in which callers add an update to its weight. All of them mean the same."""

import jax
import jax.numpy as jnp
import optax


def _leafwise(add):
    return lambda params, updates: jax.tree.map(
        lambda p, u: add(p, u).astype(p.dtype), params, updates
    )


def _constrained(p):
    sharding = jax.typeof(p).sharding
    if sharding.mesh.empty:
        sharding = jax.sharding.make_single_device_sharding(jax.devices("cpu")[0])
    elif sharding.mesh.manual_axes:
        return jnp.copy(p)
    return jax.lax.with_sharding_constraint(p, sharding)


SUMS = {
    "apply_updates": optax.apply_updates,
    "in float32": _leafwise(lambda p, u: p.astype("float32") + u.astype("float32")),
    "stop_gradient": lambda p, u: optax.apply_updates(jax.lax.stop_gradient(p), u),
    "constrained": _leafwise(lambda p, u: _constrained(p) + u),
    "checked first": _leafwise(lambda p, u: p + jnp.where(jnp.isfinite(p + u).all(), u, 0)),
    "jnp.add": _leafwise(jnp.add),
    "in a jit": jax.jit(optax.apply_updates),
}
