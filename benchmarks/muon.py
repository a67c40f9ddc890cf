"""Muon's accuracy, its operations, and what it exchanges on 8 H100s, beside Optax's Muon.

Run it from the repository's root, with the GPU compiler: python -m benchmarks.muon
"""

import functools
import json
import math
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType

import optax_ext
from benchmarks import trees
from benchmarks.compiled import kernels, split_shardings, split_types, update_and_apply
from benchmarks.machine import RESULTS, describe
from benchmarks.models import LLAMAS, Model
from pallas_kernels.running import primitive
from pallas_kernels.tracing.graph import Graph

SPECTRA = {
    "flat": lambda count: np.ones(count),
    "power law": lambda count: 1 / np.arange(1, count + 1),
    "steep": lambda count: np.logspace(0, -6, count),
}
_COLLECTIVE = r" = (.*?) (all-to-all|all-gather|all-reduce|collective-permute)(?:-start)?\("


def with_spectrum(shape: tuple[int, int], values: np.ndarray) -> jax.Array:
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=(side, len(values))))[0] for side in shape)
    return jnp.asarray((left * values[None]) @ right.T, "float32")


def direction(matrix: jax.Array, **options: Any) -> jax.Array:
    """The orthogonalised matrix, times Muon's gain."""
    tx = optax_ext.muon(1.0, matrices=True, backend="xla", **options)
    return -jax.jit(tx.update)(matrix, tx.init(matrix))[0]


def _usual_in_bfloat16(matrix: jax.Array) -> jax.Array:
    """Optax's iteration, with the products in PyTorch's dtype."""
    tx = optax.contrib.scale_by_muon(weight_dimension_numbers=optax.contrib.MuonDimensionNumbers())
    narrow = matrix.astype(jnp.bfloat16)
    return tx.update(narrow, tx.init(narrow))[0].astype(jnp.float32)


def errors(shape: tuple[int, int], spectrum: str) -> dict[str, float]:
    """Relative to the float32 iteration, for a matrix that has no more outputs than inputs."""
    matrix = with_spectrum(shape, SPECTRA[spectrum](min(shape)))
    exact = direction(matrix, compute_dtype="float32")
    results = {
        "the usual iteration in bfloat16": _usual_in_bfloat16(matrix),
        "float16, as on a GPU": direction(matrix, compute_dtype="float16").astype(jnp.bfloat16),
        "bfloat16, as on a TPU": direction(matrix, compute_dtype="bfloat16"),
        "the default here": direction(matrix),
    }
    gaps = {k: jnp.linalg.norm(x.astype(exact.dtype) - exact) for k, x in results.items()}
    return {name: round(float(gap / jnp.linalg.norm(exact)), 4) for name, gap in gaps.items()}


def operations(tx: optax.GradientTransformation, shapes: trees.Shapes) -> int:
    """Those of the matrix products in the trace of an update, with each round of a scan counted."""
    params = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    graph = Graph(tx.update, params, jax.eval_shape(tx.init, params), params, prunes=True)

    def count(equations: Any) -> int:
        total = 0
        for equation in equations:
            if equation.name == "dot_general":
                (summed, _), _ = equation.params["dimension_numbers"]
                inner = math.prod(equation.input_avals[0].shape[axis] for axis in summed)
                total += 2 * inner * equation.avals[0].size
            elif equation.name == "scan":
                _, *inside = equation.walk()
                total += (equation.params["length"] - 1) * count(inside)
            elif equation.name == primitive.NAME:
                operands = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in equation.input_avals]
                work = Graph(equation.params["form"].portable, *operands, prunes=True)
                total += count(work.equations())
        return total

    return count(graph.equations())


def exchanged_bytes(compiled: Any) -> dict[str, int]:
    """For each kind of collective, the bytes of its results on one device. Loops count once."""
    totals: dict[str, int] = {}
    for types, kind in re.findall(_COLLECTIVE, compiled.as_text()):
        arrays = re.findall(r"[a-z]+(\d+)\[([\d,]*)\]", types)
        sizes = [
            int(bits) // 8 * math.prod(map(int, filter(None, sides.split(","))))
            for bits, sides in arrays
        ]
        # An asynchronous one lists its operands before its results.
        is_pair = types.startswith("((") or (kind != "all-reduce" and len(sizes) == 2)
        totals[kind] = totals.get(kind, 0) + sum(sizes[len(sizes) // 2 if is_pair else 0 :])
    return totals


def on_eight(make: Any, model: Model, axis_type: AxisType, dtype: str = "float32") -> Any:
    """The compiled update of the model's matrices. `make` gets their shardings."""
    shardings = split_shardings(model, 8, axis_type)
    tx = make(shardings)
    params, state = split_types(tx, model, dtype, shardings)
    homes = jax.tree.map(lambda x: x.sharding, (params, state))

    def step(params: Any, state: Any, grads: Any) -> Any:
        return update_and_apply(tx, grads, state, params)

    donated = jax.jit(step, donate_argnums=(0, 1), out_shardings=homes)
    return donated.lower(params, state, params).compile()


def _mesh_figures() -> dict[str, Any]:
    layers = LLAMAS["7B"].shapes["layers"]
    model = LLAMAS["7B"]._replace(shapes={k: x for k, x in layers.items() if len(x) == 3})
    ours = functools.partial(optax_ext.muon, 0.02, matrices=True)
    stacked = optax.contrib.MuonDimensionNumbers(1, 2)
    numbers = functools.partial(jax.tree.map, lambda _: stacked)
    theirs = optax.contrib.muon(0.02, muon_weight_dimension_numbers=numbers)
    narrow = ours(master_weights="int8", state_dtype="int8", clip_norm=1.0)
    cases = {
        "Optax": (lambda _: theirs, AxisType.Auto, "float32"),
        "explicit mesh": (lambda _: ours(), AxisType.Explicit, "float32"),
        "with_shardings": (lambda x: optax_ext.with_shardings(ours(), x), AxisType.Auto, "float32"),
        "with_shardings, 8 bits, clipped": (
            lambda x: optax_ext.with_shardings(narrow, x),
            AxisType.Auto,
            "bfloat16",
        ),
    }
    figures = {}
    for name, (make, axis_type, dtype) in cases.items():
        compiled = on_eight(make, model, axis_type, dtype)
        exchanged = exchanged_bytes(compiled)
        figures[name] = {
            "gigabytes_exchanged": {kind: round(x / 1e9, 2) for kind, x in exchanged.items()},
            "temporary_gigabytes": round(compiled.memory_analysis().temp_size_in_bytes / 1e9, 2),
            "kernels": len(kernels(compiled)),
        }
        print(name, figures[name], flush=True)
    return figures


def main() -> None:
    shapes = trees.GPT2_LAYER_MATRICES
    ours = optax_ext.muon(0.02, matrices=True, compute_dtype="float16")
    report = {
        "machine": describe(),
        "operations_vs_optax": round(
            operations(ours, shapes) / operations(optax.contrib.muon(0.02), shapes), 3
        ),
        "errors": {
            f"{shape}, {spectrum}": errors(shape, spectrum)
            for shape in ((1024, 256), (256, 256))
            for spectrum in SPECTRA
        },
    }
    print(json.dumps(report, indent=1), flush=True)
    report["7B on 8 H100s, compiled"] = _mesh_figures()
    (RESULTS / "muon.json").write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
