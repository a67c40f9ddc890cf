"""Checks each gradient against its parameter and state, and pairs them up as leaves."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext import _rows, _state
from optax_ext._leaf import Leaf
from optax_ext._options import Options
from optax_ext._rows import RowGrad
from optax_ext._storage import MASTER, is_half
from optax_ext._trees import is_inexact, type_of
from pallas_kernels.sharding import Placement
from pallas_kernels.task import Arrays


def needs_params(reason: str) -> ValueError:
    return ValueError(
        f"{reason} needs the parameters. Call tx.update(grads, state, params), or optax_ext.step."
    )


def _inferred_dtype(
    options: Options, grad_dtype: Any, stored: Arrays, path: str, *, has_rate: bool
) -> Any:
    """The dtype of a parameter that the caller did not pass, where the step can do without it."""
    if MASTER in stored:
        if stored[MASTER].dtype != jnp.float32 or not is_half(grad_dtype):
            raise needs_params(f"The master weight of {path}")
        return grad_dtype
    if (
        is_half(grad_dtype)
        and has_rate
        and options.stochastic
        and not options.storage.master_weights
    ):
        raise needs_params(f"Stochastic rounding of the 16-bit weight {path}")
    dtypes = [type_of(stored[slot.name]).dtype for slot in options.rule.slots]
    if options.storage.mu_dtype and dtypes[0].kind != "c":
        dtypes = dtypes[1:]
    return max(
        [jnp.dtype("float32"), *dtypes], key=lambda dtype: (dtype.kind == "c", dtype.itemsize)
    )


def pair(
    options: Options,
    position: int,
    path: str,
    grad: Any,
    param: Any,
    stored: Arrays,
    sharding: Any,
    *,
    has_rate: bool,
) -> Leaf | None:
    """The leaf to update, or None if its gradient or its parameter is not a float."""
    values = grad.rows if isinstance(grad, RowGrad) else grad
    if isinstance(grad, RowGrad):
        values = jnp.asarray(values)
    for role, x, other in (("gradient", values, param), ("parameter", param, values)):
        if is_inexact(other) and type_of(x) is None and not isinstance(x, np.ndarray | None):
            raise TypeError(
                f"The {role} at {path} is a {type(x).__name__}. Pass a JAX or NumPy array, or "
                "None as the gradient to leave the leaf alone."
            )
    if not is_inexact(values) or not (is_inexact(param) or (param is None and stored)):
        return None
    if not stored:
        raise ValueError(f"The state has nothing for {path}. Call init on these parameters.")

    grad_dtype = type_of(values).dtype
    like = stored[options.rule.slots[0].name] if param is None else param
    shape, dtype = type_of(like).shape, type_of(like).dtype
    if param is None:
        dtype = _inferred_dtype(options, grad_dtype, stored, path, has_rate=has_rate)
    if isinstance(grad, RowGrad):
        grad = _rows.checked(grad, shape, path)
    elif type_of(grad).shape != shape:
        raise ValueError(
            f"The gradient of {path} has shape {type_of(grad).shape}, but the parameter has shape "
            f"{shape}. Pass gradients shaped like the parameters; they are never broadcast."
        )
    if grad_dtype.kind == "c" != dtype.kind:
        raise TypeError(
            f"The gradient of the real parameter {path} is complex. Pass its real part."
        )

    formats = options.formats(shape, dtype, path)
    _state.check_leaf(formats, shape, stored, path)
    arrays = stored if param is None else stored | {"param": param}
    placement = _placement(like, sharding, path)
    runs_on = placement.for_blocks(shape) if formats.has_blocks else placement
    return Leaf(grad, arrays, formats, placement, runs_on, position)


def _placement(array: Any, sharding: Any, path: str) -> Placement:
    if not isinstance(sharding, jax.sharding.Sharding | jax.sharding.PartitionSpec | None):
        raise TypeError(
            f"shardings has {sharding!r} for {path}. Pass a NamedSharding or a PartitionSpec."
        )
    try:
        return Placement.of(array, sharding)
    except ValueError as error:
        raise ValueError(f"shardings does not fit {path}: {error}") from None
