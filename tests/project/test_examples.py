"""The examples and the manual's code run, and do what they say."""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import optax_ext
from optax_ext.check import __main__ as check
from optax_ext.check import _values
from pallas_kernels.backends import interface
from pallas_kernels.running import trust

ROOT = Path(__file__).parents[2]
CODE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    pytest.param(page, marks=[pytest.mark.every_version] * ("import torch" in page.read_text()))
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if CODE.search(page.read_text())
]


def run(*arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("command", "share", "shown"),
    [
        ("train_lm.py --steps 60", 2 / 3, "Trained on the [A-Z]PU kernel"),
        ("train_lm.py --steps 30 --optimizer muon", 2 / 3, "bfloat16.*kernel.*orthogonalises"),
        ("train_lm.py --steps 30 --optimizer lion", 0.8, "bfloat16.*kernel.*fused"),
        ("loss_scaling.py", 0.1, "skipped [1-9]"),
        ("sparse_embedding.py", 0.2, "rows were touched"),
        ("fsdp.py", 0.2, "@devices"),
    ],
)
def test_an_example_learns(command, share, shown):
    result = run(*f"examples/{command}".split())
    assert result.returncode == 0, result.stderr
    before, after = re.fullmatch(
        r"validation loss: (\S+) -> (\S+)", result.stdout.splitlines()[-1]
    ).groups()
    assert float(after) < share * float(before)
    assert re.search(shown, result.stdout)


def test_the_language_model_accumulates_logs_and_resumes(tmp_path):
    command = ["examples/train_lm.py", "--checkpoint", tmp_path / "run", "--steps"]
    first, second = (run(*command, steps, "--accumulate", "2").stdout for steps in ("4", "8"))
    assert re.search(r"step 4: loss [\d.]+, rate \d\S+, norm [\d.]+", first)
    assert "Resumed at step 4" in second
    assert f"validation loss: {first.split()[-1]} ->" in second
    assert "pass the same options" in run(*command, "9").stderr


def test_the_self_check_passes_here_and_fails_on_a_wrong_kernel(monkeypatch, capsys):
    assert "Runs this machine's kernel" in run("-m", "optax_ext.check", "--help").stdout
    monkeypatch.setattr(sys, "argv", ["check"])
    monkeypatch.setattr(_values, "SHAPES", _values.SHAPES[1:2])
    monkeypatch.setattr(check, "_large", functools.partial(_values.random, _values.SHAPES))
    assert check.main() == 0
    assert len(re.findall(r" \d+% +ok\n", capsys.readouterr().out)) == len(check.MODES)

    optax_ext.explain(optax_ext.adam(0.1), jax.numpy.ones(9))  # The kernel proves itself.
    kernel = interface.load(jax.default_backend())
    real = kernel.run
    monkeypatch.setattr(kernel, "run", lambda *args: [x | {"mu": -x["mu"]} for x in real(*args)])
    monkeypatch.setattr(check, "MODES", {"float32": check.MODES["float32"]})
    assert check.main() == 1
    assert "MISMATCH" in capsys.readouterr().out

    monkeypatch.setattr(trust, "_proved", set())
    monkeypatch.setattr(trust, "_failures", {})
    with pytest.warns(RuntimeWarning, match="failed its self-check"):
        assert check.main() == 1


def test_the_reference_is_current():
    assert run("docs/make_reference.py", "--check").returncode == 0, "Run make reference."


def test_the_language_model_refuses_a_text_that_is_too_short(tmp_path):
    (tmp_path / "short.txt").write_text("too short")
    result = run("examples/train_lm.py", "--text", tmp_path / "short.txt")
    assert result.returncode == 2
    assert "has 9 bytes" in result.stderr


@pytest.mark.parametrize("wrapper", ["fuse", "accumulate"])
def test_the_fine_tuning_recipes_run_under_each_wrapper(wrapper, monkeypatch):
    page = (ROOT / "docs/fine-tuning.md").read_text()
    code = "\n".join(CODE.findall(page.partition("## Freeze and unfreeze")[0]))
    if wrapper == "fuse":
        code, count = re.subn(
            r"(?m)^optimizer = .*", "optimizer = optax_ext.fuse(optax.adamw(0.02))", code
        )
        assert count == 1
    for name in ("adamw", "fuse") if wrapper == "accumulate" else ():
        factory = getattr(optax_ext, name)
        monkeypatch.setattr(
            optax_ext,
            name,
            lambda *args, f=factory, **kwargs: optax_ext.accumulate(f(*args, **kwargs), 2),
        )
    exec(code, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    code = "\n".join(CODE.findall(page.read_text()))
    if "import torch" in code:
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    exec(compile(code, str(page), "exec"), {})
