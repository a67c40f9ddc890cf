"""Times the contenders of a case in turns. One that fails is left out, with its error."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

import optax_ext
from benchmarks.contenders import Contender, Unavailable, interleave
from benchmarks.report.processes import Measure, described

Contenders = dict[str, Contender]

AGAIN = ", again"
"""Marks a second copy of a contender. Their times are averaged."""
BASELINES = ("optax", "torch", "optax_ext")


def ratios(times: dict[str, np.ndarray]) -> dict[str, dict[str, float]]:
    """For each contender, the medians over the rounds of its time, and of that over a peer's."""
    seconds = {k: (x + times.get(k + AGAIN, x)) / 2 for k, x in times.items() if AGAIN not in k}
    return {
        who: {"milliseconds": round(1e3 * float(np.median(own)), 4)}
        | {
            f"time_vs_{peer}": round(float(np.median(own / seconds[peer])), 4)
            for peer in BASELINES
            if peer in seconds
        }
        for who, own in seconds.items()
    }


def _drop_failing(
    contenders: Contenders, action: Callable[[Contender], None], errors: dict[str, str]
) -> None:
    for who in list(contenders):
        try:
            action(contenders[who])
        except Unavailable:
            del contenders[who]
        except Exception as error:
            errors[who] = described(error)
            del contenders[who]


def _seconds(contenders: Contenders, errors: dict[str, str], rounds: int) -> dict[str, np.ndarray]:
    """For one step in each round. If a contender fails midway, the others start again."""
    try:
        times = interleave(contenders, rounds) if contenders else {}
    except Exception:
        count = len(contenders)
        _drop_failing(contenders, lambda contender: contender.run(1), errors)
        if len(contenders) == count:
            raise
        return _seconds(contenders, errors, rounds)
    return {who: seconds / contenders[who].repeats for who, seconds in times.items()}


def _measure(contenders: Contenders, errors: dict[str, str], rounds: int) -> dict[str, Any]:
    _drop_failing(contenders, lambda contender: contender.make_arrays(), errors)
    _drop_failing(contenders, lambda contender: contender.run(1), errors)
    runs = ratios(_seconds(contenders, errors, rounds))
    for who, run in runs.items():
        run |= contenders[who].facts
        if traffic := contenders[who].least_traffic:
            run["bytes_per_second"] = round(1e3 * traffic / run["milliseconds"])
    return {"runs": runs, "errors": errors}


def prepare(build: Callable[[], Contenders], rounds: int, steps_in_a_call: int = 1) -> Measure:
    # The kernel's self-check runs once in a process, and belongs to no contender's compile time.
    optax_ext.explain(optax_ext.adam(1e-3), jnp.ones((64, 64)))
    contenders, errors = build(), {}
    for contender in contenders.values():
        contender.loop_within_the_program(steps_in_a_call)
    _drop_failing(contenders, lambda contender: contender.compile(), errors)
    _drop_failing(contenders, lambda contender: contender.rehearse(), errors)
    return functools.partial(_measure, contenders, errors, rounds)
