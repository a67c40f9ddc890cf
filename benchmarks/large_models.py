"""The peak memory of whole steps of large models, compiled for H100s with no device.

`benchmarks.offline` runs `measure`. To run the cases that fit smaller GPUs, use the host or span
a mesh: python -m benchmarks.large_models
"""

import functools
import json
from typing import Any

import optax
from jax.sharding import AxisType

import optax_ext
from benchmarks.compiled import (
    bytes_moved_by_layer,
    early_step,
    kernels,
    parameters,
    peak_bytes,
    split_shardings,
    step_on_mesh,
    update_and_apply,
    update_in_cond,
    whole_step,
)
from benchmarks.machine import RESULTS, describe
from benchmarks.models import LAYOUTS_OF_7B, LLAMA_70B, LLAMAS, Model
from benchmarks.offloaded import fetches_in_loops, host_bytes, offloaded_init, offloaded_step
from benchmarks.optax_factories import clipped
from benchmarks.storage import FIVE_BYTES, THREE_BYTES

_ADAMW = functools.partial(optax_ext.adamw, 1e-3, **FIVE_BYTES)
_WINDOW = optax_ext.accumulate(_ADAMW(), 4, sum_dtype="bfloat16")
_STEP = functools.partial(whole_step, optax_ext.step)
CASES = {
    "Optax, float32": (
        functools.partial(whole_step, update_and_apply),
        optax.adamw(1e-3),
        "float32",
    ),
    "5 bytes, step": (_STEP, _ADAMW(), "bfloat16"),
    "5 bytes, value_and_step": (early_step, _ADAMW(), "bfloat16"),
    "the same, clipped in one pass": (
        early_step,
        optax_ext.clip_in_one_pass(_ADAMW(), 1.0),
        "bfloat16",
    ),
    "the same, clipped and guarded": (
        early_step,
        _ADAMW(clip_norm=1.0, skip_nonfinite=True),
        "bfloat16",
    ),
    "with a bfloat16 sum, step": (_STEP, _WINDOW, "bfloat16"),
    "with a bfloat16 sum, value_and_step": (early_step, _WINDOW, "bfloat16"),
}


def muon_for(model: Model, master_weights: str | None = "int8") -> optax.GradientTransformation:
    matrices = optax_ext.matrices_of(model.loss, parameters(model, "bfloat16", "h100"), model.batch)
    options = {"clip_norm": 1.0, "state_dtype": "int8", "master_weights": master_weights}
    return optax_ext.muon(1e-3, matrices=matrices, **options)


def measure() -> dict[str, Any]:
    results: dict[str, Any] = {size: {} for size in LLAMAS}
    for size, model in LLAMAS.items():
        layers = model.shapes["layers"]["up"][0]
        for case, (compile_step, tx, dtype) in CASES.items():
            compiled = compile_step(tx, model, dtype, "h100")
            results[size][case] = {
                "peak_gigabytes": round(peak_bytes(compiled) / 1e9, 1),
                "gigabytes_moved": round(bytes_moved_by_layer(compiled, layers) / 1e9),
            }
            print(size, case, results[size][case], flush=True)
    return results


def main() -> None:
    bind, model = functools.partial, LLAMAS["7B"]
    five, three = _ADAMW(clip_norm=1.0), optax_ext.adamw(1e-3, clip_norm=1.0, **THREE_BYTES)
    split, as_in_a_trainer = split_shardings(model, 8, AxisType.Auto), clipped(_ADAMW())
    on_mesh = bind(step_on_mesh, model=model, dtype="bfloat16", shardings=split)
    cases = {
        "7B, 3 bytes, value_and_step": bind(early_step, three, model, "bfloat16", "h100"),
        **{
            f"7B, {name}, value_and_step": bind(early_step, five, layout, "bfloat16", "h100")
            for name, layout in LAYOUTS_OF_7B.items()
        },
        "7B, Muon, value_and_step": bind(early_step, muon_for(model), model, "bfloat16", "h100"),
        "7B, Muon with no master, value_and_step": bind(
            early_step, muon_for(model, master_weights=None), model, "bfloat16", "h100"
        ),
        "7B, Muon, step": bind(_STEP, muon_for(model), model, "bfloat16", "h100"),
        "7B, Muon, state on the host, value_and_step": bind(
            offloaded_step, muon_for(model), model, early=True
        ),
        "7B, state on the host, value_and_step": bind(offloaded_step, five, model, early=True),
        "7B, state on the host, update": bind(offloaded_step, five, model, early=False),
        "70B, all on the host, value_and_step": bind(
            offloaded_step, five, LLAMA_70B, early=True, weights_on_host=True
        ),
        "70B, all on the host, init": bind(offloaded_init, five, LLAMA_70B),
        "7B on 8 devices, update": bind(on_mesh, update_and_apply, as_in_a_trainer),
        "7B on 8 devices, update in cond": bind(on_mesh, update_in_cond, as_in_a_trainer),
        "7B on 8 devices, with_shardings": bind(
            on_mesh, update_and_apply, optax_ext.with_shardings(as_in_a_trainer, split)
        ),
    }
    report: dict[str, Any] = {"machine": describe()}
    for name, build in cases.items():
        compiled = build()
        report[name] = {
            "peak_gigabytes": round(peak_bytes(compiled) / 1e9, 1),
            "host_gigabytes": round(host_bytes(compiled) / 1e9, 1),
            "kernels": len(kernels(compiled)),
            "fetches_in_loops": fetches_in_loops(compiled),
        }
        print(name, report[name], flush=True)
    (RESULTS / "large_models.json").write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
