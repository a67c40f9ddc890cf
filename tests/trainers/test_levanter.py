"""Levanter's unpatched model, `TrainerState` and checkpoints.

Never start its `Trainer` or `initialize` here: they start a tracker, and look up cloud metadata.
"""

import dataclasses
import functools
import re
from pathlib import Path

import equinox
import jax
import numpy as np
import optax
import pytest

import optax_ext
from tests.helpers import assert_identical
from tests.optimizers.marks import assert_same_muon_step, by_name
from tests.trainers.modes import BASELINE, MODES, OTHERS

hax = pytest.importorskip("haliax")
from levanter import checkpoint  # noqa: E402
from levanter.models.llama import LlamaConfig, LlamaLMHeadModel  # noqa: E402
from levanter.models.lm_model import LmExample  # noqa: E402
from levanter.trainer_state import TrainerState  # noqa: E402

STEPS = 8
SIZES = dict(max_seq_len=16, hidden_dim=96, intermediate_dim=64, num_layers=2)
CONFIG = LlamaConfig(**SIZES, num_heads=2, num_kv_heads=2)
BATCHES = (np.random.default_rng(0).integers(64, size=(STEPS, 4, 1)) + np.arange(16)) % 64
MAPPING = {"embed": "data"}


@pytest.fixture(autouse=True)
def _on_four_devices():
    with hax.partitioning.set_mesh(jax.sharding.Mesh(jax.devices()[:4], "data")):
        yield


def told(tx):
    shardings = functools.partial(hax.partitioning.pspec_for, resource_mapping=MAPPING)
    return optax_ext.with_shardings(tx, shardings)


def start(dtype, tx):
    chain = optax.chain(optax.clip_by_global_norm(1.0), tx)

    def init():
        model = LlamaLMHeadModel.init(hax.Axis("vocab", 64), CONFIG, key=jax.random.PRNGKey(0))
        model = jax.tree.map(lambda x: jax.lax.reduce_precision(x, 8, 7).astype(dtype), model)
        return TrainerState.init(chain, model, key=jax.random.PRNGKey(1))

    return hax.named_jit(init, axis_resources=MAPPING)()


def loss_of(model, tokens):
    example = hax.vmap(LmExample.causal, "batch")(hax.named(tokens, ("batch", "position")))
    with hax.axis_mapping({"batch": "data"}):
        return optax.tree.cast(model, "float32").compute_next_token_loss(example).scalar()


@hax.named_jit(axis_resources=MAPPING, out_axis_resources=MAPPING, donate_args=(True, False))
def train_step(state, tokens):
    own_loss = functools.partial(loss_of, tokens=tokens)
    loss, grads = equinox.filter_value_and_grad(own_loss)(state.model)
    return state.take_step(grads, obj_fun=own_loss, loss=loss, key=state.training_key)[0], loss


def train(state, batches=BATCHES):
    losses = []
    for tokens in batches:
        state, loss = train_step(state, tokens.astype("int32"))
        losses.append(float(loss))
    return losses, state


@functools.cache
def baseline():
    return train(start("float32", BASELINE))[0]


def loaded(fresh, folder):
    saved = checkpoint.load_checkpoint(fresh.saveable_state, folder, axis_mapping=MAPPING)
    return equinox.combine(saved, fresh)


@pytest.mark.parametrize("mode", MODES)
def test_the_loss_is_optaxs_and_a_resumed_run_is_the_same(mode, tmp_path):
    dtype, tx, tolerance = MODES[mode]
    fresh = start(dtype, told(tx))
    first, state = train(jax.tree.map(jax.numpy.copy, fresh), BATCHES[:4])
    checkpoint.save_checkpoint(state.saveable_state, 4, tmp_path)
    later, state = train(state, BATCHES[4:])
    np.testing.assert_allclose(first + later, baseline(), rtol=tolerance)
    assert later[-1] < 0.9 * first[0]
    assert_identical(train(loaded(fresh, tmp_path), BATCHES[4:])[1], state)


@pytest.mark.parametrize("name", OTHERS)
def test_the_other_optimizers_learn_on_a_mesh_that_they_are_not_told_of(name):
    losses, _ = train(start(*OTHERS[name]))
    assert losses[-1] < 0.95 * losses[0]


@pytest.mark.parametrize(
    ("devices", "wrap", "expected"),
    [(1, lambda x: x, True), (4, told, True), (4, lambda x: x, False)],
)
def test_the_step_holds_the_kernel(devices, wrap, expected):
    dtype, tx, _ = MODES["5 bytes"]
    with hax.partitioning.set_mesh(jax.sharding.Mesh(jax.devices()[:devices], "data")):
        text = train_step.lower(start(dtype, wrap(tx)), BATCHES[0].astype("int32")).as_text()
    assert bool(re.search("@pallas_kernels.*output_operand_aliases.*-> .*xbf16>", text)) == expected


def test_muon_finds_the_marks_that_are_written_by_hand():
    model = start("float32", BASELINE).model
    tokens = BATCHES[0].astype("int32")
    out = optax_ext.Matrix(inputs=(2, 3), outputs=1)
    marks = {"q_proj": (1, 2, 3), "k_proj": (1, 2), "v_proj": (1, 2), "mlp": 1}
    marks = {f"{k} weight": optax_ext.Matrix(inputs=-1, outputs=x) for k, x in marks.items()}
    by_hand = by_name(model, marks | {"o_proj weight": out})
    assert_same_muon_step(lambda model: loss_of(model, tokens), model, by_hand)


def test_the_config_in_the_manual_builds_an_optimizer_that_learns():
    page = (Path(__file__).parents[2] / "docs" / "trainers.md").read_text()
    names = {"optax_ext": optax_ext, "__name__": __name__}
    exec(re.search(r"## Levanter.*?```py\n(.*?)```", page, re.DOTALL)[1], names)
    config = names["CompactAdamConfig"](learning_rate=3e-3)
    losses, _ = train(start("bfloat16", config.build(STEPS)))
    assert losses[-1] < 0.95 * losses[0]


def stored_run():
    """A model whose scales split as its weights do, with one float32 leaf that has no master."""
    values = (np.arange(64 * 128) ** 2 % 251 - 125.5).reshape(64, 128) / 128
    model = {
        "w": hax.named(jax.numpy.asarray(values, "bfloat16"), ("mlp", "embed")),
        "b": hax.named(jax.numpy.asarray(values[0], "float32"), "embed"),
    }
    state = TrainerState.init(MODES["5 bytes"][1], model, key=jax.random.PRNGKey(0))
    filled = jax.tree.map(
        lambda x: np.resize(100 * values, x.shape).astype(x.dtype), state.opt_state
    )
    return dataclasses.replace(state, opt_state=filled)


@pytest.mark.usefixtures("noise_of_the_releases")
def test_a_checkpoint_that_levanter_stored_with_an_earlier_release_opens():
    expected = stored_run()
    fresh = jax.tree.map(jax.numpy.zeros_like, expected)
    found = loaded(fresh, Path(__file__).parents[1] / "data" / "states" / "levanter_5_bytes")
    assert_identical(found, expected)
