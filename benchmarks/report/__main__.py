"""Measures whatever device is present, and writes one JSON file and one page.

Run it from the repository's root. It needs only JAX and Optax: python -m benchmarks.report
The exit status is 1 if a kernel differs from XLA, or a case fails. If all that is missing is
missing for lack of time, it is 2.
"""

import argparse
import functools
import json
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.machine import RESULTS
from benchmarks.report import catalogue, page, processes
from benchmarks.report.processes import OUT_OF_TIME, Limits, Result

ACCELERATOR_MINUTES = 8.5
_A_DAY = 24 * 3600.0
_MOST_SIDE_BY_SIDE = 16


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument(
        "--only",
        default="",
        metavar="REGEX",
        help='the cases to run, as in "speed: GPT-2, 5 bytes"',
    )
    parser.add_argument(
        "--extras", action="store_true", help="add other rules, fuse, accumulate and more"
    )
    parser.add_argument("--small", action="store_true", help="tiny sizes, to see that it works")
    parser.add_argument(
        "--minutes",
        type=float,
        help=f"the time limit; on an accelerator, {ACCELERATOR_MINUTES} by default",
    )
    parser.add_argument("--output", type=Path, help="default: benchmarks/results/<platform>.json")
    args = parser.parse_args()
    if (args.only or args.small) and not args.output:
        parser.error("--only and --small need --output, so that they do not replace full results")
    return args


def limits_for(platform: str, *, seconds: float | None, spent: float) -> Limits:
    # A TPU serves one process at a time.
    side_by_side = 1 if platform == "tpu" else min(os.cpu_count() or 1, _MOST_SIDE_BY_SIDE)
    if platform == "cpu":
        return Limits(
            side_by_side,
            (seconds or _A_DAY) - spent,
            seconds_to_compile=_A_DAY,
            seconds_to_measure=_A_DAY,
        )
    # With more time than usual, a case may take longer before it is taken to hang.
    seconds = seconds or 60 * ACCELERATOR_MINUTES
    return Limits(
        side_by_side,
        seconds - spent,
        seconds_to_compile=seconds / 3,
        seconds_to_measure=seconds / 6,
    )


def _add_shares_of_bandwidth(result: Result, report: dict[str, Any]) -> None:
    if bandwidth := page.copy_bandwidth(report):
        for run in result.get("runs", {}).values():
            if "bytes_per_second" in run:
                run["share_of_copy_bandwidth"] = round(run["bytes_per_second"] / bandwidth, 3)


def _write(report: dict[str, Any], output: Path) -> None:
    output.parent.mkdir(parents=True, exist_ok=True)
    output.with_suffix(".json").write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
    output.with_suffix(".html").write_text(page.render(report), encoding="utf-8")


def _share_memory() -> None:
    """Several processes use the GPU, PyTorch's among them. The largest step needs it all."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses to have both.
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.95")
    on_host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    os.environ.setdefault("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", str(on_host * 3 // 4 >> 30))


def exit_status(problems: list[str]) -> int:
    if not problems:
        return 0
    return 2 if all(problem.endswith(OUT_OF_TIME) for problem in problems) else 1


def main() -> int:
    start, args = time.monotonic(), _arguments()
    _share_memory()
    choice = catalogue.Choice(is_small=args.small, has_extras=args.extras)
    ask = {"survey": functools.partial(catalogue.survey, choice)}
    ((_, survey),) = processes.run(
        ask, Limits(1, 300, seconds_to_compile=300, seconds_to_measure=60)
    )
    if "error" in survey:
        sys.exit(f"JAX could not start: {survey['error']}")
    keys = {": ".join(key): key for key in survey["cases"]}
    chosen = {label: key for label, key in keys.items() if re.search(args.only, label)}
    if not chosen:
        sys.exit("--only matches none of these:\n" + "\n".join(keys))
    print(f"{len(chosen)} cases on {survey['machine']['device']}", flush=True)

    report: dict[str, Any] = {"machine": survey["machine"]} | {x: {} for x in page.SECTIONS}
    for section, name in chosen.values():
        report[section][name] = {"error": OUT_OF_TIME}  # This stands if the run is cut off.
    output = args.output or RESULTS / f"{survey['platform']}.json"
    seconds = args.minutes and 60 * args.minutes
    limits = limits_for(survey["platform"], seconds=seconds, spent=time.monotonic() - start)
    cases = {label: functools.partial(catalogue.prepare, choice, *x) for label, x in chosen.items()}
    for label, result in processes.run(cases, limits):
        section, name = chosen[label]
        _add_shares_of_bandwidth(result, report)
        report[section][name] = result
        report["minutes"] = round((time.monotonic() - start) / 60, 1)
        _write(report, output)
        print(f"{report['minutes']:4.1f} min  {label}: {result.get('error', 'done')}", flush=True)

    problems = page.problems(report)
    print(*problems, f"The report is in {output.with_suffix('.html')}", sep="\n")
    return exit_status(problems)


if __name__ == "__main__":
    sys.exit(main())
