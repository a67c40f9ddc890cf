"""Whole training steps of Llama-shaped models: their time, and their real and compiled peaks."""

import functools
import math
import resource
import sys
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import optax_ext
from benchmarks.compiled import backend_of, kernels, peak_bytes, update_and_apply
from benchmarks.contenders import filled, interleave
from benchmarks.models import Model
from benchmarks.offloaded import host_bytes
from benchmarks.optax_factories import clipped
from benchmarks.report.optimizers import RATE
from benchmarks.report.processes import Measure, Result
from benchmarks.storage import FIVE_BYTES

ROUNDS = 3
BASELINE = "Optax, float32"
_ADAMW = functools.partial(optax_ext.adamw, RATE, **FIVE_BYTES)


class Way(NamedTuple):
    tx: optax.GradientTransformation
    is_early: bool = False
    """Whether it goes through `value_and_step`."""
    has_state_on_host: bool = False
    dtype: str = "bfloat16"


WAYS = {
    "value_and_step, state on the host": Way(_ADAMW(), is_early=True, has_state_on_host=True),
    "update, state on the host": Way(_ADAMW(), has_state_on_host=True),
    "value_and_step": Way(_ADAMW(), is_early=True),
    "value_and_step, clip_in_one_pass": Way(
        optax_ext.clip_in_one_pass(_ADAMW(), 1.0), is_early=True
    ),
    "value_and_step, clip_norm": Way(_ADAMW(clip_norm=1.0), is_early=True),
    "update": Way(_ADAMW()),
    "update, behind Optax's clip": Way(clipped(_ADAMW())),
    BASELINE: Way(optax.adamw(RATE), dtype="float32"),
}
"""In the order of their need for memory. All but the last are in 5 bytes."""


def parameter_count(model: Model) -> int:
    return sum(x.size for x in jax.tree.leaves(model.types("bfloat16")))


def device_bytes() -> float:
    """What JAX may take of an accelerator's memory."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", math.inf)


def _real_peak_bytes() -> int:
    """An accelerator's allocator knows it. On CPU it is the whole process's, compiler included."""
    if statistics := jax.local_devices()[0].memory_stats():
        return statistics["peak_bytes_in_use"]
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class _Training:
    def __init__(self, model: Model, way: Way) -> None:
        self._model, self._way = model, way
        self._device = jax.NamedSharding(jax.sharding.Mesh(jax.local_devices()[:1], "x"), jax.P())
        self._home = self._device
        if way.has_state_on_host:
            self._home = self._device.with_memory_kind("pinned_host")

    def _step(self, params: Any, state: Any, batch: jax.Array) -> Any:
        if self._way.is_early:
            return optax_ext.value_and_step(self._model.loss, self._way.tx)(params, state, batch)
        loss, grads = jax.value_and_grad(self._model.loss)(params, batch)
        return loss, *update_and_apply(self._way.tx, grads, state, params)

    def _placed(self, tree: Any, sharding: jax.NamedSharding) -> Any:
        return jax.tree.map(lambda x: x.update(sharding=sharding if x.ndim else self._device), tree)

    def compile(self) -> None:
        params = self._placed(self._model.types(self._way.dtype), self._device)
        state = self._placed(jax.eval_shape(self._way.tx.init, params), self._home)
        homes = jax.tree.map(lambda x: x.sharding, (params, state))
        # The state is made where the weights are, so they start out in its memory.
        init = jax.jit(self._way.tx.init, out_shardings=homes[1])
        self._init = init.lower(self._placed(params, self._home)).compile()
        step = jax.jit(self._step, donate_argnums=(0, 1), out_shardings=(self._device, *homes))
        batch = self._placed(self._model.batch, self._device)
        self._program = step.lower(params, state, batch).compile()
        self.facts = {
            "backend": backend_of(self._program),
            "compiled_peak_bytes": peak_bytes(self._program),
            "host_bytes": host_bytes(self._program),
            "kernels": len(kernels(self._program)),
        }

    def make_arrays(self) -> None:
        def weight(kind: jax.ShapeDtypeStruct) -> jax.Array:
            return jax.block_until_ready(jax.device_put(filled(kind, seed=0), self._home))

        params = jax.tree.map(weight, self._model.types(self._way.dtype))
        self._state = self._init(params)
        self._params = jax.device_put(params, self._device)
        words = self._model.shapes["embedding"][0]
        tokens = np.random.default_rng(0).integers(words, size=self._model.batch.shape)
        self._batch = jax.device_put(tokens.astype(np.int32), self._device)
        self.losses: list[float] = []

    def run(self, steps: int) -> None:
        for _ in range(steps):
            loss, self._params, self._state = self._program(self._params, self._state, self._batch)
            jax.block_until_ready(self._params)
            self.losses.append(float(loss))


def _measure(training: _Training) -> Result:
    if training.facts["compiled_peak_bytes"] > device_bytes():
        return training.facts | {"fits": False}
    training.make_arrays()
    (seconds,) = interleave({"step": training}, ROUNDS).values()
    if not np.isfinite(training.losses).all():
        raise FloatingPointError(f"The losses were {training.losses}.")
    return training.facts | {
        "fits": True,
        "real_peak_bytes": _real_peak_bytes(),
        "milliseconds": round(1e3 * float(np.median(seconds)), 2),
        "first_losses": [round(x, 4) for x in training.losses[:3]],
    }


def prepare(model: Model, way: str) -> Measure:
    training = _Training(model, WAYS[way])
    training.compile()
    return functools.partial(_measure, training)
