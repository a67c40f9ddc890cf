"""Tunix's unpatched `PeftTrainer`, with its trackers off."""

import functools
import re
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import optax_ext
from tests.helpers import assert_identical
from tests.optimizers.marks import assert_same_muon_step, by_name
from tests.project.tiny_model import write_model
from tests.trainers.modes import BASELINE, MODES, OTHERS

peft_trainer = pytest.importorskip("tunix.sft.peft_trainer")
sys.path.append(str(Path(__file__).parents[2] / "examples"))
import finetune_with_tunix as example  # noqa: E402
import qwix  # noqa: E402
from tunix.models.qwen3 import model as qwen3  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
STEPS = 8
BATCHES = (np.random.default_rng(0).integers(96, size=(2 * STEPS, 4, 1)) + np.arange(16)) % 96


def mesh_of(devices):
    return jax.sharding.Mesh(
        np.reshape(jax.devices()[:devices], (-1, min(devices, 2))), ("fsdp", "tp")
    )


def build(dtype, mesh, *, lora):
    sizes = dict(num_layers=1, vocab_size=96, embed_dim=64, hidden_dim=96, num_heads=2, head_dim=32)
    config = qwen3.ModelConfig(**sizes, num_kv_heads=2, rope_theta=10000, norm_eps=1e-6)
    model = qwen3.Qwen3(config, rngs=nnx.Rngs(0))
    if lora:
        provider = qwix.LoraProvider(module_path=".*_proj", rank=64, alpha=64)
        model = qwix.apply_lora_to_model(
            model, provider, **model.get_model_input(), rngs=nnx.Rngs(1)
        )
    params = nnx.state(model, nnx.Param)
    rounded = jax.tree.map(lambda x: np.asarray(x).astype("bfloat16").astype(dtype), params)
    nnx.update(model, jax.device_put(rounded, nnx.get_named_sharding(params, mesh)))
    return model


def trainer_of(dtype, tx, mesh, *, steps=STEPS, lora=False, told=False, **options):
    model = build(dtype, mesh, lora=lora)
    if told:
        trained = nnx.state(model, nnx.LoRAParam if lora else nnx.Param)
        tx = optax_ext.with_shardings(tx, nnx.get_named_sharding(trained, mesh))
    config = peft_trainer.TrainingConfig(eval_every_n_steps=99, max_steps=steps, **options)
    trainer = peft_trainer.PeftTrainer(model, optax.chain(optax.clip_by_global_norm(1), tx), config)
    return trainer.with_gen_model_input_fn(example.model_inputs)


def train(dtype, tx, *, devices=4, **options):
    """The losses, and the arrays of the model and the optimizer."""
    with mesh_of(devices) as mesh:
        trainer = trainer_of(dtype, tx, mesh, **options)
        trainer.train(list(BATCHES.astype("int32")))
    losses = trainer.metrics_logger.get_metric_history("", "loss", "train")
    return losses, jax.tree.leaves((nnx.state(trainer.model), nnx.state(trainer.optimizer)))


@functools.cache
def baseline(**options):
    return train("float32", BASELINE, **options)[0]


@pytest.mark.parametrize("mode", MODES)
def test_the_loss_is_optaxs_and_a_resumed_run_is_the_same(mode, tmp_path):
    dtype, tx, tolerance = MODES[mode]
    run = functools.partial(train, dtype, tx, told=True)
    losses, arrays = run()
    np.testing.assert_allclose(losses, baseline(), rtol=tolerance)
    assert losses[-1] < 0.9 * losses[0]
    run(steps=STEPS // 2, checkpoint_root_directory=str(tmp_path))
    later, resumed = run(checkpoint_root_directory=str(tmp_path))
    assert len(later) == STEPS // 2
    assert_identical(resumed, arrays)


def test_lora_with_the_trainers_accumulation_on_a_mesh_that_is_not_told(tmp_path):
    dtype, tx, tolerance = MODES["5 bytes"]
    options = dict(lora=True, gradient_accumulation_steps=2)
    losses, arrays = train(dtype, tx, **options)
    np.testing.assert_allclose(losses, baseline(**options), rtol=tolerance)
    options["checkpoint_root_directory"] = str(tmp_path)
    train(dtype, tx, steps=STEPS // 2, **options)
    assert_identical(train(dtype, tx, **options)[1], arrays)


@pytest.mark.parametrize("name", OTHERS)
def test_the_other_optimizers_learn(name):
    losses, _ = train(*OTHERS[name], devices=1)
    assert losses[-1] < 0.95 * losses[0]


@pytest.mark.parametrize(
    ("devices", "told", "accumulation", "expected"),
    [(1, False, 1, True), (4, True, 2, True), (4, False, 1, False)],
)
def test_the_trainers_own_step_holds_the_kernel(devices, told, accumulation, expected):
    with mesh_of(devices) as mesh:
        options = dict(told=told, gradient_accumulation_steps=accumulation)
        step, _ = trainer_of(*MODES["5 bytes"][:2], mesh, **options).jit_train_and_eval_step()
        text = step.func.lower(*step.args, BATCHES[0].astype("int32"), True).as_text()
    in_place = re.search("@pallas_kernels.*output_operand_aliases.*-> .*xbf16>", text)
    assert bool(in_place) == expected


def test_muon_finds_the_marks_that_are_written_by_hand():
    marks = {
        "o_proj": optax_ext.Matrix(inputs=(0, 1), outputs=2),
        "attn _proj": optax_ext.Matrix(inputs=0, outputs=(1, 2)),
        "mlp kernel": True,
    }
    with mesh_of(1) as mesh:
        graph, params = nnx.split(build("float32", mesh, lora=False))
        inputs = example.model_inputs(BATCHES[0].astype("int32"))

        def loss(params):
            result = peft_trainer._default_loss_fn(nnx.merge(graph, params), **inputs)
            return result.primary_loss.unreduced_sum

        assert_same_muon_step(loss, params, by_name(params, marks))


def test_the_example_learns(tmp_path, monkeypatch, capsys):
    folder, text = write_model(tmp_path)
    options = f"--model {folder} --text {text} --length 8 --steps 8 --rate 0.01"
    monkeypatch.setattr(sys, "argv", ["example", *options.split()])
    two = jax.devices()[:2]
    monkeypatch.setattr(jax, "devices", lambda *_: two)
    example.main()
    before, after = re.search(r"loss: (\S+) -> (\S+)", capsys.readouterr().out).groups()
    assert float(after) < float(before) / 2
