"""The peak memory of a whole step of a 7B and a 13B model, compiled for an H100 with no device."""

import functools
from typing import Any

import optax

import optax_ext
from benchmarks.compiled import (
    bytes_moved_by_layer,
    early_step,
    peak_bytes,
    update_and_apply,
    whole_step,
)
from benchmarks.models import LLAMAS
from benchmarks.storage import FIVE_BYTES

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
    "the same, clipped and guarded": (
        early_step,
        _ADAMW(clip_norm=1.0, skip_nonfinite=True),
        "bfloat16",
    ),
    "with a bfloat16 sum, step": (_STEP, _WINDOW, "bfloat16"),
    "with a bfloat16 sum, value_and_step": (early_step, _WINDOW, "bfloat16"),
}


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
