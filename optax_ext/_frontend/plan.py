"""Checks each gradient against its parameter and its state, and plans the leaf's step."""

import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec, Sharding

from optax_ext._frontend import row_grad
from optax_ext._frontend.options import Options
from optax_ext._frontend.origin import origin_of
from optax_ext._frontend.row_grad import RowGrad
from optax_ext._frontend.state import LeafState, check_leaf
from optax_ext._frontend.trees import Leaf, is_array, is_inexact
from optax_ext.formats.floats import is_half
from optax_ext.formats.storage import Formats
from optax_ext.formats.weight import MASTER
from pallas_kernels.dispatch import Request
from pallas_kernels.sharding import Placement
from pallas_kernels.task import Arrays, Source

STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Plan:
    """All that the step of one leaf needs."""

    grad: jax.Array | RowGrad
    param: jax.Array | None
    state: LeafState
    shape: tuple[int, ...] = dataclasses.field(metadata=STATIC)
    formats: Formats = dataclasses.field(metadata=STATIC)
    update_dtype: np.dtype = dataclasses.field(metadata=STATIC)
    placement: Placement = dataclasses.field(metadata=STATIC)
    position: int = dataclasses.field(metadata=STATIC)
    """Among all leaves of the parameters. It seeds the leaf's noise."""
    grad_factor: jax.Array | None = None
    """What `grad` has yet to be multiplied by."""
    source: Source = dataclasses.field(default=Source.ARGUMENT, metadata=STATIC)

    def from_origin(self, request: Request, *, is_read_twice: bool) -> "Plan":
        """The plan that takes the gradient as it was before it was widened or scaled."""
        grad, factor, source = origin_of(self.grad, request, is_read_twice=is_read_twice)
        return dataclasses.replace(self, grad=grad, grad_factor=factor, source=source)


def needs_params(reason: str) -> ValueError:
    return ValueError(
        f"{reason} needs the parameters. Call tx.update(grads, state, params), or optax_ext.step."
    )


def _inferred_dtype(
    options: Options, grad_dtype: np.dtype, stored: Arrays, path: str, *, has_rate: bool
) -> np.dtype:
    """The dtype of a parameter that the caller did not pass, where the step can do without it."""
    storage = options.storage
    if MASTER in stored:
        if stored[MASTER].dtype != jnp.float32 or not is_half(grad_dtype):
            raise needs_params(f"The master weight of {path}")
        return grad_dtype
    if is_half(grad_dtype) and has_rate and storage.stochastic and not storage.master_weights:
        raise needs_params(f"Stochastic rounding of the 16-bit weight {path}")
    dtypes = {slot.name: jax.typeof(stored[slot.name]).dtype for slot in options.rule.slots}
    usual = [x for name, x in dtypes.items() if not dict(storage.slot_dtypes).get(name)]
    candidates = [np.dtype("float32"), *usual, *(x for x in dtypes.values() if x.kind == "c")]
    return max(candidates, key=lambda dtype: (dtype.kind == "c", dtype.itemsize))


def values_of(grad: Leaf) -> Leaf:
    return jnp.asarray(grad.rows) if isinstance(grad, RowGrad) else grad


def checked_gradient(
    grad: Leaf, shape: tuple[int, ...], dtype: np.dtype, path: str
) -> jax.Array | RowGrad:
    if jax.typeof(values_of(grad)).dtype.kind == "c" != dtype.kind:
        raise TypeError(
            f"The gradient of the real parameter {path} is complex. Pass its real part."
        )
    if isinstance(grad, RowGrad):
        return row_grad.checked(grad, shape, path)
    if np.shape(grad) != shape:
        raise ValueError(
            f"The gradient of {path} has shape {np.shape(grad)}, but the parameter has shape "
            f"{shape}. Pass gradients shaped like the parameters; they are never broadcast."
        )
    return grad


def update_dtype(grad: Leaf, dtype: np.dtype) -> np.dtype:
    """The gradient's dtype, which Optax's wrappers expect, unless only the parameter is complex."""
    own = jax.typeof(values_of(grad)).dtype
    return dtype if dtype.kind == "c" != own.kind else own


def warn_of_underflow(update: np.dtype, param: np.dtype, path: str) -> None:
    if update == jnp.float16 != param:
        warnings.warn(
            f"The update of the {param} parameter {path} is float16, like its gradient, and so "
            "underflows below 6e-8. Cast the gradients to float32, or call optax_ext.step with "
            "this library's optimizer last.",
            stacklevel=2,
        )


def placement_of(array: Leaf, sharding: object, path: str, *, state: Leaf = None) -> Placement:
    """The work is split like the leaf's state, if that is split at all, and else like the leaf."""
    array = state if state is not None and any(jax.typeof(state).sharding.spec) else array
    if not isinstance(sharding, Sharding | PartitionSpec | None):
        raise TypeError(
            f"shardings has {sharding!r} for {path}. Pass a NamedSharding or a PartitionSpec."
        )
    try:
        return Placement.of(array, sharding)
    except ValueError as error:
        raise ValueError(f"shardings does not fit {path}: {error}") from None


def plan_leaf(
    options: Options,
    position: int,
    path: str,
    grad: Leaf,
    param: Leaf,
    state: LeafState,
    sharding: object,
    *,
    has_rate: bool,
) -> Plan | None:
    """None if the leaf is left alone, because its gradient or its parameter is not a float."""
    values = values_of(grad)
    for role, x, other in (("gradient", values, param), ("parameter", param, values)):
        if is_inexact(other) and not is_array(x) and not isinstance(x, np.ndarray | None):
            raise TypeError(
                f"The {role} at {path} is a {type(x).__name__}. Pass a JAX or NumPy array, or "
                "None as the gradient to leave the leaf alone."
            )
    if not is_inexact(values) or not (is_inexact(param) or (param is None and state.stored)):
        return None
    if (first_slot := state.stored.get(options.rule.slots[0].name)) is None:
        raise ValueError(f"The state has nothing for {path}. Call init on these parameters.")

    like = first_slot if param is None else param
    shape, dtype = np.shape(like), jax.typeof(like).dtype
    if param is None:
        grad_dtype = jax.typeof(values).dtype
        dtype = _inferred_dtype(options, grad_dtype, state.stored, path, has_rate=has_rate)
    grad = checked_gradient(grad, shape, dtype, path)
    formats = options.storage.formats(options.rule, shape, dtype, path)
    check_leaf(options.storage, formats.layout(shape), state.stored, path)
    placement = placement_of(like, sharding, path, state=first_slot)
    return Plan(grad, param, state, shape, formats, update_dtype(grad, dtype), placement, position)
