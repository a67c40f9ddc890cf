"""Models with float32 or bfloat16 weights and bfloat16 compute, for compiling a whole step."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from examples import llama

WIDTH, LAYERS, HEADS, VOCABULARY = 768, 12, 12, 50257
_LAYER = {
    "qkv": (WIDTH, 3 * WIDTH),
    "mix": (WIDTH, WIDTH),
    "up": (WIDTH, 4 * WIDTH),
    "down": (4 * WIDTH, WIDTH),
}
_LAYER |= {f"{name} bias": shape[1:] for name, shape in _LAYER.items()}
_LAYER |= {f"{name} {part}": (WIDTH,) for name in ("first", "second") for part in ("gain", "shift")}


class Model(NamedTuple):
    shapes: Any
    batch: jax.ShapeDtypeStruct
    loss: Callable[[Any, jax.Array], jax.Array]

    def types(self, dtype: str, sharding: Any = None) -> Any:
        """Those of the parameters."""
        return jax.tree.map(
            lambda shape: jax.ShapeDtypeStruct(shape, dtype, sharding=sharding),
            self.shapes,
            is_leaf=lambda node: isinstance(node, tuple),
        )


def _matrices_loss(params: list[jax.Array], x: jax.Array) -> jax.Array:
    for number, matrix in enumerate(optax.tree.cast(params, jnp.bfloat16)):
        x = jnp.tanh(x @ (matrix.T if number % 2 else matrix))
    return jnp.mean(x.astype(jnp.float32) ** 2)


def _normalised(x: jax.Array, weights: Any, name: str) -> jax.Array:
    standard = jax.nn.standardize(x.astype(jnp.float32)).astype(x.dtype)
    return standard * weights[f"{name} gain"][None, None] + weights[f"{name} shift"][None, None]


def _layer(x: jax.Array, weights: Any) -> jax.Array:
    weights = optax.tree.cast(weights, jnp.bfloat16)

    def dense(x: jax.Array, name: str) -> jax.Array:
        return x @ weights[name] + weights[f"{name} bias"][None, None]

    heads = dense(_normalised(x, weights, "first"), "qkv").reshape(*x.shape[:2], 3, HEADS, -1)
    attended = jax.nn.dot_product_attention(*jnp.unstack(heads, axis=2), is_causal=True)
    x += dense(attended.reshape(x.shape), "mix")
    return x + dense(jax.nn.gelu(dense(_normalised(x, weights, "second"), "up")), "down")


def _transformer_loss(params: Any, tokens: jax.Array) -> jax.Array:
    """The embedding is the output layer too, so its gradient is a sum, as in GPT-2."""
    layers, ends = params["layers"], params["ends"]
    x = ends["tokens"][tokens] + ends["positions"][None, : tokens.shape[1]]
    x, ends = optax.tree.cast((x, ends), jnp.bfloat16)
    if isinstance(layers, list):
        x = functools.reduce(_layer, layers, x)
    else:
        x, _ = jax.lax.scan(lambda x, weights: (_layer(x, weights), None), x, layers)
    logits = (_normalised(x, ends, "last") @ ends["tokens"].T).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.roll(tokens, -1, 1)).mean()


def _transformer(layers: Any) -> Model:
    ends = {"tokens": (VOCABULARY, WIDTH), "positions": (1024, WIDTH)}
    ends |= {"last gain": (WIDTH,), "last shift": (WIDTH,)}
    batch = jax.ShapeDtypeStruct((2, 128), jnp.int32)
    return Model({"ends": ends, "layers": layers}, batch, _transformer_loss)


class _InFours(llama.Llama):
    """Each layer is rematerialised, and so is each group of four."""

    def through_layers(self, x: jax.Array, layers: Any) -> jax.Array:
        groups = jax.tree.map(lambda stack: stack.reshape(-1, 4, *stack.shape[1:]), layers)
        layer = jax.checkpoint(self._layer)
        group = jax.checkpoint(lambda x, group: jax.lax.scan(layer, x, group))
        return jax.lax.scan(group, x, groups)[0]


class _OnAxis1(llama.Llama):
    """The layers are stacked as MaxText stacks them."""

    @property
    def shapes(self) -> Any:
        shapes = super().shapes
        return shapes | {"layers": {k: (x[1], x[0], *x[2:]) for k, x in shapes["layers"].items()}}

    def through_layers(self, x: jax.Array, layers: Any) -> jax.Array:
        return super().through_layers(x, jax.tree.map(lambda x: jnp.moveaxis(x, 1, 0), layers))


def llama_of(
    *,
    layers: int,
    width: int,
    mlp_width: int,
    words: int = 32000,
    tokens: int = 1024,
    kind: Any = llama.Llama,
) -> Model:
    model = kind(
        words=words,
        layers=layers,
        width=width,
        mlp_width=mlp_width,
        heads=width // 128,
        key_heads=width // 128,
        head_width=128,
        frequencies=tuple(llama.rotary_frequencies(128)),
    )
    return Model(model.shapes, jax.ShapeDtypeStruct((1, tokens + 1), jnp.int32), model.loss)


def matrices_of_two_sizes(*, width: int, large: int, count: int) -> Model:
    """For each pair of wide matrices, four square ones."""
    shapes = [(width, large), (width, large), *[(width, width)] * 4] * count
    return Model(shapes, jax.ShapeDtypeStruct((256, width), jnp.bfloat16), _matrices_loss)


LLAMA_1B = llama_of(layers=16, width=2048, mlp_width=6144)
LLAMA_3B = llama_of(layers=26, width=3072, mlp_width=8192)
LLAMAS = {
    "7B": llama_of(layers=32, width=4096, mlp_width=11008),
    "13B": llama_of(layers=40, width=5120, mlp_width=13824),
}
LAYOUTS_OF_7B = {
    name: llama_of(layers=32, width=4096, mlp_width=11008, kind=kind)
    for name, kind in {
        "a Python loop": functools.partial(llama.Llama, is_looped=True),
        "regrouped into fours": _InFours,
        "stacked on axis 1": _OnAxis1,
    }.items()
}
LLAMA_70B = llama_of(layers=80, width=8192, mlp_width=24576)
MODELS = {
    "matrices": Model(
        [(4096, 8192)] * 6, jax.ShapeDtypeStruct((256, 4096), jnp.bfloat16), _matrices_loss
    ),
    "transformer": _transformer([_LAYER] * LAYERS),
    "scanned transformer": _transformer({k: (LAYERS, *shape) for k, shape in _LAYER.items()}),
}
