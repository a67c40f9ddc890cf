"""From and to the `state_dict()` of PyTorch's Adam, AdamW and Adadelta, and from Muon's."""

import copy
import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np
import optax

from optax_ext._src.inputs.trees import Name, PyTree, float_leaves
from optax_ext._src.optimizers.fuse.state import with_codes_like, without_codes
from optax_ext.interop._chains import carry_over
from optax_ext.interop._history import (
    SAME_ALGORITHM,
    History,
    Run,
    check_continues,
    check_same_entries,
)
from optax_ext.interop._naming import Names, Naming, StateDict, Transposed, to_numpy
from optax_ext.interop._optax import read_optax, write_optax
from optax_ext.interop._own import Fresh, read
from pallas_kernels.tasks.placing import placed_like

_ENTRIES = {
    "mu": "exp_avg",
    "nu": "exp_avg_sq",
    "nu_max": "max_exp_avg_sq",
    "e_g": "square_avg",
    "e_x": "acc_delta",
}


def _locate(state_dict: StateDict, naming: Naming) -> dict[Name, tuple[int | str, StateDict]]:
    """Each leaf's key in the state, and its group. A distributed checkpoint's keys are names."""
    if not {"state", "param_groups"} <= state_dict.keys():
        raise ValueError('The dict lacks "state" or "param_groups". Pass optimizer.state_dict().')
    by_key, by_name = {}, {}
    for group in state_dict["param_groups"]:
        # RAdam's state has the same entries as Adam's. Only its options differ.
        if {"betas", "foreach"} <= group.keys() and "amsgrad" not in group:
            raise ValueError(
                "The state_dict is that of RAdam or another variant, whose steps Adam does not "
                "continue. Pass one of Adam, AdamW or Adadelta, or start afresh."
            )
        for key, name in zip(
            group["params"], group.get("param_names", group["params"]), strict=True
        ):
            by_key[str(key)] = by_name[str(name)] = key, group
    # A parameter may be named by digits, so only an integer is sure to mean an index.
    places = {
        leaf: (by_name if name in by_name else by_key).get(str(name))
        for leaf, name in naming.foreign.items()
    }
    claimed = [place[0] for place in places.values() if place]
    stateful = set(map(str, state_dict["state"]))
    # A frozen parameter has no state, and needs no leaf.
    extra = [k for k, (key, _) in by_name.items() if key not in claimed and str(key) in stateful]
    found = [naming.foreign[leaf] for leaf, place in places.items() if place]
    remedy = "Map each leaf to its PyTorch name or index with names=."
    check_same_entries("The PyTorch optimizer", [*found, *extra], naming.foreign.values(), remedy)
    if len(set(claimed)) < len(claimed):
        raise ValueError("names gives one parameter to two leaves. Give each its own.")
    return {leaf: place for leaf, place in places.items() if place}


def _is_of_muon(state_dict: StateDict) -> bool:
    return any("ns_steps" in group for group in state_dict.get("param_groups", ()))


def _read(state_dict: StateDict, naming: Naming, slots: Mapping[Name, Sequence[str]]) -> Run:
    is_muon = _is_of_muon(state_dict)
    keys = {"mu": "momentum_buffer"} if is_muon else _ENTRIES
    places = _locate(state_dict, naming)
    saved = {str(index): entries for index, entries in state_dict["state"].items()}
    if extra := saved.keys() - {str(index) for index, _ in places.values()}:
        raise ValueError(
            f"The state has the extra indices [{', '.join(sorted(extra))}], which are in no group."
        )
    updates = {index: int(to_numpy(entries.get("step", 0))) for index, entries in saved.items()}
    steps, run = max(updates.values(), default=0), {}
    for leaf, (index, _) in places.items():
        what = f"state[{index}]"
        if entries := saved.get(str(index)):
            expected = [keys[slot] for slot in slots[leaf]] + ([] if is_muon else ["step"])
            check_same_entries(f"{what}, for {leaf},", entries, expected, SAME_ALGORITHM)
            moments = {
                slot: naming.inward(leaf, f"{what}[{keys[slot]!r}]", entries[keys[slot]])
                for slot in slots[leaf]
            }
        else:  # PyTorch makes a parameter's state when it first has a gradient.
            moments = {slot: naming.zeros(leaf) for slot in slots[leaf]}
        run[leaf] = History(moments, updates.get(str(index), 0), steps)
    return run


def from_torch(
    state_dict: StateDict | Sequence[StateDict],
    tx: optax.GradientTransformation,
    params: PyTree,
    *,
    names: Names = None,
    transposed: Transposed = (),
) -> PyTree:
    """The state of `tx` that continues a PyTorch run. Hyperparameters come from `tx` alone.

    Args:
        state_dict: The PyTorch optimizer's `state_dict()`, with tensors or NumPy arrays. For
            `muon`, pass a list of Muon's and of that of the other leaves' optimizer. PyTorch's
            Muon counts no steps, so its schedule continues at the other's count.
        tx: The transformation to continue with.
        params: The parameters, as they are at this point of the run.
        names: From a leaf's name, such as "dense/kernel", to the parameter's index in the
            PyTorch optimizer, or to its name if that was built from `named_parameters()`.
            A leaf that is left out has its own name, with dots for slashes. A tuple of keys,
            such as `("dense", "kernel")`, names a leaf too.
        transposed: The leaves whose axes PyTorch has in reverse. Or a dict from a leaf's name to
            the `axes` for which the leaf is `np.transpose(tensor, axes)`.
    """
    given = [state_dict] if isinstance(state_dict, Mapping) else list(state_dict)
    by_kind = {_is_of_muon(x): x for x in given}
    if len(by_kind) < len(given):
        raise ValueError("Pass one state_dict, or one of Muon and one of another optimizer.")
    fresh = Fresh(tx, params, needs_own=True not in by_kind)
    blank = read_optax(without_codes(fresh.state))
    matrices = {name: ["mu"] for name, x in blank.items() if list(x.moments) == ["mu"]}
    rest = {name: fresh.slots(name) for name in fresh.optimizers}
    runs: dict[bool, Run] = {}
    for is_muon, slots in ((True, matrices), (False, rest)):
        if is_muon in by_kind:
            runs[is_muon] = _read(by_kind[is_muon], Naming(params, slots, names, transposed), slots)
        elif slots:
            warnings.warn(
                f"{min(slots)} and the leaves like it start fresh. To continue them, pass a list "
                "of the state_dicts of Muon and of the other optimizer.",
                stacklevel=2,
            )
    run = runs.get(False, {})
    steps = max((x.steps for x in run.values()), default=0)
    momenta = {
        name: dataclasses.replace(x, updates=steps, steps=steps)
        for name, x in runs.get(True, {}).items()
    }
    state = carry_over(None, fresh.filled(run), run)
    if not momenta:
        return state
    state = with_codes_like(write_optax(without_codes(state), momenta, params, ()), state)
    return jax.tree.map(placed_like, state, fresh.state)


def to_torch(
    state: PyTree,
    tx: optax.GradientTransformation,
    params: PyTree,
    template: StateDict,
    *,
    names: Names = None,
    transposed: Transposed = (),
    as_tensor: Callable[[np.ndarray], object] = np.asarray,
) -> dict[str, PyTree]:
    """The `state_dict` with which a PyTorch optimizer continues the run of `tx`.

    Args:
        state: The state of `tx`.
        tx: The transformation.
        params: The parameters.
        template: The `state_dict()` of the receiving optimizer, which supplies the groups.
        names: As for `from_torch`.
        transposed: As for `from_torch`.
        as_tensor: Applied to each NumPy array. `load_state_dict` needs `torch.from_numpy`.
    """
    run, weights = read(state, tx, params), float_leaves(params)
    naming = Naming(params, run, names, transposed)
    saved = {}
    for leaf, (index, group) in _locate(template, naming).items():
        history = run[leaf]
        slots = ["e_g", "e_x"] if "rho" in group else ["mu", "nu"]
        slots += ["nu_max"] if group.get("amsgrad") else []
        check_continues(leaf, history, weights[leaf], slots, like_optax=False)
        arrays = {_ENTRIES[slot]: naming.outward(leaf, x) for slot, x in history.moments.items()}
        arrays["step"] = np.array(history.updates, np.float32)
        saved[index] = {entry: as_tensor(x) for entry, x in arrays.items()}
    return {"state": saved, "param_groups": copy.deepcopy(template["param_groups"])}
