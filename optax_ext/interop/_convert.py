"""From the state of one JAX transformation to that of another."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from optax_ext._src.inputs.trees import Leaf, Name, PyTree, Tree, float_leaves
from optax_ext._src.optimizers.fuse.state import with_codes_like, without_codes
from optax_ext._src.state.masters import read_masters, stored_masters, with_masters
from optax_ext.interop._chains import carry_over, entries, is_optax, warn_of_lost
from optax_ext.interop._history import History, Run, check_same_entries
from optax_ext.interop._optax import check_not_adamax, read_optax, write_optax
from optax_ext.interop._own import Fresh, decay_rates, read
from optax_ext.interop._reshaping import (
    cropped,
    fields_to_seed,
    grown,
    placed_as_before,
    where_the_state_is,
)
from optax_ext.interop._switching import Slots, into_muon, leaving_muon, out_of_muon, with_maximum
from pallas_kernels.tasks.memory import in_device_memory
from pallas_kernels.tasks.placing import placed_like


def _with_fresh_rows(history: History, param: Leaf, seeded: tuple[str, ...]) -> History:
    zeros = jnp.zeros_like(in_device_memory(param))
    moments = {
        slot: grown(x, zeros, is_seeded=slot in seeded) for slot, x in history.moments.items()
    }
    return dataclasses.replace(history, moments=moments)


def _masters(state: PyTree, params: PyTree) -> dict[Name, jax.Array]:
    """The exact weights. Where a leaf has grown, the new part has only its own digits."""
    tree, shapes = Tree.of(params), {k: x.shape for k, x in stored_masters(state).items()}
    as_before = tree.build(
        cropped(x, shapes[k]) if k in shapes else x for k, x in tree.by_name.items()
    )
    return {k: grown(x, tree.by_name[k]) for k, x in read_masters(state, as_before).items()}


def _continued(
    state: PyTree,
    own: Run,
    fresh: Fresh,
    params: PyTree,
    *,
    is_foreign: bool = False,
    adapt: Callable[[Run, Slots], Run] | None = None,
) -> PyTree:
    """With `adapt`, the leaves, their shapes and their algorithms may change."""
    same_leaves = adapt is None
    state = without_codes(in_device_memory(state))
    blank = without_codes(fresh.state)
    # An Optax optimizer that both chains have is copied, whatever else trains its leaves.
    shared, weights = entries(state).keys() & entries(blank).keys(), float_leaves(params)
    theirs, by_text = read_optax(state, shared), {str(name): name for name in weights}
    # A flat dict with keys such as "dense/kernel" stands for the nested one.
    theirs = {k if k in weights else by_text.get(str(k), k): x for k, x in theirs.items()}
    if taken := [k for k in theirs if k in fresh.optimizers and "nu" in fresh.slots(k)]:
        hyper = fresh.optimizers[taken[0]].hyper
        check_not_adamax({k: theirs[k] for k in taken}, hyper, refuses=is_foreign)

    run = theirs | own
    wanted = {k: list(x.moments) for k, x in read_optax(blank, shared).items() if k in weights}
    wanted |= {name: fresh.slots(name) for name in fresh.optimizers}
    if same_leaves or (run and run.keys().isdisjoint(weights)):
        check_same_entries("The run", run, wanted, "Pass the parameters that it trained.")
    warn_of_lost(run.keys() - wanted)
    run = {name: run[name] for name in wanted if name in run}
    if adapt:
        run, seeded = adapt(run, wanted), fields_to_seed(state)
        run = {name: _with_fresh_rows(x, weights[name], seeded) for name, x in run.items()}
    target = write_optax(without_codes(fresh.filled(run)), run, params, shared)
    target = carry_over(state, target, run, params, same_leaves=same_leaves)
    target = with_masters(target, params, _masters(state, params))
    return jax.tree.map(placed_like, with_codes_like(target, fresh.state), fresh.state)


def convert(
    state: PyTree,
    old_tx: optax.GradientTransformation,
    new_tx: optax.GradientTransformation,
    params: PyTree,
) -> PyTree:
    """Turns a state of `old_tx` into one of `new_tx`, which has other options or leaves.

    Narrower storage is rounded to nearest. A new AMSGrad maximum starts at `nu`. A leaf that only
    `new_tx` trains starts fresh, for which Adam needs `per_leaf_count=True`. A warning names the
    leaves whose state is dropped. In a leaf that has grown, the new rows or columns start with no
    momentum, and after 30 steps with the leaf's largest `nu`. Each array stays on its devices and
    in its memory. Either side may be wrapped in `accumulate` or `fuse`, or be plain Optax.

    A leaf that goes from Adam to Muon, or back, keeps its momentum. Adam's `nu` is then estimated
    from that, so that the first steps are about as long as those of the other leaves.

    Args:
        state: The state of `old_tx`.
        old_tx: The transformation that the run has used.
        new_tx: The transformation to continue with.
        params: The parameters of `new_tx`, as they are at this point of the run.
    """
    fresh = Fresh(new_tx, where_the_state_is(params, state), needs_own=False)

    def adapt(run: Run, slots: Slots) -> Run:
        run = into_muon(run, slots)
        if leaving := leaving_muon(run, slots):
            old, new = (decay_rates(tx, params) for tx in (old_tx, new_tx))
            run = out_of_muon(run, leaving, old=old, new=new)
        for name, history in run.items():
            own = fresh.optimizers.get(name)
            like_optax = own is None or own.options.rule.couples_complex_parts
            run[name] = with_maximum(history, slots[name], like_optax=like_optax)
        return run

    run = read(state, old_tx, params, needs_own=False)
    return placed_as_before(_continued(state, run, fresh, params, adapt=adapt), state)


def from_optax(state: PyTree, tx: optax.GradientTransformation, params: PyTree) -> PyTree:
    """The state of `tx` that continues an Optax run.

    The state of the other transformations in the chain is carried over too.
    """
    if not any(is_optax(nodes[0]) for nodes in entries(state).values()):
        raise ValueError(
            "The Optax state holds no Adam, AMSGrad, Adadelta or Muon state. Pass one that does."
        )
    fresh = Fresh(tx, where_the_state_is(params, state), needs_own=False)
    return _continued(state, {}, fresh, params, is_foreign=True)


def to_optax(
    state: PyTree,
    tx: optax.GradientTransformation,
    optax_tx: optax.GradientTransformation,
    params: PyTree,
) -> PyTree:
    """The state of `optax_tx` that continues the run of `tx`.

    Optax has no master weights, and keeps the moments in the parameters' dtype.
    """
    run = read(state, tx, params, needs_own=False)
    fresh = Fresh(optax_tx, where_the_state_is(params, state), needs_own=False)
    return _continued(state, run, fresh, params)
