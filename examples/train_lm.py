"""Trains a small byte-level transformer on real text, with AMSGrad and a fused step."""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import optax_ext

CONTEXT, BATCH, WIDTH, LAYERS = 64, 16, 128, 2
SHORTEST_TEXT = 20 * CONTEXT

Loss = Callable[[Any, jax.Array], jax.Array]


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.qkv = nnx.Linear(WIDTH, 3 * WIDTH, use_bias=False, rngs=rngs)
        self.mix = nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=rngs)
        self.mlp_norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        heads = self.qkv(self.attention_norm(x)).reshape(*x.shape[:2], 3, 4, -1)
        attended = jax.nn.dot_product_attention(*jnp.unstack(heads, axis=2), is_causal=True)
        x += self.mix(attended.reshape(x.shape))
        return x + self.down(nnx.relu(self.up(self.mlp_norm(x))))


class Transformer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.bytes = nnx.Embed(256, WIDTH, rngs=rngs)
        self.positions = nnx.Embed(CONTEXT, WIDTH, rngs=rngs)
        self.blocks = nnx.List([Block(rngs) for _ in range(LAYERS)])
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.head = nnx.Linear(WIDTH, 256, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.bytes(tokens) + self.positions(jnp.arange(tokens.shape[1]))[None]
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def build(seed: int = 0) -> tuple[Any, Loss]:
    """Fresh parameters, and the loss of a batch, which computes in float32 in any case."""
    graph, state = nnx.split(Transformer(nnx.Rngs(seed)))

    def loss(params: Any, batch: jax.Array) -> jax.Array:
        logits = nnx.merge(graph, optax.tree.cast(params, jnp.float32))(batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    return nnx.to_pure_dict(state), loss


def python_manual() -> bytes:
    return "\n".join(topics.values()).encode()


def split(text: bytes) -> tuple[np.ndarray, np.ndarray]:
    """The first nine tenths to train on, and up to 256 evenly spaced windows of the rest."""
    tokens = np.frombuffer(text, np.uint8).astype(np.int32)
    train, held_out = (
        np.lib.stride_tricks.sliding_window_view(part, CONTEXT + 1)
        for part in np.split(tokens, [len(tokens) * 9 // 10])
    )
    return train, held_out[:: -(-len(held_out) // 256)]


def schedule(steps: int, peak: float = 3e-3) -> optax.Schedule:
    return optax.warmup_cosine_decay_schedule(peak / 10, peak, steps // 10, steps)


def make_train_step(tx: optax.GradientTransformation, loss: Loss) -> Any:
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def train_step(params: Any, state: Any, batch: jax.Array) -> tuple[Any, Any, jax.Array]:
        value, grads = jax.value_and_grad(loss)(params, batch)
        return *optax_ext.step(tx, grads, state, params), value

    return train_step


def main() -> None:
    from tqdm import trange  # The benchmarks import this file, and need no progress bar.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's own manual")
    parser.add_argument("--steps", type=int, default=600, metavar="N")
    args = parser.parse_args()
    try:
        text = args.text.read_bytes() if args.text else python_manual()
    except OSError as error:
        parser.error(f"cannot read {args.text}: {error.strerror}")
    if len(text) < SHORTEST_TEXT:
        parser.error(f"the text has {len(text)} bytes; pass one with at least {SHORTEST_TEXT}")
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    train, held_out = split(text)
    params, loss = build()
    tx = optax_ext.adamw(schedule(args.steps), amsgrad=True, clip_norm=1.0)
    report = optax_ext.explain(tx, params)
    print(report, flush=True)

    state, train_step, evaluate = tx.init(params), make_train_step(tx, loss), jax.jit(loss)
    before, rng = evaluate(params, held_out), np.random.default_rng(0)
    with trange(args.steps, unit="step") as progress:
        for _ in progress:
            params, state, value = train_step(
                params, state, train[rng.integers(len(train), size=BATCH)]
            )
            progress.set_postfix(loss=f"{value:.3f}", refresh=False)
    backends = sorted({leaf.backend.upper() for leaf in report.leaves})
    ways = " and ".join(name if name == "XLA" else f"the {name} kernel" for name in backends)
    print(f"Trained on {ways}.")
    print(f"validation loss: {before:.3f} -> {evaluate(params, held_out):.3f}")


if __name__ == "__main__":
    main()
