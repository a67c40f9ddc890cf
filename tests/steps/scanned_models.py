"""Small losses that scan over stacked layers, chosen ones and seeded random ones."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from tests.helpers import random_tree

LAYERS, WIDTH = 3, 48
X = random_tree({"x": (4, WIDTH)}, seed=9)["x"]


def parameters(dtype="float32"):
    shapes = {"up": (LAYERS, WIDTH, 64), "down": (LAYERS, 64, WIDTH), "gain": (LAYERS, WIDTH)}
    head = random_tree({"head": (WIDTH,)}, dtype, seed=1)
    return {"layers": random_tree(shapes, dtype, scale=0.2), **head}


def block(x, layer):
    layer = optax.tree.cast(layer, "float32")
    return x + jnp.tanh(x * layer["gain"][None] @ layer["up"]) @ layer["down"], None


def head(params, x):
    return jnp.mean((x @ params["head"].astype(x.dtype)) ** 2)


def plain(params, x):
    return head(params, lax.scan(block, x, params["layers"])[0])


def rematerialised(params, x):
    return head(params, lax.scan(jax.checkpoint(block), x, params["layers"])[0])


def random_loss(seed):
    """A loss whose parts are drawn from the ways in which people write such models."""
    rng = np.random.default_rng(seed)

    def maybe(share=0.35):
        return rng.random() < share

    def wrapped(function):
        for wrap in rng.permutation([jax.jit, jax.checkpoint, jax.jit]):
            function = wrap(function) if maybe() else function
        return function

    options = dict(reverse=maybe(), unroll=int(rng.integers(1, 4)))
    casts_first, has_penalty, has_outputs, runs_twice = maybe(), maybe(), maybe(), maybe(0.2)
    shares_head, has_dropout, splits = maybe(), maybe(), maybe()

    @wrapped
    def layer(x, weights, key, shared):
        x = block(x, weights)[0]
        if has_dropout:
            x = jnp.where(jax.random.bernoulli(key, 0.8, x.shape), x, 0)
        return x + shared[None].astype(x.dtype) * shares_head

    @wrapped
    def stack(layers, x, shared):
        def body(carry, inputs):
            x = layer(carry[0], *inputs, shared)
            return (x, carry[1] + 1), jnp.mean(x**2)

        keys = jax.random.split(jax.random.key(seed), LAYERS)
        (x, _), sizes = lax.scan(body, (x, 0), (layers, keys), **options)
        return x, sizes.sum() * has_outputs

    def loss(params, x):
        layers = optax.tree.cast(params["layers"], "float32") if casts_first else params["layers"]
        gains = layers["gain"]
        if splits:
            x = lax.scan(lambda x, gain: (jnp.sin(x + gain[None].astype(x.dtype)), None), x, gains)[
                0
            ]
            layers = layers | {"gain": jnp.ones_like(gains)}
        x, extra = stack(layers, x, params["head"])
        if runs_twice:
            x, _ = stack(layers, x, params["head"])
        penalty = jnp.mean(layers["up"].astype("float32") ** 2) if has_penalty else 0
        return head(params, x) + extra + penalty

    return wrapped(loss)
