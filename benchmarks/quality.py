"""Trains the example model in each storage mode, and records the validation loss as it goes.

Run it from the repository's root: python -m benchmarks.quality
"""

import argparse
import functools
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import optax_ext
from benchmarks.machine import RESULTS, describe
from benchmarks.storage import COMPACT
from examples import train_lm

SEEDS, EVALUATIONS, PEAK_RATE = (0, 1, 2), 10, 1e-3
MODES: dict[str, tuple[str, Any]] = {
    "Optax, float32": ("float32", optax.adamw),
    "Optax, bfloat16": ("bfloat16", optax.adamw),
    **{
        name: ("bfloat16", functools.partial(optax_ext.adamw, **storage))
        for name, storage in COMPACT.items()
    },
}


def fused_modes(name: str) -> dict[str, tuple[str, Any]]:
    factory, _ = train_lm.FUSED[name]
    return {
        "Optax, float32": ("float32", factory),
        "Optax, bfloat16": ("bfloat16", factory),
        "fused, bfloat16": ("bfloat16", lambda rate: optax_ext.fuse(factory(rate))),
        "fused, bfloat16, 8-bit state": (
            "bfloat16",
            lambda rate: optax_ext.fuse(factory(rate), state_dtype="int8"),
        ),
    }


def curves(dtype: str, factory: Any, peak: float, steps: int) -> list[list[float]]:
    """For each seed, the validation loss after each tenth of the run."""
    train, held_out = train_lm.split(train_lm.python_manual())
    _, loss = train_lm.build()
    tx = optax.chain(optax.clip_by_global_norm(1.0), factory(train_lm.schedule(steps, peak)))
    train_step, evaluate = train_lm.make_train_step(tx, loss), jax.jit(loss)
    results = []
    for seed in SEEDS:
        params = optax.tree.cast(train_lm.build(seed)[0], dtype)
        state, rng, curve = tx.init(params), np.random.default_rng(seed), []
        for _ in range(EVALUATIONS):
            for _ in range(steps // EVALUATIONS):
                batch = train[rng.integers(len(train), size=train_lm.BATCH)]
                params, state, _ = train_step(params, state, batch)
            curve.append(round(float(evaluate(params, held_out)), 4))
        results.append(curve)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--optimizer", choices=train_lm.FUSED, help="default: AdamW")
    parser.add_argument("--output", type=Path, help="default: in benchmarks/results")
    args = parser.parse_args()
    modes, peak, stem = MODES, PEAK_RATE, "quality"
    if fused := args.optimizer:
        modes, peak, stem = fused_modes(fused), train_lm.FUSED[fused][1], f"quality_{fused}"
    args.output = args.output or RESULTS / f"{stem}.json"
    losses = {}
    for name, (dtype, factory) in modes.items():
        losses[name] = curves(dtype, factory, peak, args.steps)
        print(f"{name}: {[curve[-1] for curve in losses[name]]}", flush=True)
    report = {"machine": describe(), "steps": args.steps, "validation_loss": losses}
    args.output.write_text(json.dumps(report, indent=1) + "\n")

    from benchmarks import chart

    chart.draw(args.output)


if __name__ == "__main__":
    main()
