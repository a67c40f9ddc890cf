"""Runs each case in a process of its own: several compile side by side, and then each runs alone.

So a crash, a hang or a leak costs one case, and each process has a peak of memory of its own.
"""

import contextlib
import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

Result = dict[str, Any]
"""What was measured, or an "error"."""
Measure = Callable[[], Result]
Prepare = Callable[[], Measure]
"""It compiles a case. It must survive pickling."""

OUT_OF_TIME = "out of time"
_SECONDS_TO_EXIT = 5


class Limits(NamedTuple):
    side_by_side: int
    seconds_in_all: float
    seconds_to_compile: float
    seconds_to_measure: float


def described(error: Exception) -> str:
    traceback.print_exception(error)
    return f"{type(error).__name__}: {error}"[:1000]


def _serve(prepare: Prepare, connection: Connection) -> None:
    try:
        measure = prepare()
        connection.send({})
        connection.recv()
        connection.send(measure())
    except Exception as error:
        connection.send({"error": described(error)})


class _Worker:
    def __init__(self, prepare: Prepare) -> None:
        context = multiprocessing.get_context("spawn")  # JAX does not survive a fork.
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(prepare, theirs))
        self._process.start()
        theirs.close()

    def answer(self, deadline: float) -> Result:
        """An empty one says that it has compiled."""
        try:
            if self._connection.poll(max(deadline - time.monotonic(), 0)):
                return self._connection.recv()
        except (EOFError, ConnectionError):
            self._process.join(_SECONDS_TO_EXIT)
            return {"error": f"its process ended with status {self._process.exitcode}"}
        return {"error": OUT_OF_TIME}

    def measure(self, deadline: float) -> Result:
        with contextlib.suppress(ConnectionError):  # `answer` then tells how it has ended.
            self._connection.send(None)
        return self.answer(deadline)

    def stop(self) -> None:
        """The device's memory is free once the process is gone."""
        self._process.kill()
        self._process.join(_SECONDS_TO_EXIT)


def _run_group(
    cases: Mapping[str, Prepare], limits: Limits, end: float
) -> Iterator[tuple[str, Result]]:
    with contextlib.ExitStack() as cleanup:
        workers = {}
        for name, prepare in cases.items():
            workers[name] = _Worker(prepare)
            cleanup.callback(workers[name].stop)
        # A slow compilation must leave time to measure the cases that are ready.
        now = time.monotonic()
        compiled_by = now + min(limits.seconds_to_compile, 0.75 * (end - now))
        for name, worker in list(workers.items()):
            if failure := worker.answer(compiled_by):
                workers.pop(name).stop()
                yield name, failure
        for name, worker in workers.items():
            result = worker.measure(min(time.monotonic() + limits.seconds_to_measure, end))
            worker.stop()
            yield name, result


def run(cases: Mapping[str, Prepare], limits: Limits) -> Iterator[tuple[str, Result]]:
    """Each case's result, as soon as it is known. No group is started once time has run out."""
    end, names = time.monotonic() + limits.seconds_in_all, list(cases)
    for start in range(0, len(names), limits.side_by_side):
        group = {name: cases[name] for name in names[start : start + limits.side_by_side]}
        if time.monotonic() < end:
            yield from _run_group(group, limits, end)
        else:
            yield from ((name, {"error": OUT_OF_TIME}) for name in group)
