"""The report as one page of HTML. Its chart is written out as SVG, so it needs no package."""

import html
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from benchmarks.report.timing import BASELINES
from benchmarks.report.whole_steps import BASELINE

SECTIONS = COPY, VALUES, SPEED, STEPS, SWEEP = "copy", "values", "speed", "whole steps", "sweep"

Report = dict[str, Any]

_STYLE = """
body { font: 15px sans-serif; max-width: 64em; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse }
td, th { padding: 0.2em 0.7em; border-bottom: 1px solid #ddd; text-align: left }
"""
_COLOURS = {
    "optax_ext": "#1f77b4",
    "torch": "#ff7f0e",
    "flashoptim": "#2ca02c",
    "bitsandbytes": "#9467bd",
    "torchao": "#8c564b",
}
_LABELS, _OPTAX, _BAR = 260, 260, 15
"""In pixels: the width of the labels, the length of Optax's time, and the height of a bar."""
_LONGEST = 2
"""A bar is cut off at this multiple of Optax's time."""


def copy_bandwidth(report: Report) -> int | None:
    return next((run["bytes_per_second"] for _, _, run in _runs(report[COPY])), None)


def _runs(cases: dict[str, Any]) -> Iterator[tuple[str, str, dict[str, Any]]]:
    for name, result in cases.items():
        for who, run in result.get("runs", {}).items():
            yield name, who, run


def _comparisons(report: Report) -> dict[str, Any]:
    return {k: x for case in report[VALUES].values() for k, x in case.get("modes", {}).items()}


def problems(report: Report) -> list[str]:
    """A sentence for each wrong result, and for each figure that is missing."""
    found = [
        f"MISMATCH: in {mode}, the kernel differs from XLA."
        for mode, comparison in _comparisons(report).items()
        if not comparison["agrees"]
    ]
    for section in SECTIONS:
        for name, result in report[section].items():
            found += [f"{section}: {name}: {result['error']}"] if "error" in result else []
            found += [f"{section}: {name}: {k}: {x}" for k, x in result.get("errors", {}).items()]
    return found


def _tag(name: str, text: object) -> str:
    return f"<{name}>{html.escape(str(text))}</{name}>"


def _figure(values: dict[str, Any], key: str, pattern: str = ".2f", unit: float = 1) -> str:
    return format(values[key] / unit, pattern) if key in values else ""


def _section(title: str, text: str, heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["<tr>" + "".join(_tag("td", cell) for cell in row) + "</tr>" for row in rows]
    head = "<tr>" + "".join(_tag("th", cell) for cell in heads) + "</tr>"
    parts = [_tag("h2", title), _tag("p", text), "<table>", head, *lines, "</table>"]
    return "\n".join(parts) if lines else ""


def _chart(report: Report) -> str:
    shapes, top, previous = [], 2 * _BAR, None
    for name, who, run in _runs(report[SPEED]):
        if who not in _COLOURS or "time_vs_optax" not in run:
            continue
        if name != previous:
            top += _BAR // 2
            shapes.append(f'<text x="0" y="{top + 11}">{html.escape(name)}</text>')
        length = round(_OPTAX * min(run["time_vs_optax"], _LONGEST))
        size = f'width="{length}" height="{_BAR - 2}"'
        shapes.append(f'<rect x="{_LABELS}" y="{top}" {size} fill="{_COLOURS[who]}"/>')
        is_fallback = who == "optax_ext" and run["backend"] == "xla"
        label = f"{run['time_vs_optax']:.2f} {who}{', on XLA' if is_fallback else ''}"
        shapes.append(f'<text x="{_LABELS + length + 4}" y="{top + 11}">{label}</text>')
        top, previous = top + _BAR, name
    if not shapes:
        return ""
    x, width = _LABELS + _OPTAX, _LABELS + _LONGEST * _OPTAX + 130
    return "\n".join(
        [
            _tag("h2", "A step's time over Optax's: less is faster"),
            f'<svg role="img" width="{width}" height="{top}" font-size="12">',
            f'<line x1="{x}" x2="{x}" y1="{_BAR + 4}" y2="{top}" stroke="#999"/>',
            f'<text x="{x}" y="{_BAR}" text-anchor="middle">Optax</text>',
            *shapes,
            "</svg>",
        ]
    )


def _values(report: Report) -> str:
    rows = (
        (
            mode,
            f"{x['difference']:.1e}",
            "yes" if x["agrees"] else "NO",
            "; ".join(x["left_to_xla"]),
        )
        for mode, x in _comparisons(report).items()
    )
    text = "The largest difference between the kernel's weights and XLA's, after three steps."
    return _section("Values", text, ("Mode", "Difference / rate", "Agrees", "Notes"), rows)


def _speed(report: Report) -> str:
    rows = (
        (
            name,
            who,
            run["backend"],
            _figure(run, "milliseconds", ".4g"),
            *(_figure(run, f"time_vs_{peer}") for peer in BASELINES),
            _figure(run, "share_of_copy_bandwidth", ".0%"),
        )
        for name, who, run in _runs(report[SPEED])
    )
    heads = (
        "Case",
        "Who",
        "Backend",
        "ms",
        "To Optax",
        "To PyTorch",
        "To ours",
        "Share of copy bandwidth",
    )
    text = (
        "Steps are donated, and the contenders take turns. The rule is AdamW unless it is named. "
        "Beside a master or a compact mode, Optax and PyTorch update float32 weights."
    )
    return _section("The optimizer alone", text, heads, rows)


def _whole_steps(report: Report) -> str:
    def row(name: str, step: dict[str, Any]) -> Sequence[str]:
        baseline = (
            report[STEPS].get(f"{name.partition(':')[0]}: {BASELINE}", {}).get("milliseconds")
        )
        return (
            name,
            step["backend"],
            _figure(step, "real_peak_bytes", unit=1e9) if step["fits"] else "does not fit",
            _figure(step, "compiled_peak_bytes", unit=1e9),
            _figure(step, "host_bytes", unit=1e9),
            _figure(step, "milliseconds", ".1f"),
            _figure(step, "milliseconds", unit=baseline) if baseline else "",
            ", ".join(map(str, step.get("first_losses", ()))),
        )

    rows = (row(name, step) for name, step in report[STEPS].items() if "error" not in step)
    heads = (
        "Step",
        "Backend",
        "Real peak, GB",
        "Compiled peak",
        "On the host",
        "ms",
        "To Optax",
        "First losses",
    )
    text = (
        "A Llama-shaped model, with AdamW in 5 bytes unless it is Optax's. Each step has a process "
        "of its own. On CPU, the real peak is that whole process's, with Python and the compiler."
    )
    return _section("Whole training steps", text, heads, rows)


def _sweep(report: Report) -> str:
    rows = (
        (
            name,
            "the defaults" if who == "optax_ext" else who,
            run["backend"],
            _figure(run, "milliseconds", ".4g"),
            _figure(run, "time_vs_optax_ext"),
            _figure(run, "peak_bytes", unit=1e9),
        )
        for name, who, run in _runs(report[SWEEP])
    )
    heads = ("Case", "Config", "Backend", "ms", "To the defaults", "Compiled peak, GB")
    text = "Each row changes one size in pallas_kernels/backends/gpu/config.py."
    return _section("The sizes of the GPU kernels", text, heads, rows)


def render(report: Report) -> str:
    machine, bandwidth = report["machine"], copy_bandwidth(report)
    title = f"optax-ext on {machine['device']}"
    parts = [
        '<!doctype html><meta charset="utf-8">',
        _tag("title", title),
        f"<style>{_STYLE}</style>",
        _tag("h1", title),
        _tag("p", "; ".join(f"{name}: {x or 'not installed'}" for name, x in machine.items())),
        _tag("p", f"Rewriting memory in place moves {bandwidth / 1e9:.1f} GB/s.")
        if bandwidth
        else "",
        _section("Problems", "These are wrong or missing.", (), ([x] for x in problems(report))),
        *(part(report) for part in (_chart, _values, _speed, _whole_steps, _sweep)),
    ]
    return "\n".join(filter(None, parts)) + "\n"
