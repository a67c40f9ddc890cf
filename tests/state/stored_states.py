"""The states under data/states, which every later release has to open and continue.

To add one, add a name to `OPTIMIZERS` and run `python -m tests.state.stored_states`.
It never replaces a file.
"""

import functools
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization

import optax_ext
from benchmarks.storage import EIGHT_BYTES, FIVE_BYTES, THREE_BYTES, TORCH_STORAGE
from tests.helpers import train

FOLDER = Path(__file__).parents[1] / "data" / "states"


def _with_weights(tx):
    return optax.GradientTransformation(tx.init, functools.partial(tx.update, batch_weight=3))


def _with_learnt_shares(tx):
    def init(params):
        state = tx.init(params)
        return state._replace(shares=state.shares + np.pad(np.float32([0.25, 0.75]), (0, 254)))

    return optax.GradientTransformation(init, tx.update)


def _with_a_loud_column(grads, _):
    return grads | {"w": grads["w"].at[:, 0].multiply(1024)}


OPTIMIZERS = {
    "adamw": lambda **how: optax_ext.adamw(0.01, **how),
    "amsgrad_optax": lambda **how: optax_ext.adam(
        0.01, amsgrad=True, convention="optax", mu_dtype="float16", **how
    ),
    "paddle_per_leaf": lambda **how: optax_ext.adam(
        0.01, convention="paddle", per_leaf_count=True, **TORCH_STORAGE, **how
    ),
    "mindspore_8_bytes": lambda **how: optax_ext.adam(
        0.01, convention="mindspore", **EIGHT_BYTES, **how
    ),
    "amsgrad_5_bytes": lambda **how: optax_ext.adamw(0.01, amsgrad=True, **FIVE_BYTES, **how),
    "adamw_3_bytes": lambda **how: optax_ext.adamw(0.01, **THREE_BYTES, **how),
    "adamw_wide_blocks": lambda **how: optax.chain(
        optax.stateless(_with_a_loud_column), optax_ext.adamw(0.01, **THREE_BYTES, **how)
    ),
    "muon": lambda **how: optax_ext.muon(
        0.01, matrices={"w": True, "b": False}, compute_dtype="float32", state_dtype="int8", **how
    ),
    "adadelta": lambda **how: optax_ext.adadelta(**how),
    "adadelta_5_bytes": lambda **how: optax_ext.adadelta(**FIVE_BYTES, **how),
    # It is stored in the middle of a window.
    "accumulate": lambda **how: optax_ext.accumulate(optax_ext.adamw(0.01, **how), 3),
    "fused": lambda **how: optax_ext.fuse(optax.adamw(0.01), **how),
    "fused_8_bytes": lambda **how: optax_ext.fuse(optax.adamw(0.01), **EIGHT_BYTES, **how),
    "fused_5_bytes": lambda **how: optax_ext.fuse(optax.adamw(0.01), **FIVE_BYTES, **how),
    "clipped_in_one_pass": lambda **how: _with_learnt_shares(
        optax_ext.clip_in_one_pass(optax_ext.adamw(0.01, **how), 1.0)
    ),
    "scaled_weighted_sum": lambda **how: _with_weights(
        optax_ext.dynamic_loss_scale(
            optax_ext.accumulate(
                optax_ext.adamw(0.01, **how), 3, weighted=True, sum_dtype="bfloat16"
            ),
            initial_scale=2,
        )
    ),
}


def tree(number):
    """Values from integer arithmetic, which no library's version can change."""
    values = (np.arange(4096) ** 2 * (2 * number + 1) % 251 - 125.5) / 2 ** (
        7 + np.arange(4096) % 5
    )
    return {
        "w": jnp.asarray(values.reshape(32, 128), "bfloat16"),
        "b": jnp.asarray(values[:3], "float32"),
    }


def begin(tx):
    params, state = train(tx, tree(0), [tree(1), tree(2)])
    return {"params": params, "state": state}


def resume(tx, checkpoint):
    params, state = train(tx, checkpoint["params"], [tree(3), tree(4)], state=checkpoint["state"])
    return {"params": params, "state": state}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, factory in OPTIMIZERS.items():
        if not (path := FOLDER / f"{name}.msgpack").exists():
            saved = begin(factory())
            path.write_bytes(
                serialization.to_bytes(
                    {"saved": saved, "later": resume(factory(), saved)["params"]}
                )
            )
