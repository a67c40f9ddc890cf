"""Compiles steps for accelerators that are not there, with their real compilers.

Run it from the repository's root for launch counts and compile times: python -m benchmarks.offline
"""

import functools
import json
import math
import os
import re
import time
from pathlib import Path
from typing import Any

import jax
import optax
from jax.experimental import topologies

import optax_ext
from benchmarks import trees
from benchmarks.machine import RESULTS, describe

TPUS = ("v4:2x2x1", "v5e:2x2", "v5p:2x2x1", "v6e:2x2", "tpu7x:2x2x1")
GPUS = {"a100": 8, "h100": 9, "b200": 10}


@functools.cache
def devices(name: str, count: int = 1) -> list[Any]:
    """Devices of a chip in `TPUS` or `GPUS`. A GPU is an H100 with that compute capability."""
    if name == "cpu":
        return jax.devices("cpu")[:count]
    if name in GPUS:
        config = (Path(__file__).parent / "h100.txtpb").read_text()
        config = config.replace("capability { major: 9 }", f"capability {{ major: {GPUS[name]} }}")
        return topologies.get_topology_desc(
            name, "cuda", target_config=config, topology=f"1x1x{count}"
        ).devices
    return topologies.get_topology_desc(name, "tpu").devices[:count]


def abstract(shapes: trees.Shapes, dtype: str, device: str) -> list[jax.ShapeDtypeStruct]:
    sharding = jax.sharding.make_single_device_sharding(devices(device)[0])
    return [jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for shape in shapes]


def update_and_apply(tx: Any, grads: Any, state: Any, params: Any, **extra: Any) -> tuple[Any, Any]:
    updates, state = tx.update(grads, state, params, **extra)
    return optax.apply_updates(params, updates), state


def lower(step: Any, tx: Any, params: Any, grads: Any = None, *, donate: bool = True) -> Any:
    """Lowers a step, with the state split like the parameter of its rank, or not at all."""
    shardings = {x.ndim: x.sharding for x in jax.tree.leaves(params)}
    first = next(iter(shardings.values()))
    shardings[0] = first.update(spec=jax.P()) if hasattr(first, "spec") else first
    state = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=shardings[x.ndim]),
        jax.eval_shape(tx.init, params),
    )
    jitted = jax.jit(
        lambda params, state, grads: step(tx, grads, state, params),
        donate_argnums=(0, 1) if donate else (),
    )
    return jitted.lower(params, state, params if grads is None else grads)


def launches(compiled: Any) -> list[str]:
    """The lines of the program that each start a kernel or a copy."""
    lines = compiled.as_text().splitlines()
    # What lies inside a fusion or a reduction is part of its launch.
    inner = set(re.findall(r"(?:calls|to_apply)=%([\w.-]+)", "\n".join(lines)))
    found, name = [], None
    for line in lines:
        if header := re.match(r"(?:ENTRY )?%([\w.-]+) \(", line):
            name = header[1]
        elif name not in inner and re.search(r" (fusion|custom-call|copy)\(", line):
            found.append(line)
    return [line for line in found if "AllocateBuffer" not in line]


def temporary_bytes_per_parameter(compiled: Any, params: Any) -> float:
    size = sum(math.prod(x.sharding.shard_shape(x.shape)) for x in jax.tree.leaves(params))
    return compiled.memory_analysis().temp_size_in_bytes / size


def _measure(step: Any, tx: Any, params: Any, *, donate: bool) -> dict[str, float]:
    jax.clear_caches()
    start = time.perf_counter()
    compiled = lower(step, tx, params, donate=donate).compile()
    return {
        "seconds": round(time.perf_counter() - start, 1),
        "launches": len(launches(compiled)),
        "temporary_bytes_per_parameter": round(temporary_bytes_per_parameter(compiled, params), 3),
    }


def main() -> None:
    # These keep libtpu, should it be installed, from calling a cloud metadata server.
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE="v5litepod-4", TPU_WORKER_HOSTNAMES="localhost"
    )
    jax.config.update("jax_platforms", "cpu")
    plain = optax.adamw(1e-3), optax_ext.adamw(1e-3)
    guarded = (
        optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(1.0), plain[0]), 10),
        optax_ext.adamw(1e-3, clip_norm=1.0, skip_nonfinite=True),
    )
    cases = {
        "h100, GPT-2": (trees.GPT2, plain),
        "h100, GPT-2, not donated": (trees.GPT2, plain),
        "h100, GPT-2, clipped and guarded": (trees.GPT2, guarded),
    }
    for device in ("h100", "cpu"):
        cases |= {
            f"{device}, {n} leaves": (trees.SMALL_LEAVES[:n], plain) for n in (100, 300, 1000)
        }
    results = {}
    for name, (shapes, (theirs, ours)) in cases.items():
        params = abstract(shapes, "float32", name.split(",")[0])
        contenders = {"optax": (update_and_apply, theirs), "optax_ext": (optax_ext.step, ours)}
        donate = "not donated" not in name
        results[name] = {
            who: _measure(*how, params, donate=donate) for who, how in contenders.items()
        }
        print(name, results[name], flush=True)
    report = {"machine": describe(), "compiled": results}
    (RESULTS / "offline.json").write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
