"""Launches, bytes and compile times of steps that are compiled for accelerators, with no device.

Run it from the repository's root: python -m benchmarks.offline
"""

import collections
import importlib.util
import json
import os
import statistics
import time
from typing import Any

import jax
import optax

import optax_ext
from benchmarks import chart, large_models, trees
from benchmarks.compiled import (
    abstract,
    bytes_moved,
    launches,
    lower,
    peak_bytes,
    temporary_bytes_per_parameter,
    update_and_apply,
    whole_step,
)
from benchmarks.machine import RESULTS, describe
from benchmarks.models import MODELS
from benchmarks.optax_factories import adam_chain, clipped
from benchmarks.storage import COMPACT, FIVE_BYTES

RATE, ROUNDS = 1e-3, 3


def _alone(theirs: Any, ours: Any, params: Any, *, donate: bool) -> dict[str, dict[str, float]]:
    results: dict[str, dict[str, float]] = {}
    times = collections.defaultdict(list)
    contenders = {"optax": (update_and_apply, theirs), "optax_ext": (update_and_apply, ours)}
    for who, (step, tx) in [*contenders.items()] * ROUNDS:
        jax.clear_caches()
        start = time.perf_counter()
        compiled = lower(step, tx, params, donate=donate).compile()
        times[who].append(time.perf_counter() - start)
        results[who] = {
            "seconds": round(statistics.median(times[who]), 2),
            "launches": len(launches(compiled)),
            "temporary_bytes_per_parameter": round(
                temporary_bytes_per_parameter(compiled, params), 3
            ),
        }
    return results


def _steps_alone() -> dict[str, Any]:
    plain = optax.adamw(RATE), optax_ext.adamw(RATE)
    guarded = (
        optax.apply_if_finite(clipped(plain[0]), 10),
        optax_ext.adamw(RATE, clip_norm=1.0, skip_nonfinite=True),
    )
    lion = optax.lion(RATE), optax_ext.fuse(optax.lion(RATE))
    coded_lion = lion[0], optax_ext.fuse(lion[0], state_dtype="int8")
    chain = adam_chain(RATE)
    chains = clipped(chain), optax_ext.fuse(chain, clip_norm=1.0)
    cases = {
        "h100, GPT-2": (trees.GPT2, plain),
        "h100, GPT-2, not donated": (trees.GPT2, plain),
        "h100, GPT-2, clipped and guarded": (trees.GPT2, guarded),
        "h100, 100 leaves": (trees.SMALL_LEAVES[:100], plain),
        "h100, 1000 leaves": (trees.SMALL_LEAVES, plain),
        "h100, GPT-2, fused lion": (trees.GPT2, lion),
        "h100, GPT-2, fused lion in 8 bits": (trees.GPT2, coded_lion),
        "h100, 300 leaves, fused lion": (trees.SMALL_LEAVES[:300], lion),
        "h100, 1000 leaves, fused lion": (trees.SMALL_LEAVES, lion),
        "h100, GPT-2, fused and clipped chain": (trees.GPT2, chains),
    }
    # The first compilation in a process also loads the compilers.
    _alone(*plain, abstract([(99, 99)], "float32", "h100"), donate=True)
    results = {}
    for name, (shapes, pair) in cases.items():
        params = abstract(shapes, "float32", name.split(",")[0])
        results[name] = _alone(*pair, params, donate="not donated" not in name)
        print(name, results[name], flush=True)
    return results


def _whole_steps(chip: str) -> dict[str, Any]:
    """Each figure is ours over float32 Optax's, except for the launches."""
    cases = {
        "plain": (False, "float32", optax_ext.adamw(RATE)),
        "clip_norm": (True, "float32", optax_ext.adamw(RATE, clip_norm=1.0)),
        "Optax's clipping": (True, "float32", clipped(optax_ext.adamw(RATE))),
        **{
            mode: (False, "bfloat16", optax_ext.adamw(RATE, **how)) for mode, how in COMPACT.items()
        },
        "5 bytes on XLA": (False, "bfloat16", optax_ext.adamw(RATE, backend="xla", **FIVE_BYTES)),
    }
    results = {}
    for model_name, model in MODELS.items():
        peers = [
            whole_step(update_and_apply, tx, model, "float32", chip)
            for tx in (optax.adamw(RATE), clipped(optax.adamw(RATE)))
        ]
        for case, (clips, dtype, tx) in cases.items():
            ours, theirs = whole_step(update_and_apply, tx, model, dtype, chip), peers[clips]
            name = f"{chip}, {model_name}, {case}"
            results[name] = {
                "bytes_moved": round(bytes_moved(ours) / bytes_moved(theirs), 3),
                "peak": round(peak_bytes(ours) / peak_bytes(theirs), 3),
                "launches": len(launches(ours)),
                "optax_launches": len(launches(theirs)),
            }
            print(name, results[name], flush=True)
    return results


def main() -> None:
    # These keep libtpu, should it be installed, from calling a cloud metadata server.
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE="v5litepod-4", TPU_WORKER_HOSTNAMES="localhost"
    )
    jax.config.update("jax_platforms", "cpu")
    report = {
        "machine": describe(),
        "compiled": _steps_alone(),
        "whole_steps": _whole_steps("h100"),
        "large_models": large_models.measure(),
    }
    if importlib.util.find_spec("libtpu"):
        report["whole_steps"] |= _whole_steps("v5e:2x2")
    else:
        print("libtpu is not installed, so the TPU is left out.")
    (RESULTS / "offline.json").write_text(json.dumps(report, indent=1) + "\n")
    chart.draw(RESULTS / "offline.json")


if __name__ == "__main__":
    main()
