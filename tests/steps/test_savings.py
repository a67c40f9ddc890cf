"""For a Python loop on CPU, the compiled step keeps what `explain` promises."""

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_ext
from tests.steps.test_value_and_step import ADAMW, ordinary

pytestmark = pytest.mark.usefixtures("on_cpu")

OPTIMIZERS = {
    "plain": ADAMW(),
    "clip_norm": ADAMW(clip_norm=1.0),
    "one pass": optax_ext.clip_in_one_pass(ADAMW(), 1.0),
}


def layer(x, weights):
    up, down = optax.tree.cast(weights, "float32")
    return x + jnp.tanh(x @ up) @ down


def temporaries(tx, *, tokens, layer=layer, dtype="float32"):
    """Those of the ordinary step and of `value_and_step`, and the report."""

    def loss(params, x):
        for weights in params:
            x = layer(x, weights)
        return jnp.mean(x**2)

    params = [[jax.ShapeDtypeStruct(x, dtype) for x in ((256, 1024), (1024, 256))]] * 8
    x, state = jnp.ones((tokens, 256)), jax.eval_shape(tx.init, params)
    steps = ordinary(loss, tx), optax_ext.value_and_step(loss, tx)
    compiled = (jax.jit(f, donate_argnums=(0, 1)).lower(params, state, x).compile() for f in steps)
    report = optax_ext.explain(tx, params, loss_of=lambda params: loss(params, x))
    return *(x.memory_analysis().temp_size_in_bytes for x in compiled), report


@pytest.mark.parametrize(
    "model",
    [{}, {"layer": jax.checkpoint(layer)}, {"layer": jax.checkpoint(layer), "dtype": "bfloat16"}],
    ids=["plain", "checkpoint", "cast"],
)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_eight_layers_need_half_the_temporaries(name, model):
    usual, early, report = temporaries(OPTIMIZERS[name], tokens=32, **model)
    assert early <= usual / 2
    assert usual / 4 <= report.saved_bytes <= usual - early + usual / 5


def test_a_second_pass_that_would_hold_more_activations_is_not_taken():
    with pytest.warns(UserWarning, match="would save under a tenth"):
        usual, early, report = temporaries(OPTIMIZERS["clip_norm"], tokens=256)
    assert (early, report.saved_bytes, report.backward_passes) == (usual, 0, 1)
