"""Reads a run out of Optax's Adam, AMSGrad and Adadelta and out of any Muon, and writes one in."""

import warnings
from collections.abc import Container, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._src.inputs.checks import Number
from optax_ext._src.inputs.trees import Name, PyTree, Tree, float_leaves
from optax_ext.interop._chains import (
    Label,
    entries,
    is_clock,
    is_optax,
    map_entries,
    moment_names,
    slots_of,
)
from optax_ext.interop._history import History, Run, check_continues, check_one_count
from pallas_kernels.tasks.placing import placed_like

_ONE_COUNT = (
    "An exact continuation is impossible: Optax has one count. "
    "Use an optax_ext optimizer with per_leaf_count=True."
)


def read_optax(state: PyTree, left_alone: Container[Label] = ()) -> Run:
    labelled = ((label, x) for label, nodes in entries(state).items() for x in nodes)
    nodes = [x for label, x in labelled if not is_optax(x) or label not in left_alone]
    # Adadelta keeps no count of its own.
    position, run = max((int(node.count) for node in nodes if is_clock(node)), default=0), {}
    for node in filter(is_optax, nodes):
        count = int(node.count) if "count" in node._fields else position
        slots = {slot: float_leaves(tree) for slot, tree in slots_of(node).items()}
        for name in set[Name]().union(*slots.values()):
            if name in run:
                raise ValueError(
                    f"Two of Optax's optimizers keep moments for {name}. Convert each alone."
                )
            moments = {slot: leaves[name] for slot, leaves in slots.items() if name in leaves}
            run[name] = History(moments, count, count, like_optax=True)
    return run


def write_optax(fresh: PyTree, run: Run, params: PyTree, left_alone: Container[Label]) -> PyTree:
    weights = float_leaves(params)

    def fill(label: Label, node: PyTree) -> PyTree:
        if not is_optax(node) or label in left_alone:
            return node
        mine, fields = {name: run[name] for name in moment_names(node) if name in run}, {}
        for name, history in mine.items():
            check_continues(name, history, weights[name], slots_of(node), like_optax=True)
        for slot, zeros in slots_of(node).items():
            tree = Tree.of(zeros)
            fields[slot] = tree.build(
                placed_like(jnp.array(mine[k].moments[slot], x.dtype), x) if k in mine else x
                for k, x in tree.by_name.items()
            )
        if mine and "count" in node._fields:
            check_one_count(mine, moment_names(node) if "nu" in node._fields else (), _ONE_COUNT)
            fields["count"] = jnp.int32(max(history.steps for history in mine.values()))
        return node._replace(**fields)

    return map_entries(fill, fresh)


def check_not_adamax(run: Run, hyper: Mapping[str, Number], *, refuses: bool) -> None:
    """Adamax stores the largest |g| in the type in which Adam stores the mean of g².

    Only the values can tell them apart: each implies a step, and the right one's is near 1.
    """
    steps = []
    for history in (x for x in run.values() if x.moments.keys() == {"mu", "nu"} and x.updates):
        mu, nu = (
            np.abs(jax.device_get(history.moments[k])).astype("float32") for k in ("mu", "nu")
        )
        if not ((nu > 0) & (mu <= 1.1 * nu)).all():
            return
        mu = mu / (1 - hyper["b1"] ** history.updates)
        as_adam = mu / np.sqrt(nu / (1 - hyper["b2"] ** history.updates))
        steps.append([np.sum(as_adam**2), np.sum((mu / nu) ** 2), mu.size])
    sums = np.sum([[0, 0, 1e-9], *steps], 0)
    as_adam, as_adamax = np.sqrt(sums[:2] / sums[2])
    finding = "The Optax state looks like Adamax's, whose nu Adam cannot continue from."
    if refuses and as_adamax > max(2 * as_adam, 0.03) and as_adam < 0.15:
        raise ValueError(f"{finding} Start afresh, or if it is Adam's, use interop.convert.")
    if as_adamax > 0.03 and as_adam < 0.15:
        warnings.warn(f"{finding} Make sure that it is Adam's.", stacklevel=4)
