"""The examples and the manual's code run, and do what they say."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CODE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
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


def test_the_language_model_refuses_a_text_that_is_too_short(tmp_path):
    (tmp_path / "short.txt").write_text("too short")
    result = run("examples/train_lm.py", "--text", tmp_path / "short.txt")
    assert result.returncode == 2
    assert "has 9 bytes" in result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    code = "\n".join(CODE.findall(page.read_text()))
    if "import torch" in code:
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    exec(compile(code, str(page), "exec"), {})
