"""A run's state in no particular format, which every conversion passes through."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping

import numpy as np
from jax.typing import ArrayLike

from optax_ext._src.inputs.trees import Leaf, Name

SAME_ALGORITHM = "Use the same algorithm and amsgrad on both sides."
MUONS_SLOTS = ["mu"]
MOST_HARMLESS_STEPS = 30  # Up to this count, a fresh leaf's steps stay under 1.5 times the rate.


@dataclasses.dataclass(frozen=True)
class History:
    """What an optimizer remembers of one leaf."""

    moments: dict[str, Leaf]
    updates: int
    """How many gradients this leaf has had."""
    steps: int
    """The schedule's position."""
    skipped: int = 0
    tallies: Mapping[str, ArrayLike] = dataclasses.field(default_factory=dict)
    like_optax: bool = False
    """Whether `nu_max` is bias-corrected, and a complex leaf's `nu` is of |g|²."""


Run = dict[Name, History]


def check_complete(
    what: str, *, missing: Collection[object], extra: Collection[object], remedy: str
) -> None:
    findings = [
        f"{verb} {', '.join(map(str, names))}"
        for verb, names in (("lacks", missing), ("has the extra", extra))
        if names
    ]
    if findings:
        raise ValueError(f"{what} {' and '.join(findings)}. {remedy}")


def check_same_entries(
    what: str, found: Iterable[object], expected: Collection[object], remedy: str
) -> None:
    found = set(found)
    missing = [name for name in expected if name not in found]
    extra = sorted(map(str, found.difference(expected)))
    check_complete(what, missing=missing, extra=extra, remedy=remedy)


def check_shape(what: str, found: tuple[int, ...], expected: tuple[int, ...], remedy: str) -> None:
    if found != expected:
        raise ValueError(f"{what} has shape {found}, but {expected} is needed. {remedy}")


def check_one_count(run: Run, leaves: Collection[Name], remedy: str) -> None:
    """For an optimizer that corrects the bias of all its leaves by one count.

    `leaves` are those whose steps that correction makes too long, if they start fresh.
    """
    steps = max(history.steps for history in run.values())
    for name, history in run.items():
        # A leaf that has never had a gradient has no moments for the count to get wrong.
        if history.updates not in (0, steps):
            raise ValueError(f"{name} has had {history.updates} updates in {steps} steps. {remedy}")
    if steps > MOST_HARMLESS_STEPS and (new := set(leaves) - run.keys()):
        raise ValueError(
            f"{min(new)} would start fresh under a count of {steps}, so its first steps could be "
            f"several times too large. {remedy}"
        )


def check_continues(
    name: Name, history: History, param: Leaf, slots: Collection[str], *, like_optax: bool
) -> None:
    """Raises unless an optimizer with these slots would mean the same by the moments."""
    check_same_entries(f"The state of {name}", history.moments, slots, SAME_ALGORITHM)
    for slot, x in history.moments.items():
        check_shape(
            f"The {slot} of {name}", np.shape(x), np.shape(param), "Pass the run's parameters."
        )
    remedy = 'No exact continuation exists: Optax\'s runs, and only those, need convention="optax".'
    if history.like_optax != like_optax and "nu_max" in slots:
        raise ValueError(
            f"The AMSGrad maximum of {name} is taken after the bias correction in Optax and before "
            f"it elsewhere. {remedy} To restart the maximum, convert to amsgrad=False and back."
        )
    if history.like_optax != like_optax and "nu" in slots and np.iscomplexobj(param):
        raise ValueError(
            f"The nu of the complex leaf {name} is of |g|² in Optax and of each part "
            f"elsewhere. {remedy}"
        )
