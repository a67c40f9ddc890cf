"""Fine-tunes a pretrained Llama-family model with Tunix's own trainer, in 5 bytes a parameter."""

import argparse
import json
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pretrained
from flax import nnx
from transformers import PreTrainedTokenizerFast
from tunix.models.llama3 import model as llama
from tunix.models.llama3.params import create_model_from_safe_tensors
from tunix.sft import peft_trainer, utils

import optax_ext


def optimizer(
    model: nnx.Module, mesh: jax.sharding.Mesh, rate: float
) -> optax.GradientTransformation:
    """This is all that differs from a run with Optax."""
    adamw = optax_ext.adamw(rate, clip_norm=1.0, master_weights="int8", state_dtype="int8")
    return optax_ext.with_shardings(
        adamw, nnx.get_named_sharding(nnx.state(model, nnx.Param), mesh)
    )


def load(folder: Path, mesh: jax.sharding.Mesh, length: int) -> nnx.Module:
    sizes = pretrained.read_model(folder, length=length, compute_dtype="bfloat16")
    config = llama.ModelConfig(
        num_layers=sizes.layers,
        vocab_size=sizes.words,
        embed_dim=sizes.width,
        hidden_dim=sizes.mlp_width,
        num_heads=sizes.heads,
        head_dim=sizes.head_width,
        num_kv_heads=sizes.key_heads,
        rope_theta=json.loads((folder / "config.json").read_bytes()).get("rope_theta", 10000),
        norm_eps=sizes.norm_eps,
        weight_tying=sizes.ties_embedding,
    )
    return create_model_from_safe_tensors(str(folder), config, mesh, jnp.bfloat16)


def model_inputs(tokens: jax.Array) -> dict[str, Any]:
    mask = jnp.ones_like(tokens, bool)
    return {
        "input_tokens": tokens,
        "input_mask": mask,
        "positions": utils.build_positions_from_mask(mask),
        "attention_mask": utils.make_causal_attn_mask(mask),
    }


def batches(text: str, folder: Path, *, rows: int, length: int) -> np.ndarray:
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    tokens = np.array(tokenizer.encode(text, add_special_tokens=False), np.int32)
    whole = tokens[: len(tokens) // length * length].reshape(-1, length)
    shuffled = np.random.default_rng(0).permutation(whole)
    return shuffled[: len(whole) // rows * rows].reshape(-1, rows, length)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the Hub, or a folder")
    add("--text", type=Path, help="a UTF-8 file; without one, Python's own manual")
    add("--steps", type=int, default=20, help="updates of the weights")
    add("--length", type=int, default=128, help="tokens in a row")
    add("--rate", type=float, default=1e-4, help="the learning rate")
    add("--checkpoints", type=Path, help="a folder to save in, and to resume from")
    args = parser.parse_args()

    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (-1, 1)), ("fsdp", "tp"))
    try:
        text = args.text.read_text("utf-8-sig") if args.text else "\n\n".join(topics.values())
        folder = pretrained.folder_of(args.model)
        model = load(folder, mesh, args.length)
    except (OSError, UnicodeError, pretrained.UnreadableModel) as error:
        sys.exit(f"Cannot read the model or the text: {error}.")
    data = batches(text, folder, rows=max(2, mesh.size), length=args.length)
    if not 0 < args.steps < len(data):
        sys.exit(f"The text fills {len(data)} batches. Pass --steps from 1 to one less than that.")

    config = peft_trainer.TrainingConfig(
        eval_every_n_steps=args.steps,
        max_steps=args.steps,
        checkpoint_root_directory=args.checkpoints and str(args.checkpoints.resolve()),
    )
    with mesh:
        trainer = peft_trainer.PeftTrainer(model, optimizer(model, mesh, args.rate), config)
        trainer.with_gen_model_input_fn(model_inputs).train(list(data[1:]), [data[0]])
    losses = trainer.metrics_logger.get_metric_history("", "loss", "eval")
    print(f"held-out loss: {losses[0]:.4f} -> {losses[-1]:.4f}")


if __name__ == "__main__":
    main()
