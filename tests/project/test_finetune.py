"""The fine-tuning example, on a tiny model that is built here."""

import json
import re
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.helpers import assert_close, assert_identical
from tests.project.tiny_model import CONFIG, TOKENIZER, write_model

safetensors = pytest.importorskip("safetensors.numpy")
pytest.importorskip("tokenizers")
sys.path.append(str(Path(__file__).parents[2] / "examples"))
import finetune  # noqa: E402
import pretrained  # noqa: E402


def read(folder):
    model = pretrained.read_model(folder, length=16, compute_dtype="float32")
    return model, pretrained.read_weights(folder, model)


@pytest.fixture
def folder(tmp_path):
    return write_model(tmp_path)[0]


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


def test_as_a_loop_it_trains_and_exports_the_same_model(run, tmp_path):
    options = "--optimizer", "muon", "--storage", "float32", "--accumulate", 1, "--clip-norm", 1
    scanned = run(*options, "--export", tmp_path / "scanned")
    looped = run(*options, "--loop", "--export", tmp_path / "looped")
    assert re.search(r"updates \d\d leaves early.*with two backward passes", looped)
    assert_close(losses(looped), losses(scanned), rtol=1e-3)
    assert_close(read(tmp_path / "looped")[1], read(tmp_path / "scanned")[1], atol=2e-3)


def test_it_clips_in_one_pass(run):
    options = "--accumulate", 1, "--clip-norm", 1
    output = run(*options, "--one-pass")
    assert re.search(r"updates 9 leaves early.*with one backward pass", output)
    before, after = losses(output)
    assert after < before / 2


def test_3_bytes_learn_and_a_run_resumes_with_more_in_host_memory(run, tmp_path):
    options = "--storage", "3-bytes", "--accumulate", 1, "--checkpoint", tmp_path / "run"
    before, _ = losses(run(*options, "--offload", "state", "--stop-at", 3))
    output = run(*options, "--offload", "all")
    assert re.search(r"(?s)Resumed at step 3.*on the host.*a layer at a time", output)
    assert losses(output)[1] < before / 2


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


def test_arrays_that_are_not_stored_row_by_row_are_saved_right(tmp_path):
    arrays = {"w": np.asfortranarray(np.arange(6.0).reshape(2, 3)), "count": np.int32(3)}
    pretrained.save_arrays(arrays, tmp_path / "file", {})
    assert_identical(safetensors.load_file(tmp_path / "file"), arrays)


@pytest.mark.parametrize(
    "setting",
    [
        {"truncation": dict(direction="Right", max_length=3, strategy="LongestFirst", stride=0)},
        {
            "padding": dict(
                strategy={"Fixed": 64}, direction="Right", pad_id=0, pad_type_id=0, pad_token="?"
            )
        },
    ],
    ids=lambda setting: min(setting),
)
def test_a_tokenizers_own_padding_and_truncation_are_ignored(setting, folder):
    text = (folder.parent / "text.txt").read_text()
    plain, other = (
        finetune.token_rows(text, finetune.Tokenizer.from_str(json.dumps(x)), 16)
        for x in (TOKENIZER, TOKENIZER | setting)
    )
    assert_identical(other, plain)
    assert np.sum(plain >= 0) == len(text.split())


def test_an_export_replaces_older_shards_and_keeps_the_tokenizers_files(folder, tmp_path):
    _, weights = read(folder)
    target = tmp_path / "target"
    target.mkdir()
    (folder / "model.safetensors").rename(target / "model-00001-of-00002.safetensors")
    (target / "model.safetensors.index.json").write_text("{}")
    kept = {"chat_template.jinja", "tokenizer.model"}
    for name in kept:
        (folder / name).write_text(name)
    new = jax.tree.map(lambda x: x + 1, weights)
    pretrained.export(folder, target, new)
    assert_identical(read(target)[1], new)
    files = {"config.json", "tokenizer.json", "model.safetensors"}
    assert {path.name for path in target.iterdir()} == kept | files
