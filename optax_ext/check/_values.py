"""Compares a kernel's results with XLA's, in each storage mode."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_ext
from optax_ext._src.inputs.trees import PyTree

JittedStep = Callable[[PyTree, PyTree], PyTree]

RATE = 0.01
# Whole tiles, then rows that end within a block, with ends of every smaller tile size.
SHAPES = [(256, 1024), (1001, 777), (40, 128)]


class Mode(NamedTuple):
    dtype: str
    options: dict[str, PyTree]
    allowed: float
    """The largest difference, as a share of the rate. In narrow storage a last bit can tip a
    rounding, which moves a few elements by a whole code."""

    def optimizer(self, backend: str) -> optax.GradientTransformation:
        return optax_ext.adamw(RATE, backend=backend, **self.options)


MODES = {
    "float32": Mode("float32", {}, 1e-3),
    "float32, clipped": Mode("float32", {"clip_norm": 1.0, "skip_nonfinite": True}, 1e-3),
    "bfloat16 with a master": Mode("bfloat16", {}, 1e-3),
    "6 bytes": Mode("bfloat16", {"master_weights": None, "state_dtype": "bfloat16"}, 0.25),
    "8 bytes": Mode("bfloat16", {"master_weights": "int16", "state_dtype": "bfloat16"}, 0.05),
    "5 bytes": Mode("bfloat16", {"master_weights": "int8", "state_dtype": "int8"}, 0.5),
    "3 bytes": Mode("bfloat16", {"master_weights": None, "state_dtype": "int4"}, 1.0),
}


class Comparison(NamedTuple):
    difference: float
    """The largest, as a share of the rate."""
    agrees: bool
    left_to_xla: list[str]
    """A sentence for each leaf that the kernel does not take."""


def random(shapes: list[tuple[int, int]], dtype: str, seed: int) -> list[jax.Array]:
    values = np.random.default_rng(seed).normal(0, 0.01, 2**20 + 7).astype(jnp.dtype(dtype))
    return [jnp.asarray(np.resize(values, shape)) for shape in shapes]


def donated(tx: optax.GradientTransformation) -> JittedStep:
    return jax.jit(lambda carry, grads: optax_ext.step(tx, grads, *carry[::-1]), donate_argnums=0)


def _weights(tx: optax.GradientTransformation, dtype: str) -> np.ndarray:
    """The exact weights after three steps, which depend on every stored array."""
    params, step = random(SHAPES, dtype, 0), donated(tx)
    carry = params, tx.init(params)
    for seed in (1, 2, 3):
        carry = step(carry, random(SHAPES, dtype, seed))
    return np.concatenate([np.ravel(x) for x in optax_ext.get_masters(tx, *carry[::-1])])


def compare(mode: Mode, backend: str) -> Comparison:
    kernel, xla = mode.optimizer(backend), mode.optimizer("xla")
    leaves = optax_ext.explain(kernel, random(SHAPES, mode.dtype, 0)).leaves
    gaps = np.abs(_weights(kernel, mode.dtype) - _weights(xla, mode.dtype)) / RATE
    return Comparison(
        difference=float(gaps.max()),
        agrees=bool(gaps.max() <= mode.allowed and np.mean(gaps > 1e-3) < 0.005),
        left_to_xla=[
            f"XLA takes the leaf of shape {leaf.shape}, because {leaf.reason}"
            for leaf in leaves
            if leaf.backend != backend
        ],
    )
