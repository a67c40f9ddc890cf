"""The mark that a weight gets from its uses, with the reason."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from optax_ext._src.inputs.trees import Leaf, is_inexact
from optax_ext._src.optimizers.muon.matrices import Matrix
from optax_ext._src.optimizers.muon.matrices_of.uses import Findings, MatrixUse
from optax_ext._src.optimizers.muon.matrices_of.values import Origins

_NO_MATRIX = "no product uses it as a matrix"


class Judgement(NamedTuple):
    mark: Matrix | bool | None
    """It is None if the trace cannot tell."""
    reason: str
    choices: tuple[Matrix, ...] = ()
    """Then, the marks that the trace leaves open."""


def _as_written(axes: Origins) -> int | tuple[int, ...]:
    return axes[0] if len(axes) == 1 else axes


def _marks(uses: Sequence[MatrixUse], leaf: Leaf, *, stacks_in_doubt: bool) -> list[Matrix]:
    """Those that differ in more than axes of length 1."""
    marks = {}
    for use in uses:
        inputs, outputs = use.settled(stacks_in_doubt=stacks_in_doubt)
        long = tuple(tuple(x for x in axes if np.shape(leaf)[x] > 1) for axes in (inputs, outputs))
        if outputs:
            marks[long] = Matrix(inputs=_as_written(inputs), outputs=_as_written(outputs))
    return list(marks.values())


def _of_hidden(uses: Sequence[MatrixUse], leaf: Leaf) -> Judgement:
    stacked = _marks(uses, leaf, stacks_in_doubt=True)
    joined = _marks(uses, leaf, stacks_in_doubt=False)
    if not stacked:
        return Judgement(False, _NO_MATRIX)
    if len(stacked) > 1:
        reason = f"it is used both as {stacked[0]} and as {stacked[1]}"
        return Judgement(None, reason, choices=tuple(stacked))
    if joined != stacked:
        other = next(x for x in joined if x not in stacked)
        reason = f"the trace fits both {stacked[0]} and {other}, and shows no gate and no heads"
        return Judgement(None, reason, choices=(stacked[0], other))
    if any(use.is_split for use in uses):
        return Judgement(stacked[0], "a hidden layer whose result is split at once: try sections")
    return Judgement(stacked[0], "a hidden layer")


def judge(findings: Findings, weight: int, leaf: Leaf) -> Judgement:
    if not is_inexact(leaf) or jnp.iscomplexobj(leaf):
        return Judgement(False, "it holds no real floats")
    if weight in findings.indexed:
        return Judgement(False, "indexed, as an embedding is")
    uses = findings.uses_of(weight)
    if hidden := [use for use in uses if use.is_hidden]:
        return _of_hidden(hidden, leaf)
    if weight in findings.unread:
        return Judgement(None, findings.unread[weight])
    ends = dict.fromkeys("the first layer" if use.is_first else "the last layer" for use in uses)
    return Judgement(False, " and ".join(ends) or _NO_MATRIX)
