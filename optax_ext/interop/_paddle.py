"""From the `state_dict()` of Paddle's Adam, AdamW and Adadelta."""

import collections
import math
import re
from collections.abc import Mapping

import numpy as np
import optax

from optax_ext._src.inputs.checks import Number
from optax_ext._src.inputs.trees import Name, PyTree
from optax_ext._src.state.masters import with_masters
from optax_ext.interop._chains import carry_over
from optax_ext.interop._history import History, check_same_entries
from optax_ext.interop._naming import Names, Naming, StateDict, Transposed, to_numpy
from optax_ext.interop._own import Fresh

_ENTRIES = {
    "mu": "moment1",
    "nu": "moment2",
    "nu_max": "moment2_max",
    "e_g": "_avg_squared_grad",
    "e_x": "_avg_squared_update",
    "b1": "beta1_pow_acc",
    "b2": "beta2_pow_acc",
}


def _updates(leaf: Name, powers: Mapping[str, np.ndarray], hyper: Mapping[str, Number]) -> int:
    """Paddle keeps no count, only each β to the power of the count plus one."""
    exponents = [
        math.log(power) / math.log(power.dtype.type(hyper[rate]))
        for rate, power in powers.items()
        if power >= np.finfo(power.dtype).tiny and hyper[rate] > 0
    ]
    if not exponents or max(abs(x - round(exponents[0])) for x in exponents) > 0.25:
        raise ValueError(
            f"The powers of β of {leaf} do not give a number of updates: they have underflowed, or "
            "b1 and b2 are not the run's. Correct those, or pass steps=."
        )
    return round(exponents[0]) - 1


def _one_name_each(naming: Naming) -> dict[Name, str | int]:
    for leaf in filter(naming.is_stack, naming.foreign):
        raise TypeError(f"names has a list for {leaf}, which only from_torch takes. Pass one name.")
    foreign = {leaf: name for leaf, (name,) in naming.foreign.items()}
    for name, uses in collections.Counter(foreign.values()).items():
        if uses > 1:
            raise ValueError(f"names gives {name} to {uses} leaves. Give each its own.")
    return foreign


def from_paddle(
    state_dict: StateDict,
    tx: optax.GradientTransformation,
    params: PyTree,
    *,
    names: Names = None,
    transposed: Transposed = (),
    steps: int | None = None,
) -> PyTree:
    """The state of `tx` that continues a Paddle run. Hyperparameters come from `tx` alone.

    Args:
        state_dict: The Paddle optimizer's `state_dict()`, with tensors or NumPy arrays.
        tx: The transformation to continue with.
        params: The parameters, as they are at this point of the run.
        names: From a leaf's name to its Paddle parameter's `name`, such as "linear_0.w_0".
        transposed: As for `from_torch`.
        steps: The number of steps so far. By default it is worked out from the powers of β, or
            for Adadelta taken from the rate scheduler.
    """
    fresh = Fresh(tx, params)
    naming = Naming(params, fresh.optimizers, names, transposed)
    foreign = _one_name_each(naming)
    entries = dict(state_dict)
    masters, scheduler = entries.pop("master_weights", {}), entries.pop("LR_Scheduler", {})
    # Paddle numbers each key, and each master's name within it, only to make them unique.
    saved = {re.sub(r"_fp32_master_\d+|_\d+$", "", key): x for key, x in entries.items()}
    keys = {}
    for leaf, name in foreign.items():
        rule = fresh.optimizers[leaf].options.rule
        wanted = [*fresh.slots(leaf), *rule.decay_rates * rule.corrects_bias]
        keys[leaf] = {slot: f"{name}_{_ENTRIES[slot]}" for slot in wanted}
    remedy = "Map each leaf to its Paddle name with names=, and use the same algorithm and amsgrad."
    expected = [key for own in keys.values() for key in own.values()]
    check_same_entries(
        "The Paddle state", [*saved, *(masters.keys() - foreign.values())], expected, remedy
    )

    powers: dict[Name, dict[str, np.ndarray]] = {
        leaf: {rate: to_numpy(saved[own[rate]]).reshape(()) for rate in ("b1", "b2") if rate in own}
        for leaf, own in keys.items()
    }
    updates = {
        leaf: _updates(leaf, own, fresh.optimizers[leaf].hyper)
        for leaf, own in powers.items()
        if own and steps is None
    }
    if steps is None:
        steps = max(updates.values(), default=int(scheduler.get("last_epoch", 0)))
    run = {}
    for leaf, own in keys.items():
        moments = {k: naming.inward(leaf, own[k], saved[own[k]]) for k in fresh.slots(leaf)}
        logs = {f"paddle_{k}": math.log(x) if x > 0 else -np.inf for k, x in powers[leaf].items()}
        run[leaf] = History(moments, updates.get(leaf, steps), steps, tallies=logs)
    exact = {
        leaf: naming.inward(leaf, f"master_weights[{name!r}]", masters[name])
        for leaf, name in foreign.items()
        if name in masters
    }
    return with_masters(carry_over(None, fresh.filled(run), run), params, exact)
