"""Times a donated step against Optax and PyTorch, interleaved, on whatever device is present.

Run it from the repository's root: python -m benchmarks.speed
"""

import argparse
import gc
import importlib.util
import json
import math
import os
import re
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import optax_ext
from benchmarks.cases import AGAIN, all_cases
from benchmarks.contenders import JaxContender, interleave, torch_is_usable
from benchmarks.machine import RESULTS, describe

ROUNDS = 11
ACCELERATOR_MINUTES = 6.5


def copy_bandwidth() -> float:
    """Bytes read and written each second when 1 GiB is rewritten in place."""
    copy = JaxContender(lambda _: (), lambda _, state, x: (-x, state), jnp.ones((2**14, 2**14)), ())
    return copy.least_traffic / float(np.median(interleave({"copy": copy}, ROUNDS)["copy"]))


def measure(contenders: dict[str, Any], bandwidth: float) -> dict[str, Any]:
    times = interleave(contenders, ROUNDS)
    seconds = {k: (x + times.get(k + AGAIN, x)) / 2 for k, x in times.items() if AGAIN not in k}
    return {
        who: {
            "milliseconds": round(1e3 * float(np.median(own)), 4),
            **{
                f"time_vs_{peer}": round(float(np.median(own / seconds[peer])), 4)
                for peer in ("optax", "torch", "optax_ext")
                if peer in seconds and (peer, who) != ("optax_ext",) * 2
            },
            "share_of_copy_bandwidth": round(
                contenders[who].least_traffic / float(np.median(own)) / bandwidth, 3
            ),
            **contenders[who].facts,
        }
        for who, own in seconds.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", default="", metavar="REGEX", help="run the cases whose names match"
    )
    parser.add_argument(
        "--minutes",
        type=float,
        help=f"start no case later (on an accelerator: {ACCELERATOR_MINUTES})",
    )
    parser.add_argument("--output", type=Path, help="default: benchmarks/results/<platform>.json")
    args = parser.parse_args()
    if args.only and not args.output:
        parser.error("--only needs --output, so that a part does not replace the full results")

    # PyTorch shares the GPU, and each case has to hand its memory back.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    platform = jax.default_backend()
    minutes = args.minutes or (math.inf if platform == "cpu" else ACCELERATOR_MINUTES)
    deadline, output = time.monotonic() + 60 * minutes, args.output or RESULTS / f"{platform}.json"
    bandwidth = copy_bandwidth()
    # The kernel's self-check runs once in a process, and belongs to no case's compile time.
    optax_ext.explain(optax_ext.adam(1e-3), jnp.ones((64, 64)))
    print(f"{describe()['device']}: copies at {bandwidth / 1e9:.1f} GB/s")
    if not torch_is_usable():
        print("PyTorch is missing or cannot use this device, so it is left out.")
    report: dict[str, Any] = {
        "machine": describe(),
        "copy_bytes_per_second": round(bandwidth),
        "cases": [],
        "out_of_time": [],
    }
    for name, build in all_cases():
        if not re.search(args.only, name):
            continue
        if time.monotonic() > deadline:
            report["out_of_time"].append(name)
            print(f"{name}: out of time")
        else:
            runs = measure(build(), bandwidth)
            report["cases"].append({"name": name, "runs": runs})
            times = (
                f"{who} {run['milliseconds']:.4g} ms ({run['time_vs_optax']:.2f})"
                for who, run in runs.items()
            )
            print(f"{name}: {', '.join(times)}", flush=True)
            gc.collect()
        output.write_text(json.dumps(report, indent=1) + "\n")

    if report["cases"] and importlib.util.find_spec("matplotlib"):
        from benchmarks import chart

        chart.draw(output)


if __name__ == "__main__":
    main()
