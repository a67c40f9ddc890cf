"""From and to the `state_dict()` of PyTorch's Adam, AdamW, Adadelta and Muon."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ext._src.inputs.trees import Leaf, Name, PyTree, float_leaves
from optax_ext._src.optimizers.fuse.state import with_codes_like, without_codes
from optax_ext._src.state.masters import with_masters
from optax_ext.interop._chains import carry_over
from optax_ext.interop._history import (
    MUONS_SLOTS,
    SAME_ALGORITHM,
    History,
    Run,
    check_continues,
    check_same_entries,
)
from optax_ext.interop._naming import Names, Naming, StateDict, Transposed, to_numpy
from optax_ext.interop._optax import read_optax, write_optax
from optax_ext.interop._own import Fresh, read
from optax_ext.interop._torch_dicts import (
    Parameter,
    in_the_form_of,
    locate,
)
from pallas_kernels.tasks.memory import in_device_memory
from pallas_kernels.tasks.placing import placed_like

_ENTRIES = {
    "mu": "exp_avg",
    "nu": "exp_avg_sq",
    "nu_max": "max_exp_avg_sq",
    "e_g": "square_avg",
    "e_x": "acc_delta",
}
_STEP, _MASTER = "step", "master_param"


def _entry(parameter: Parameter, slot: str) -> str:
    return "momentum_buffer" if parameter.is_of_muon else _ENTRIES[slot]


def _updates(parameter: Parameter) -> int:
    """Fused optimizers keep the count in the group. Muon has none."""
    if not parameter.entries:
        return 0
    return int(to_numpy(parameter.entries.get(_STEP, parameter.group.get(_STEP, 0))).item())


def _moments(
    leaf: Name, parameter: Parameter, naming: Naming, slots: Sequence[str]
) -> dict[str, np.ndarray]:
    if not parameter.entries:
        return {slot: naming.zeros(leaf) for slot in slots}
    keys = {slot: _entry(parameter, slot) for slot in slots}
    needs_step = not parameter.is_of_muon and _STEP not in parameter.group
    found = parameter.entries.keys() - {_MASTER, None if needs_step else _STEP}
    expected = [*keys.values(), *[_STEP] * needs_step]
    check_same_entries(f"{parameter}, for {leaf},", found, expected, SAME_ALGORITHM)
    return {
        slot: naming.inward(leaf, f"{parameter}[{key!r}]", parameter.entries[key])
        for slot, key in keys.items()
    }


def _history(
    leaf: Name, layers: Sequence[Parameter], naming: Naming, slots: Sequence[str], *, steps: int
) -> History:
    each = [_moments(leaf, x, naming, slots) for x in layers]
    moments = {slot: naming.stacked(leaf, [own[slot] for own in each]) for slot in slots}
    counts = {_updates(x): x for x in layers if _updates(x)}
    if len(counts) > 1:
        found = " and ".join(f"{x} has had {count} updates" for count, x in counts.items())
        raise ValueError(
            f"{found}, but the stack {leaf} has one count. Keep these layers as leaves of their "
            "own, with per_leaf_count=True, or set their steps alike in the dict."
        )
    return History(moments, steps if layers[0].is_of_muon else max(counts, default=0), steps)


def _master(leaf: Name, layers: Sequence[Parameter], naming: Naming, weight: Leaf) -> np.ndarray:
    """Transformer Engine keeps a float32 one, or only the 16 bits that bfloat16 lacks."""
    masters = []
    for parameter, own in zip(layers, naming.outward(leaf, weight), strict=True):
        master = to_numpy((parameter.entries or {}).get(_MASTER, own))
        if master.dtype == np.int16 and master.shape == own.shape:
            upper = own.astype(jnp.bfloat16).astype(np.float32).view(np.int32)
            master = (upper + master).view(np.float32)
        masters.append(naming.inward(leaf, f"{parameter}[{_MASTER!r}]", master).astype(np.float32))
    return naming.stacked(leaf, masters)


def _as_list(state_dict: StateDict | Sequence[StateDict]) -> list[StateDict]:
    return list(state_dict) if isinstance(state_dict, Sequence) else [state_dict]


def _beside(own: Mapping[Name, object], state: PyTree) -> Run:
    """Muon's momenta, and the moments of Optax's optimizers unless one of ours has some."""
    run = read_optax(without_codes(in_device_memory(state)))
    return {name: x for name, x in run.items() if not own or list(x.moments) == MUONS_SLOTS}


def _located(
    state_dicts: Sequence[StateDict], naming: Naming, slots: Mapping[Name, Sequence[str]]
) -> dict[Name, list[Parameter]]:
    if not slots:
        raise ValueError("tx has no Adam, Adadelta or Muon. Pass the optimizer of the PyTorch run.")
    matrices = {name for name, own in slots.items() if list(own) == MUONS_SLOTS}
    return locate(state_dicts, naming, matrices)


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
        state_dict: The PyTorch optimizer's `state_dict()`, or what `torch.distributed.checkpoint`
            gives for it, with tensors or NumPy arrays. For several optimizers, such as Muon and
            AdamW, pass a list. PyTorch's Muon counts no steps, so it takes the others' count.
        tx: The transformation to continue with.
        params: The parameters, as they are at this point of the run.
        names: From a leaf's name, such as "dense/kernel", to the parameter's index in the
            PyTorch optimizer, or to its name if that was built from `named_parameters()`.
            A leaf that is left out has its own name, with dots for slashes. A tuple of keys,
            such as `("dense", "kernel")`, names a leaf too. A list of parameters is stacked along
            the leaf's first axis.
        transposed: The leaves whose axes PyTorch has in reverse. Or a dict from a leaf's name to
            the `axes` for which the leaf is `np.transpose(tensor, axes)`. In a stack, these are the
            axes of one layer.
    """
    fresh, weights = Fresh(tx, params, needs_own=False), float_leaves(params)
    beside = _beside(fresh.optimizers, fresh.state)
    slots = {name: list(x.moments) for name, x in beside.items()}
    slots |= {name: fresh.slots(name) for name in fresh.optimizers}
    naming = Naming(params, sorted(slots), names, transposed)
    places = _located(_as_list(state_dict), naming, slots)
    if left_out := slots.keys() - places.keys():
        warnings.warn(
            f"{min(left_out)} and the leaves like it start fresh. To continue them, pass a list of "
            "the state_dicts of Muon and of the other optimizer.",
            stacklevel=2,
        )
    steps = max((_updates(x) for layers in places.values() for x in layers), default=0)
    run = {leaf: _history(leaf, x, naming, slots[leaf], steps=steps) for leaf, x in places.items()}
    masters = {
        leaf: _master(leaf, layers, naming, weights[leaf])
        for leaf, layers in places.items()
        if any(_MASTER in (x.entries or ()) for x in layers)
    }
    state = carry_over(None, fresh.filled(run), run)
    if rest := {name: x for name, x in run.items() if name in beside}:
        state = with_codes_like(write_optax(without_codes(state), rest, params, ()), state)
    return jax.tree.map(placed_like, with_masters(state, params, masters), fresh.state)


def _slots_in(parameter: Parameter) -> list[str]:
    if parameter.is_of_muon:
        return MUONS_SLOTS
    if "rho" in parameter.group:
        return ["e_g", "e_x"]
    return ["mu", "nu", "nu_max"] if parameter.group.get("amsgrad") else ["mu", "nu"]


def _handed_over(
    leaf: Name, layers: Sequence[Parameter], naming: Naming, history: History, weight: Leaf
) -> Iterator[tuple[Parameter, dict[str, np.ndarray]]]:
    """Each layer's entries."""
    moments = {slot: naming.outward(leaf, x) for slot, x in history.moments.items()}
    for number, parameter in enumerate(layers):
        check_continues(leaf, history, weight, _slots_in(parameter), like_optax=False)
        arrays = {_entry(parameter, slot): x[number] for slot, x in moments.items()}
        if _STEP not in parameter.group and not parameter.is_of_muon:
            arrays[_STEP] = np.array(history.updates, np.float32)
        yield parameter, arrays


def to_torch(
    state: PyTree,
    tx: optax.GradientTransformation,
    params: PyTree,
    template: StateDict | Sequence[StateDict],
    *,
    names: Names = None,
    transposed: Transposed = (),
    as_tensor: Callable[[np.ndarray], object] = np.asarray,
) -> PyTree:
    """The `state_dict` with which a PyTorch optimizer continues the run of `tx`.

    Args:
        state: The state of `tx`.
        tx: The transformation.
        params: The parameters.
        template: The `state_dict()` of the receiving optimizer, which supplies the groups and
            the form. For a list of them, as for Muon and AdamW, it returns a list.
        names: As for `from_torch`.
        transposed: As for `from_torch`.
        as_tensor: Applied to each NumPy array. `load_state_dict` needs `torch.from_numpy`.
    """
    run, weights = read(state, tx, params, needs_own=False), float_leaves(params)
    run = _beside(run, state) | run
    naming = Naming(params, run, names, transposed)
    templates = _as_list(template)
    slots = {name: list(x.moments) for name, x in run.items()}
    places = _located(templates, naming, slots)
    if left_out := run.keys() - places.keys():
        warnings.warn(
            f"The state of {min(left_out)} and the leaves like it is left out. To hand it over, "
            "pass a list of the templates of Muon and of the other optimizer.",
            stacklevel=2,
        )
    saved: list[dict[PyTree, PyTree]] = [{} for _ in templates]
    for leaf, layers in places.items():
        for parameter, arrays in _handed_over(leaf, layers, naming, run[leaf], weights[leaf]):
            saved[parameter.source][parameter.key] = {k: as_tensor(x) for k, x in arrays.items()}
    steps = max(history.steps for history in run.values())
    dicts = [in_the_form_of(x, own, steps=steps) for x, own in zip(templates, saved, strict=True)]
    return dicts if isinstance(template, Sequence) else dicts[0]
