"""The benchmark's cases run and report. Nothing here depends on how long they take."""

import json
import sys
import types

import jax
import numpy as np
import pytest

from benchmarks import cases, every_optimizer, speed, trees
from tests.helpers import assert_close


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


@pytest.mark.parametrize(
    "build",
    [
        lambda: cases._without_dispatch([(3,)]),
        lambda: cases._same_storage([(3, 5)], "float32", "AdamW", every_route=True),
        lambda: cases._guarded([(3, 5)]),
    ],
    ids=["looped", "plain", "guarded"],
)
def test_the_contenders_of_a_case_take_the_same_steps(build):
    contenders = build()
    start = jax.device_get(contenders["optax"].params)
    for contender in contenders.values():
        contender.run(3)
    expected = contenders.pop("optax").params
    assert not np.allclose(expected[0], start[0], atol=1e-3)
    for contender in contenders.values():
        assert_close(contender.params, expected, atol=1e-5)


@pytest.mark.parametrize("name", ["lookahead", "dpsgd", "prodigy"])
def test_optimizers_with_unusual_arguments_are_measured_fused_and_plain(name, monkeypatch):
    monkeypatch.setattr(every_optimizer, "ROUNDS", 1)
    assert every_optimizer.measure(name, [(64, 64)])["peak_memory"] == pytest.approx(1, abs=0.01)


def test_a_ratio_is_the_contenders_time_over_its_peers(monkeypatch):
    seconds = dict(optax=np.array([2.0, 4.0]), optax_ext=np.array([1.0, 2.0]))
    monkeypatch.setattr(speed, "interleave", lambda *_: seconds)
    contender = types.SimpleNamespace(least_traffic=3, facts={})
    ours = speed.measure(dict.fromkeys(seconds, contender), bandwidth=4.0)["optax_ext"]
    assert ours == dict(milliseconds=1500, time_vs_optax=0.5, share_of_copy_bandwidth=0.5)
