"""Trains a float16 network with dynamic loss scaling.

The optimizer unscales, keeps float32 masters and skips any step that overflowed. The loop only
adjusts the scale, by watching `state.skipped`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

import optax_ext

STEPS, GROWTH_INTERVAL = 600, 100
tx = optax_ext.adamw(3e-3, skip_nonfinite=True, clip_norm=1.0)


def loss(params: Any, x: jax.Array) -> jax.Array:
    prediction = jnp.tanh(x.astype(jnp.float16) @ params["hidden"]) @ params["out"]
    return jnp.mean((prediction.astype(jnp.float32) - jnp.sin(x[:, 0] + x[:, 1])) ** 2)


@functools.partial(jax.jit, donate_argnums=(0, 1))
def train_step(params: Any, old: Any, scale: jax.Array, x: jax.Array) -> tuple[Any, Any, jax.Array]:
    grads = jax.grad(lambda params: loss(params, x) * scale)(params)
    params, state = optax_ext.step(tx, grads, old, params, grad_scale=scale)
    growth = jnp.where(state.count % GROWTH_INTERVAL == 0, 2.0, 1.0)
    return params, state, scale * jnp.where(state.skipped > old.skipped, 0.5, growth)


def main() -> None:
    hidden, out, data, held_out = jax.random.split(jax.random.key(0), 4)
    params = {
        "hidden": jax.random.normal(hidden, (4, 64), jnp.float16) / 2,
        "out": jax.random.normal(out, (64,), jnp.float16) / 8,
    }
    state, scale = tx.init(params), jnp.float32(2**24)
    validation = jax.random.normal(held_out, (1024, 4))
    before = loss(params, validation)
    for x in jax.random.normal(data, (STEPS, 128, 4)):
        params, state, scale = train_step(params, state, scale, x)
    print(f"skipped {state.skipped} of {STEPS} steps; the scale is now {scale:.0f}")
    print(f"validation loss: {before:.3f} -> {loss(params, validation):.3f}")


if __name__ == "__main__":
    main()
