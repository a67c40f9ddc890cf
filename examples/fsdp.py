"""Fully sharded data parallel training. With no accelerator it runs on 8 CPU devices.

Parameters, state and batch are all split over one explicit mesh axis. A layer gathers its weights
to use them, gradients come back split, and each device updates its own shard.
"""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import optax_ext

SIZES, BATCH, STEPS = (16, 256, 256, 16), 128, 200
tx = optax_ext.adamw(3e-3, clip_norm=1.0)


def loss(layers: Any, x: jax.Array) -> jax.Array:
    *hidden, last = jax.reshard(layers, P())
    y = x
    for layer in hidden:
        y = jax.nn.relu(y @ layer)
    return jnp.mean((y @ last - jnp.sin(x)) ** 2)


def batch(number: Any) -> jax.Array:
    return jax.random.normal(jax.random.key(number), (BATCH, SIZES[0]), out_sharding=P("devices"))


@functools.partial(jax.jit, donate_argnums=(0, 1))
def train_step(layers: Any, state: Any, number: int) -> tuple[Any, Any]:
    return optax_ext.step(tx, jax.grad(loss)(layers, batch(number)), state, layers)


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    jax.set_mesh(jax.make_mesh((jax.device_count(),), ("devices",), (AxisType.Explicit,)))
    layers = [
        jax.random.normal(jax.random.key(-1 - i), shape, out_sharding=P("devices"))
        / shape[0] ** 0.5
        for i, shape in enumerate(itertools.pairwise(SIZES))
    ]
    state = jax.jit(tx.init)(layers)
    print(optax_ext.explain(tx, layers))
    print("a moment:", jax.typeof(state.mu[1]), "on", jax.device_count(), "devices")
    before = float(loss(layers, batch(STEPS)))
    for number in range(STEPS):
        # Waiting keeps CPU devices, which share a few threads, from running far ahead.
        layers, state = jax.block_until_ready(train_step(layers, state, number))
    print(f"validation loss: {before:.3f} -> {loss(layers, batch(STEPS)):.3f}")


if __name__ == "__main__":
    main()
