"""Times the CPU kernel beside that of another commit and PyTorch, and compares their results.

Run it from the repository's root: python -m benchmarks.against_commit COMMIT
"""

import argparse
import functools
import importlib
import io
import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

import optax_ext
from benchmarks import cpu_code, trees
from benchmarks.contenders import JaxContender, TorchContender, interleave, made_ready, types
from benchmarks.machine import RESULTS, describe
from benchmarks.report.optimizers import RATE, RULES
from benchmarks.storage import COMPACT, TORCH_STORAGE

ROUNDS = 21
MODES = {"float32": {}, "PyTorch's storage": TORCH_STORAGE, **COMPACT}
RENAMED = {"optax_ext": "other_ext", "pallas_kernels": "other_kernels"}


def import_commit(commit: str, folder: Path) -> Any:
    """That commit's `optax_ext`, under another name."""
    archive = subprocess.check_output(["git", "archive", commit, *RENAMED])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    for name, new_name in RENAMED.items():
        (folder / name).rename(folder / new_name)
        for path in folder.rglob("*.py"):
            path.write_text(path.read_text().replace(name, new_name))
    sys.path.insert(0, str(folder))
    return importlib.import_module(RENAMED["optax_ext"])


def keep_to_avx2() -> None:
    for package in ("pallas_kernels", RENAMED["pallas_kernels"]):
        folder = Path(importlib.import_module(package).__path__[0])
        (path,) = folder.glob("**/cpu/machine.py")  # Another commit may keep it elsewhere.
        parts = path.with_suffix("").relative_to(folder).parts
        machine = importlib.import_module(".".join([package, *parts]))
        machine.host = functools.partial(machine.Processor, *cpu_code.ZEN3)


def measure(other: Any, storage: dict[str, Any]) -> dict[str, Any]:
    dtype = "bfloat16" if storage else "float32"
    params = types(trees.GPT2, dtype)
    contenders: dict[str, Any] = {}
    for who, library in {"other": other, "this": optax_ext}.items():
        tx = library.adamw(RATE, **storage)
        contenders[who] = JaxContender(tx.init, functools.partial(library.step, tx), params, params)
    for contender in made_ready(contenders).values():
        contender.run(3)
    is_identical = all(map(np.array_equal, *(x.params for x in contenders.values())))
    if storage not in COMPACT.values():
        contenders |= made_ready({"torch": TorchContender(RULES["AdamW"].torch, params)})
    seconds = interleave(contenders, ROUNDS)
    own = seconds.pop("this")
    (signature,) = cpu_code.signatures(optax_ext.adamw(RATE, **storage), dtype)
    return {
        "milliseconds": round(1e3 * float(np.median(own)), 1),
        **{f"time_vs_{k}": round(float(np.median(own / x)), 2) for k, x in seconds.items()},
        "avx2_instructions": round(cpu_code.instructions_per_element(signature, cpu_code.ZEN3), 1),
        "same_weights": is_identical,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--avx2", action="store_true", help="generate no wider code than AVX2")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    report: dict[str, Any] = {"machine": describe(), "commit": args.commit}
    with tempfile.TemporaryDirectory() as folder:
        other = import_commit(args.commit, Path(folder))
        if args.avx2:
            keep_to_avx2()
        for mode, storage in MODES.items():
            report[mode] = measure(other, storage)
            print(mode, report[mode], flush=True)
    output = RESULTS / ("against_commit_avx2.json" if args.avx2 else "against_commit.json")
    output.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
