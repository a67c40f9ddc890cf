"""Trains a small byte-level transformer on real text, with AMSGrad, Muon or Lion."""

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
from flax import nnx, serialization

import optax_ext

CONTEXT, BATCH, WIDTH, LAYERS = 64, 16, 128, 2
SHORTEST_TEXT, STEPS_IN_A_SAVE = 20 * CONTEXT, 100
PEAK_RATES = {"adamw": 3e-3, "muon": 1e-2, "lion": 5e-4}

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


def optimizer(name: str, steps: int, loss: Loss, params: Any) -> optax.GradientTransformation:
    rate = schedule(steps, PEAK_RATES[name])
    if name == "adamw":
        return optax_ext.adamw(rate, amsgrad=True, clip_norm=1.0)
    if name == "muon":
        # Muon takes the matrices within the blocks, and AdamW the embeddings, norms and head.
        marks = optax_ext.matrices_of(loss, params, np.zeros((1, CONTEXT + 1), np.int32))
        others = optax_ext.adamw(schedule(steps, PEAK_RATES["adamw"]), state_dtype="int8")
        return optax_ext.muon(
            rate, matrices=marks, others=others, state_dtype="int8", clip_norm=1.0
        )
    # An injected rate is one that the metrics can report.
    lion = optax.inject_hyperparams(lambda learning_rate: optax.lion(learning_rate))
    return optax_ext.fuse(lion(rate), clip_norm=1.0)


def make_train_step(tx: optax.GradientTransformation, loss: Loss) -> Any:
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def train_step(params: Any, state: Any, batch: jax.Array) -> tuple[Any, Any, dict[str, Any]]:
        value, grads = jax.value_and_grad(loss)(params, batch)
        params, state, metrics = optax_ext.step_with_metrics(tx, grads, state, params)
        return params, state, metrics | {"loss": value}

    return train_step


def save(path: Path, run: dict[str, Any]) -> None:
    """An interruption leaves the last checkpoint whole."""
    partial = path.with_name(f"{path.name}.partial")
    partial.write_bytes(serialization.to_bytes(run))
    partial.replace(path)


def parse_arguments() -> tuple[argparse.ArgumentParser, argparse.Namespace, bytes]:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="default: Python's own manual")
    add("--steps", type=int, default=600, metavar="N")
    add("--optimizer", choices=PEAK_RATES, default="adamw", help="muon and lion use bfloat16")
    add("--accumulate", type=int, default=1, metavar="N", help="batches in each step")
    add("--checkpoint", type=Path, metavar="FILE", help="save here, and resume if it exists")
    args = parser.parse_args()
    try:
        text = args.text.read_bytes() if args.text else python_manual()
    except OSError as error:
        parser.error(f"cannot read {args.text}: {error.strerror}")
    if len(text) < SHORTEST_TEXT:
        parser.error(f"the text has {len(text)} bytes; pass one with at least {SHORTEST_TEXT}")
    if min(args.steps, args.accumulate) < 1:
        parser.error("--steps and --accumulate must be at least 1")
    if args.checkpoint and not args.checkpoint.parent.is_dir():
        parser.error(f"the folder {args.checkpoint.parent} does not exist; create it first")
    return parser, args, text


def main() -> None:
    from tqdm import trange  # The benchmarks import this file, and need no progress bar.

    parser, args, text = parse_arguments()
    (train, held_out), (params, loss) = split(text), build()
    params = optax.tree.cast(params, None if args.optimizer == "adamw" else jnp.bfloat16)
    tx = optimizer(args.optimizer, args.steps, loss, params)
    tx = optax_ext.accumulate(tx, args.accumulate) if args.accumulate > 1 else tx
    report = optax_ext.explain(tx, params)
    print(report, flush=True)

    run = {"params": params, "state": tx.init(params), "step": 0}
    if args.checkpoint and args.checkpoint.exists():
        try:
            run = serialization.from_bytes(run, args.checkpoint.read_bytes())
        except (OSError, ValueError) as error:
            parser.error(f"cannot resume from {args.checkpoint}; pass the same options: {error}")
        print(f"Resumed at step {run['step']}.")
    params, state = run["params"], run["state"]
    train_step, evaluate = make_train_step(tx, loss), jax.jit(loss)
    before = evaluate(params, held_out)
    with trange(run["step"], args.steps, unit="step") as progress:
        for step in progress:
            # The step seeds its batches, so a resumed run sees the same ones.
            rng = np.random.default_rng(step)
            for batch in train[rng.integers(len(train), size=(args.accumulate, BATCH))]:
                params, state, metrics = train_step(params, state, batch)
            rate, *_ = jax.tree.leaves(metrics["learning_rate"])  # Muon's comes before AdamW's.
            log = f"loss {metrics['loss']:.3f}, rate {rate:.1e}, norm {metrics['grad_norm']:.2f}"
            progress.set_postfix_str(log, refresh=False)
            if (step + 1) % STEPS_IN_A_SAVE == 0 or step + 1 == args.steps:
                progress.write(f"step {step + 1}: {log}")
                if args.checkpoint:
                    save(args.checkpoint, {"params": params, "state": state, "step": step + 1})
    backends = sorted({leaf.backend.upper() for leaf in report.leaves})
    ways = " and ".join(name if name == "XLA" else f"the {name} kernel" for name in backends)
    print(f"Trained on {ways}.")
    print(f"validation loss: {before:.3f} -> {evaluate(params, held_out):.3f}")


if __name__ == "__main__":
    main()
