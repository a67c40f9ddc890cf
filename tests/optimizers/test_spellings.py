"""A model gets the same marks however it is written, for any batch and any trained part."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import optax_ext
from optax_ext import Matrix, matrices_of
from tests.helpers import assert_close, random_tree
from tests.optimizers.spellings import ADAPTERS, LAYERS, PLAIN, WIDTH

pytestmark = pytest.mark.every_version
EACH_SPELLING = [(name, way) for name, layer in LAYERS.items() for way in layer.spellings]
ENDS = {"first": (5, WIDTH), "last": (WIDTH, 2)}


def model(name, way, *, activation=jnp.tanh):
    """The loss of all weights, their shapes, and their marks."""
    layer = LAYERS[name]

    def loss(params, rows):
        x = activation(rows @ params["first"])
        y = layer.spellings[way](x, **{key: params[key] for key in layer.weights})
        return jnp.mean((activation(y) @ params["last"]) ** 2)

    shapes = ENDS | {key: shape for key, (shape, _) in layer.weights.items()}
    marks = dict.fromkeys(ENDS, False) | {key: mark for key, (_, mark) in layer.weights.items()}
    return loss, shapes, marks


def zeros(shapes):
    return {name: jnp.zeros(shape) for name, shape in shapes.items()}


def marks_of_a_part(loss, params, rows, *, trained, passes_frozen=False):
    frozen = {name: x for name, x in params.items() if name not in trained}
    own = {name: params[name] for name in trained}
    if passes_frozen:
        return matrices_of(lambda own, frozen, rows: loss(own | frozen, rows), own, frozen, rows)
    return matrices_of(lambda own: loss(own | frozen, rows), own)


@pytest.mark.parametrize(("name", "way"), EACH_SPELLING)
def test_any_spelling_and_any_batch(name, way):
    for count, activation in ((1, jnp.tanh), (WIDTH, lambda x: x), (200, jax.nn.silu)):
        loss, shapes, marks = model(name, way, activation=activation)
        assert matrices_of(loss, zeros(shapes), np.zeros((count, 5), np.float32)) == marks


@pytest.mark.parametrize(("name", "way"), EACH_SPELLING)
def test_each_weight_trained_alone(name, way):
    for count, activation in ((1, jnp.tanh), (6, lambda x: x)):
        loss, shapes, marks = model(name, way, activation=activation)
        rows = np.zeros((count, 5), np.float32)
        for key, mark in marks.items():
            options = {"trained": [key], "passes_frozen": count == 1}
            assert marks_of_a_part(loss, zeros(shapes), rows, **options) == {key: mark}


def muon_step(grad, mark):
    """The first step at a rate of 1, in float64."""
    inputs, outputs = (np.ravel(axes).tolist() for axes in (mark.inputs, mark.outputs))
    order = [axis for axis in range(grad.ndim) if axis not in inputs + outputs] + inputs + outputs
    ordered = np.float64(grad).transpose(order)
    sides = [int(np.prod([grad.shape[axis] for axis in axes])) for axes in (inputs, outputs)]
    x = ordered.reshape(-1, *sides)
    x = x / np.linalg.norm(x, axis=(1, 2), keepdims=True)
    for _ in range(5):
        gram = x @ x.swapaxes(1, 2)
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    gain = max(1, sides[1] / sides[0]) ** 0.5
    return -gain * x.reshape(ordered.shape).transpose(np.argsort(order))


@pytest.mark.parametrize("name", LAYERS)
def test_all_spellings_take_the_step_of_a_reference(name):
    plainest, *_ = ways = LAYERS[name].spellings
    loss, shapes, marks = model(name, plainest)
    params, rows = random_tree(shapes, scale=0.4), random_tree({"x": (24, 5)})["x"]
    grads = jax.jit(jax.grad(loss))(params, rows)
    expected = {key: muon_step(grads[key], mark) for key, mark in marks.items() if mark}

    def steps(params):
        results = []
        for way in ways:
            loss = model(name, way)[0]
            marks = matrices_of(loss, params, rows)
            tx = optax_ext.muon(1.0, matrices=marks, compute_dtype="float32", backend="xla")
            updates, _ = tx.update(jax.grad(loss)(params, rows), tx.init(params), params)
            results.append({key: updates[key] for key in expected})
        return results

    assert_close(jax.jit(steps)(params), [expected] * len(ways), atol=2e-4)


@pytest.mark.parametrize("way", ADAPTERS)
@pytest.mark.parametrize(
    ("place", "marks"),
    [
        ("first", {"w": False, "a": False, "b": PLAIN}),
        ("last", {"w": False, "a": PLAIN, "b": False}),
    ],
)
def test_an_adapter_at_either_end(way, place, marks):
    if way == "side by side":  # There `w` has a product before it, or after it.
        marks = marks | {"w": PLAIN if place == "last" else False}

    def loss(params, x):
        other = np.zeros((WIDTH, WIDTH), np.float32)
        if place == "first":
            return jnp.sum(jnp.tanh(ADAPTERS[way](x, **params)) @ other)
        return jnp.sum(ADAPTERS[way](jnp.tanh(x @ other), **params))

    params = zeros({key: shape for key, (shape, _) in LAYERS["adapter"].weights.items()})
    assert matrices_of(loss, params, np.zeros((6, WIDTH), np.float32)) == marks


@pytest.mark.parametrize("is_merged", [False, True])
def test_an_adapter_on_an_embedding(is_merged):
    def loss(params, tokens):
        table, a, b, last = (params[name] for name in ("table", "a", "b", "last"))
        return jnp.sum(
            ((table + a @ b)[tokens] if is_merged else table[tokens] + a[tokens] @ b) @ last
        )

    params = zeros({"table": (9, 8), "a": (9, 2), "b": (2, 8), "last": (8, 2)})
    assert matrices_of(loss, params, np.arange(3)) == dict.fromkeys(params, False) | {"b": PLAIN}


@pytest.mark.parametrize("trained", ["wab", "ab", "a", "b"])
def test_merged_adapters_in_a_scan(trained):
    def loss(params, rows):
        def layer(x, own):
            return jnp.tanh(x @ (own["w"] + own["a"] @ own["b"])), None

        x, _ = lax.scan(layer, rows @ params["first"], {name: params[name] for name in "wab"})
        return jnp.sum(x @ params["last"])

    params = zeros(ENDS | {"w": (4, 8, 8), "a": (4, 8, 2), "b": (4, 2, 8)})
    marks = marks_of_a_part(loss, params, np.zeros((6, 5), np.float32), trained=trained)
    assert marks == dict.fromkeys(trained, Matrix(1, 2))


def layer_norm(x, scale):
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt(jnp.mean(centred**2, -1, keepdims=True)) * scale


IN_FRONT = {
    "a norm": lambda x, p: layer_norm(x, p["scale"][None, None]) + p["scale"][None, None],
    "a norm out of a stack": lambda x, p: layer_norm(x, p["scales"][0][None, None]),
    "positions": lambda x, p: x + p["positions"][None],
    "a token": lambda x, p: jnp.hstack([jnp.tile(p["scale"], (len(x), 1, 1)), x]),
    "a resize": lambda x, p: jax.image.resize(x, (len(x), 7, 5), "linear"),
}


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("name", IN_FRONT)
def test_what_is_no_layer_leaves_the_first_layer_first(name, count):
    def loss(params, x):
        x = IN_FRONT[name](x, params) @ params["first"]
        return jnp.sum(jnp.tanh(x) @ params["w"] @ params["last"])

    params = zeros(ENDS | {"w": (8, 8), "scale": (5,), "scales": (2, 5), "positions": (4, 5)})
    marks = matrices_of(loss, params, np.zeros((count, 4, 5), np.float32))
    assert marks == dict.fromkeys(params, False) | {"w": PLAIN}


BEHIND = {
    "labels": lambda y, other: jnp.einsum("tc,tc->", y, other[:, :2]),
    "labels for each row": lambda y, other: jax.vmap(jnp.dot)(y, other[:, :2]),
    "weights of the rows": lambda y, other: other[:, 0] @ y,
    "a graph's edges": lambda y, other: other[:, : len(y)] @ y,
}


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("name", BEHIND)
def test_what_is_no_layer_leaves_the_last_layer_last(name, count):
    def loss(params, x, other):
        return BEHIND[name](jnp.tanh(x @ params["first"]) @ params["last"], other).sum()

    batch = zeros({"x": (count, 5), "other": (count, 5)}).values()
    assert matrices_of(loss, zeros(ENDS), *batch) == dict.fromkeys(ENDS, False)


FROZEN_ENDS = {
    "a table": lambda table: table,
    "behind stop_gradient": lax.stop_gradient,
    "in 8 bits": lambda table: table.astype("int8") * jnp.ones((1, 8)),
}


@pytest.mark.parametrize("name", FROZEN_ENDS)
@pytest.mark.parametrize("tokens", [np.int32(1), np.arange(1), np.arange(6).reshape(2, 3)])
def test_a_frozen_embedding_and_head(name, tokens):
    def loss(params, tokens):
        table = FROZEN_ENDS[name](params.get("table", jnp.asarray(np.zeros((9, 8), np.float32))))
        return jnp.sum(jnp.tanh(table[tokens] @ params["w"]) @ table.T)

    shapes = {"w": (8, 8)} | ({"table": (9, 8)} if "stop" in name else {})
    assert matrices_of(loss, zeros(shapes), np.asarray(tokens))["w"] == PLAIN


@pytest.mark.parametrize("count", [1, 3])
def test_a_second_input_has_a_first_layer_of_its_own(count):
    def loss(params, x, memory):
        x = jnp.tanh(x @ params["first"])
        x += jax.nn.softmax(x @ params["q"] @ (memory @ params["k"]).mT) @ (memory @ params["v"])
        return jnp.sum(x.mean(1) @ params["last"] @ (memory[:, 0] @ params["tower"]).T)

    params = zeros(ENDS | {"q": (8, 8), "k": (6, 8), "v": (6, 8), "tower": (6, 2)})
    marks = matrices_of(loss, params, *zeros({"x": (count, 4, 5), "m": (count, 7, 6)}).values())
    assert marks == dict.fromkeys(params, False) | {"q": PLAIN}


def test_queries_that_are_learned_keep_their_projection():
    def loss(params, x):
        x = jnp.tanh(x @ params["first"])
        queries = jnp.einsum("nd,dhk->nhk", params["latents"], params["q"])
        keys = jnp.einsum("sd,dhk->shk", x, params["k"])
        return jnp.sum(
            jax.nn.dot_product_attention(queries, keys, keys).reshape(3, 8) @ params["last"]
        )

    params = zeros(ENDS | {"latents": (3, 6), "q": (6, 2, 4), "k": (8, 2, 4)})
    marks = matrices_of(loss, params, np.zeros((7, 5), np.float32))
    assert marks["q"] == marks["k"] == Matrix(0, (1, 2))


def test_experts_without_a_gate_could_be_one_wide_layer():
    def loss(params, x):
        hidden = jnp.tanh(jnp.einsum("td,edf->tef", x @ params["first"], params["up"]))
        return jnp.sum(jnp.einsum("tef,efd->td", hidden, params["down"]) @ params["last"])

    params = zeros(ENDS | {"up": (3, 8, 12), "down": (3, 12, 8)})
    with pytest.raises(ValueError, match="fits both") as error:
        matrices_of(loss, params, np.zeros((6, 5), np.float32))
    for mark in (Matrix(1, 2), Matrix(1, (0, 2)), Matrix((0, 1), 2)):
        assert str(mark) in str(error.value)


def test_of_two_activations_that_meet_a_weight_either_could_be_the_gate():
    def loss(params, x):
        x = jnp.tanh(x @ params["first"])
        mixed = jnp.einsum("te,edf->tdf", x[:, :3], params["w"])
        return jnp.sum(jnp.einsum("td,tdf->tf", x, mixed) @ params["last"])

    with pytest.raises(ValueError, match=re.escape(f"both {Matrix(1, 2)} and {Matrix(0, 2)}")):
        matrices_of(loss, zeros(ENDS | {"w": (3, 8, 8)}), np.zeros((6, 5), np.float32))
