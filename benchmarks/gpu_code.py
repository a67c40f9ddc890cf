"""Reads the machine code that the GPU kernel gets on an H100, with no device.

Run it from the repository's root, with the GPU compiler: python -m benchmarks.gpu_code
"""

import importlib.metadata
import json
import os
import re
import subprocess
import tempfile
import uuid
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax

import optax_ext
from benchmarks import trees
from benchmarks.compiled import abstract, lower
from benchmarks.machine import RESULTS, describe
from benchmarks.storage import COMPACT
from pallas_kernels.backends.gpu import config

LEAF = 8192, 4096
_ON_INTEGER_UNIT = re.compile(
    r"[PU]?LOP3|SHF|PRMT|LEA|F?SEL|[FI]SETP|VI\w+|IADD3|IABS|FMNMX|[IF]2FP|MOV|SGXT|P2R|R2P"
)
"""Integer, logic, compare, select, permute and packing instructions. IMAD counts as a float's."""
_CLOCKS_A_SECOND = 132 * 1.755e9  # Of all multiprocessors together.
_ISSUED_IN_A_CLOCK, _INTEGER_IN_A_CLOCK = 128, 64
_BYTES_A_SECOND = 3.0e12


class Kernel(NamedTuple):
    ptx: str
    instructions: list[str]
    """The name of each, in order."""
    registers: int
    spilled_bytes: int


def _run_tool(package: str, name: str, *arguments: Any) -> str:
    program = next(x.locate() for x in importlib.metadata.files(package) if x.name == name)
    return subprocess.check_output([program, *arguments], stderr=subprocess.STDOUT, text=True)


def _assembled(ptx: Path) -> Kernel:
    binary = ptx.with_suffix(".cubin")
    report = _run_tool("nvidia-cuda-nvcc", "ptxas", "-v", "-arch=sm_90a", ptx, "-o", binary)
    listing = _run_tool("nvidia-cuda-nvdisasm", "nvdisasm", "-c", binary)
    return Kernel(
        ptx=ptx.read_text(),
        instructions=re.findall(r"/\*[0-9a-f]{4,}\*/ +(?:@\S+ +)?(?!NOP)([A-Z0-9]+)", listing),
        registers=int(re.search(r"Used (\d+) registers", report)[1]),
        spilled_bytes=sum(map(int, re.findall(r"(\d+) bytes (?:spill|stack)", report))),
    )


def kernels(tx: Any, shapes: trees.Shapes, dtype: str) -> list[Kernel]:
    """Those of a donated step."""
    with tempfile.TemporaryDirectory() as folder:
        with mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder):
            jax.clear_caches()
            step = lower(optax_ext.step, tx, abstract(shapes, dtype, "h100"))
            # An option that differs each time keeps the compilation cache from answering.
            step.compile({"xla_gpu_memory_limit_slop_factor": 100 + uuid.uuid4().int % 2**20})
        return [_assembled(path) for path in sorted(Path(folder).glob("*.ptx"))]


def for_each_element(kernel: Kernel) -> dict[str, float]:
    """For a kernel that has only whole tiles."""
    share = config.current().elements_per_thread
    integer = list(filter(_ON_INTEGER_UNIT.fullmatch, kernel.instructions))
    return {"all": len(kernel.instructions) / share, "integer": len(integer) / share}


def on_paper(storage: dict[str, Any]) -> dict[str, Any]:
    """The counts, and the picoseconds for each element if one limit were the only one."""
    tx, weight = optax_ext.adamw(0.1, **storage), jax.ShapeDtypeStruct(LEAF, "bfloat16")
    (kernel,) = kernels(tx, [LEAF], "bfloat16")
    counts = for_each_element(kernel)
    state_bytes = optax_ext.explain(tx, weight).leaves[0].state_bytes / weight.size
    seconds = {
        "issue": counts["all"] / _ISSUED_IN_A_CLOCK / _CLOCKS_A_SECOND,
        "integer unit": counts["integer"] / _INTEGER_IN_A_CLOCK / _CLOCKS_A_SECOND,
        "memory": (3 * weight.dtype.itemsize + 2 * state_bytes) / _BYTES_A_SECOND,
    }
    return {
        "instructions": counts,
        "registers": kernel.registers,
        "spilled_bytes": kernel.spilled_bytes,
        "picoseconds": {limit: round(1e12 * x, 1) for limit, x in seconds.items()},
    }


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    report = {"machine": describe()} | {mode: on_paper(how) for mode, how in COMPACT.items()}
    text = json.dumps(report, indent=1)
    print(text)
    (RESULTS / "gpu_code.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
