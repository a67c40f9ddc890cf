"""Trains the example model in each mode of a suite, and records the validation loss as it goes.

Run it from the repository's root: python -m benchmarks.quality
"""

import argparse
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import optax_ext
from benchmarks.machine import RESULTS, describe
from benchmarks.storage import EIGHT_BYTES, FIVE_BYTES, THREE_BYTES
from examples import train_lm

SEEDS, EVALUATIONS, PEAK_RATE = (0, 1, 2), 10, 1e-3
LOUD_SHARE, LOUDNESS = 0.02, 30.0
_LION = train_lm.PEAK_RATES["lion"]
_MUON = train_lm.PEAK_RATES["muon"]


class Mode(NamedTuple):
    dtype: str
    factory: Callable[[optax.Schedule], optax.GradientTransformation]
    peak: float = PEAK_RATE
    has_loud_batches: bool = False
    """Some are random bytes, with a far larger gradient. The clip is then the factory's own."""


def _adamw(storage: dict[str, Any], peak: float = PEAK_RATE) -> Mode:
    return Mode("bfloat16", functools.partial(optax_ext.adamw, **storage), peak)


def _int8_at_the_ends(params: Any) -> Any:
    return {name: "int4" if name == "blocks" else "int8" for name in params}


def _hidden_matrices(params: Any) -> Any:
    batch = np.zeros((1, train_lm.CONTEXT + 1), np.int32)
    return optax_ext.matrices_of(train_lm.build()[1], params, batch)


def _muon(dtype: str, **storage: str) -> Mode:
    factory = functools.partial(optax_ext.muon, matrices=_hidden_matrices, **storage)
    return Mode(dtype, factory, _MUON)


def _fused_lion(**storage: str) -> Mode:
    return Mode("bfloat16", lambda rate: optax_ext.fuse(optax.lion(rate), **storage), _LION)


def _among_loud_batches(factory: Callable[[optax.Schedule], optax.GradientTransformation]) -> Mode:
    return Mode("float32", factory, peak=3e-3, has_loud_batches=True)


SUITES = {
    "adamw": {
        "Optax, float32": Mode("float32", optax.adamw),
        "Optax, bfloat16": Mode("bfloat16", optax.adamw),
        "8 bytes": _adamw(EIGHT_BYTES),
        "5 bytes": _adamw(FIVE_BYTES),
    },
    "int4": {
        "Optax, float32": Mode("float32", optax.adamw),
        "3 bytes": _adamw(THREE_BYTES),
        "Optax, float32, at 3e-3": Mode("float32", optax.adamw, 3e-3),
        "3 bytes, at 3e-3": _adamw(THREE_BYTES, 3e-3),
        "with 8-bit ends, at 3e-3": _adamw(THREE_BYTES | {"state_dtype": _int8_at_the_ends}, 3e-3),
    },
    "muon": {
        "Optax, float32": Mode("float32", optax.contrib.muon, _MUON),
        "float32": _muon("float32"),
        "bfloat16, 8-bit momentum": _muon("bfloat16", state_dtype="int8"),
    },
    "lion": {
        "Optax, float32": Mode("float32", optax.lion, _LION),
        "Optax, bfloat16": Mode("bfloat16", optax.lion, _LION),
        "fused, bfloat16": _fused_lion(),
        "fused, bfloat16, 8-bit state": _fused_lion(state_dtype="int8"),
    },
    "clip": {
        "clip_norm": _among_loud_batches(functools.partial(optax_ext.adamw, clip_norm=1.0)),
        "clip_in_one_pass": _among_loud_batches(
            lambda rate: optax_ext.clip_in_one_pass(optax_ext.adamw(rate), 1.0)
        ),
        "no clip": _among_loud_batches(optax_ext.adamw),
    },
}


def curves(mode: Mode, steps: int) -> list[list[float]]:
    """For each seed, the validation loss after each tenth of the run."""
    train, held_out = train_lm.split(train_lm.python_manual())
    _, loss = train_lm.build()
    tx = mode.factory(train_lm.schedule(steps, mode.peak))
    if not mode.has_loud_batches:
        tx = optax.chain(optax.clip_by_global_norm(1.0), tx)

    def weighted_loss(params: Any, batch: jax.Array, loudness: jax.Array) -> jax.Array:
        return loudness * loss(params, batch)

    def draw(rng: np.random.Generator) -> tuple[np.ndarray, float]:
        batch = train[rng.integers(len(train), size=train_lm.BATCH)]
        if mode.has_loud_batches and rng.random() < LOUD_SHARE:
            return rng.integers(256, size=batch.shape, dtype=np.int32), LOUDNESS
        return batch, 1.0

    train_step = jax.jit(optax_ext.value_and_step(weighted_loss, tx), donate_argnums=(0, 1))
    evaluate = jax.jit(loss)
    results = []
    for seed in SEEDS:
        params = optax.tree.cast(train_lm.build(seed)[0], mode.dtype)
        state, rng, curve = tx.init(params), np.random.default_rng(seed), []
        for _ in range(EVALUATIONS):
            for _ in range(steps // EVALUATIONS):
                _, params, state = train_step(params, state, *draw(rng))
            curve.append(round(float(evaluate(params, held_out)), 4))
        results.append(curve)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--optimizer", choices=SUITES, default="adamw")
    parser.add_argument("--output", type=Path, help="default: in benchmarks/results")
    parser.add_argument("--only", help="run this mode, and keep the others' recorded losses")
    args = parser.parse_args()
    stem = "quality" if args.optimizer == "adamw" else f"quality_{args.optimizer}"
    args.output = args.output or RESULTS / f"{stem}.json"
    recorded = json.loads(args.output.read_text())["validation_loss"] if args.only else {}
    losses = {}
    for name, mode in SUITES[args.optimizer].items():
        losses[name] = curves(mode, args.steps) if args.only in (None, name) else recorded[name]
        print(f"{name}: {[curve[-1] for curve in losses[name]]}", flush=True)
    report = {"machine": describe(), "steps": args.steps, "validation_loss": losses}
    args.output.write_text(json.dumps(report, indent=1) + "\n")

    from benchmarks import chart

    chart.draw(args.output)


if __name__ == "__main__":
    main()
