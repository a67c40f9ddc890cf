"""The fine-tuning example, on a tiny model that is built here."""

import json
import re
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.helpers import assert_close, assert_identical

safetensors = pytest.importorskip("safetensors.numpy")
pytest.importorskip("tokenizers")
sys.path.append(str(Path(__file__).parents[1] / "examples"))
import finetune  # noqa: E402
import pretrained  # noqa: E402

WORDS = ["?", "red", "green", "blue", "one", "two", "three"]
CONFIG = {
    "model_type": "llama",
    "vocab_size": 64,
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "torch_dtype": "float32",
}
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "Whitespace"},
    "model": {"type": "WordLevel", "unk_token": "?", "vocab": {x: i for i, x in enumerate(WORDS)}},
}


def read(folder):
    model = pretrained.read_model(folder, length=16, compute_dtype="float32")
    return model, pretrained.read_weights(folder, model)


@pytest.fixture
def folder(tmp_path):
    source, model = tmp_path / "source", tmp_path / "model"
    source.mkdir()
    (source / "config.json").write_text(json.dumps(CONFIG))
    (source / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    rng = np.random.default_rng(0)
    weights = jax.tree.map_with_path(
        lambda path, shape: rng.normal("norm" in str(path), 0.1, shape),
        pretrained.read_model(source, length=16, compute_dtype="float32").shapes,
        is_leaf=lambda x: isinstance(x, tuple),
    )
    pretrained.export(source, model, weights)
    paragraphs = (" ".join(WORDS[1:] * 3).split()[: rng.integers(2, 18)] for _ in range(80))
    (tmp_path / "text.txt").write_text("\n\n".join(map(" ".join, paragraphs)))
    return model


@pytest.fixture
def run(folder, monkeypatch, capsys):
    def run(*options):
        common = (
            f"--model {folder} --text {folder.parent}/text.txt --length 16 --steps 8 --rate 0.01"
        )
        monkeypatch.setattr(sys, "argv", ["finetune", *common.split(), *map(str, options)])
        finetune.main()
        return capsys.readouterr().out

    return run


def losses(output):
    return [float(x) for x in re.search(r"held-out loss: (\S+) -> (\S+)", output).groups()]


def test_it_learns_resumes_bit_for_bit_and_exports_what_it_trained(run, folder, tmp_path):
    output = run("--export", tmp_path / "whole")
    before, after = losses(output)
    assert after < before / 2
    assert re.search(r"(?s)updates 9 leaves early.*peak memory: \d", output)
    checkpoint = "--checkpoint", tmp_path / "run.safetensors"
    run(*checkpoint, "--stop-at", 3)
    assert "Resumed at step 3" in run(*checkpoint, "--export", tmp_path / "resumed")
    assert_identical(read(tmp_path / "resumed")[1], read(tmp_path / "whole")[1])
    model, weights = read(tmp_path / "whole")
    assert model.loss(weights, np.array([[1, 2, 3, 4, 5, 6, -1]])) < before / 2
    with pytest.raises(SystemExit, match="made with --storage 5-bytes, not master"):
        run(*checkpoint, "--storage", "master")


@pytest.mark.parametrize("optimizer", ["lion", "muon"])
def test_the_other_optimizers_learn_too(optimizer, run):
    before, after = losses(run("--optimizer", optimizer, "--accumulate", 1, "--ordinary"))
    assert after < 0.8 * before


def test_in_float32_it_follows_plain_optax(run):
    ours = run("--storage", "float32", "--layer-decay", 0.5, "--clip-norm", 1)
    theirs = run("--optimizer", "optax-adamw", "--layer-decay", 0.5, "--clip-norm", 1)
    assert_close(losses(ours), losses(theirs), rtol=1e-3)


def test_the_forward_pass_is_that_of_transformers(folder):
    expected = np.array([0.8597751, -0.5761012, -0.6304561, -0.7105774])  # From transformers 5.27.
    model, weights = read(folder)
    assert_close(model.logits(weights, np.array([[1, 2, 3, 4, 5]]))[0, -1, :4], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "its model_type is 'gpt2'"),
        ({"attention_bias": True}, "its attention_bias is True"),
        ({"rope_scaling": {"type": "yarn"}}, "its rope_type is 'yarn'"),
        ({"num_hidden_layers": 3}, "its weights lack model.layers.2"),
        ({"intermediate_size": 8}, r"gate_proj.weight has shape \(96, 64\), but its config says"),
    ],
)
def test_a_model_that_it_cannot_read_is_refused_with_the_cause(change, message, run, folder):
    (folder / "config.json").write_text(json.dumps(CONFIG | change))
    with pytest.raises(SystemExit, match=message):
        run()


def test_a_missing_file_and_a_short_text_are_refused(run, folder):
    with pytest.raises(SystemExit, match="The text fills"):
        run("--batch", 99)
    (folder / "model.safetensors").unlink()
    with pytest.raises(SystemExit, match=r"it has no model\*.safetensors"):
        run()
