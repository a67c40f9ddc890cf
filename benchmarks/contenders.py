"""Ways to take one optimizer step, behind one interface.

A contender first compiles, which needs next to no memory on the device, and only then makes its
arrays. So many can compile side by side.
"""

import abc
import contextlib
import functools
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import torch_process, trees
from benchmarks.compiled import backend_of, peak_bytes
from benchmarks.torch_process import TorchOptimizer
from pallas_kernels.backends.gpu import config
from pallas_kernels.tasks.barriers import fenced

Step = Callable[[Any, Any, Any], tuple[Any, Any]]


def types(shapes: trees.Shapes, dtype: str) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def _random(kind: jax.ShapeDtypeStruct, seed: int) -> jax.Array:
    return _repeated(trees.random_values(kind.size, seed).astype(kind.dtype), kind.shape)


_repeated = jax.jit(jnp.resize, static_argnums=1)


def filled(tree: Any, seed: int) -> Any:
    """Random arrays in place of types, and copies in place of arrays."""

    def fill(x: Any) -> jax.Array:
        return _random(x, seed) if isinstance(x, jax.ShapeDtypeStruct) else jnp.array(x)

    return jax.tree.map(fill, tree)


@functools.lru_cache(maxsize=2)
def _gradients(kinds: tuple[jax.ShapeDtypeStruct, ...]) -> list[jax.Array]:
    """The contenders of a case share them."""
    return filled(list(kinds), seed=1)


def nbytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


class Unavailable(Exception):
    """A peer cannot use this device, which is no failure."""


class Contender(abc.ABC):
    """Its methods are called in this order."""

    facts: dict[str, Any]
    least_traffic: int | None = None
    """The bytes that a step has to read and write, if they are known."""
    repeats = 1
    """How many steps it takes for each that `run` is asked for."""

    def loop_within_the_program(self, repeats: int) -> None:  # noqa: B027
        """If it can, so that the host's work on each call's many arguments does not count."""

    @abc.abstractmethod
    def compile(self) -> None: ...

    @abc.abstractmethod
    def rehearse(self) -> None:
        """Has all else compiled that it will need, by trying it on one array of each shape."""

    @abc.abstractmethod
    def make_arrays(self) -> None: ...

    @abc.abstractmethod
    def run(self, steps: int) -> None:
        """It returns once the device is done."""


class JaxContender(Contender):
    """A donated `step(inputs, state, params)`. Types stand for random arrays."""

    calls_in_a_step = 1
    gpu_config: config.Config | None = None

    def __init__(self, init: Any, step: Step, params: Any, inputs: Any) -> None:
        self._init, self._step = init, step
        self._carry, self._inputs = (params, jax.eval_shape(init, params)), inputs
        self.least_traffic = 2 * nbytes(self._carry) + nbytes(inputs)

    def loop_within_the_program(self, repeats: int) -> None:
        self.repeats = max(self.repeats, repeats)

    def _call(self, carry: Any, inputs: Any) -> Any:
        if self.repeats == 1:
            return self._step(inputs, *carry[::-1])

        def once(number: jax.Array, carry: Any) -> Any:
            # Or XLA could do the work on the gradients once, ahead of the loop.
            own, _ = fenced((inputs, number))
            return self._step(own, *carry[::-1])

        return jax.lax.fori_loop(0, self.repeats, once, carry)

    def compile(self) -> None:
        jax.clear_caches()
        donated = jax.jit(self._call, donate_argnums=0)
        with config.using(self.gpu_config) if self.gpu_config else contextlib.nullcontext():
            start = time.perf_counter()
            self._program = donated.lower(self._carry, self._inputs).compile()
            seconds = time.perf_counter() - start
        self.facts = {
            "backend": backend_of(self._program),
            "compile_seconds": round(seconds, 2),
            "peak_bytes": peak_bytes(self._program),
        }

    def rehearse(self) -> None:
        if isinstance(self._carry[0], list):
            self._init(filled(list(dict.fromkeys(self._carry[0])), seed=0))

    def make_arrays(self) -> None:
        params = filled(self._carry[0], seed=0)
        self._carry = params, self._init(params)
        leaves, structure = jax.tree.flatten(self._inputs)
        are_types = all(isinstance(x, jax.ShapeDtypeStruct) for x in leaves)
        leaves = _gradients(tuple(leaves)) if are_types else filled(leaves, seed=1)
        self._inputs = jax.tree.unflatten(structure, leaves)

    @property
    def params(self) -> Any:
        return self._carry[0]

    def run(self, steps: int) -> None:
        for _ in range(steps * self.calls_in_a_step):
            self._carry = self._program(self._carry, self._inputs)
        jax.block_until_ready(self._carry)


class TorchContender(Contender):
    """An optimizer for PyTorch, on the same kind of device and with the same values.

    It runs in a process of its own, so that it shares no CUDA library and no crash with JAX.
    """

    def __init__(self, optimizer: TorchOptimizer, params: Any, *, clips: bool = False) -> None:
        self._job = torch_process.Job(
            optimizer=optimizer,
            leaves=[(kind.shape, kind.dtype.name) for kind in params],
            device={"cpu": "cpu", "gpu": "cuda"}[jax.default_backend()],
            clips=clips,
        )
        self.facts = {"backend": "torch"}

    def compile(self) -> None:
        """Any kernels that it compiles, it compiles in its first step."""
        self._process = torch_process.Process(self._job)
        if not self._process.call("can_use_the_device"):
            raise Unavailable

    def rehearse(self) -> None:
        self._process.call("rehearse")

    def make_arrays(self) -> None:
        self._process.call("make_arrays")

    @property
    def params(self) -> list[np.ndarray]:
        return self._process.call("params")

    def run(self, steps: int) -> None:
        self._process.call("run", steps)


def with_float32_copy(tx: optax.GradientTransformation) -> tuple[Any, Step]:
    """What an Optax user writes by hand to train 16-bit weights."""

    def init(params: Any) -> Any:
        master = optax.tree.cast(params, "float32")
        return master, tx.init(master)

    def step(grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        master, inner = state
        updates, inner = tx.update(optax.tree.cast(grads, "float32"), inner, master)
        master = optax.apply_updates(master, updates)
        return optax.tree.cast_like(master, params), (master, inner)

    return init, step


def made_ready(contenders: dict[str, Any]) -> dict[str, Any]:
    for contender in contenders.values():
        contender.compile()
        contender.make_arrays()
    return contenders


def interleave(contenders: dict[str, Any], rounds: int) -> dict[str, np.ndarray]:
    """Seconds for a step in each round. Within a round, contenders take turns of at least 50 ms."""

    def seconds(contender: Any, steps: int) -> float:
        start = time.perf_counter()
        contender.run(steps)
        return (time.perf_counter() - start) / steps

    for contender in contenders.values():
        contender.run(2)
    steps = {
        name: math.ceil(0.05 / seconds(contender, 1)) for name, contender in contenders.items()
    }
    table = [[seconds(contenders[name], steps[name]) for name in contenders] for _ in range(rounds)]
    return dict(zip(contenders, np.array(table).T, strict=True))
