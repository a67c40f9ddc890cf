"""`step`: update and apply in one pass over memory."""

import dataclasses

import jax
import numpy as np
import optax

from optax_ext._driver.eager import compiled, is_traced
from optax_ext._frontend import checks
from optax_ext._frontend.options import Extra, check_weight
from optax_ext._frontend.trees import Leaf, PyTree, Tree
from optax_ext._step.application import Application, shardings_by_path
from optax_ext._step.masters import check_one_keeper
from optax_ext._step.metrics import Metrics, measure
from optax_ext._step.rehearsal import Rehearsal, writers_of
from pallas_kernels import places


def _arrays_only(params: Tree, grads: PyTree) -> PyTree:
    """The parameters without the functions and settings that an Equinox model holds as leaves."""
    trained = {name for name, x in Tree.of(grads).by_name.items() if x is not None}
    arrays = jax.Array | np.ndarray | np.generic
    leaves = zip(params.names, params.leaves, strict=True)
    return params.build(
        x if isinstance(x, arrays) or name in trained else None for name, x in leaves
    )


def _on_mesh(x: Leaf) -> jax.NamedSharding | None:
    sharding = getattr(x, "sharding", None)
    return sharding if isinstance(sharding, jax.NamedSharding) else None


def _visible_shardings(params: Tree, state: PyTree) -> PyTree:
    """How each leaf's state is split, or else the leaf itself."""

    def is_split(x: Leaf) -> bool:
        return (sharding := _on_mesh(x)) is not None and any(sharding.spec)

    return params.build(map(_on_mesh, params.with_state_where(is_split, state)))


@dataclasses.dataclass(frozen=True)
class _Step:
    tx: optax.GradientTransformation
    measures: bool
    per_leaf: bool = False

    def traced(
        self, grads: PyTree, state: PyTree, params: PyTree, shardings: PyTree, extra: Extra
    ) -> tuple[list[Leaf], PyTree, Metrics]:
        check_one_keeper(state)
        tree = Tree.of(params)
        application = Application(
            tx=self.tx,
            grads=places.in_device_memory(grads),
            state=places.in_device_memory(state),
            params=places.in_device_memory(params),
            shardings=shardings_by_path(tree, shardings),
            extra=extra,
            measures=self.measures,
            per_leaf=self.per_leaf,
        )
        if self.measures:
            rehearsal = Rehearsal(application)
            outcome = application.apply(rehearsal.writers)
            metrics = measure(application, rehearsal, outcome)
        else:
            outcome = application.apply(writers_of(application))
            metrics = {}
        weights, new = places.back_in_memory_of(outcome[:2], (tree.leaves, state))
        return weights, new, metrics

    def eager(
        self, grads: PyTree, state: PyTree, params: PyTree, shardings: PyTree, extra: Extra
    ) -> tuple[list[Leaf], PyTree, Metrics]:
        tree = Tree.of(params)
        shardings = _visible_shardings(tree, state) if shardings is None else shardings
        new, state, metrics = compiled(_Step.traced, self, grads, state, params, shardings, extra)
        # On an automatic mesh, XLA is free to hand the weights back split like their state.
        for position, (x, old) in enumerate(zip(new, tree.leaves, strict=True)):
            if x is not None and _on_mesh(old) and x.sharding != old.sharding:
                new[position] = places.placed_like(x, old)
        return new, state, metrics

    def __call__(
        self, grads: PyTree, state: PyTree, params: PyTree, shardings: PyTree, extra: Extra
    ) -> tuple[PyTree, PyTree, Metrics]:
        tree = Tree.of(params)
        check_weight(state, extra)
        run = self.traced if is_traced(grads, state, params, extra) else self.eager
        new, state, metrics = run(grads, state, _arrays_only(tree, grads), shardings, extra)
        weights = (old if x is None else x for old, x in zip(tree.leaves, new, strict=True))
        return tree.build(weights), state, metrics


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
        shardings: How each leaf and its state are split, where their types do not show it, as on
            an automatic mesh: a tree prefix of `NamedSharding`s or `PartitionSpec`s.
        **extra: Passed on to `tx.update`, such as `grad_scale` and `skip_update`.

    Returns:
        The new parameters and the new state.
    """
    return _Step(tx, measures=False)(grads, state, params, shardings, extra)[:2]


def step_with_metrics(
    tx: optax.GradientTransformation,
    grads: PyTree,
    state: PyTree,
    params: PyTree,
    *,
    shardings: PyTree = None,
    per_leaf: bool = False,
    **extra: object,
) -> tuple[PyTree, PyTree, Metrics]:
    """`step`, with a dict of scalars for a log as a third result.

    The norm costs nothing if the optimizer clips or guards, and one read of the gradients if not.
    Under `accumulate`, the metrics describe the window so far.

    Args:
        per_leaf: Add `grad_norms` and `update_norms`, which are trees of scalars like `params`. An
            update's norm is that of the change in the master. Each takes another pass over memory.

    Returns:
        The new parameters, the new state, and a dict. Its `grad_norm` is the norm of all
        gradients, unscaled and unclipped. `skipped` says whether any optimizer skipped the step.
        `learning_rate` is the rate that was used, or a tuple of them in the chain's order, and is
        left out if it cannot be known. Under `accumulate`, `applied` says whether the window has
        just closed.
    """
    run = _Step(tx, measures=True, per_leaf=checks.flag("per_leaf", per_leaf))
    return run(grads, state, params, shardings, extra)
