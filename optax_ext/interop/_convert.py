"""From the state of one JAX transformation to that of another."""

import dataclasses

import optax

from optax_ext._frontend.trees import PyTree, float_leaves
from optax_ext._step.masters import read_masters, with_masters
from optax_ext.interop._chains import carry_over, entries, is_optax
from optax_ext.interop._history import History, Run, check_same_entries
from optax_ext.interop._optax import check_not_adamax, read_optax, write_optax
from optax_ext.interop._own import Fresh, read


def _continued(
    state: PyTree, own: Run, fresh: Fresh, params: PyTree, *, is_foreign: bool = False
) -> PyTree:
    # An Optax optimizer that both chains have is copied, whatever else trains its leaves.
    shared, weights = entries(state).keys() & entries(fresh.state).keys(), float_leaves(params)
    theirs, by_text = read_optax(state, shared), {str(name): name for name in weights}
    # A flat dict with keys such as "dense/kernel" stands for the nested one.
    theirs = {k if k in weights else by_text.get(str(k), k): x for k, x in theirs.items()}
    if taken := {
        k: x for k, x in theirs.items() if k in fresh.optimizers and "nu" in fresh.slots(k)
    }:
        check_not_adamax(taken, fresh.optimizers[min(taken)].hyper, refuses=is_foreign)
    run, wanted = (
        theirs | own,
        [*fresh.optimizers, *(read_optax(fresh.state, shared).keys() & weights)],
    )
    check_same_entries("The run", run, wanted, "Pass the parameters that it trained.")
    target = carry_over(state, write_optax(fresh.filled(run), run, params, shared), run)
    return with_masters(target, params, read_masters(state, params))


def _with_maximum(history: History, slots: list[str], *, like_optax: bool) -> History:
    """The history with or without AMSGrad's maximum, as the slots need it."""
    moments = {slot: x for slot, x in history.moments.items() if slot != "nu_max" or slot in slots}
    if "nu_max" not in slots or "nu" not in moments or "nu_max" in moments:
        return dataclasses.replace(history, moments=moments)
    like_optax = history.like_optax if moments["mu"].dtype.kind == "c" else like_optax
    return dataclasses.replace(
        history, moments=moments | {"nu_max": moments["nu"]}, like_optax=like_optax
    )


def convert(
    state: PyTree,
    old_tx: optax.GradientTransformation,
    new_tx: optax.GradientTransformation,
    params: PyTree,
) -> PyTree:
    """Turns a state of `old_tx` into one of `new_tx`, which has other options.

    Narrower storage is rounded to nearest. A new AMSGrad maximum starts at `nu`.
    """
    fresh, run = (
        Fresh(new_tx, params, needs_own=False),
        read(state, old_tx, params, needs_own=False),
    )
    for name in run.keys() & fresh.optimizers.keys():
        like_optax = fresh.optimizers[name].options.rule.couples_complex_parts
        run[name] = _with_maximum(run[name], fresh.slots(name), like_optax=like_optax)
    return _continued(state, run, fresh, params)


def from_optax(state: PyTree, tx: optax.GradientTransformation, params: PyTree) -> PyTree:
    """The state of `tx` that continues an Optax run.

    The state of the other transformations in the chain is carried over too.
    """
    if not any(is_optax(nodes[0]) for nodes in entries(state).values()):
        raise ValueError(
            "The Optax state holds no Adam, AMSGrad or Adadelta state. Pass one that does."
        )
    return _continued(state, {}, Fresh(tx, params), params, is_foreign=True)


def to_optax(
    state: PyTree,
    tx: optax.GradientTransformation,
    optax_tx: optax.GradientTransformation,
    params: PyTree,
) -> PyTree:
    """The state of `optax_tx` that continues the run of `tx`.

    Optax has no master weights, and keeps the moments in the parameters' dtype.
    """
    return _continued(
        state, read(state, tx, params), Fresh(optax_tx, params, needs_own=False), params
    )
