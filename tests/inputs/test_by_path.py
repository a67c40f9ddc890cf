"""`by_path` gives the trees that one would write by hand, for every option that takes one."""

import equinox
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import optax_ext
from optax_ext import by_path
from tests.helpers import assert_identical, random_tree

LAYER = random_tree({"bias": (64,), "kernel": (64, 64)})
PARAMS = random_tree({"head": (64, 64)}) | {"layers": [LAYER]}


def by_hand(head, bias, kernel):
    return {"head": head, "layers": [{"bias": bias, "kernel": kernel}]}


def stepped(tx):
    return jax.jit(lambda: optax_ext.step(tx, PARAMS, tx.init(PARAMS), PARAMS))()


def test_the_first_pattern_that_matches_the_whole_name_counts():
    values = by_path({"layers/?/bias": 1, "layers/*": 2}, default=3)
    assert values(PARAMS) == by_hand(3, 1, 2)


@pytest.mark.parametrize(
    ("option", "patterns", "tree"),
    [
        ("mask", by_path({"*/bias": False}, default=True), by_hand(True, False, True)),
        ("lr_scale", by_path({"head": 0.5}), by_hand(0.5, 1.0, 1.0)),
        ("state_dtype", by_path({"*/kernel": "int8"}), by_hand(None, None, "int8")),
    ],
)
@pytest.mark.parametrize("where", ["adamw", "injected", "muon", "others", "masked"])
def test_each_option_takes_it(option, patterns, tree, where):
    def build(value):
        options = {"weight_decay": 0.1, option: value}
        if where == "injected":
            return optax.inject_hyperparams(optax_ext.adamw)(0.1, **options)
        if where == "muon":
            return optax_ext.muon(0.1, matrices=by_path({"*/kernel": True}), **options)
        tx = optax_ext.adamw(0.1, **options)
        if where == "others":
            return optax_ext.muon(0.1, matrices=by_path({"*/kernel": True}), others=tx)
        return optax.masked(tx, by_hand(False, False, True)) if where == "masked" else tx

    def hidden_alike(params):
        return jax.tree.map(
            lambda own, x: None if own is None else x, params, tree, is_leaf=lambda x: x is None
        )

    def for_the_kernel(params):
        return jax.tree.map(lambda _: tree["layers"][0]["kernel"], params)

    expected = stepped(build(for_the_kernel if where == "masked" else hidden_alike))
    assert_identical(stepped(build(patterns)), expected)


def test_the_names_of_nnx_and_equinox():
    state = nnx.state(nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0))))
    assert jax.tree.leaves(by_path({"layers/0/kernel": 1}, 0)(state)) == [0, 1]
    model = equinox.filter(equinox.nn.MLP(2, 2, 2, 1, key=jax.random.key(0)), equinox.is_array)
    assert jax.tree.leaves(by_path({"layers/*/weight": 1}, 0)(model)) == [1, 0, 1, 0]


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"'bias', which matches no leaf.*'layers/0/bias'"):
        stepped(optax_ext.adamw(0.1, mask=by_path({"bias": False}, default=True)))
    with pytest.raises(TypeError, match=r"mask at \['head'\] is None.*default"):
        stepped(optax_ext.adamw(0.1, mask=by_path({"*/bias": False})))
    with pytest.raises(TypeError, match="Pass a dict"):
        by_path("*/bias", jnp.float32)
