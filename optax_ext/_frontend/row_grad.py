"""Gradients that are given for some rows of a table only."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class RowGrad(NamedTuple):
    """The gradient of a table, given for the rows `ids` only.

    Rows with the same id are summed. An id that is negative or past the table's end is padding,
    and its row is ignored.

    Attributes:
        ids: Integers, of any shape.
        rows: Their gradients, of shape `ids.shape + table.shape[1:]`.
    """

    ids: jax.Array
    rows: jax.Array


jax.export.register_namedtuple_serialization(RowGrad, serialized_name="optax_ext.RowGrad")


def checked(grad: RowGrad, shape: tuple[int, ...], path: str) -> RowGrad:
    """The gradient as arrays, if it fits a table of this shape."""
    ids, rows = jnp.asarray(grad.ids), jnp.asarray(grad.rows)
    if ids.size and not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(
            f"The RowGrad of {path} has {ids.dtype} ids; they must be integers. Other Optax "
            "transformations take ids for gradients, so let none come first: use clip_norm and "
            "grad_scale instead."
        )
    if not shape or rows.shape != ids.shape + shape[1:]:
        raise ValueError(
            f"The RowGrad of {path} has ids of shape {ids.shape} and rows of shape {rows.shape}, "
            f"but the table has shape {shape}. Pass rows of shape ids.shape + table.shape[1:]."
        )
    return RowGrad(ids, rows)
