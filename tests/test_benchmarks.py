"""The benchmark's cases run and report. Nothing here depends on how long they take."""

import json
import sys

import jax
import pytest

from benchmarks import cases, speed, trees


def test_writes_a_report_that_names_the_machine(tmp_path, monkeypatch):
    for name in ("GPT2", "LARGE_LEAF", "LLAMA_1B", "SMALL_LEAVES"):
        monkeypatch.setattr(trees, name, [(64, 64), (3,)])
    monkeypatch.setattr(speed, "ROUNDS", 1)
    monkeypatch.setattr(speed, "copy_bandwidth", lambda: 1e9)
    output = tmp_path / "report.json"
    monkeypatch.setattr(
        sys, "argv", ["speed", "--only", "GPT-2, (fl.*W|5)", "--output", str(output)]
    )
    speed.main()
    report = json.loads(output.read_text())
    assert report["machine"]["jax"] == jax.__version__
    assert [case["name"] for case in report["cases"]] == ["GPT-2, float32, AdamW", "GPT-2, 5 bytes"]
    plain, compact = (case["runs"]["optax_ext"]["peak_bytes"] for case in report["cases"])
    assert plain == pytest.approx(16 * 4099, rel=0.01)
    assert compact > 0


def test_the_looped_case_runs():
    runs = speed.measure(cases._without_dispatch([(3,)]), bandwidth=1.0)
    assert runs["optax"]["time_vs_optax"] == 1
    assert runs.keys() == {"optax", "optax_ext"}
