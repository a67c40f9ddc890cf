"""Merges, reads and writes the rows that a `RowGrad` names."""

import jax
import jax.numpy as jnp
from jax import lax

from optax_ext._frontend.row_grad import RowGrad
from optax_ext.formats.floats import widened
from pallas_kernels.dispatch import Request, targeted
from pallas_kernels.target import Target


def merged(grad: RowGrad, height: int, first_row: jax.Array | int) -> tuple[jax.Array, jax.Array]:
    """Sorted distinct ids among the `height` rows from `first_row`, and their summed gradients.

    The ids count from `first_row`. Spare places, at the end, hold the id `height` and zeros.
    """
    working = widened(grad.rows.dtype)
    row_shape = grad.rows.shape[grad.ids.ndim :]
    if not grad.ids.size:
        return jnp.full(1, height, jnp.int32), jnp.zeros((1, *row_shape), working)
    ids = grad.ids.ravel().astype("int64" if grad.ids.itemsize == 8 else "int32") - first_row
    inside = (ids >= 0) & (ids < height)
    ids = jnp.where(inside, ids, height).astype(jnp.int32)
    distinct, places = jnp.unique(ids, return_inverse=True, size=ids.size, fill_value=height)
    rows = grad.rows.reshape(ids.size, *row_shape).astype(working)
    return distinct, jax.ops.segment_sum(rows, jnp.where(inside, places, ids.size), ids.size)


def _scatter(
    _: Request, target: Target, table: jax.Array, ids: jax.Array, rows: jax.Array
) -> jax.Array:
    # On CPU, JAX 0.10 widens a whole bfloat16 table to scatter into it.
    widens = (
        target.platform == "cpu" and table.dtype == jnp.bfloat16 and jax.__version_info__ < (0, 11)
    )
    if not widens or target.partitioned or not len(table):
        return table.at[ids].set(rows, mode="drop")

    def write_row(i: jax.Array, table: jax.Array) -> jax.Array:
        return lax.dynamic_update_index_in_dim(table, rows[i], ids[i], 0)

    return lax.fori_loop(0, jnp.sum(ids < len(table)), write_row, table)


def scatter(table: jax.Array, ids: jax.Array, rows: jax.Array, request: Request) -> jax.Array:
    """The table with these rows replaced. `ids` are as `merged` gives them."""
    return targeted(_scatter, Request(request.backend), table, ids, rows)
