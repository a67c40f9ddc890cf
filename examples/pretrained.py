"""Reads and writes a Llama-family model in the layout of the Hugging Face Hub."""

import json
import shutil
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from llama import Llama, Params, rotary_frequencies

_ENDS = {"embedding": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"}
_IN_A_LAYER = {
    "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "mix": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
_BESIDE_THE_WEIGHTS = ("*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt")
# The settings that the model here computes. A config that lacks one means the first.
_SUPPORTED = {
    "model_type": ("llama", "mistral"),
    "hidden_act": ("silu",),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "rope_type": ("default", "llama3"),
    "rope_interleaved": (False,),
    "quantization_config": (None,),
}


class UnreadableModel(ValueError):
    pass


def folder_of(name: str) -> Path:
    """A folder as it is, or else the Hub's model of that name, downloaded."""
    try:
        patterns = [*_BESIDE_THE_WEIGHTS, "model*.safetensors"]
        is_local = Path(name).is_dir()
        folder = Path(
            name if is_local else huggingface_hub.snapshot_download(name, allow_patterns=patterns)
        )
    except (OSError, ValueError, huggingface_hub.errors.HfHubHTTPError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UnreadableModel(f"it is no folder, and the Hub does not give it: {cause}") from error
    for pattern in ("config.json", "tokenizer.json", "model*.safetensors"):
        if not any(folder.glob(pattern)):
            raise UnreadableModel(f"it has no {pattern}")
    return folder


def _frequencies(config: dict[str, Any], head_width: int) -> np.ndarray:
    frequencies = rotary_frequencies(head_width, config.get("rope_theta", 10000.0))
    if config.get("rope_type") != "llama3":
        return frequencies
    # Llama 3 slows the frequencies that turn only a few times within its original context.
    turns = config["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    kept = np.interp(turns, [config["low_freq_factor"], config["high_freq_factor"]], [0, 1])
    return frequencies * (kept + (1 - kept) / config["factor"])


def read_model(folder: Path, *, length: int, compute_dtype: str) -> Llama:
    config = json.loads((folder / "config.json").read_bytes())
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    config |= {"rope_type": rope.get("type", "default")} | rope
    for key, allowed in _SUPPORTED.items():
        if config.get(key, allowed[0]) not in allowed:
            raise UnreadableModel(f"its {key} is {config[key]!r}, and not one of {list(allowed)}")
    if length > (config.get("sliding_window") or length):
        raise UnreadableModel(
            f"its attention spans {config['sliding_window']} tokens; lower --length"
        )
    try:
        heads = config["num_attention_heads"]
        head_width = config.get("head_dim") or config["hidden_size"] // heads
        return Llama(
            words=config["vocab_size"],
            layers=config["num_hidden_layers"],
            width=config["hidden_size"],
            mlp_width=config["intermediate_size"],
            heads=heads,
            key_heads=config.get("num_key_value_heads") or heads,
            head_width=head_width,
            frequencies=tuple(_frequencies(config, head_width)),
            norm_eps=config.get("rms_norm_eps", 1e-6),
            ties_embedding=config.get("tie_word_embeddings", False),
            compute_dtype=compute_dtype,
        )
    except KeyError as error:
        raise UnreadableModel(f"its config.json lacks {error}") from error


def _key(name: str, layer: int | None = None) -> str:
    module = _ENDS[name] if layer is None else f"model.layers.{layer}.{_IN_A_LAYER[name]}"
    return f"{module}.weight"


def read_weights(folder: Path, model: Llama) -> Params:
    """As NumPy arrays, in the dtype that they are stored in."""
    files = {}
    for path in folder.glob("model*.safetensors"):
        with safetensors.safe_open(path, "numpy") as file:
            files |= dict.fromkeys(file.keys(), path)

    def read(key: str, shape: tuple[int, ...]) -> np.ndarray:
        if key not in files:
            raise UnreadableModel(f"its weights lack {key}")
        with safetensors.safe_open(files[key], "numpy") as file:
            array = file.get_tensor(key)
        if array.shape != shape:
            raise UnreadableModel(f"its {key} has shape {array.shape}, but its config says {shape}")
        return array

    shapes = model.shapes
    if model.is_looped:
        layers: Any = [
            {name: read(_key(name, layer), shape) for name, shape in own.items()}
            for layer, own in enumerate(shapes.pop("layers"))
        ]
    else:
        layers = {
            name: np.stack([read(_key(name, layer), shape[1:]) for layer in range(model.layers)])
            for name, shape in shapes.pop("layers").items()
        }
    return {name: read(_key(name), shape) for name, shape in shapes.items()} | {"layers": layers}


def save_arrays(arrays: dict[str, Any], path: Path, metadata: dict[str, str]) -> None:
    """safetensors writes raw memory, and a device need not store an array row by row."""
    in_rows = {name: np.asarray(x, order="C") for name, x in arrays.items()}
    safetensors.numpy.save_file(in_rows, path, metadata)


def export(source: Path, target: Path, weights: Params) -> None:
    """Writes float32 weights, beside the source's config and tokenizer, in place of older ones."""
    weights = jax.tree.map(lambda x: np.asarray(x, jnp.float32), weights)
    tensors = {_key(name): x for name, x in weights.items() if name != "layers"}
    layers = weights["layers"]
    stacks = layers if isinstance(layers, dict) else jax.tree.map(lambda *x: x, *layers)
    for name, stack in stacks.items():
        tensors |= {_key(name, layer): x for layer, x in enumerate(stack)}
    target.mkdir(parents=True, exist_ok=True)
    save_arrays(tensors, target / "model.safetensors", {"format": "pt"})
    for stale in (*target.glob("model?*.safetensors"), *target.glob("model*.index.json")):
        stale.unlink()
    for path in (path for pattern in _BESIDE_THE_WEIGHTS for path in source.glob(pattern)):
        if not path.name.endswith(".index.json"):
            shutil.copyfile(path, target / path.name)
    config = json.loads((target / "config.json").read_bytes())
    config |= dict.fromkeys(config.keys() & {"dtype", "torch_dtype"}, "float32")
    (target / "config.json").write_text(json.dumps(config, indent=2))
