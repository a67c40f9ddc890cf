"""`step`: update and apply in one pass over memory."""

import dataclasses
from collections.abc import Mapping

import jax
import numpy as np
import optax

from optax_ext._frontend.trees import Leaf, PyTree, Tree
from optax_ext._step.eager import compiled, is_traced
from optax_ext._step.rehearsal import Application, shardings_by_path


def arrays_only(params: Tree, grads: PyTree) -> PyTree:
    """The parameters without the functions and settings that an Equinox model holds as leaves."""
    given = Tree.of(grads)
    trained = {name for name, x in zip(given.names, given.leaves, strict=True) if x is not None}
    arrays = jax.Array | np.ndarray | np.generic
    leaves = zip(params.names, params.leaves, strict=True)
    return params.build(
        x if isinstance(x, arrays) or name in trained else None for name, x in leaves
    )


def _own_sharding(param: Leaf) -> jax.NamedSharding | None:
    sharding = getattr(param, "sharding", None)
    return sharding if isinstance(sharding, jax.NamedSharding) else None


@dataclasses.dataclass(frozen=True)
class _Step:
    tx: optax.GradientTransformation

    def __call__(
        self,
        grads: PyTree,
        state: PyTree,
        params: PyTree,
        shardings: PyTree,
        extra: Mapping[str, object],
    ) -> tuple[list[Leaf], PyTree]:
        tree = Tree.of(params)
        return Application(
            self.tx, grads, state, tree, shardings_by_path(tree, shardings), extra
        ).apply()[:2]


def step(
    tx: optax.GradientTransformation,
    grads: PyTree,
    state: PyTree,
    params: PyTree,
    *,
    shardings: PyTree = None,
    **extra: object,
) -> tuple[PyTree, PyTree]:
    """`tx.update` and then `optax.apply_updates`, in one pass over memory where that is possible.

    It is possible for a leaf whose last transformation in `tx` is one of this library's. Call it
    under `jax.jit` and donate `params` and `state`, so that they are updated in place.

    Args:
        tx: Any Optax transformation.
        grads: The gradients. A leaf may be None, to leave it alone, or a `RowGrad`.
        state: The state of `tx`.
        params: The parameters.
        shardings: How the parameters are split, where their types do not show it, as on an
            automatic mesh: a tree prefix of `NamedSharding`s or `PartitionSpec`s.
        **extra: Passed on to `tx.update`, such as `grad_scale` and `skip_update`.

    Returns:
        The new parameters and the new state.
    """
    tree = Tree.of(params)
    params = arrays_only(tree, grads)
    if is_traced(grads, state, params, extra):
        new, state = _Step(tx)(grads, state, params, shardings, extra)
    else:
        shardings = jax.tree.map(_own_sharding, params) if shardings is None else shardings
        new, state = compiled(_Step(tx), grads, state, params, shardings, extra)
    return tree.build(
        old if x is None else x for old, x in zip(tree.leaves, new, strict=True)
    ), state
