"""Models of each library, with Muon's marks written by hand. Each is `(loss, params, marks)`."""

import functools

import equinox
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from jax import lax

from benchmarks.models import llama
from optax_ext import Matrix
from tests.helpers import random_tree
from tests.optimizers.marks import by_name

KEY = jax.random.key(0)
IMAGES, ROWS = random_tree({"a": (2, 8, 8, 3), "b": (6, 5)}).values()
TOKENS = np.arange(18).reshape(2, 9)
WINDOW = Matrix(inputs=(0, 1, 2), outputs=3)


def our_llama(**options):
    sizes = dict(words=20, layers=3, width=16, mlp_width=24, heads=4, key_heads=2, head_width=4)
    frequencies = tuple(llama.rotary_frequencies(4))
    model = llama.Llama(**sizes, frequencies=frequencies, compute_dtype="float32", **options)
    params = jax.tree.map(lambda x: jax.random.normal(KEY, x.shape) / 4, model.abstract_params)
    marks = by_name(params, {"norm": False, "layers": Matrix(inputs=-1, outputs=-2)})
    return lambda params: model.loss(params, TOKENS), params, marks


def of_linen(module, x, marks):
    variables = jax.jit(module.init)(KEY, x)

    def loss(params):
        y, _ = module.apply(variables | {"params": params}, x, mutable="batch_stats")
        return jnp.mean(y**2)

    return loss, variables["params"], by_name(variables["params"], marks)


class ResNet(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.max_pool(linen.Conv(8, (3, 3), name="stem")(x), (2, 2))
        for width in (8, 12):
            y = linen.relu(linen.BatchNorm(False)(linen.Conv(width, (3, 3))(x)))
            x = linen.Conv(width, (1, 1))(x) + linen.Conv(width, (3, 3), feature_group_count=2)(y)
        x = linen.ConvTranspose(4, (2, 2), 2)(x)
        return linen.Dense(10, name="head")(x.mean((1, 2)))


class _Encoder(linen.Module):
    @linen.compact
    def __call__(self, x, _):
        x += linen.MultiHeadDotProductAttention(2)(linen.LayerNorm()(x))
        boxed = linen.with_partitioning(linen.initializers.lecun_normal(), (None, "x"))
        return x + linen.Dense(16)(linen.gelu(linen.Dense(24, kernel_init=boxed)(x))), None


class ViT(linen.Module):
    """Its layers are stacked on axis 1."""

    @linen.compact
    def __call__(self, x):
        x = linen.Conv(16, (4, 4), 4, name="patches")(x).reshape(len(x), -1, 16)
        token = self.param("token", linen.initializers.normal(), (1, 1, 16))
        x = jnp.concatenate([jnp.tile(token, (len(x), 1, 1)), x], axis=1)
        x += self.param("positions", linen.initializers.normal(), (1, 5, 16))
        options = dict(variable_axes={"params": 1}, split_rngs={"params": True}, length=3)
        names = {linen.PARTITION_NAME: None}
        x, _ = linen.scan(linen.remat(_Encoder), **options, metadata_params=names)()(x, None)
        return linen.Dense(10, name="head")(x[:, 0])


VIT_MARKS = {
    "out kernel": Matrix(inputs=(0, 2), outputs=3),
    "Attention kernel": Matrix(inputs=0, outputs=(2, 3)),
    "Encoder kernel": Matrix(inputs=0, outputs=2),
}


def _experts_by_einsum(x, gates, up, down):
    return jnp.einsum(
        "ted,te->td", jnp.einsum("tef,efd->ted", jnp.tanh(x @ up).swapaxes(0, 1), down), gates
    )


def _experts_in_a_loop(x, gates, up, down):
    return sum(gates[:, [i]] * (jnp.tanh(x @ up[i]) @ down[i]) for i in range(len(up)))


def _gathered_experts(x, gates, up, down):
    chosen = gates.argmax(1)
    hidden = jnp.tanh(jnp.einsum("td,tdf->tf", x, up[chosen]))
    return jnp.einsum("tf,tfd->td", hidden, down[chosen]) * gates.max(1, keepdims=True)


def _ragged_experts(x, gates, up, down):
    sizes = jnp.array([1, 2, 3])
    return lax.ragged_dot(jnp.tanh(lax.ragged_dot(x, up, sizes)), down, sizes) * gates[:, :1]


EXPERTS = _experts_by_einsum, _experts_in_a_loop, _gathered_experts, _ragged_experts


def experts(apply):
    shapes = {
        "first": (5, 8),
        "router": (8, 3),
        "up": (3, 8, 12),
        "down": (3, 12, 8),
        "last": (8, 2),
    }

    def loss(params):
        x = ROWS @ params["first"]
        x += apply(x, jax.nn.softmax(x @ params["router"]), params["up"], params["down"])
        return jnp.mean((x @ params["last"]) ** 2)

    params = random_tree(shapes, scale=0.3)
    return loss, params, by_name(params, dict.fromkeys(["router", "up", "down"], Matrix()))


class _NnxModel(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(20, 8, rngs=rngs)
        self.conv = nnx.Conv(8, 8, 3, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.experts = nnx.vmap(self._expert)(jax.random.split(KEY, 3))

    @staticmethod
    def _expert(key):
        rngs = nnx.Rngs(key)
        return nnx.Sequential(nnx.Linear(8, 12, rngs=rngs), nnx.relu, nnx.Linear(12, 8, rngs=rngs))

    def __call__(self, tokens):
        x = self.dropout(self.attention(self.conv(self.embed(tokens))))
        return self.embed.attend(nnx.vmap(lambda expert: expert(x))(self.experts).mean(0))


def of_nnx():
    graph, params, rest = nnx.split(_NnxModel(nnx.Rngs(0)), nnx.Param, ...)
    marks = {
        "conv kernel": Matrix(inputs=(0, 1)),
        "out kernel": Matrix(inputs=(0, 1)),
        "attention kernel": Matrix(inputs=0, outputs=(1, 2)),
        "experts kernel": True,
    }

    def loss(params):
        return jnp.mean(nnx.merge(graph, params, rest, copy=True)(TOKENS) ** 2)

    return loss, params, by_name(params, marks)


def of_equinox():
    model = {
        "stem": equinox.nn.Conv2d(3, 8, 3, key=KEY),
        "conv": equinox.nn.Conv2d(8, 8, 3, key=KEY),
        "attention": equinox.nn.MultiheadAttention(2, 8, key=KEY),
        "mlp": equinox.nn.MLP(8, 2, 24, depth=2, key=KEY),
    }
    params, static = equinox.partition(model, equinox.is_array)

    def forward(model, image):
        x = model["conv"](model["stem"](image)).reshape(8, -1).T
        return jax.vmap(model["mlp"])(model["attention"](x, x, x))

    def loss(params):
        run = functools.partial(forward, equinox.combine(params, static))
        return jnp.mean(jax.vmap(run)(IMAGES.transpose(0, 3, 1, 2)) ** 2)

    marks = dict.fromkeys(["stem", "bias", "layers/2"], False)
    marks |= {"conv": Matrix(inputs=(1, 2, 3), outputs=0), "weight": Matrix(inputs=1, outputs=0)}
    return loss, params, by_name(params, marks)


MODELS = {
    "Llama": our_llama,
    "looped and tied Llama": functools.partial(our_llama, is_looped=True, ties_embedding=True),
    "ResNet": functools.partial(of_linen, ResNet(), IMAGES, {"Conv kernel": WINDOW}),
    "ViT": functools.partial(of_linen, ViT(), IMAGES, VIT_MARKS),
    **{apply.__name__.strip("_"): functools.partial(experts, apply) for apply in EXPERTS},
    "NNX": of_nnx,
    "Equinox": of_equinox,
}
