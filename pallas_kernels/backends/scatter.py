"""Writes rows into a table, without a copy of the table."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.tracing.target import Target


def scatter(table: jax.Array, ids: jax.Array, rows: jax.Array, target: Target) -> jax.Array:
    """The table with these rows replaced. The `ids` are sorted, and any past its end is ignored."""
    # On CPU, JAX 0.10 widens a whole bfloat16 table to scatter into it.
    widens = (
        target.platform == "cpu" and table.dtype == jnp.bfloat16 and jax.__version_info__ < (0, 11)
    )
    if not widens or target.partitioned or not len(table):
        return table.at[ids].set(rows, mode="drop")

    def write_row(i: jax.Array, table: jax.Array) -> jax.Array:
        return lax.dynamic_update_index_in_dim(table, rows[i], ids[i], 0)

    return lax.fori_loop(0, jnp.sum(ids < len(table)), write_row, table)
