"""A tiny pretrained model and a text, for the fine-tuning examples."""

import json

import jax
import numpy as np

WORDS = ["?", "red", "green", "blue", "one", "two", "three"]
CONFIG = {
    "model_type": "llama",
    "vocab_size": 64,
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "torch_dtype": "float32",
}
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "Whitespace"},
    "model": {"type": "WordLevel", "unk_token": "?", "vocab": {x: i for i, x in enumerate(WORDS)}},
}


def write_model(parent):
    """The model's folder and the text's file. The examples have to be importable."""
    import pretrained

    source, model = parent / "source", parent / "model"
    source.mkdir()
    (source / "config.json").write_text(json.dumps(CONFIG))
    (source / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    rng = np.random.default_rng(0)
    weights = jax.tree.map_with_path(
        lambda path, shape: rng.normal("norm" in str(path), 0.1, shape),
        pretrained.read_model(source, length=16, compute_dtype="float32").shapes,
        is_leaf=lambda x: isinstance(x, tuple),
    )
    pretrained.export(source, model, weights)
    paragraphs = (" ".join(WORDS[1:] * 3).split()[: rng.integers(2, 18)] for _ in range(80))
    (parent / "text.txt").write_text("\n\n".join(map(" ".join, paragraphs)))
    return model, parent / "text.txt"
