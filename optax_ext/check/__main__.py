"""Runs this machine's kernel in place against XLA in each storage mode, and times it.

The exit status is 0 if all results agree, 1 if any differs or fails, and 2 if no kernel runs here.
"""

import argparse
import functools
import importlib.metadata
import math
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_ext
from optax_ext._src.inputs.trees import PyTree
from pallas_kernels import trust

JittedStep = Callable[[PyTree, PyTree], PyTree]

RATE = 0.01
# Whole tiles, then rows that end within a block, with ends of every smaller tile size.
SHAPES = [(256, 1024), (1001, 777), (40, 128)]
# The weights' dtype, the options, and the largest difference allowed, as a share of the rate.
# In narrow storage a last bit can tip a rounding, which moves a few elements by a whole code.
MODES: dict[str, tuple[str, dict[str, PyTree], float]] = {
    "float32": ("float32", {}, 1e-3),
    "float32, clipped": ("float32", {"clip_norm": 1.0, "skip_nonfinite": True}, 1e-3),
    "bfloat16 with a master": ("bfloat16", {}, 1e-3),
    "6 bytes": ("bfloat16", {"master_weights": None, "state_dtype": "bfloat16"}, 0.25),
    "8 bytes": ("bfloat16", {"master_weights": "int16", "state_dtype": "bfloat16"}, 0.05),
    "5 bytes": ("bfloat16", {"master_weights": "int8", "state_dtype": "int8"}, 0.5),
    "3 bytes": ("bfloat16", {"master_weights": None, "state_dtype": "int4"}, 1.0),
}


class Timing(NamedTuple):
    seconds: float
    bandwidth: float
    """The bytes that have to be read and written, for each second."""


def _random(shapes: list[tuple[int, int]], dtype: str, seed: int) -> list[jax.Array]:
    values = np.random.default_rng(seed).normal(0, 0.01, 2**20 + 7).astype(jnp.dtype(dtype))
    return [jnp.asarray(np.resize(values, shape)) for shape in shapes]


def _donated(tx: optax.GradientTransformation) -> JittedStep:
    return jax.jit(lambda carry, grads: optax_ext.step(tx, grads, *carry[::-1]), donate_argnums=0)


def _weights(tx: optax.GradientTransformation, dtype: str) -> np.ndarray:
    """The exact weights after three steps, which depend on every stored array."""
    params, step = _random(SHAPES, dtype, 0), _donated(tx)
    carry = params, tx.init(params)
    for seed in (1, 2, 3):
        carry = step(carry, _random(SHAPES, dtype, seed))
    return np.concatenate([np.ravel(x) for x in optax_ext.get_masters(tx, *carry[::-1])])


def _timing(step: JittedStep, carry: PyTree, grads: PyTree) -> Timing:
    traffic = sum(x.nbytes for x in jax.tree.leaves((carry, carry, grads)))
    best = math.inf
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(5):
            carry = step(carry, grads)
        jax.block_until_ready(carry)
        best = min(best, (time.perf_counter() - start) / 5)
    return Timing(best, traffic / best)


def _large(dtype: str, seed: int) -> list[jax.Array]:
    """Arrays that no cache holds."""
    return _random([(4096 if jax.default_backend() == "cpu" else 16384, 4096)] * 2, dtype, seed)


def _step_timing(tx: optax.GradientTransformation, dtype: str) -> Timing:
    params = _large(dtype, 0)
    return _timing(_donated(tx), (params, tx.init(params)), _large(dtype, 1))


def _copy_timing() -> Timing:
    negate = jax.jit(lambda arrays, _: [-x for x in arrays], donate_argnums=0)
    return _timing(negate, _large("float32", 0) + _large("float32", 1), ())


def _agrees(mode: str, backend: str, optax_timing: Timing, copy: Timing) -> bool:
    dtype, options, allowed = MODES[mode]
    adamw = functools.partial(optax_ext.adamw, RATE, **options)
    kernel, xla = adamw(backend=backend), adamw(backend="xla")
    for leaf in optax_ext.explain(kernel, _random(SHAPES, dtype, 0)).leaves:
        if leaf.backend != backend:
            print(f"{mode}: XLA takes the leaf of shape {leaf.shape}, because {leaf.reason}")
    gaps = np.abs(_weights(kernel, dtype) - _weights(xla, dtype)) / RATE
    agrees = bool(gaps.max() <= allowed and np.mean(gaps > 1e-3) < 0.005)
    timing = _step_timing(kernel, dtype)
    speed = optax_timing.seconds / timing.seconds
    share = timing.bandwidth / copy.bandwidth
    verdict = "ok" if agrees else "MISMATCH"
    print(f"{mode:24}{gaps.max():<20.1e}{speed:<26.2f}{share:<26.0%}{verdict}", flush=True)
    return agrees


def main() -> int:
    argparse.ArgumentParser("python -m optax_ext.check", description=__doc__).parse_args()
    backend, packages = jax.default_backend(), ("jax", "jaxlib", "optax")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    print(f"{jax.devices()[0].device_kind}; Python {sys.version.split()[0]}, {versions}")
    (leaf,) = optax_ext.explain(optax_ext.adamw(RATE), jnp.ones(SHAPES[0])).leaves
    if leaf.backend != backend:
        print(f"No kernel runs here, so XLA does the work: {leaf.reason}.")
        return 1 if trust.failure(backend) else 2
    copy = _copy_timing()
    print(f"Rewriting memory in place moves {copy.bandwidth / 1e9:.1f} GB/s.")
    print(
        f"{backend.upper() + ' kernel':24}difference / rate   speed / float32 Optax's   "
        "share of copy bandwidth"
    )
    optax_timing = _step_timing(optax.adamw(RATE), "float32")
    failed = [mode for mode in MODES if not _agrees(mode, backend, optax_timing, copy)]
    print(
        f'Pass backend="xla" for: {"; ".join(failed)}.' if failed else "All modes agree with XLA."
    )
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
