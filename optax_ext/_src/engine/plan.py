"""Decides what each leaf is, and checks its gradient against its parameter."""

import dataclasses
from collections.abc import Container
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec, Sharding

from optax_ext._src.engine.shardings import Shardings, told
from optax_ext._src.inputs import row_grad
from optax_ext._src.inputs.dtypes import widened
from optax_ext._src.inputs.row_grad import RowGrad, merged
from optax_ext._src.inputs.trees import (
    Leaf,
    Mismatch,
    Name,
    PyTree,
    Tree,
    is_array,
    is_inexact,
    is_numeric,
    is_trainable,
)
from pallas_kernels.tasks.placing import split_like
from pallas_kernels.tasks.sharding import Placement
from pallas_kernels.tasks.task import STATIC, Source


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """A floating-point leaf, and its checked gradient if it has one."""

    grad: jax.Array | RowGrad | None = None
    grad_factor: jax.Array | None = None
    """What `grad` has yet to be multiplied by."""
    source: Source = dataclasses.field(default=Source.ARGUMENT, metadata=STATIC)
    position: int = dataclasses.field(metadata=STATIC)
    """Among all leaves of the parameters. It seeds the leaf's noise."""
    path: str = dataclasses.field(default="", metadata=STATIC)
    shape: tuple[int, ...] = dataclasses.field(metadata=STATIC)
    dtype: np.dtype = dataclasses.field(metadata=STATIC)
    update_dtype: np.dtype = dataclasses.field(metadata=STATIC)
    placement: Placement = dataclasses.field(metadata=STATIC)


@dataclasses.dataclass(frozen=True)
class Leaves:
    """The arguments of one update. The lists have an entry for each leaf of `tree`."""

    tree: Tree
    has_params: bool
    grads: list[Leaf]
    """As the caller gave them."""
    homes: list[Leaf]
    """Arrays that are split as the work on each leaf should be."""
    plans: dict[int, Plan]
    """By position. Any other leaf is left alone."""
    shardings: Shardings
    """Those that `with_shardings` has told."""

    def param(self, position: int) -> Leaf:
        return self.tree.leaves[position] if self.has_params else None

    def no_update(self, position: int) -> Leaf:
        """What `optax.apply_updates` adds to a leaf without changing a bit."""
        like, plan = self.tree.leaves[position], self.plans.get(position)
        if not is_numeric(like):
            return None
        if plan is None or not is_inexact(like):
            return jnp.zeros_like(like, plan and plan.update_dtype)
        return jnp.full_like(like, -0.0, plan.update_dtype if plan.dtype.itemsize > 1 else None)

    def with_wide_updates(self) -> "Leaves":
        """For gradients that are unscaled, whose updates can fall below the range of float16."""
        plans = self.plans | {
            position: dataclasses.replace(plan, update_dtype=widened(plan.update_dtype))
            for position, plan in self.plans.items()
            if plan.update_dtype == jnp.float16
        }
        return dataclasses.replace(self, plans=plans)


def needs_params(reason: str) -> ValueError:
    return ValueError(
        f"{reason} needs the parameters. Call tx.update(grads, state, params), or optax_ext.step."
    )


def values_of(grad: Leaf) -> Leaf:
    return jnp.asarray(grad.rows) if isinstance(grad, RowGrad) else grad


def _check_are_arrays(grad: Leaf, param: Leaf, path: str) -> None:
    for role, x, other in (("gradient", grad, param), ("parameter", param, grad)):
        if is_inexact(other) and not is_array(x) and not isinstance(x, np.ndarray | None):
            raise TypeError(
                f"The {role} at {path} is a {type(x).__name__}. Pass a JAX or NumPy array, or "
                "None as the gradient to leave the leaf alone."
            )


def _checked_gradient(
    grad: Leaf, shape: tuple[int, ...], dtype: np.dtype, path: str
) -> jax.Array | RowGrad | None:
    if not is_inexact(values_of(grad)):
        return None
    if jax.typeof(values_of(grad)).dtype.kind == "c" != dtype.kind:
        raise TypeError(
            f"The gradient of the real parameter {path} is complex. Pass its real part."
        )
    if isinstance(grad, RowGrad):
        return row_grad.checked(grad, shape, path)
    if np.shape(grad) != shape:
        # With more axes, it may be one gradient for each example.
        error = Mismatch if np.ndim(grad) > len(shape) else ValueError
        raise error(
            f"The gradient of {path} has shape {np.shape(grad)}, but the parameter has shape "
            f"{shape}. Pass gradients shaped like the parameters; they are never broadcast."
        )
    return grad if is_trainable(grad) else jnp.asarray(grad, dtype)


def _update_dtype(grad: Leaf, dtype: np.dtype) -> np.dtype:
    """The gradient's dtype, which Optax's wrappers expect, if it can hold an update."""
    if not is_trainable(values_of(grad)):
        return dtype
    grad_dtype = jax.typeof(values_of(grad)).dtype
    return dtype if dtype.kind == "c" != grad_dtype.kind else grad_dtype


def _placement(home: Leaf, sharding: Sharding | PartitionSpec | None, path: str) -> Placement:
    try:
        return Placement.of(home, sharding)
    except ValueError as error:
        raise ValueError(f"shardings does not fit {path}: {error}") from None


def _homes(tree: Tree, state: PyTree) -> list[Leaf]:
    """The work is split like a leaf's state, if that is split at all, and else like the leaf."""

    def is_split(x: Leaf) -> bool:
        return isinstance(x, jax.Array) and any(jax.typeof(x).sharding.spec)

    return tree.with_state_where(is_split, state)


def plan_leaves(
    grads: PyTree, params: PyTree, *, template: PyTree = None, state: PyTree = None
) -> Leaves:
    """Without `params`, the `template` gives the structure and the shapes."""
    has_params = params is not None
    tree = Tree.of(params if has_params else template)
    given = tree.leaves_of(grads, "The gradient tree", "Pass one gradient or None for each leaf.")
    homes = _homes(tree, state)
    shardings = told()
    plans = {}
    for position, (path, leaf, grad) in enumerate(zip(tree.paths, tree.leaves, given, strict=True)):
        if isinstance(leaf, RowGrad):
            raise needs_params(f"The RowGrad of {path}")
        _check_are_arrays(values_of(grad), leaf, path)
        is_coded = not has_params and is_array(leaf) and is_inexact(values_of(grad))
        if not is_inexact(leaf) and not is_coded:
            continue
        dtype = jax.typeof(leaf).dtype if is_inexact(leaf) else np.dtype("float32")
        plans[position] = Plan(
            grad=_checked_gradient(grad, np.shape(leaf), dtype, path),
            position=position,
            path=path,
            shape=np.shape(leaf),
            dtype=dtype,
            update_dtype=_update_dtype(grad, dtype),
            placement=_placement(homes[position], shardings.get(path), path),
        )
    return Leaves(tree, has_params, given, homes, plans, shardings)


class Usage(NamedTuple):
    """What a wrapped transformation does without."""

    unread: Container[Name] = ()
    """The gradients that it never reads."""
    frozen: Container[Name] = ()
    """Among those, the leaves that it never moves."""


def trained_plans(leaves: Leaves, usage: Usage) -> list[Plan]:
    """The plans of the leaves that can move."""
    plans = []
    for position, plan in leaves.plans.items():
        name = leaves.tree.names[position]
        grad = None if name in usage.unread else plan.grad
        if plan.dtype.itemsize == 1 and grad is not None:
            raise TypeError(
                f"Parameter {plan.path} is {plan.dtype}, too narrow to train. "
                "Use bfloat16, or pass None as its gradient to leave it alone."
            )
        if plan.dtype.itemsize > 1 and name not in usage.frozen:
            plans.append(plan if grad is plan.grad else dataclasses.replace(plan, grad=None))
    return plans


def with_dense_gradients(leaves: Leaves) -> Leaves:
    def dense(plan: Plan) -> Plan:
        grad = plan.grad
        if isinstance(grad, RowGrad):
            ids, values = merged(grad, plan.shape[0], 0)
            grad = jnp.zeros(plan.shape, values.dtype).at[ids].set(values, mode="drop")
        return dataclasses.replace(plan, grad=split_like(grad, leaves.homes[plan.position]))

    return dataclasses.replace(leaves, plans={i: dense(plan) for i, plan in leaves.plans.items()})
