"""Replays runs that were recorded from the real frameworks."""

import functools
import itertools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_ext
from benchmarks.storage import TORCH_STORAGE
from tests.helpers import advance, backend_options, wide

DATA = Path(__file__).parents[1] / "data" / "trajectories"
MANIFEST = json.loads((DATA / "manifest.json").read_text())
INTENDED = [
    case
    for case in MANIFEST["cases"]
    if not case["quirk"] and case["optimizer"] != "mindspore.nn.AdamWeightDecay"
]
ROUNDED = [case for case in INTENDED if case["convention"].get("rounding")]
EXACT = [case for case in INTENDED if case not in ROUNDED]
FLOAT32 = [case for case in EXACT if case["dtype"] == "float32"]
STATE = dict(m="mu", v="nu", vmax="nu_max", sq_grad="e_g", sq_update="e_x")


def over(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case["name"])


def optimizer(case, per_step, backend):
    """The optimizer that the case describes. `per_step` holds its traced hyperparameters."""
    convention, leaves = case["convention"], case["leaves"]
    hyper = case["hyper"] | per_step
    for name in convention.get("float32_scalars", ()):
        hyper[name] = float(np.float32(hyper[name]))
    rate = hyper["lr"]
    options = dict(
        learning_rate=(lambda count: jnp.asarray(rate)[count]) if isinstance(rate, list) else rate,
        eps=hyper["eps"],
        weight_decay=hyper.get("weight_decay", 0.0) * (convention["decay_mode"] != "none"),
        maximize=hyper.get("maximize", False),
        lr_scale=hyper.get("lr_scale"),
        lazy=hyper.get("lazy_mode", False),
        per_leaf_count=convention.get("missing_mode") == "own_count",
        **backend,
    )
    mask = {leaf: leaf not in hyper["no_decay"] for leaf in leaves} if "no_decay" in hyper else None
    if convention["algorithm"] == "adadelta":
        return optax_ext.adadelta(rho=hyper["rho"], weight_decay_mask=mask, **options)
    factory = optax_ext.adamw if convention["decay_mode"] == "decoupled" else optax_ext.adam
    shared = {k: hyper[k] for k in ("b1", "b2", "eps_root", "amsgrad", "nesterov") if k in hyper}
    return factory(mask=mask, convention=case["framework"], **shared, **options)


class Packing:
    """Lays leaves that have the same options end to end, in whole tiles of 128.

    The interpreters take milliseconds for each tile and each leftover element. Other tests cover
    ragged ends.
    """

    def __init__(self, case, *, active):
        self.shapes = {leaf: tuple(MANIFEST["shapes"][leaf]) for leaf in case["leaves"]}
        self.active = active and "table" not in self.shapes
        separate = {"no_decay", "lr_scale", "missing"} & case["hyper"].keys()
        self.groups = [[leaf] for leaf in self.shapes] if separate else [list(self.shapes)]

    def pack(self, tree):
        if not self.active:
            return tree
        flat = {
            group[0]: np.concatenate([tree[leaf].ravel() for leaf in group])
            for group in self.groups
        }
        return {name: np.pad(x, (0, -x.size % 128)) for name, x in flat.items()}

    def unpack(self, packed):
        if not self.active:
            return packed
        tree = {}
        for group in self.groups:
            ends = np.cumsum([np.prod(self.shapes[leaf], dtype=int) for leaf in group])
            for leaf, x in zip(group, np.split(np.asarray(packed[group[0]]), ends), strict=False):
                tree[leaf] = x.reshape(self.shapes[leaf])
        return tree


def replay(case, backend, route, dtype=None):
    """Each leaf's parameters at the checkpoints, and the last state's fields by leaf."""
    hyper, inputs, dtype = (
        case["hyper"],
        np.load(DATA / case["inputs"]),
        jnp.dtype(dtype or case["dtype"]),
    )
    packing = Packing(case, active=backend.get("interpret"))
    moving = {k: hyper[k] for k in ("b1", "b2", "eps") if isinstance(hyper.get(k), list)}

    @jax.jit
    def step(grads, state, params, per_step, extra):
        return advance(optimizer(case, per_step, backend), route, grads, state, params, **extra)

    params = packing.pack({leaf: inputs[f"init/{leaf}"].astype(dtype) for leaf in case["leaves"]})
    state = optimizer(case, {k: x[0] for k, x in moving.items()}, backend).init(params)
    params, recorded, history = jax.device_put(params), dict(inputs), []
    for t in range(1, MANIFEST["steps"] + 1):
        grads = packing.pack(
            {leaf: recorded[f"grad/{leaf}"][t - 1].astype(dtype) for leaf in case["leaves"]}
        )
        grads |= {leaf: None for leaf, steps in hyper.get("missing", {}).items() if t in steps}
        if "table" in grads:
            grads["table"] = optax_ext.RowGrad(recorded["rows/table"][t - 1], grads["table"])
        extra = dict(skip_update=t in hyper["skip_steps"]) if "skip_steps" in hyper else {}
        extra |= dict(grad_scale=hyper["grad_scale"]) if "grad_scale" in hyper else {}
        per_step = {name: values[t - 1] for name, values in moving.items()}
        params, state = jax.block_until_ready(step(grads, state, params, per_step, extra))
        if t in MANIFEST["checkpoints"]:
            history.append(packing.unpack(params))
    slots = {
        key: packing.unpack(getattr(state, STATE[key])) for key in case["state"] if key in STATE
    }
    return jax.tree.map(lambda *x: wide(np.stack(x)), *history), slots


def check(case, backend, route):
    recording = np.load(DATA / case["file"])
    with jax.enable_x64(case["dtype"] == "float64"):
        params, slots = replay(case, backend, route)
    close = functools.partial(np.testing.assert_allclose, rtol=0)
    for leaf in case["leaves"]:
        close(params[leaf], recording[f"param/{leaf}"], atol=2 * case["check"]["param_atol"])
        for key, slot in slots.items():
            stored = recording[f"{key}/{leaf}"]
            close(slot[leaf], stored, atol=1e-3 * np.abs(stored).max())


def test_no_case_is_left_out():
    assert (len(MANIFEST["cases"]), len(EXACT), len(ROUNDED)) == (77, 63, 7)


@over(EXACT)
def test_xla_follows_the_recording(case, route):
    check(case, dict(backend="xla"), route)


@over(FLOAT32)
def test_the_native_kernel_follows_the_recording(case):
    check(case, backend_options(jax.default_backend()), "step")


@pytest.mark.parametrize(
    ("name", "case"),
    [
        pytest.param(name, case, id=f"{name}-{case['file']}")
        for name, case in zip(itertools.cycle(["gpu", "tpu"]), FLOAT32[::5])
    ],
)
def test_the_accelerators_kernels_take_turns_to_follow_the_recording(name, case):
    """A fifth will do, since all kernels run the bodies that the native one runs above."""
    check(case, backend_options(name), "step")


@over([case for case in ROUNDED if (case["framework"], case["dtype"]) == ("torch", "bfloat16")])
@pytest.mark.every_version
def test_pytorch_storage_gives_pytorchs_bits(case):
    recording, (ours, _) = np.load(DATA / case["file"]), replay(case, TORCH_STORAGE, "step")
    equal = [(ours[leaf] == recording[f"param/{leaf}"]).ravel() for leaf in ours]
    assert np.concatenate(equal).mean() >= 0.98


@over(ROUNDED)
def test_defaults_are_as_close_to_exact_arithmetic_as_the_recording(case, route):
    recording, (ours, _) = np.load(DATA / case["file"]), replay(case, {}, route)
    with jax.enable_x64():  # The test above holds float64 runs to 1e-13.
        exact, _ = replay(case, {}, "step", "float64")
    errors = [
        np.concatenate([np.abs(run[leaf] - exact[leaf]).ravel() for leaf in exact])
        for run in (ours, {leaf: recording[f"param/{leaf}"] for leaf in exact})
    ]
    assert errors[0].max() <= errors[1].max()
    assert errors[0].mean() <= errors[1].mean()
