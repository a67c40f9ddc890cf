"""Runs of Flax NNX that an earlier release has stored, through Orbax, msgpack and pickle."""

import pickle

import jax
import orbax.checkpoint as ocp
from flax import nnx, serialization

import optax_ext
from tests.state.stored_states import OPTIMIZERS, tree

NAMES = ("adamw_3_bytes", "muon")


def fresh(name):
    model = nnx.Dict({key: nnx.Param(x) for key, x in tree(0).items()})
    return {"model": model, "optimizer": nnx.Optimizer(model, _optimizer(name), wrt=nnx.Param)}


def _optimizer(name):
    if name != "muon":
        return OPTIMIZERS[name]()
    matrices = nnx.State({"w": True, "b": False})
    return optax_ext.muon(0.01, matrices=matrices, compute_dtype="float32", state_dtype="int8")


def advance(run, *numbers):
    update = nnx.jit(lambda run, grads: run["optimizer"].update(run["model"], grads))
    for number in numbers:
        update(run, nnx.State({key: nnx.Param(x) for key, x in tree(number).items()}))


def store(folder):
    for name in NAMES:
        run = fresh(name)
        advance(run, 1, 2)
        state = jax.device_get(nnx.state(run))
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder / f"nnx_{name}", state)
        (folder / f"nnx_{name}.pickle").write_bytes(pickle.dumps(state))
        advance(run, 3, 4)
        stored = {
            "saved": nnx.to_pure_dict(state),
            "later": nnx.to_pure_dict(nnx.state(run["model"])),
        }
        (folder / f"nnx_{name}.msgpack").write_bytes(serialization.to_bytes(stored))
