"""The losses of the drawn runs. Most have elementwise gradients, whose rounding no mesh changes."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.helpers import random_tree

SHAPES = {"bias": (64,), "kernel": (48, 128), "stack": (3, 32, 64)}
GRADIENTS = ("dense", "products", "periodic", "sparse", "absent")
# What the loss does to the stack before it scans over it. None stands for no scan.
LAYOUTS = {
    "scanned": lambda stack: stack,
    "regrouped": lambda stack: stack.reshape(3, 1, *stack.shape[1:]),
    "transposed": lambda stack: stack.swapaxes(1, 2),
    "axis 1": lambda stack: stack.swapaxes(0, 1),
    "unscanned": None,
}


def rows_of(number):
    """Those of the kernel that have a sparse gradient."""
    return np.arange(number % 3, SHAPES["kernel"][0], 3)


def batch(number, setting):
    """For each leaf, the slopes, and where they count."""
    noise, mean = (random_tree(SHAPES, seed=seed) for seed in (1 + number % 4, 9))
    slopes = jax.device_get(jax.tree.map(lambda x, y: 0.6 * x + 0.8 * y, noise, mean))
    masks = {name: np.ones(shape, "float32") for name, shape in SHAPES.items()}
    if setting.gradients == "periodic":
        for name in ("kernel", "stack"):
            rows = np.arange(SHAPES[name][-2])
            masks[name][..., (number + rows) % setting.period != 0, :] = 0
    elif setting.gradients == "sparse":
        masks["kernel"][:] = 0
        masks["kernel"][rows_of(number)] = 1
    elif setting.gradients == "absent":
        masks["bias"][:] = 0
    return {"slopes": slopes, "masks": masks}


def term(weight, slope, mask):
    weight = weight.astype(jnp.float32)
    return jnp.sum(mask * weight * (slope + weight / 4))


def _over_layers(layer, first, stacks, layout):
    if view := LAYOUTS[layout]:
        return jax.lax.scan(lambda x, own: (layer(x, *own), None), first, [*map(view, stacks)])[0]
    for own in zip(*stacks, strict=True):
        first = layer(first, *own)
    return first


def loss(arrays, batch, setting):
    own = {name: (arrays[name], batch["slopes"][name], batch["masks"][name]) for name in SHAPES}
    total = term(*own["bias"]) + term(*own["kernel"])
    if setting.gradients != "products":
        return _over_layers(lambda x, *own: x + term(*own), total, own["stack"], setting.layout)

    def layer(carry, weight, slope, mask):
        total, x = carry
        weight = weight.astype(jnp.float32)
        return total + term(weight, slope, mask), x + jnp.tanh(weight @ x).mean()

    first = jnp.tanh(batch["slopes"]["bias"] + arrays["bias"].astype(jnp.float32))
    total, x = _over_layers(layer, (total, first), own["stack"], setting.layout)
    return total + jnp.tanh(x[:48] @ arrays["kernel"].astype(jnp.float32)).sum()
