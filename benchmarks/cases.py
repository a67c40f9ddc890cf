"""What is measured. A case builds its contenders only when it runs, and "optax" is its baseline."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_ext
from benchmarks import trees
from benchmarks.compiled import update_and_apply
from benchmarks.contenders import JaxContender, TorchContender, torch_is_usable, with_float32_copy
from benchmarks.optax_factories import adam_chain, clipped
from benchmarks.storage import COMPACT, TORCH_STORAGE
from examples import train_lm

RATE, STEPS_IN_A_CALL = 1e-3, 100
AGAIN = ", again"
"""Marks a second copy of a contender. Their times are averaged."""
# Ours, Optax's, and PyTorch's name and options.
RULES: dict[str, Any] = {
    "AdamW": (optax_ext.adamw, optax.adamw, "AdamW", {"fused": True, "weight_decay": 1e-4}),
    "AMSGrad": (
        functools.partial(optax_ext.adam, amsgrad=True),
        optax.amsgrad,
        "Adam",
        {"fused": True, "amsgrad": True},
    ),
    "Adadelta": (optax_ext.adadelta, optax.adadelta, "Adadelta", {"foreach": True}),
}
FUSED: dict[str, Any] = {
    "lion": optax.lion(RATE),
    "adamw": optax.adamw(RATE),
    "ademamix": optax.contrib.ademamix(RATE),
    "a clipped chain": clipped(adam_chain(RATE)),
}
Contenders = dict[str, Any]


def _random(shapes: trees.Shapes, dtype: str, seed: int) -> list[jax.Array]:
    key = jax.random.key(seed)
    leaves = {shape: 0.02 * jax.random.normal(key, shape, dtype) for shape in set(shapes)}
    return [jnp.copy(leaves[shape]) for shape in shapes]


def random_arrays(shapes: trees.Shapes, dtype: str) -> tuple[list[jax.Array], list[jax.Array]]:
    """Parameters and gradients."""
    return _random(shapes, dtype, 0), _random(shapes, dtype, 1)


def _contender(step: Any, tx: Any, params: Any, grads: Any) -> JaxContender:
    return JaxContender(tx.init, functools.partial(step, tx), params, grads)


def _mirrored(builders: dict[str, Callable[[], JaxContender]]) -> Contenders:
    """Where the host's work counts, the one built first gains. So each is built early and late."""
    early = {name: build() for name, build in builders.items()}
    return early | {name + AGAIN: build() for name, build in reversed(builders.items())}


def _same_storage(shapes: trees.Shapes, dtype: str, rule: str, *, every_route: bool) -> Contenders:
    factory, theirs, torch_name, torch_options = RULES[rule]
    storage = TORCH_STORAGE if dtype == "bfloat16" else {}
    ours = factory(RATE, **storage)
    arrays = random_arrays(shapes, dtype)
    builders = {
        "optax": lambda: _contender(update_and_apply, theirs(RATE), *arrays),
        "optax_ext": lambda: _contender(optax_ext.step, ours, *arrays),
    }
    is_small = shapes is trees.SMALL_LEAVES
    contenders = _mirrored(builders) if is_small else {k: build() for k, build in builders.items()}
    if every_route:
        contenders["optax_ext update"] = _contender(update_and_apply, ours, *arrays)
        fallback = factory(RATE, backend="xla", **storage)
        contenders["optax_ext xla"] = _contender(optax_ext.step, fallback, *arrays)
    # Three copies of the largest tree's state do not fit in 80 GB.
    if torch_is_usable() and shapes is not trees.LLAMA_1B:
        contenders["torch"] = TorchContender(torch_name, torch_options | {"lr": RATE}, *arrays)
    return contenders


def _master(shapes: trees.Shapes) -> Contenders:
    arrays = random_arrays(shapes, "bfloat16")
    return {
        "optax": JaxContender(*with_float32_copy(optax.adamw(RATE)), *arrays),
        "optax_ext": _contender(optax_ext.step, optax_ext.adamw(RATE), *arrays),
        "optax_ext update": _contender(update_and_apply, optax_ext.adamw(RATE), *arrays),
    }


def _guarded(shapes: trees.Shapes) -> Contenders:
    arrays = random_arrays(shapes, "float32")
    theirs = optax.apply_if_finite(clipped(optax.adamw(RATE)), 10)
    ours = functools.partial(optax_ext.adamw, RATE, clip_norm=1.0, skip_nonfinite=True)
    contenders: Contenders = {
        "optax": _contender(update_and_apply, theirs, *arrays),
        "optax_ext": _contender(optax_ext.step, ours(), *arrays),
        "optax_ext xla": _contender(optax_ext.step, ours(backend="xla"), *arrays),
    }
    contenders["optax_ext"].least_traffic += sum(x.nbytes for x in arrays[1])
    if torch_is_usable():
        contenders["torch"] = TorchContender(*RULES["AdamW"][2:], *arrays, clips=True)
    return contenders


def _compact(shapes: trees.Shapes, storage: dict[str, Any]) -> Contenders:
    ours = optax_ext.adamw(RATE, **storage)
    return {
        "optax": _contender(update_and_apply, optax.adamw(RATE), *random_arrays(shapes, "float32")),
        "optax_ext": _contender(optax_ext.step, ours, *random_arrays(shapes, "bfloat16")),
        "optax_ext update": _contender(update_and_apply, ours, *random_arrays(shapes, "bfloat16")),
    }


def _three_bytes_beside_five(shapes: trees.Shapes) -> Contenders:
    contenders = _compact(shapes, COMPACT["5 bytes"])
    ours = optax_ext.adamw(RATE, **COMPACT["3 bytes"])
    arrays = random_arrays(shapes, "bfloat16")
    return contenders | {"optax_ext 3 bytes": _contender(optax_ext.step, ours, *arrays)}


def _muon(shapes: trees.Shapes) -> Contenders:
    arrays = random_arrays(shapes, "float32")
    contenders: Contenders = {
        "optax": _contender(update_and_apply, optax.contrib.muon(RATE), *arrays),
        "optax_ext": _contender(update_and_apply, optax_ext.muon(RATE, matrices=True), *arrays),
    }
    if torch_is_usable():
        contenders["torch"] = TorchContender("Muon", {"lr": RATE, "weight_decay": 0}, *arrays)
    return contenders


def _behind_optaxs_clip(shapes: trees.Shapes) -> Contenders:
    arrays, ours = random_arrays(shapes, "float32"), clipped(optax_ext.adamw(RATE))
    return {
        "optax": _contender(update_and_apply, clipped(optax.adamw(RATE)), *arrays),
        "optax_ext": _contender(optax_ext.step, ours, *arrays),
        "optax_ext update": _contender(update_and_apply, ours, *arrays),
    }


def _fused(shapes: trees.Shapes, tx: Any, *, beside_own: bool = False) -> Contenders:
    arrays = random_arrays(shapes, "float32")
    contenders = {
        "optax": _contender(update_and_apply, tx, *arrays),
        "optax_ext": _contender(optax_ext.step, optax_ext.fuse(tx), *arrays),
    }
    if beside_own:
        contenders["optax_ext adamw"] = _contender(optax_ext.step, optax_ext.adamw(RATE), *arrays)
    return contenders


def _fused_in_8_bits(shapes: trees.Shapes, tx: Any) -> Contenders:
    """With bfloat16 weights, beside float32 Optax."""
    contenders = {"optax": _contender(update_and_apply, tx, *random_arrays(shapes, "float32"))}
    masters = {
        "optax_ext": "int8",
        "optax_ext float32 master": "float32",
        "optax_ext no master": None,
    }
    for name, master in masters.items():
        ours = optax_ext.fuse(tx, state_dtype="int8", master_weights=master)
        contenders[name] = _contender(optax_ext.step, ours, *random_arrays(shapes, "bfloat16"))
    return contenders


def _window(shapes: trees.Shapes, every: int) -> Contenders:
    arrays = random_arrays(shapes, "float32")
    theirs = optax.MultiSteps(optax.adamw(RATE), every)
    ours = optax_ext.accumulate(optax_ext.adamw(RATE), every)
    contenders = {
        "optax": _contender(update_and_apply, theirs, *arrays),
        "optax_ext": _contender(optax_ext.step, ours, *arrays),
    }
    for contender in contenders.values():
        contender.calls_in_a_step = every
        contender.least_traffic = (3 * every + 7) * sum(x.nbytes for x in arrays[1])
    return contenders


def _lazy_rows() -> Contenders:
    (table,), ids = (
        _random(trees.TABLE, "float32", 0),
        np.random.default_rng(0).integers(10**6, size=1024),
    )
    grad = optax_ext.RowGrad(jnp.asarray(ids), *_random([(1024, 64)], "float32", 1))
    dense = jnp.zeros_like(table).at[ids].add(grad.rows)
    ours = _contender(optax_ext.step, optax_ext.adam(RATE, lazy=True), table, grad)
    ours.least_traffic = 7 * 1024 * 64 * 4
    return {
        "optax": _contender(update_and_apply, optax.adam(RATE), table, dense),
        "optax_ext": ours,
    }


def _without_dispatch(shapes: trees.Shapes) -> Contenders:
    """Many steps in each call, so that the host's work on thousands of arguments does not count."""
    arrays = random_arrays(shapes, "float32")

    def contender(step: Any, tx: Any) -> JaxContender:
        def many(tx: Any, grads: Any, state: Any, params: Any) -> Any:
            return jax.lax.fori_loop(
                0, STEPS_IN_A_CALL, lambda _, c: step(tx, grads, c[1], c[0]), (params, state)
            )

        looped = _contender(many, tx, *arrays)
        looped.least_traffic *= STEPS_IN_A_CALL
        return looped

    return {
        "optax": contender(update_and_apply, optax.adamw(RATE)),
        "optax_ext": contender(optax_ext.step, optax_ext.adamw(RATE)),
    }


def _training_step() -> Contenders:
    params, loss = train_lm.build()
    batch = jnp.asarray(train_lm.split(train_lm.python_manual())[1][: train_lm.BATCH])

    def contender(step: Any, adamw: Any) -> JaxContender:
        def whole(tx: Any, batch: jax.Array, state: Any, params: Any) -> Any:
            return step(tx, jax.grad(loss)(params, batch), state, params)

        return _contender(whole, clipped(adamw(RATE)), params, batch)

    return _mirrored(
        {
            "optax": lambda: contender(update_and_apply, optax.adamw),
            "optax_ext": lambda: contender(optax_ext.step, optax_ext.adamw),
        }
    )


def all_cases() -> Iterator[tuple[str, Callable[[], Contenders]]]:
    """The most telling cases come first, in case time runs out."""
    bind = functools.partial
    large = {"GPT-2": trees.GPT2, "large leaf": trees.LARGE_LEAF}
    large |= {} if jax.default_backend() == "cpu" else {"Llama 1B": trees.LLAMA_1B}
    every = large | {"1000 leaves": trees.SMALL_LEAVES}
    for tree, shapes in every.items():
        for dtype in ("float32", "bfloat16"):
            yield (
                f"{tree}, {dtype}, AdamW",
                bind(_same_storage, shapes, dtype, "AdamW", every_route=tree == "GPT-2"),
            )
    yield (
        f"1000 leaves, {STEPS_IN_A_CALL} steps in a call",
        bind(_without_dispatch, trees.SMALL_LEAVES),
    )
    yield "whole training step", _training_step
    yield "1,024 of 1M rows, lazy", _lazy_rows
    yield "GPT-2, bfloat16 with master", bind(_master, trees.GPT2)
    yield "GPT-2, behind Optax's clip", bind(_behind_optaxs_clip, trees.GPT2)
    yield "GPT-2, clipped and guarded", bind(_guarded, trees.GPT2)
    for tree, shapes in large.items():
        for mode, storage in COMPACT.items():
            yield f"{tree}, {mode}", bind(_compact, shapes, storage)
    yield "GPT-2, 3 bytes beside 5", bind(_three_bytes_beside_five, trees.GPT2)
    yield "one of GPT-2's layers, Muon", bind(_muon, trees.GPT2_LAYER_MATRICES)
    yield "GPT-2, a window of 4", bind(_window, trees.GPT2, 4)
    for name, tx in FUSED.items():
        yield f"GPT-2, fused {name}", bind(_fused, trees.GPT2, tx, beside_own=name == "adamw")
    yield "GPT-2, fused lion, 8-bit state", bind(_fused_in_8_bits, trees.GPT2, FUSED["lion"])
    for tree, shapes in every.items():
        for rule in ("AMSGrad", "Adadelta"):
            for dtype in ("float32", "bfloat16"):
                yield (
                    f"{tree}, {dtype}, {rule}",
                    bind(_same_storage, shapes, dtype, rule, every_route=False),
                )
