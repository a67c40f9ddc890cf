"""Trains a large embedding table with `RowGrad`, so that a step touches only the batch's rows.

`jax.grad` with respect to the table would build a gradient of the table's size. Look the rows up
first and differentiate with respect to them: that gradient and the ids are the `RowGrad`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import optax_ext

ROWS, WIDTH, STEPS = 200_000, 16, 300
tx = optax_ext.adam(0.02, lazy=True)


def loss(rows: jax.Array, head: jax.Array, ids: jax.Array) -> jax.Array:
    """Predicts the sum of a hidden value of each id in a bag."""
    return jnp.mean((rows.sum(axis=1) @ head - jnp.sin(ids).sum(axis=1)) ** 2)


@functools.partial(jax.jit, donate_argnums=(0, 1))
def train_step(params: Any, state: Any, ids: jax.Array) -> tuple[Any, Any]:
    rows, head = jax.grad(loss, argnums=(0, 1))(params["table"][ids], params["head"], ids)
    return optax_ext.step(tx, {"table": optax_ext.RowGrad(ids, rows), "head": head}, state, params)


def main() -> None:
    rng = np.random.default_rng(0)
    # Like words, a few ids are common and most are rare.
    held_out, *batches = (rng.zipf(1.3, (STEPS + 1, 256, 4)) % ROWS).astype(np.int32)
    params = {"table": jnp.zeros((ROWS, WIDTH)), "head": jnp.full(WIDTH, 1 / WIDTH)}
    state = tx.init(params)
    before = loss(params["table"][held_out], params["head"], held_out)
    for ids in batches:
        params, state = train_step(params, state, ids)
    print(f"{params['table'].any(axis=1).sum()} of {ROWS} rows were touched")
    after = loss(params["table"][held_out], params["head"], held_out)
    print(f"validation loss: {before:.3f} -> {after:.3f}")


if __name__ == "__main__":
    main()
