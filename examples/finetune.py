"""Fine-tunes every weight of a pretrained Llama-family model on a text file."""

import argparse
import dataclasses
import json
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pretrained
import safetensors.numpy
from llama import Llama, Params
from tokenizers import Tokenizer
from tqdm import trange

import optax_ext

# The options of each --storage. All but the first keep the weights in bfloat16.
STORAGE: dict[str, dict[str, Any]] = {
    "float32": {},
    "master": {"master_weights": "float32"},
    "8-bytes": {"master_weights": "int16", "state_dtype": "bfloat16"},
    "5-bytes": {"master_weights": "int8", "state_dtype": "int8"},
    "3-bytes": {"master_weights": None, "state_dtype": "int4"},
}
RATES = {"adamw": 2e-4, "lion": 4e-5, "muon": 1e-3, "optax-adamw": 2e-4}
HELD_OUT_BATCHES = 8
# A run can be resumed with other values of these.
FREE_OPTIONS = ("checkpoint", "export", "offload", "ordinary", "save_every", "stop_at")


def token_rows(text: str, tokenizer: Tokenizer, length: int) -> np.ndarray:
    """Whole paragraphs in rows of `length + 1` tokens, padded with -1. So rows differ in length."""
    tokenizer.padding = tokenizer.truncation = None  # Its file may ask for either.
    rows: list[list[int]] = [[]]
    paragraphs = [f"{paragraph}\n\n" for paragraph in text.split("\n\n") if paragraph.strip()]
    for paragraph in tokenizer.compile().encode_batch(paragraphs, add_special_tokens=False):
        for start in range(0, len(paragraph.ids), length + 1):
            piece = paragraph.ids[start : start + length + 1]
            if len(rows[-1]) + len(piece) > length + 1:
                rows.append([])
            rows[-1].extend(piece)
    return np.array(
        [row + [-1] * (length + 1 - len(row)) for row in rows if len(row) > 1], np.int32
    )


def count_targets(batch: np.ndarray) -> int:
    return int(np.sum(batch[:, 1:] >= 0))


def layerwise_decay(model: Llama, decay: float) -> Params:
    """Factors on the rate: 1 for the last layer, and `decay` times less for each one below."""
    by_layer = decay ** np.arange(model.layers, dtype=np.float32)[::-1]
    shapes = model.shapes
    if model.is_looped:
        layers: Any = [dict.fromkeys(shapes["layers"][0], float(x)) for x in by_layer]
    else:
        layers = {k: by_layer.reshape(-1, *[1] * (len(x) - 1)) for k, x in shapes["layers"].items()}
    return dict.fromkeys(shapes, 1.0) | {"embedding": decay**model.layers, "layers": layers}


def optimizer(args: argparse.Namespace, model: Llama) -> optax.GradientTransformation:
    peak = args.rate or RATES[args.optimizer]
    rate = optax.warmup_cosine_decay_schedule(
        peak / 10, peak, args.steps // 10, args.steps, peak / 10
    )
    scales = layerwise_decay(model, args.layer_decay)
    clip_norm = None if args.one_pass else args.clip_norm
    options = {"clip_norm": clip_norm, **STORAGE[args.storage]}
    if args.optimizer == "adamw":
        return optax_ext.adamw(rate, lr_scale=scales, **options)
    if args.optimizer == "muon":
        others = optax_ext.adamw(
            lambda count: rate(count) * RATES["adamw"] / RATES["muon"],
            lr_scale=scales,
            **STORAGE[args.storage],
        )
        tokens = np.zeros((args.batch, args.length + 1), np.int32)
        marks = optax_ext.matrices_of(model.loss, model.abstract_params, tokens)
        return optax_ext.muon(rate, matrices=marks, others=others, lr_scale=scales, **options)
    by_layer = optax.stateless(lambda updates, _: jax.tree.map(jnp.multiply, updates, scales))
    if args.optimizer == "lion":
        return optax_ext.fuse(optax.chain(optax.lion(rate), by_layer), **options)
    clip = optax.clip_by_global_norm(clip_norm) if clip_norm else optax.identity()
    return optax.chain(clip, optax.adamw(rate), by_layer)


def make_train_step(
    model: Llama, tx: optax.GradientTransformation, *, ordinary: bool
) -> Callable[..., Any]:
    def grad_then_step(params: Params, state: Any, batch: jax.Array, **extra: Any) -> Any:
        loss, grads = jax.value_and_grad(model.loss)(params, batch)
        return loss, *optax_ext.step(tx, grads, state, params, **extra)

    train_step = grad_then_step if ordinary else optax_ext.value_and_step(model.loss, tx)
    return jax.jit(train_step, donate_argnums=(0, 1))


def start(
    folder: Path, model: Llama, tx: optax.GradientTransformation, dtype: str, *, offload: str | None
) -> tuple[Params, Any]:
    """The pretrained weights and a fresh state, which keeps the digits that `dtype` lacks."""
    device = jax.NamedSharding(jax.sharding.Mesh(jax.local_devices()[0], ()), jax.P())
    home = device.with_memory_kind("pinned_host") if offload else device
    weights = pretrained.read_weights(folder, model)
    params = jax.tree.map(lambda x: jax.device_put(x.astype(dtype), home), weights)
    if dtype in ("float32", weights["norm"].dtype):
        del weights
        state = tx.init(params)  # It lies where the weights do.
    else:
        params, state = optax_ext.set_masters(tx, tx.init(params), params, weights)
    return jax.device_put(params, device) if offload == "state" else params, state


def fixed_options(args: argparse.Namespace) -> dict[str, str]:
    return {name: str(x) for name, x in vars(args).items() if name not in FREE_OPTIONS}


def save(args: argparse.Namespace, run: Any, step: int) -> None:
    """An interruption leaves the last checkpoint whole."""
    arrays = {jax.tree_util.keystr(k): x for k, x in jax.tree.leaves_with_path(run)}
    partial = args.checkpoint.with_name(f"{args.checkpoint.name}.partial")
    pretrained.save_arrays(arrays, partial, fixed_options(args) | {"step": str(step)})
    partial.replace(args.checkpoint)


def placed_type(x: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)


def resume(args: argparse.Namespace, like: Any) -> tuple[Any, int]:
    with safetensors.safe_open(args.checkpoint, "numpy") as file:
        saved = dict.fromkeys(("loop", "one_pass"), str(False)) | (file.metadata() or {})
        for name, value in fixed_options(args).items():
            if saved.get(name) != value:
                option = name.replace("_", "-")
                sys.exit(
                    f"{args.checkpoint} was made with --{option} {saved.get(name)}, not {value}."
                )
        names = {jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(like)}
        if names != set(file.keys()):
            sys.exit(
                f"{args.checkpoint} holds another optimizer's state. Open it with that optimizer, "
                "and carry it over with optax_ext.interop.convert."
            )
        run = jax.tree.map_with_path(
            lambda k, x: jax.device_put(file.get_tensor(jax.tree_util.keystr(k)), x.sharding), like
        )
    return run, int(saved["step"])


def peak_bytes() -> int:
    """Of the accelerator, or else of this process."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"]
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the Hub, or a folder")
    add("--text", type=Path, help="a UTF-8 file; without one, Python's own manual")
    add("--steps", type=int, default=30, help="updates of the weights")
    add("--accumulate", type=int, default=2, help="micro-batches in each step")
    add("--batch", type=int, default=2, help="rows in a micro-batch")
    add("--length", type=int, default=128, help="tokens in a row")
    add("--optimizer", choices=RATES, default="adamw", help="optax-adamw is the plain baseline")
    add("--storage", choices=STORAGE, default="5-bytes", help="for the weights and the state")
    add("--rate", type=float, help="the peak learning rate; without one, the optimizer's own")
    add("--layer-decay", type=float, default=0.98, help="each layer's rate, to the next one's")
    add("--clip-norm", type=float, help="without --accumulate, it takes a second backward pass")
    add("--one-pass", action="store_true", help="forecast that norm, to save the second pass")
    add("--loop", action="store_true", help="keep the layers in a list, and loop in Python")
    add("--ordinary", action="store_true", help="store all gradients, and then update")
    add(
        "--offload", choices=("state", "all"), help="keep this in host memory; all adds the weights"
    )
    add("--checkpoint", type=Path, help="save here, and resume if the file exists")
    add("--save-every", type=int, default=10, help="steps between two checkpoints")
    add("--stop-at", type=int, help="end after this step, to resume later")
    add("--export", type=Path, help="a folder for the fine-tuned model")
    args = parser.parse_args()
    for name, value in vars(args).items():
        if type(value) in (int, float) and not value > 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0")
    if args.checkpoint and not args.checkpoint.parent.is_dir():
        parser.error(f"the folder {args.checkpoint.parent} does not exist; create it first")
    if args.export and args.export.resolve() == Path(args.model).resolve():
        parser.error("--export would overwrite the model; pass another folder")
    if args.one_pass and not args.clip_norm:
        parser.error("--one-pass is a way to clip; pass --clip-norm too")
    if args.optimizer == "optax-adamw":
        args.storage, args.ordinary = "float32", True
    if args.storage == "3-bytes" and args.optimizer != "adamw":
        parser.error("only adamw trains in 3-bytes; pass --storage 5-bytes")
    if args.offload and args.optimizer == "optax-adamw":
        parser.error("Optax cannot --offload; pass another --optimizer")
    if args.offload == "all" and args.ordinary:
        parser.error("--ordinary needs the weights on the device; pass --offload state")
    return args


def read_rows(args: argparse.Namespace, folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """The rows to train on, and batches of evenly spaced rows from the last tenth."""
    try:
        text = args.text.read_text("utf-8-sig") if args.text else "\n\n".join(topics.values())
    except (OSError, UnicodeError) as error:
        sys.exit(f"Cannot read {args.text}: {error}")
    rows = token_rows(text, Tokenizer.from_file(str(folder / "tokenizer.json")), args.length)
    if len(rows) < 10 * args.batch:
        sys.exit(
            f"The text fills {len(rows)} rows, but {10 * args.batch} are needed. Pass a longer one."
        )
    train, rest = np.split(rows, [len(rows) * 9 // 10])
    batches = min(HELD_OUT_BATCHES, len(rest) // args.batch)
    chosen = np.linspace(0, len(rest) - 1, batches * args.batch).astype(int)
    return train, rest[chosen].reshape(batches, args.batch, -1)


def main() -> None:
    args = parse_arguments()
    dtype = "float32" if args.storage == "float32" else "bfloat16"
    compute_dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    try:
        folder = pretrained.folder_of(args.model)
        model = pretrained.read_model(folder, length=args.length, compute_dtype=compute_dtype)
        model = dataclasses.replace(model, is_looped=args.loop)
        train, held_out = read_rows(args, folder)
        tx = optimizer(args, model)
        if args.one_pass:
            tx = optax_ext.clip_in_one_pass(tx, args.clip_norm)
        if args.accumulate > 1:
            sum_dtype = "bfloat16" if "state_dtype" in STORAGE[args.storage] else None
            tx = optax_ext.accumulate(tx, args.accumulate, weighted=True, sum_dtype=sum_dtype)
        params, state = start(folder, model, tx, dtype, offload=args.offload)
    except (pretrained.UnreadableModel, json.JSONDecodeError, safetensors.SafetensorError) as error:
        sys.exit(f"Cannot read the model {args.model}: {error}.")
    first_step = 0
    if args.checkpoint and args.checkpoint.exists():
        params, state = jax.tree.map(placed_type, (params, state))  # This frees them.
        (params, state), first_step = resume(args, (params, state))
        print(f"Resumed at step {first_step}.")

    def weight_of(batch: np.ndarray) -> dict[str, int]:
        return {"batch_weight": count_targets(batch)} if args.accumulate > 1 else {}

    @jax.jit
    def evaluate(params: Params, state: Any, batch: jax.Array) -> jax.Array:
        if args.offload != "all":
            return model.loss(params, batch)
        # Of a step, this keeps only the forward pass, which fetches one layer at a time.
        weight = {"batch_weight": 1} if args.accumulate > 1 else {}
        return train_step(params, state, batch, **weight)[0]

    def held_out_loss() -> float:
        losses = [evaluate(params, state, batch) for batch in held_out]
        return np.average(losses, weights=[count_targets(batch) for batch in held_out])

    loss_of = None if args.ordinary else lambda params: model.loss(params, held_out[0])
    print(
        optax_ext.explain(tx, params, state=state, loss_of=loss_of, **weight_of(held_out[0])),
        flush=True,
    )
    train_step = make_train_step(model, tx, ordinary=args.ordinary)
    before = held_out_loss()
    last_step = min(args.stop_at or args.steps, args.steps)
    seconds = []
    with trange(first_step, last_step, unit="step") as progress:
        for step in progress:
            began = time.perf_counter()
            # The step seeds its batches, so a resumed run sees the same ones.
            chosen = np.random.default_rng(step).integers(
                len(train), size=(args.accumulate, args.batch)
            )
            for batch in train[chosen]:
                loss, params, state = train_step(params, state, batch, **weight_of(batch))
            progress.set_postfix_str(f"loss {loss:.3f}", refresh=False)
            seconds.append(time.perf_counter() - began)
            if args.checkpoint and ((step + 1) % args.save_every == 0 or step + 1 == last_step):
                save(args, (params, state), step + 1)
    after = held_out_loss()
    if seconds:
        print(f"median time of a step: {statistics.median(seconds):.2f} s")
    print(f"peak memory: {peak_bytes() / 1e9:.3f} GB")
    if args.export:
        pretrained.export(folder, args.export, optax_ext.get_masters(tx, state, params))
        print(f"Exported to {args.export}.")
    print(f"held-out loss: {before:.4f} -> {after:.4f}")


if __name__ == "__main__":
    main()
