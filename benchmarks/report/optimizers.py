"""The contenders of each case that times an optimizer alone. "optax" is their baseline."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import optax_ext
from benchmarks import trees
from benchmarks.compiled import update_and_apply
from benchmarks.contenders import (
    JaxContender,
    TorchContender,
    nbytes,
    types,
    with_float32_copy,
)
from benchmarks.optax_factories import adam_chain, clipped
from benchmarks.report.timing import AGAIN, Contenders
from benchmarks.storage import COMPACT, TORCH_STORAGE
from benchmarks.torch_process import TorchOptimizer

RATE, STEPS_IN_A_CALL = 1e-3, 100
_AS_OPTAX = {"lr": RATE, "weight_decay": 1e-4}


class Rule(NamedTuple):
    ours: Any
    optax: Any
    torch: TorchOptimizer


RULES = {
    "AdamW": Rule(
        optax_ext.adamw,
        optax.adamw,
        TorchOptimizer("torch.optim:AdamW", _AS_OPTAX | {"fused": True}),
    ),
    "AMSGrad": Rule(
        functools.partial(optax_ext.adam, amsgrad=True),
        optax.amsgrad,
        TorchOptimizer("torch.optim:Adam", {"lr": RATE, "fused": True, "amsgrad": True}),
    ),
    "Adadelta": Rule(
        optax_ext.adadelta,
        optax.adadelta,
        TorchOptimizer("torch.optim:Adadelta", {"lr": RATE, "foreach": True}),
    ),
}
_STOCHASTIC = _AS_OPTAX | {"bf16_stochastic_round": True}
PEERS = {
    "8 bytes": [
        TorchOptimizer(
            "flashoptim:FlashAdamW", _AS_OPTAX | {"master_weight_bits": 32, "quantize": False}
        )
    ],
    "5 bytes": [
        TorchOptimizer("flashoptim:FlashAdamW", _AS_OPTAX),
        TorchOptimizer("bitsandbytes.optim:AdamW8bit", _AS_OPTAX),
        TorchOptimizer("torchao.optim:AdamW8bit", _STOCHASTIC),
    ],
    "3 bytes": [TorchOptimizer("torchao.optim:AdamW4bit", _STOCHASTIC)],
}
"""The nearest mode of each other package, on bfloat16 weights. Only FlashOptim keeps a master."""
FUSED: dict[str, Any] = {
    "lion": optax.lion(RATE),
    "adamw": optax.adamw(RATE),
    "ademamix": optax.contrib.ademamix(RATE),
    "a clipped chain": clipped(adam_chain(RATE)),
}


def contender(step: Any, tx: Any, params: Any, inputs: Any = None) -> JaxContender:
    """Unless there are other `inputs`, the step takes gradients."""
    inputs = params if inputs is None else inputs
    return JaxContender(tx.init, functools.partial(step, tx), params, inputs)


def _both_routes(tx: Any, params: Any) -> Contenders:
    return {
        "optax_ext": contender(optax_ext.step, tx, params),
        "optax_ext update": contender(update_and_apply, tx, params),
    }


def _in_torch(optimizer: TorchOptimizer, params: Any, *, clips: bool = False) -> Contenders:
    """Nothing, if its package is missing or has no code for this device."""
    package = optimizer.package
    platforms = {"gpu"} if package == "flashoptim" else {"cpu", "gpu"}
    is_installed = importlib.util.find_spec(package) and importlib.util.find_spec("torch")
    if not is_installed or jax.default_backend() not in platforms:
        return {}
    return {package: TorchContender(optimizer, params, clips=clips)}


def _mirrored(builders: dict[str, Callable[[], JaxContender]]) -> Contenders:
    """Where the host's work counts, the one built first gains. So each is built early and late."""
    early = {name: build() for name, build in builders.items()}
    return early | {name + AGAIN: build() for name, build in reversed(builders.items())}


def copy(shapes: trees.Shapes) -> Contenders:
    """XLA rewrites one array in place."""
    (kind,) = types(shapes, "float32")
    return {"copy": JaxContender(lambda _: (), lambda _, state, x: (-x, state), kind, ())}


def same_storage(shapes: trees.Shapes, dtype: str, rule: str, *, every_route: bool) -> Contenders:
    factory, theirs, in_torch = RULES[rule]
    storage = TORCH_STORAGE if dtype == "bfloat16" else {}
    ours, params = factory(RATE, **storage), types(shapes, dtype)
    builders = {
        "optax": lambda: contender(update_and_apply, theirs(RATE), params),
        "optax_ext": lambda: contender(optax_ext.step, ours, params),
    }
    is_small = shapes == trees.SMALL_LEAVES
    contenders = _mirrored(builders) if is_small else {k: build() for k, build in builders.items()}
    if every_route:
        contenders["optax_ext update"] = contender(update_and_apply, ours, params)
        fallback = factory(RATE, backend="xla", **storage)
        contenders["optax_ext xla"] = contender(optax_ext.step, fallback, params)
    return contenders | _in_torch(in_torch, params)


def master(shapes: trees.Shapes) -> Contenders:
    params = types(shapes, "bfloat16")
    return {
        "optax": JaxContender(*with_float32_copy(optax.adamw(RATE)), params, params),
        **_both_routes(optax_ext.adamw(RATE), params),
        **_in_torch(RULES["AdamW"].torch, types(shapes, "float32")),
    }


def guarded(shapes: trees.Shapes) -> Contenders:
    params = types(shapes, "float32")
    theirs = optax.apply_if_finite(clipped(optax.adamw(RATE)), 10)
    ours = functools.partial(optax_ext.adamw, RATE, clip_norm=1.0, skip_nonfinite=True)
    contenders: Contenders = {
        "optax": contender(update_and_apply, theirs, params),
        "optax_ext": contender(optax_ext.step, ours(), params),
        "optax_ext xla": contender(optax_ext.step, ours(backend="xla"), params),
    }
    contenders["optax_ext"].least_traffic += nbytes(params)
    return contenders | _in_torch(RULES["AdamW"].torch, params, clips=True)


def compact(shapes: trees.Shapes, mode: str) -> Contenders:
    """Optax and PyTorch have float32 weights."""
    wide, narrow = types(shapes, "float32"), types(shapes, "bfloat16")
    contenders = {
        "optax": contender(update_and_apply, optax.adamw(RATE), wide),
        **_both_routes(optax_ext.adamw(RATE, **COMPACT[mode]), narrow),
        **_in_torch(RULES["AdamW"].torch, wide),
    }
    for peer in PEERS[mode]:
        contenders |= _in_torch(peer, narrow)
    return contenders


def muon(shapes: trees.Shapes) -> Contenders:
    params = types(shapes, "float32")
    return {
        "optax": contender(update_and_apply, optax.contrib.muon(RATE), params),
        "optax_ext": contender(update_and_apply, optax_ext.muon(RATE, matrices=True), params),
        **_in_torch(TorchOptimizer("torch.optim:Muon", {"lr": RATE, "weight_decay": 0}), params),
    }


def behind_optaxs_clip(shapes: trees.Shapes) -> Contenders:
    params = types(shapes, "float32")
    return {
        "optax": contender(update_and_apply, clipped(optax.adamw(RATE)), params),
        **_both_routes(clipped(optax_ext.adamw(RATE)), params),
    }


def fused(shapes: trees.Shapes, name: str) -> Contenders:
    params = types(shapes, "float32")
    return {
        "optax": contender(update_and_apply, FUSED[name], params),
        "optax_ext": contender(optax_ext.step, optax_ext.fuse(FUSED[name]), params),
    }


def lion_in_8_bits(shapes: trees.Shapes) -> Contenders:
    """With bfloat16 weights, beside float32 Optax."""
    contenders = {"optax": contender(update_and_apply, FUSED["lion"], types(shapes, "float32"))}
    masters = {
        "optax_ext": "int8",
        "optax_ext float32 master": "float32",
        "optax_ext no master": None,
    }
    for name, master_weights in masters.items():
        ours = optax_ext.fuse(FUSED["lion"], state_dtype="int8", master_weights=master_weights)
        contenders[name] = contender(optax_ext.step, ours, types(shapes, "bfloat16"))
    return contenders


def window(shapes: trees.Shapes, every: int) -> Contenders:
    params = types(shapes, "float32")
    theirs = optax.MultiSteps(optax.adamw(RATE), every)
    ours = optax_ext.accumulate(optax_ext.adamw(RATE), every)
    contenders = {
        "optax": contender(update_and_apply, theirs, params),
        "optax_ext": contender(optax_ext.step, ours, params),
    }
    for each in contenders.values():
        each.calls_in_a_step = every
        each.least_traffic = (3 * every + 7) * nbytes(params)
    return contenders


def lazy_rows(shapes: trees.Shapes, rows: int) -> Contenders:
    (table,) = types(shapes, "float32")
    ids = np.random.default_rng(0).integers(table.shape[0], size=rows, dtype=np.int32)
    grad = optax_ext.RowGrad(ids, jax.ShapeDtypeStruct((rows, *table.shape[1:]), "float32"))
    ours = contender(optax_ext.step, optax_ext.adam(RATE, lazy=True), table, grad)
    ours.least_traffic = 7 * nbytes(grad.rows)
    return {"optax": contender(update_and_apply, optax.adam(RATE), table), "optax_ext": ours}


def without_dispatch(shapes: trees.Shapes) -> Contenders:
    """Many steps in each call, so that the host's work on thousands of arguments does not count."""
    params = types(shapes, "float32")
    contenders = {
        "optax": contender(update_and_apply, optax.adamw(RATE), params),
        "optax_ext": contender(optax_ext.step, optax_ext.adamw(RATE), params),
    }
    for each in contenders.values():
        each.loop_within_the_program(STEPS_IN_A_CALL)
    return contenders


def with_backward_pass(step: Any, tx: Any, *, loss: Any, params: Any, batch: Any) -> JaxContender:
    def whole(tx: Any, batch: jax.Array, state: Any, params: Any) -> Any:
        return step(tx, jax.grad(loss)(params, batch), state, params)

    each = contender(whole, tx, params, batch)
    each.least_traffic = None
    return each


def example_step(step: Any, tx: Any) -> JaxContender:
    """A whole training step of the example model, which needs Flax."""
    from examples import train_lm

    params, loss = train_lm.build()
    batch = train_lm.split(train_lm.python_manual())[1][: train_lm.BATCH]
    return with_backward_pass(step, tx, loss=loss, params=params, batch=jax.numpy.asarray(batch))


def example_model() -> Contenders:
    return _mirrored(
        {
            "optax": lambda: example_step(update_and_apply, clipped(optax.adamw(RATE))),
            "optax_ext": lambda: example_step(optax_ext.step, clipped(optax_ext.adamw(RATE))),
        }
    )
