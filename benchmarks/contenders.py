"""Ways to take one optimizer step, behind one interface."""

import math
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from benchmarks.compiled import peak_bytes

Step = Callable[[Any, Any, Any], tuple[Any, Any]]


def _bytes(tree: Any) -> int:
    return sum(x.nbytes for x in jax.tree.leaves(tree))


class JaxContender:
    """A donated `step(inputs, state, params)`, with its own copy of the parameters."""

    calls_in_a_step = 1

    def __init__(self, init: Any, step: Step, params: Any, inputs: Any) -> None:
        params = jax.tree.map(jax.numpy.copy, params)
        self._carry, self._inputs = (params, init(params)), inputs
        jax.clear_caches()
        start = time.perf_counter()
        donated = jax.jit(lambda carry, inputs: step(inputs, carry[1], carry[0]), donate_argnums=0)
        self._step = donated.lower(self._carry, inputs).compile()
        self.facts = {
            "compile_seconds": round(time.perf_counter() - start, 2),
            "peak_bytes": peak_bytes(self._step),
        }
        self.least_traffic = 2 * _bytes(self._carry) + _bytes(inputs)

    @property
    def params(self) -> Any:
        return self._carry[0]

    def run(self, steps: int) -> None:
        for _ in range(steps * self.calls_in_a_step):
            self._carry = self._step(self._carry, self._inputs)
        jax.block_until_ready(self._carry)


class TorchContender:
    """PyTorch's fastest form of an optimizer, on the same kind of device."""

    def __init__(
        self, name: str, options: dict[str, Any], params: Any, grads: Any, *, clips: bool = False
    ) -> None:
        import torch

        self._device = {"cpu": "cpu", "gpu": "cuda"}[jax.default_backend()]
        self._wait = torch.cuda.synchronize if self._device == "cuda" else lambda: None

        def tensor(x: jax.Array) -> Any:
            return torch.tensor(np.asarray(x, np.float32)).to(
                self._device, getattr(torch, x.dtype.name)
            )

        tensors = [tensor(x).requires_grad_() for x in params]
        for param, grad in zip(tensors, grads, strict=True):
            param.grad = tensor(grad)
        self._tensors, self._optimizer = tensors, getattr(torch.optim, name)(tensors, **options)
        self._clip = torch.nn.utils.clip_grad_norm_ if clips else lambda *_, **__: None
        self._bytes = _bytes(params), _bytes(grads)
        self.facts: dict[str, Any] = {}

    @property
    def params(self) -> list[np.ndarray]:
        return [x.detach().float().cpu().numpy() for x in self._tensors]

    @property
    def least_traffic(self) -> int:
        state = sum(x.nbytes for entry in self._optimizer.state.values() for x in entry.values())
        return 2 * (self._bytes[0] + state) + self._bytes[1]

    def run(self, steps: int) -> None:
        for _ in range(steps):
            self._clip(self._tensors, 1.0, foreach=True)
            self._optimizer.step()
        self._wait()


def torch_is_usable() -> bool:
    try:
        import torch
    except ImportError:
        return False
    return {"cpu": True, "gpu": torch.cuda.is_available()}.get(jax.default_backend(), False)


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
