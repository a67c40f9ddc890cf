"""Names the hardware and software that a measurement was made on."""

import importlib.metadata
import os
import platform
import re
from pathlib import Path
from typing import Any

import jax

RESULTS = Path(__file__).parent / "results"
_RARE_PEERS = ("flashoptim", "bitsandbytes", "torchao")


def describe() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    installed = {d.name.lower(): d.version for d in importlib.metadata.distributions()}
    cpu = f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores"
    device = jax.devices()[0]
    return {
        "device": cpu if device.platform == "cpu" else device.device_kind,
        "host": cpu,
        "python": platform.python_version(),
        **{name: installed.get(name) for name in ("jax", "jaxlib", "optax", "flax", "torch")},
        **{name: installed[name] for name in _RARE_PEERS if name in installed},
    }
