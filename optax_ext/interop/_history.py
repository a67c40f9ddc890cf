"""A run's state in no particular format, which every conversion passes through."""

import dataclasses
from collections.abc import Collection, Iterable
from typing import Any

import jax

from optax_ext._trees import Tree, is_inexact


@dataclasses.dataclass(frozen=True)
class History:
    """What an optimizer remembers of one leaf."""

    moments: dict[str, Any]
    updates: int
    """How many gradients this leaf has had."""
    steps: int
    """The schedule's position."""
    skipped: int = 0
    master: Any = None
    tallies: dict[str, Any] = dataclasses.field(default_factory=dict)
    like_optax: bool = False
    """Whether `nu_max` is bias-corrected, and a complex leaf's `nu` is of |g|²."""


Run = dict[str, History]
"""By the leaf's name."""


def leaf_names(tree: Tree) -> list[str]:
    """Names such as "dense/kernel". NNX's variables add nothing to them."""
    variable = jax.tree_util.GetAttrKey("value")
    keys = [key[:-1] if key[-1:] == (variable,) else key for key in tree.keys]
    return [jax.tree_util.keystr(key, simple=True, separator="/") for key in keys]


def float_leaves(params: Any) -> dict[str, Any]:
    tree = Tree.of(params)
    return {name: x for name, x in zip(leaf_names(tree), tree.leaves, strict=True) if is_inexact(x)}


def check_same_entries(
    what: str, found: Iterable[Any], expected: Collection[Any], remedy: str
) -> None:
    found = set(found)
    missing = [str(name) for name in expected if name not in found]
    extra = sorted(str(name) for name in found.difference(expected))
    findings = [
        f"{verb} {', '.join(names)}"
        for verb, names in (("lacks", missing), ("has the extra", extra))
        if names
    ]
    if findings:
        raise ValueError(f"{what} {' and '.join(findings)}. {remedy}")


def check_shape(what: str, found: tuple[int, ...], expected: tuple[int, ...], remedy: str) -> None:
    if found != expected:
        raise ValueError(f"{what} has shape {found}, but {expected} is needed. {remedy}")


def check_one_count(run: Run, remedy: str) -> None:
    """For an optimizer that corrects the bias of all leaves by one count."""
    steps = max(history.steps for history in run.values())
    for name, history in run.items():
        if history.updates != steps:
            raise ValueError(f"{name} has had {history.updates} updates in {steps} steps. {remedy}")


def check_same_meaning(name: str, history: History, param: Any, *, like_optax: bool) -> None:
    """Raises where Optax's moments and the other frameworks' cannot be turned into each other."""
    if history.like_optax == like_optax:
        return
    remedy = 'No exact continuation exists: Optax\'s runs, and only those, need convention="optax".'
    if "nu_max" in history.moments:
        raise ValueError(
            f"The AMSGrad maximum of {name} is taken after the bias correction in Optax and before "
            f"it elsewhere. {remedy} To restart the maximum, convert to amsgrad=False and back."
        )
    if "nu" in history.moments and param.dtype.kind == "c":
        raise ValueError(
            f"The nu of the complex leaf {name} is of |g|² in Optax and of each part "
            f"elsewhere. {remedy}"
        )
