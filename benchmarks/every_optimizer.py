"""Times `fuse` against the same optimizer unfused, for each optimizer that Optax has.

Run it from the repository's root: python -m benchmarks.every_optimizer
"""

import argparse
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_ext
from benchmarks import trees
from benchmarks.compiled import update_and_apply
from benchmarks.contenders import JaxContender, filled, interleave, made_ready, types
from benchmarks.machine import RESULTS, describe
from benchmarks.optax_factories import FACTORIES, build, extra_arguments, fitted

ROUNDS = 21


def measure(name: str, shapes: trees.Shapes) -> dict[str, float]:
    """The fused step's time and peak memory, over the plain one's."""
    params, grads = fitted(name, *(filled(types(shapes, "float32"), seed) for seed in (0, 1)))
    tx = optax.with_extra_args_support(build(name))

    def contender(step: Any, tx: Any) -> JaxContender:
        return JaxContender(
            # A state that begins as the parameters themselves could not be donated beside them.
            lambda params: jax.tree.map(jnp.copy, tx.init(params)),
            lambda grads, *rest: step(tx, grads, *rest, **extra_arguments(name, grads)),
            params,
            grads,
        )

    plain, fused = contender(update_and_apply, tx), contender(optax_ext.step, optax_ext.fuse(tx))
    seconds = interleave(made_ready({"plain": plain, "fused": fused}), ROUNDS)
    return {
        "time": round(float(np.median(seconds["fused"] / seconds["plain"])), 3),
        "peak_memory": round(fused.facts["peak_bytes"] / plain.facts["peak_bytes"], 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=RESULTS / "every_optimizer.json")
    output, ratios = parser.parse_args().output, {}
    for name in FACTORIES:
        ratios[name] = measure(name, trees.GPT2_THREE_BLOCKS)
        print(name, ratios[name], flush=True)
    output.write_text(json.dumps({"machine": describe(), "ratios": ratios}, indent=1) + "\n")


if __name__ == "__main__":
    main()
