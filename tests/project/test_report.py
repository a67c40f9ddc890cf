"""The report runs at small sizes, and keeps what it has. Nothing depends on a measured time."""

import functools
import json
import multiprocessing
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from benchmarks.contenders import made_ready
from benchmarks.models import LLAMA_1B, LLAMA_3B, LLAMAS
from benchmarks.report import catalogue, optimizers, page, processes, timing, whole_steps
from benchmarks.report.__main__ import exit_status, limits_for
from benchmarks.report.processes import OUT_OF_TIME, Limits
from benchmarks.torch_process import TorchOptimizer
from pallas_kernels.backends.gpu import config
from tests.helpers import HAS_GPU_KERNEL, assert_close
from tests.project import troubled_cases

SMALL = catalogue.Choice(is_small=True, has_extras=True)
EMPTY = {"machine": {"device": "a <chip>"}} | {section: {} for section in page.SECTIONS}


def measured(section, name):
    return catalogue.prepare(SMALL, section, name)()


def test_make_report_writes_one_json_file_and_one_page_with_a_chart(tmp_path):
    arguments = f"--small --only 'copy:|speed: tiny, 8' --output {tmp_path / 'out.json'}"
    command = ["make", "report", f"PYTHON={sys.executable}", f"ARGS={arguments}"]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.html", "out.json"]
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["machine"]["jax"] == jax.__version__
    runs = report["speed"]["tiny, 8 bytes"]["runs"]
    assert (runs["optax"]["backend"], runs["optax_ext"]["backend"]) == ("xla", "kernel")
    assert runs["optax"]["peak_bytes"] == pytest.approx(16 * 8195, rel=0.01)
    assert runs["optax_ext"]["peak_bytes"] == pytest.approx(10 * 8195, rel=0.01)
    share = runs["optax_ext"]["bytes_per_second"] / page.copy_bandwidth(report)
    assert runs["optax_ext"]["share_of_copy_bandwidth"] == round(share, 3)
    traffic = runs["optax_ext"]["bytes_per_second"] * runs["optax_ext"]["milliseconds"] / 1e3
    assert traffic == pytest.approx(18 * 8195, rel=0.01)
    ratio = runs["optax_ext"]["time_vs_optax"]
    assert re.search(
        f"<svg.*<rect.*>{ratio:.2f} optax_ext<", (tmp_path / "out.html").read_text(), re.S
    )


def test_cases_compile_side_by_side_and_then_each_runs_alone(tmp_path):
    log = tmp_path / "log"
    cases = {name: functools.partial(troubled_cases.logged, log, name, 2) for name in "abc"}
    results = dict(processes.run(cases, Limits(2, 600, 300, 300)))
    assert len({result["process"] for result in results.values()}) == 3
    events = log.read_text().splitlines()
    assert set(events[:4]) == {"compiles a", "compiles b", "compiled a", "compiled b"}
    alone = ["begins a", "ends a", "begins b", "ends b"]
    assert events[4:] == [*alone, "compiles c", "compiled c", "begins c", "ends c"]


def test_a_failure_or_a_crash_costs_only_its_own_case():
    cases = {name: getattr(troubled_cases, name) for name in ("raises", "crashes", "works")}
    assert dict(processes.run(cases, Limits(3, 600, 300, 300))) == {
        "raises": {"error": "MemoryError: too large"},
        "crashes": {"error": "its process ended with status 3"},
        "works": {"answer": 42},
    }


@pytest.mark.parametrize(
    ("case", "limits"),
    [
        (troubled_cases.hangs, Limits(1, 600, seconds_to_compile=0.2, seconds_to_measure=300)),
        (
            troubled_cases.hangs_later,
            Limits(1, 600, seconds_to_compile=300, seconds_to_measure=0.2),
        ),
        (troubled_cases.works, Limits(1, 0, seconds_to_compile=300, seconds_to_measure=300)),
    ],
)
def test_a_case_that_is_out_of_time_is_stopped(case, limits):
    assert list(processes.run({"case": case}, limits)) == [("case", {"error": OUT_OF_TIME})]
    assert not multiprocessing.active_children()


def test_a_gpu_gets_under_nine_minutes_and_a_tpu_one_process():
    assert 20 + limits_for("gpu", seconds=None, spent=20).seconds_in_all < 9 * 60
    assert limits_for("tpu", seconds=None, spent=0).side_by_side == 1


@pytest.mark.parametrize(
    ("gigabytes", "expected"),
    [(8, ("1B", "1B")), (24, ("1B", "3B")), (80, ("7B", "13B")), (140, ("13B", "13B"))],
)
def test_the_largest_model_follows_the_devices_memory(gigabytes, expected):
    models = {"1B": LLAMA_1B, "3B": LLAMA_3B, **LLAMAS}
    assert catalogue.largest_models(models, gigabytes * 1e9) == expected


def test_whole_steps_train_alike_and_give_both_peaks():
    names = "tiny: update", "tiny: value_and_step, state on the host"
    steps = {name: measured(page.STEPS, name) for name in names}
    ordinary, early = steps.values()
    assert ordinary["first_losses"][2] < ordinary["first_losses"][0]
    assert early["first_losses"] == pytest.approx(ordinary["first_losses"], abs=1e-3)
    assert ordinary["real_peak_bytes"] > ordinary["compiled_peak_bytes"] > 0
    assert page.render(EMPTY | {page.STEPS: steps}).count("<td>tiny: ") == 2


def test_a_step_that_cannot_fit_is_not_run(monkeypatch):
    monkeypatch.setattr(whole_steps, "device_bytes", lambda: 1000)
    steps = {"tiny: update": measured(page.STEPS, "tiny: update")}
    assert "does not fit" in page.render(EMPTY | {page.STEPS: steps})


@pytest.mark.skipif(not HAS_GPU_KERNEL, reason="this JAX has no GPU kernel")
def test_the_sweep_hands_each_config_to_the_gpu_backend(monkeypatch):
    seen, current = set(), config.current
    monkeypatch.setattr(config, "current", lambda: seen.add(current()) or current())
    result = measured(page.SWEEP, "8 bytes")
    assert {x.elements_per_thread for x in seen} == {4, 8, 16}
    assert list(result["runs"]) == ["optax_ext", "elements_per_thread=4", "elements_per_thread=16"]
    assert "the defaults" in page.render(EMPTY | {page.SWEEP: {"8 bytes": result}})


@pytest.mark.skipif(not HAS_GPU_KERNEL, reason="this JAX has no GPU kernel")
def test_the_sweep_tries_other_numbers_of_strips():
    result = measured(page.SWEEP, "Muon, wide")
    assert list(result["runs"]) == ["optax_ext", "strips=1", "strips=3", "strips=4"]


@pytest.mark.parametrize(
    ("path", "error"),
    [
        ("no_such_package:AdamW", "ModuleNotFoundError"),
        ("tests.project.broken_peer:AdamW", "its process ended with status 3"),
    ],
)
def test_a_peer_that_fails_or_crashes_costs_only_its_own_figure(path, error):
    broken = optimizers.TorchContender(TorchOptimizer(path, {}), [])
    result = timing.prepare(lambda: optimizers.copy([(8,)]) | {"peer": broken}, rounds=1)()
    assert list(result["runs"]) == ["copy"]
    (problem,) = page.problems(EMPTY | {page.SPEED: {"case": result}})
    assert problem.startswith(f"speed: case: peer: TorchError: {error}")


def test_a_contender_that_fails_midway_costs_only_its_own_figure():
    contenders = {name: optimizers.copy([(8,)])["copy"] for name in ("sound", "frail")}
    calls = []

    def run(steps):
        calls.append(steps)
        if len(calls) > 2:
            raise MemoryError

    contenders["frail"].run = run
    result = timing.prepare(lambda: contenders, rounds=1)()
    assert (list(result["runs"]), list(result["errors"])) == (["sound"], ["frail"])


IMPORTS = """
import sys, jax, benchmarks.report.__main__
jax.config.update("jax_num_cpu_devices", 3)  # JAX refuses this once a backend has started.
assert "torch" not in sys.modules
"""


def test_importing_the_report_starts_no_backend():
    subprocess.run([sys.executable, "-c", IMPORTS], cwd=Path(__file__).parents[2], check=True)


def test_a_gpu_takes_the_largest_steps_first_and_loops_within_each_program(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(whole_steps, "device_bytes", lambda: 80e9)
    cases = catalogue.cases(catalogue.Choice())
    first = [name for _, name in list(cases)[: 4 + len(whole_steps.WAYS)]]
    assert {"7B: update", "13B: value_and_step"} <= set(first)
    timed = [x for (section, _), x in cases.items() if section in (page.SPEED, page.SWEEP)]
    assert min(x.keywords["steps_in_a_call"] for x in timed) >= 10


def test_a_loop_within_the_program_takes_that_many_steps_and_gives_the_time_of_one(monkeypatch):
    contenders = optimizers.compact([(64, 64)], "5 bytes")
    chosen = {"optax_ext": contenders["optax_ext"]}
    monkeypatch.setattr(timing, "interleave", lambda *_: {"optax_ext": np.array([0.008])})
    run = timing.prepare(lambda: chosen, rounds=1, steps_in_a_call=4)()["runs"]["optax_ext"]
    assert (run["milliseconds"], run["backend"]) == (2, "kernel")
    assert chosen["optax_ext"]._carry[1].count == 4


def test_a_row_that_fell_back_to_xla_says_so(monkeypatch):
    monkeypatch.setenv("OPTAX_EXT_BACKEND", "xla")
    result = measured(page.SPEED, "tiny, fused lion")
    assert result["runs"]["optax_ext"]["backend"] == "xla"
    text = page.render(EMPTY | {page.SPEED: {"case": result}})
    assert "optax_ext, on XLA<" in text
    assert "<td>optax_ext</td><td>xla</td>" in text


def test_running_out_of_time_is_no_success():
    late = f"speed: case: {OUT_OF_TIME}"
    assert [exit_status(x) for x in ([], [late], [late, "MISMATCH"])] == [0, 2, 1]


def test_a_mismatch_heads_the_page(monkeypatch):
    mode = catalogue._values.MODES["float32"]._replace(allowed=-1)
    monkeypatch.setattr(catalogue._values, "MODES", {"float32": mode})
    monkeypatch.setattr(catalogue._values, "SHAPES", [(8, 8)])
    text = page.render(EMPTY | {page.VALUES: {"codes": measured(page.VALUES, "codes")}})
    assert text.index("MISMATCH: in float32") < text.index("<h2>Values")
    assert "a &lt;chip&gt;" in text


@pytest.mark.parametrize(
    "build",
    [
        lambda: optimizers.without_dispatch([(3,)]),
        lambda: optimizers.same_storage([(3, 5)], "float32", "AdamW", every_route=True),
        lambda: optimizers.guarded([(3, 5)]),
    ],
    ids=["looped", "plain", "guarded"],
)
def test_the_contenders_of_a_case_take_the_same_steps(build):
    contenders = made_ready(build())
    start = jax.device_get(contenders["optax"].params)
    for contender in contenders.values():
        contender.run(3)
    expected = contenders.pop("optax").params
    assert not np.allclose(expected[0], start[0], atol=1e-3)
    for contender in contenders.values():
        assert_close(contender.params, expected, atol=1e-5)


def test_a_ratio_is_the_contenders_time_over_its_peers():
    runs = timing.ratios(dict(optax=np.array([2.0, 4.0]), optax_ext=np.array([1.0, 2.0])))
    assert runs["optax_ext"] == dict(milliseconds=1500, time_vs_optax=0.5, time_vs_optax_ext=1)
