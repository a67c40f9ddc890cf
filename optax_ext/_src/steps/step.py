"""`step`: `update` and `apply_updates` in one call, and the few things that only it takes."""

import dataclasses

import jax
import numpy as np
import optax

from optax_ext._src.chains.call import Call
from optax_ext._src.chains.eager import compiled_with_extra, is_traced
from optax_ext._src.chains.foreign import Foreign, ours
from optax_ext._src.chains.listener import Listener, Meter, listening
from optax_ext._src.chains.traced import TracedStep
from optax_ext._src.engine.shardings import telling, telling_by_path
from optax_ext._src.inputs import checks
from optax_ext._src.inputs.extra import Extra, check_weight
from optax_ext._src.inputs.trees import Leaf, PyTree, Tree
from optax_ext._src.state.masters import check_one_keeper
from optax_ext._src.steps.metrics.meter import Metrics, StepMeter
from pallas_kernels.tasks.memory import back_in_memory_of, in_device_memory, is_concrete
from pallas_kernels.tasks.placing import placed_like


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
class _Stepper:
    tx: optax.GradientTransformation
    meter: StepMeter | None = None

    def traced(
        self, grads: PyTree, state: PyTree, params: PyTree, shardings: PyTree, extra: Extra
    ) -> tuple[dict[int, Leaf], PyTree, Metrics]:
        check_one_keeper(state)
        homes = dict(enumerate(Tree.of(params).leaves)), state
        grads, state, params = in_device_memory((grads, state, params))
        call = Call(tx=self.tx, grads=grads, state=state, params=params, extra=extra)
        metrics = {}
        with telling(shardings, params), listening(Listener(self.meter or Meter())):
            trace = TracedStep(call, is_final=True, covers=isinstance(ours(self.tx), Foreign))
            results = trace.finish()
            if self.meter:
                with telling_by_path(trace.shardings):
                    metrics = self.meter.metrics(trace, call, results)
        weights, state = back_in_memory_of((results.weights, results.state), homes)
        return weights, state, metrics

    def eager(
        self, grads: PyTree, state: PyTree, params: PyTree, shardings: PyTree, extra: Extra
    ) -> tuple[dict[int, Leaf], PyTree, Metrics]:
        tree = Tree.of(params)
        shardings = _visible_shardings(tree, state) if shardings is None else shardings
        arguments = self, grads, state, params, shardings
        weights, state, metrics = compiled_with_extra(_Stepper.traced, *arguments, extra=extra)
        # On an automatic mesh, XLA is free to hand the weights back split like their state.
        for position, old in enumerate(tree.leaves):
            new = weights[position]
            if is_concrete(new) and _on_mesh(old) and new.sharding != old.sharding:
                weights[position] = placed_like(new, old)
        return weights, state, metrics

    def __call__(
        self, grads: PyTree, state: PyTree, params: PyTree, shardings: PyTree, extra: Extra
    ) -> tuple[PyTree, PyTree, Metrics]:
        tree = Tree.of(params)
        check_weight(state, extra)
        run = self.traced if is_traced(grads, state, params, extra) else self.eager
        weights, state, metrics = run(grads, state, _arrays_only(tree, grads), shardings, extra)
        return tree.filled({i: x for i, x in weights.items() if x is not None}), state, metrics


def step(
    tx: optax.GradientTransformation,
    grads: PyTree,
    state: PyTree,
    params: PyTree,
    *,
    shardings: PyTree = None,
    **extra: object,
) -> tuple[PyTree, PyTree]:
    """`tx.update` and then `optax.apply_updates`, in one call.

    Unlike those two, it compiles itself outside `jax.jit`, takes leaves that are no numbers, and
    keeps the small steps of 16-bit weights whatever follows one of our optimizers. Call it under
    `jax.jit` and donate `params` and `state`, so that they are updated in place.

    Args:
        tx: Any Optax transformation.
        grads: The gradients. A leaf may be None, to leave it alone, or a `RowGrad`.
        state: The state of `tx`.
        params: The parameters.
        shardings: How each leaf and its state are split, where their types do not show it, as on
            an automatic mesh. It takes the forms of `with_shardings`.
        **extra: `grad_scale`, `skip_update` and `found_inf` cover all of `tx`, whoever wrote its
            parts. Any others are passed on to `tx.update`.

    Returns:
        The new parameters and the new state.
    """
    return _Stepper(tx)(grads, state, params, shardings, extra)[:2]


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
        per_leaf: Add `grad_norms` and `update_norms`, which are trees of scalars like `params`,
            and `update_norm` for all leaves together. An update's norm is that of the change in
            the master. Each tree takes another pass over memory.

    Returns:
        The new parameters, the new state, and a dict. Its `grad_norm` is the norm of all
        gradients, unscaled and unclipped. `skipped` says whether any optimizer skipped the step.
        `learning_rate` is the rate that was used, or a tuple of them in the chain's order, and is
        left out if it cannot be known. Under `accumulate`, `applied` says whether the window has
        just closed.
    """
    run = _Stepper(tx, StepMeter(per_leaf=checks.flag("per_leaf", per_leaf)))
    return run(grads, state, params, shardings, extra)
