"""Runs an optimizer for PyTorch in a process of its own, which never starts JAX."""

import contextlib
import functools
import math
import multiprocessing
import pkgutil
import traceback
import weakref
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from benchmarks import trees

Leaves = list[tuple[tuple[int, ...], str]]
"""The shape of each, and the name of its dtype."""


class TorchOptimizer(NamedTuple):
    path: str
    """As in "torch.optim:AdamW"."""
    options: dict[str, Any]

    @property
    def package(self) -> str:
        return self.path.partition(":")[0].partition(".")[0]


class Job(NamedTuple):
    optimizer: TorchOptimizer
    leaves: Leaves
    device: str
    clips: bool


class _Training:
    def __init__(self, job: Job) -> None:
        self._job = job

    def can_use_the_device(self) -> bool:
        self._make = pkgutil.resolve_name(self._job.optimizer.path)
        import torch

        return self._job.device == "cpu" or torch.cuda.is_available()

    def _set_up(self, leaves: Leaves) -> None:
        import torch

        @functools.cache
        def tensor(shape: tuple[int, ...], dtype: str, seed: int) -> Any:
            values = trees.random_values(math.prod(shape), seed).astype(np.float32)
            on_host = torch.tensor(np.resize(values, shape))
            return on_host.to(self._job.device, getattr(torch, dtype))

        self._tensors = [tensor(*leaf, seed=0).clone().requires_grad_() for leaf in leaves]
        for param, leaf in zip(self._tensors, leaves, strict=True):
            param.grad = tensor(*leaf, seed=1).clone()
        self._optimizer = self._make(self._tensors, **self._job.optimizer.options)

    def rehearse(self) -> None:
        import torch

        self._set_up(list(dict.fromkeys(self._job.leaves)))
        self.run(1)
        del self._tensors, self._optimizer
        torch.cuda.empty_cache()  # Other cases have the device before this one does.

    def make_arrays(self) -> None:
        self._set_up(self._job.leaves)

    def params(self) -> list[np.ndarray]:
        return [x.detach().float().cpu().numpy() for x in self._tensors]

    def run(self, steps: int) -> None:
        import torch

        for _ in range(steps):
            if self._job.clips:
                torch.nn.utils.clip_grad_norm_(self._tensors, 1.0, foreach=True)
            self._optimizer.step()
        if self._job.device == "cuda":
            torch.cuda.synchronize()


def _serve(job: Job, connection: Connection) -> None:
    """It ends with the connection, and so with the process that started it."""
    training = _Training(job)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            method, args = connection.recv()
            try:
                answer = getattr(training, method)(*args), None
            except Exception as error:
                traceback.print_exception(error)
                answer = None, f"{type(error).__name__}: {error}"
            connection.send(answer)


class TorchError(Exception):
    """It has the name and the text of the error in the other process."""


class Process:
    def __init__(self, job: Job) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(job, theirs), daemon=True)
        self._process.start()
        theirs.close()
        weakref.finalize(self, self._process.kill)

    def call(self, method: str, *args: Any) -> Any:
        """The result of that method of `_Training`."""
        try:
            self._connection.send((method, args))
            result, error = self._connection.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            result, error = None, f"its process ended with status {self._process.exitcode}"
        if error:
            raise TorchError(error)
        return result
