"""Gradients that are given for some rows of a table only."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_ext._src.inputs.dtypes import widened
from optax_ext._src.inputs.optax_internals import mapping_transformation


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


def _fields(grad: RowGrad) -> tuple[list[tuple[jax.tree_util.GetAttrKey, jax.Array]], None]:
    """A clip or an integer scale would change the ids, and leave no trace in their type."""
    is_gradient = hasattr(grad.rows, "dtype")  # A tree of masks or labels has RowGrads too.
    if is_gradient and (name := mapping_transformation()):
        raise TypeError(
            f"A RowGrad has reached optax's {name}, which would take its ids for gradients. Let "
            "no transformation come before this library's optimizer: use its clip_norm and "
            "grad_scale instead, or pass a dense gradient."
        )
    return [(jax.tree_util.GetAttrKey(k), x) for k, x in grad._asdict().items()], None


jax.tree_util.register_pytree_with_keys(RowGrad, _fields, lambda _, fields: RowGrad(*fields))
jax.export.register_pytree_node_serialization(
    RowGrad,
    serialized_name="optax_ext.RowGrad",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: None,
)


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
