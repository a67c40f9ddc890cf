"""The norm to which `clip_in_one_pass` brings the gradients of a pretrained model.

It downloads SmolLM2-135M, and needs the `finetune` extra. Run it from the repository's root:
PYTHONPATH=examples python -m benchmarks.clipped_norm
"""

import dataclasses
import json
from pydoc_data.topics import topics
from typing import Any

import finetune
import jax
import numpy as np
import optax
import pretrained
from tokenizers import Tokenizer

import optax_ext
from benchmarks.machine import RESULTS, describe

MODEL, STEPS, LENGTH, RATE = "HuggingFaceTB/SmolLM2-135M", 40, 128, 2e-5
STEPS_TO_SETTLE = 5


def clipped_norms(*, is_looped: bool) -> list[float]:
    """In each step of a fine-tuning run, for a limit of 1."""
    folder = pretrained.folder_of(MODEL)
    model = pretrained.read_model(folder, length=LENGTH, compute_dtype="float32")
    model = dataclasses.replace(model, is_looped=is_looped)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    rows = finetune.token_rows("\n\n".join(topics.values()), tokenizer, LENGTH)
    # With b1=0, the first moment is the clipped gradient.
    tx = optax_ext.clip_in_one_pass(optax_ext.adam(RATE, b1=0.0), 1.0)
    params, state = finetune.start(folder, model, tx, "float32", offload=None)
    train_step = finetune.make_train_step(model, tx, ordinary=False)
    norm = jax.jit(optax.tree.norm)
    norms = []
    for batch in rows[np.random.default_rng(0).integers(len(rows), size=(STEPS, 1))]:
        _, params, state = train_step(params, state, batch)
        norms.append(round(float(norm(state.inner_state.mu)), 3))
    return norms


def main() -> None:
    report: dict[str, Any] = {"machine": describe(), "model": MODEL}
    for layout in ("scanned", "looped"):
        norms = clipped_norms(is_looped=layout == "looped")
        first, later = norms[:STEPS_TO_SETTLE], norms[STEPS_TO_SETTLE:]
        report[layout] = {"first": first, "least_later": min(later), "most_later": max(later)}
        print(layout, report[layout], flush=True)
    (RESULTS / "clipped_norm.json").write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
