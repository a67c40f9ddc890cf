"""Trains a float16 network with dynamic loss scaling.

`dynamic_loss_scale` unscales, skips any step that overflowed, and adjusts the scale. The optimizer
inside it keeps float32 masters. The loop only multiplies the loss by the scale.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

import optax_ext

STEPS = 600
# `fuse`, `accumulate` or any chain could stand in the optimizer's place.
tx = optax_ext.dynamic_loss_scale(
    optax_ext.adamw(3e-3, clip_norm=1.0), initial_scale=2.0**24, growth_interval=100
)


def loss(params: Any, x: jax.Array) -> jax.Array:
    prediction = jnp.tanh(x.astype(jnp.float16) @ params["hidden"]) @ params["out"]
    return jnp.mean((prediction.astype(jnp.float32) - jnp.sin(x[:, 0] + x[:, 1])) ** 2)


@functools.partial(jax.jit, donate_argnums=(0, 1))
def train_step(params: Any, state: Any, x: jax.Array) -> tuple[Any, Any]:
    grads = jax.grad(lambda params: loss(params, x) * state.loss_scale)(params)
    return optax_ext.step(tx, grads, state, params)


def main() -> None:
    hidden, out, data, held_out = jax.random.split(jax.random.key(0), 4)
    params = {
        "hidden": jax.random.normal(hidden, (4, 64), jnp.float16) / 2,
        "out": jax.random.normal(out, (64,), jnp.float16) / 8,
    }
    state = tx.init(params)
    validation = jax.random.normal(held_out, (1024, 4))
    before = loss(params, validation)
    for x in jax.random.normal(data, (STEPS, 128, 4)):
        params, state = train_step(params, state, x)
    print(f"skipped {state.overflows} of {STEPS} steps; the scale is now {state.loss_scale:.0f}")
    print(f"validation loss: {before:.3f} -> {loss(params, validation):.3f}")


if __name__ == "__main__":
    main()
