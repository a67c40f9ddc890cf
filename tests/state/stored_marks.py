"""A Muon run that 0.2.0 stored, for a model to which it gave other marks than today's.

That release wrote the file with `python -m tests.state.stored_marks`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization

import optax_ext
from optax_ext import Matrix
from tests.state.stored_states import FOLDER

FILE, STEPS, OTHERS_RATE = "muon_with_other_marks.msgpack", 40, 1e-3
SHAPES = {"scale": (1, 6), "first": (6, 8), "a": (8, 2), "b": (2, 8), "hidden": (8, 8)}
SHAPES |= {"table": (3, 8)}
OLD_MARKS = {"first": Matrix(0, 1), "a": Matrix(1, 0), "hidden": False}


def _values(shape, number):
    """From integer arithmetic, which no library's version can change."""
    values = (np.arange(np.prod(shape)) ** 2 * (2 * number + 3) % 251 - 125.5) / 256
    return jnp.asarray(values.reshape(shape), "float32")


def start():
    return {name: _values(shape, number) for number, (name, shape) in enumerate(SHAPES.items())}


def loss(params):
    """It has a scale in front, a merged adapter and a frozen head."""
    x = _values((32, 6), 10) * params["scale"] @ params["first"]
    x = jnp.tanh(x + params["table"][np.arange(32) % 3])
    x = jnp.tanh(x @ (_values((8, 8), 11) + params["a"] @ params["b"]))
    return jnp.mean((x @ params["hidden"] @ _values((8, 4), 12) - _values((32, 4), 13)) ** 2)


def marks(**given):
    return optax_ext.matrices_of(loss, start(), **given)


def optimizer(matrices):
    others = optax_ext.adamw(OTHERS_RATE)
    return optax_ext.muon(2e-3, matrices=matrices, others=others, compute_dtype="float32")


def trained(tx, params, state):
    @jax.jit
    def train_step(params, state):
        return optax_ext.step(tx, jax.grad(loss)(params), state, params)

    with jax.default_matmul_precision("highest"):
        for _ in range(STEPS):
            params, state = train_step(params, state)
    return params, state


if __name__ == "__main__":
    assert marks().items() >= OLD_MARKS.items()
    tx = optimizer(marks())
    params, state = trained(tx, start(), tx.init(start()))
    run = {"params": params, "state": state, "later": trained(tx, params, state)[0]}
    (FOLDER / FILE).write_bytes(serialization.to_bytes(run))
