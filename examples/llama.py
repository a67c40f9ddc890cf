"""A Llama-family language model, whose rematerialised layers are scanned or looped over."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

Params = dict[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Llama:
    words: int
    layers: int
    width: int
    mlp_width: int
    heads: int
    key_heads: int
    head_width: int
    frequencies: tuple[float, ...]
    """Those of the rotary position code, one for each pair of a head's values."""
    norm_eps: float = 1e-5
    ties_embedding: bool = False
    compute_dtype: str = "bfloat16"
    is_looped: bool = False
    """Whether the layers are a list that Python loops over, rather than stacks for a scan."""

    @property
    def shapes(self) -> Params:
        """Each matrix is stored as PyTorch does, with its outputs along the first axis."""
        queries, keys = self.heads * self.head_width, self.key_heads * self.head_width
        layer = {
            "attention_norm": (self.width,),
            "query": (queries, self.width),
            "key": (keys, self.width),
            "value": (keys, self.width),
            "mix": (self.width, queries),
            "mlp_norm": (self.width,),
            "gate": (self.mlp_width, self.width),
            "up": (self.mlp_width, self.width),
            "down": (self.width, self.mlp_width),
        }
        stacks = {name: (self.layers, *shape) for name, shape in layer.items()}
        shapes = {
            "embedding": (self.words, self.width),
            "layers": [layer] * self.layers if self.is_looped else stacks,
            "norm": (self.width,),
        }
        return shapes if self.ties_embedding else shapes | {"head": shapes["embedding"]}

    @property
    def abstract_params(self) -> Params:
        def abstract(shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, self.compute_dtype)

        return jax.tree.map(abstract, self.shapes, is_leaf=lambda x: isinstance(x, tuple))

    def _normalised(self, x: jax.Array, gain: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        size = jnp.mean(wide**2, axis=-1, keepdims=True)
        return (wide * jax.lax.rsqrt(size + self.norm_eps)).astype(x.dtype) * gain[None, None]

    def _rotated(self, x: jax.Array) -> jax.Array:
        angles = np.outer(np.arange(x.shape[1]), self.frequencies)[None, :, None]
        cos, sin = jnp.asarray(np.cos(angles), x.dtype), jnp.asarray(np.sin(angles), x.dtype)
        first, second = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

    def _layer(self, x: jax.Array, weights: Params) -> tuple[jax.Array, None]:
        weights = optax.tree.cast(weights, self.compute_dtype)
        seen = self._normalised(x, weights["attention_norm"])
        query, key, value = (
            (seen @ weights[name].T).reshape(*x.shape[:2], -1, self.head_width)
            for name in ("query", "key", "value")
        )
        attended = jax.nn.dot_product_attention(
            self._rotated(query), self._rotated(key), value, is_causal=True
        )
        x += attended.reshape(*x.shape[:2], -1) @ weights["mix"].T
        seen = self._normalised(x, weights["mlp_norm"])
        hidden = jax.nn.silu(seen @ weights["gate"].T) * (seen @ weights["up"].T)
        return x + hidden @ weights["down"].T, None

    def through_layers(self, x: jax.Array, layers: Any) -> jax.Array:
        layer = jax.checkpoint(self._layer)
        if not self.is_looped:
            return jax.lax.scan(layer, x, layers)[0]
        for weights in layers:
            x, _ = layer(x, weights)
        return x

    def logits(self, params: Params, tokens: jax.Array) -> jax.Array:
        x = params["embedding"][tokens].astype(self.compute_dtype)
        x = self.through_layers(x, params["layers"])
        x = self._normalised(x, params["norm"].astype(x.dtype))
        head = params["embedding" if self.ties_embedding else "head"]
        return (x @ head.astype(x.dtype).T).astype(jnp.float32)

    def loss(self, params: Params, tokens: jax.Array) -> jax.Array:
        """The mean over all tokens that follow another. A negative token is padding."""
        words = jnp.maximum(tokens, 0)
        losses = optax.softmax_cross_entropy_with_integer_labels(
            self.logits(params, words[:, :-1]), words[:, 1:]
        )
        return jnp.mean(losses, where=tokens[:, 1:] >= 0)


def rotary_frequencies(head_width: int, theta: float = 10000.0) -> np.ndarray:
    return theta ** -(np.arange(0, head_width, 2) / head_width)
