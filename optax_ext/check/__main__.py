"""Runs this machine's kernel in place against XLA in each storage mode, and times it.

The exit status is 0 if all results agree, 1 if any differs or fails, and 2 if no kernel runs here.
"""

import argparse
import importlib.metadata
import math
import sys
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

import optax_ext
from optax_ext._src.inputs.trees import PyTree
from optax_ext.check._values import MODES, RATE, SHAPES, JittedStep, compare, donated, random
from pallas_kernels.running import trust


class Speed(NamedTuple):
    seconds: float
    bandwidth: float
    """The bytes that have to be read and written, for each second."""


def _timing(step: JittedStep, carry: PyTree, grads: PyTree) -> Speed:
    traffic = sum(x.nbytes for x in jax.tree.leaves((carry, carry, grads)))
    best = math.inf
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(5):
            carry = step(carry, grads)
        jax.block_until_ready(carry)
        best = min(best, (time.perf_counter() - start) / 5)
    return Speed(best, traffic / best)


def _large(dtype: str, seed: int) -> list[jax.Array]:
    """Arrays that no cache holds."""
    return random([(4096 if jax.default_backend() == "cpu" else 16384, 4096)] * 2, dtype, seed)


def _step_timing(tx: optax.GradientTransformation, dtype: str) -> Speed:
    params = _large(dtype, 0)
    return _timing(donated(tx), (params, tx.init(params)), _large(dtype, 1))


def _copy_timing() -> Speed:
    negate = jax.jit(lambda arrays, _: [-x for x in arrays], donate_argnums=0)
    return _timing(negate, _large("float32", 0) + _large("float32", 1), ())


def _agrees(name: str, backend: str, optax_timing: Speed, copy: Speed) -> bool:
    mode = MODES[name]
    difference, agrees, left_to_xla = compare(mode, backend)
    for sentence in left_to_xla:
        print(f"{name}: {sentence}")
    timing = _step_timing(mode.optimizer(backend), mode.dtype)
    speed = optax_timing.seconds / timing.seconds
    share = timing.bandwidth / copy.bandwidth
    verdict = "ok" if agrees else "MISMATCH"
    print(f"{name:24}{difference:<20.1e}{speed:<26.2f}{share:<26.0%}{verdict}", flush=True)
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
