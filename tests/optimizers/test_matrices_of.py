"""`matrices_of` finds the marks that one would write by hand, and never guesses."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas

import optax_ext
from benchmarks.models import LAYOUTS_OF_7B, LLAMAS
from optax_ext import Matrix, by_path, explain_matrices, matrices_of
from optax_ext._src.optimizers.muon.matrices import matrix_axes
from tests.helpers import random_tree
from tests.optimizers.marked_models import MODELS, ROWS
from tests.optimizers.marks import assert_same_muon_step

PARAMS = random_tree({"first": (5, 8), "w": (8, 8), "last": (8, 2)})
PLAIN, TRANSPOSED = Matrix(inputs=0, outputs=1), Matrix(inputs=1, outputs=0)


@pytest.mark.every_version
@pytest.mark.parametrize("name", MODELS)
def test_it_finds_the_marks_that_are_written_by_hand(name):
    loss, params, marks = MODELS[name]()
    found = matrices_of(loss, params)
    assert jax.tree.structure(found) == jax.tree.structure(params)
    assert matrix_axes(found, params) == matrix_axes(marks, params)


@pytest.mark.parametrize("name", ["Llama", "ResNet", "ViT", "experts_by_einsum"])
def test_a_step_with_them_is_the_same(name):
    assert_same_muon_step(*MODELS[name]())


def around(layer):
    return lambda params: jnp.sum(layer(ROWS @ params["first"], params["w"]) @ params["last"])


@jax.custom_vjp
def opaque(x):
    return x


opaque.defvjp(lambda x: (x, None), lambda _, g: (g,))


def in_a_kernel(x, w):
    def kernel(x, w, out):
        out[...] = x[...] @ w[...]

    return pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype))(x, w)


def on_each_device(x, w):
    mesh = jax.sharding.Mesh(jax.devices()[:1], "d")
    return jax.shard_map(jnp.matmul, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())(x, w)


READABLE = {
    "cast": (lambda x, w: x @ w.astype("bfloat16").T, TRANSPOSED),
    "on the left": (lambda x, w: (w @ x.T).T, TRANSPOSED),
    "heads": (lambda x, w: jnp.einsum("td,dhk->thk", x, w.reshape(8, 2, 4)).reshape(6, 8), PLAIN),
    "halves": (lambda x, w: jnp.hstack([x @ half for half in jnp.split(w, 2, 1)]), PLAIN),
    "masked": (lambda x, w: x @ (w * jnp.tri(8)), PLAIN),
    "normalised": (lambda x, w: x @ (w / jnp.linalg.norm(w, axis=0, keepdims=True)), PLAIN),
    "penalised": (lambda x, w: x @ w + jnp.sum(w**2), PLAIN),
    "recurrent": (lambda x, w: lax.scan(lambda x, _: (x @ w, None), x, length=4)[0], PLAIN),
    "in a branch": (lambda x, w: lax.cond(x[0, 0] > 0, lambda: x @ w, lambda: x), PLAIN),
    "in shard_map": (on_each_device, PLAIN),
    "before a custom_vjp": (lambda x, w: opaque(x @ w), PLAIN),
    "behind a custom_vjp": (lambda x, w: x @ opaque(w).T, TRANSPOSED),
    "in a while loop": (
        lambda x, w: lax.while_loop(lambda x: x[0, 0] > 0, lambda x: x @ w, x),
        PLAIN,
    ),
    "pruned by a sort": (lambda x, w: x @ (w * (w > jnp.sort(w.ravel())[9])), PLAIN),
    "kept orthogonal": (lambda x, w: x @ w + jnp.sum((w @ w.T) ** 2), PLAIN),
    "unused": (lambda x, w: x, False),
    "added": (lambda x, w: x + w[:6], False),
    "indexed": (lambda x, w: x @ w + w[jnp.arange(6)], False),
    "first": (lambda x, w: x + jnp.ones((6, 8)) @ w, False),
}


@pytest.mark.every_version
@pytest.mark.parametrize("name", READABLE)
def test_each_rule(name):
    layer, mark = READABLE[name]
    assert matrices_of(around(layer), PARAMS) == {"first": False, "w": mark, "last": False}


def test_the_middle_layers_of_a_scan_are_hidden():
    def loss(stack, x):
        return lax.scan(lambda x, w: (x @ w, None), x, stack)[0].sum()

    assert matrices_of(loss, jnp.ones((3, 5, 5)), ROWS) == Matrix(inputs=1, outputs=2)


@pytest.mark.every_version
@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (in_a_kernel, "passes through pallas"),
        (lambda x, w: x @ jnp.sort(w), "passes through sort"),
        (lambda x, w: x @ w @ w.T, r"used both as Matrix\(inputs=0, outputs=1\) and as"),
        (
            lambda x, w: jnp.tile(x[:, :4] @ w.reshape(4, 16), 1)[:, :8],
            "one of its axes to two uses",
        ),
    ],
)
def test_what_it_cannot_read_is_named_and_the_remedy_works(layer, cause):
    with pytest.raises(ValueError, match=rf"\['w'\]: .*{cause}") as error:
        matrices_of(around(layer), PARAMS)
    given = eval(re.search("given=(.*)", str(error.value))[1], {"optax_ext": optax_ext})
    marks = matrices_of(around(layer), PARAMS, given=given)
    assert matrix_axes(marks, PARAMS) == matrix_axes(marks | {"w": PLAIN}, PARAMS)
    assert marks["first"] is marks["last"] is False
    report = explain_matrices(around(layer), PARAMS)
    assert re.search(rf"\nw +\(8, 8\) +unknown +.*{cause}", str(report))


def test_given_marks_stand_and_are_checked():
    loss, given = around(jnp.matmul), {"first": True, "w": False, "last": None}
    assert matrices_of(loss, PARAMS, given=given) == given | {"last": False}
    with pytest.raises(TypeError, match=r"given has 'yes' for \['w'\]"):
        matrices_of(loss, PARAMS, given=given | {"w": "yes"})
    with pytest.raises(TypeError, match="loss function first"):
        matrices_of(PARAMS, loss)


def test_arguments_that_are_no_arrays_reach_the_loss():
    def loss(params, mode, x):
        return jnp.sum(x @ params["first"] @ getattr(params["w"], mode) @ params["last"]), "aux"

    assert matrices_of(loss, PARAMS, "T", ROWS)["w"] == TRANSPOSED


@pytest.mark.parametrize(
    ("model", "mark"),
    [
        (LLAMAS["7B"], Matrix(inputs=2, outputs=1)),
        (LAYOUTS_OF_7B["regrouped into fours"], Matrix(inputs=2, outputs=1)),
        (LAYOUTS_OF_7B["stacked on axis 1"], Matrix(inputs=2, outputs=0)),
    ],
)
def test_shapes_are_enough_and_the_loss_is_traced_once(model, mark):
    calls, before = [], len(jax.live_arrays())
    shapes = model.loss.__self__.abstract_params
    marks = matrices_of(lambda *args: calls.append(model.loss(*args)), shapes, model.batch)
    assert jax.tree.leaves(marks).count(mark) == 7 == sum(map(bool, jax.tree.leaves(marks)))
    assert len(calls) == 1
    assert len(jax.live_arrays()) <= before


def test_the_report_gives_each_weight_its_mark_and_the_reason():
    def loss(params, tokens):
        x = params["embedding"][tokens] + ROWS @ params["first"]
        query, key, value = jnp.split(x @ params["layers"][0]["qkv"] + params["bias"], 3, axis=1)
        x = jax.nn.softmax(query @ key.T) @ value @ params["layers"][0]["router"]
        halves = jnp.split((x @ params["rotated"]).reshape(6, 2, 4), 2, axis=2)
        return jnp.sum(jnp.dstack(halves[::-1]).reshape(6, 8) @ params["last"])

    layer = {"qkv": (8, 24), "router": (8, 8)}
    shapes = {"embedding": (9, 8), "first": (5, 8), "bias": (1, 24), "rotated": (8, 8)}
    params = random_tree(shapes | {"last": (8, 2)}) | {"layers": [random_tree(layer)]}
    arguments, given = (loss, params, jnp.arange(6)), by_path({"*/router": False})
    report = explain_matrices(*arguments, given=given)
    assert {x.name: x.reason for x in report.leaves} == {
        "bias": "no product uses it as a matrix",
        "embedding": "indexed, as an embedding is",
        "first": "the first layer",
        "last": "the last layer",
        "layers/0/qkv": "a hidden layer whose result is split at once: try sections",
        "layers/0/router": "given",
        "rotated": "a hidden layer",
    }
    assert [x.mark for x in report.leaves] == jax.tree.leaves(matrices_of(*arguments, given=given))
    assert str(report).startswith("Muon takes 2 of 7 weights, with 256 of 472 parameters\n")
