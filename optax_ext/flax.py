"""Drop-in subclasses of Flax's optimizer wrappers that go through `optax_ext.step`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Self, TypeVar

import jax
from flax import nnx
from flax.training import train_state

from optax_ext._src.chains.eager import is_traced
from optax_ext._src.inputs.boxes import is_variable
from optax_ext._src.inputs.extra import KNOWN_ARGUMENTS
from optax_ext._src.inputs.trees import Leaf, PyTree, Tree
from optax_ext._src.state.masters import read_masters
from optax_ext._src.steps.metrics.meter import Metrics
from optax_ext._src.steps.step import step, step_with_metrics
from optax_ext._src.steps.value_and_step.api import trained_once, value_and_step
from optax_ext._src.steps.value_and_step.objective import Objective, shared_out, value_of
from pallas_kernels.tasks.memory import in_device_memory

__all__ = ["Optimizer", "TrainState"]

OVERWRITE_WITH_GRADIENT = "_overwrite_with_gradient"
"""The collection in which Flax keeps the statistics of float8 layers."""

M = TypeVar("M", bound=nnx.Module)
Stepper = Callable[..., tuple[PyTree, ...]]


def _exact(params: PyTree, state: PyTree) -> list[Leaf]:
    masters = read_masters(state, params)
    return [masters.get(name, x) for name, x in Tree.of(params).by_name.items()]


def _state_specs(variables: PyTree) -> PyTree:
    """How `optimizer_sharding` splits the state, where an automatic mesh hides it. Else None."""

    def as_state(x: PyTree) -> PyTree:
        names = x.get_metadata().get("optimizer_sharding")
        return x if names is None else x.replace(out_sharding=names)

    mesh, leaves = jax.sharding.get_abstract_mesh(), jax.tree.leaves(variables, is_leaf=is_variable)
    if not mesh.are_all_axes_auto or not any(x.has_metadata("optimizer_sharding") for x in leaves):
        return None
    return nnx.as_pure(
        nnx.get_partition_spec(jax.tree.map(as_state, variables, is_leaf=is_variable))
    )


def _has_variables(x: PyTree) -> bool:
    def is_mutable(node: PyTree) -> bool:
        return isinstance(node, nnx.Pytree | nnx.Variable)

    return any(map(is_mutable, jax.tree.leaves(x, is_leaf=is_mutable)))


def _arrays_by_path(variables: PyTree) -> dict[PyTree, list[Leaf]]:
    return {path: jax.tree.leaves(x) for path, x in nnx.to_flat_state(variables)}


def _written_since(old: dict[PyTree, list[Leaf]], variables: PyTree) -> PyTree:
    """The variables that are new, or that hold other arrays than they did."""
    new = _arrays_by_path(variables)

    def is_written(path: PyTree) -> bool:
        return path not in old or list(map(id, new[path])) != list(map(id, old[path]))

    return nnx.from_flat_state([x for x in nnx.to_flat_state(variables) if is_written(x[0])])


def _overwritten(params: PyTree, written: PyTree) -> PyTree:
    tree, new = Tree.of(params), Tree.of(nnx.as_pure(written)).by_name
    return tree.build(map(new.get, tree.names, tree.leaves))


class Optimizer(nnx.Optimizer[M]):
    """`flax.nnx.Optimizer`, with metrics and this library's keyword arguments."""

    def _apply(
        self, how: Stepper, model: M, grads: PyTree, extra: dict[str, object]
    ) -> tuple[PyTree, ...]:
        """`how` is called like `step`. Any results after its first two are handed on."""
        variables = nnx.state(model, self.wrt, graph=self.graph)
        grads = None if grads is None else nnx.state(grads, self.wrt, graph=self.graph)
        specs = _state_specs(variables)
        arguments = nnx.as_pure((grads, self.opt_state, variables))
        params, state, *metrics = how(
            self.tx, *arguments, **{"shardings": specs} | nnx.as_pure(extra)
        )
        if specs is not None:
            params = jax.lax.with_sharding_constraint(
                params, nnx.as_pure(nnx.get_partition_spec(variables))
            )
        nnx.update(model, params)
        nnx.update(self.opt_state, nnx.state(state, graph=self.graph))
        self.step[...] += 1
        return (arguments[2], arguments[1]), (params, state), *metrics

    def update(self, model: M, grads: PyTree, /, **kwargs: object) -> PyTree:
        """Updates the model in place. Keyword arguments, such as `grad_scale`, go to `step`.

        Returns:
            The change of each parameter, or of its master weight if it has one. Under `jit` it
            costs nothing unless it is used.
        """
        before, after = map(in_device_memory, self._apply(step, model, grads, kwargs))
        tree = Tree.of(before[0])
        return tree.build(
            None if x is None else (b - a).astype(x.dtype)
            for x, a, b in zip(tree.leaves, _exact(*before), _exact(*after), strict=True)
        )

    def update_with_metrics(self, model: M, grads: PyTree, /, **kwargs: object) -> Metrics:
        """Like `update`, but returns the metrics of `optax_ext.step_with_metrics`."""
        return self._apply(step_with_metrics, model, grads, kwargs)[2]

    def value_and_update(
        self,
        model: M,
        loss_fn: Callable[..., PyTree],
        /,
        *args: object,
        has_aux: bool = False,
        **extra: object,
    ) -> PyTree:
        """`optax_ext.value_and_step` for `loss_fn(model, *args)`. It updates the model in place.

        Whatever the loss writes, such as random streams and batch statistics, changes as it does
        under `nnx.value_and_grad`. The loss gets the keywords that it names, and `step` the others.

        Returns:
            The loss, or with `has_aux`, the loss and the auxiliary result.
        """
        for_loss, for_step = shared_out(loss_fn, len(args), extra)
        arguments: dict[PyTree, PyTree] = dict([*enumerate(args), *for_loss.items()])
        mutable = [key for key, x in arguments.items() if _has_variables(x)]
        objects = model, [arguments[key] for key in mutable]
        definition, before = nnx.split(objects, graph=self.graph)

        def loss_of(params: PyTree) -> PyTree:
            own = own_model, copies = nnx.merge(definition, before, copy=True)
            nnx.update(own_model, params)
            given = arguments | dict(zip(mutable, copies, strict=True))
            old = _arrays_by_path(nnx.state(own, graph=self.graph))
            positional = [given.pop(position) for position in range(len(args))]
            results = loss_fn(own_model, *positional, **given)
            # A variable that kept its value may be a weight, which must not outlive its update.
            written = _written_since(old, nnx.state(own, graph=self.graph))
            return value_of(results, has_aux=has_aux), (results, written)

        def how(tx: PyTree, _: None, state: PyTree, params: PyTree, **extra: PyTree) -> PyTree:
            def update(grads: PyTree, results: PyTree) -> tuple[PyTree, ...]:
                _, (_, written) = results
                return step(tx, grads, state, _overwritten(params, written.get(0, {})), **extra)

            objective = Objective(loss=loss_of, params=params, state=state, has_aux=True)
            (_, (results, written)), *new = trained_once(
                objective, update, is_traced=is_traced(params, state)
            )
            nnx.update(objects, written)
            return *new, results

        return self._apply(how, model, None, dict(for_step))[2]


class TrainState(train_state.TrainState):
    """`flax.training.train_state.TrainState`, with metrics and this library's keyword arguments."""

    def _apply(self, how: Stepper, grads: PyTree, fields: dict[str, object]) -> tuple[PyTree, ...]:
        ours = {*KNOWN_ARGUMENTS, "per_leaf"} - {x.name for x in dataclasses.fields(self)}
        extra = {name: fields.pop(name) for name in ours & fields.keys()}
        is_fp8 = OVERWRITE_WITH_GRADIENT in grads
        own, params = (grads["params"], self.params["params"]) if is_fp8 else (grads, self.params)
        params, state, *metrics = how(self.tx, own, self.opt_state, params, **extra)
        if is_fp8:
            params = {"params": params, OVERWRITE_WITH_GRADIENT: grads[OVERWRITE_WITH_GRADIENT]}
        return self.replace(step=self.step + 1, params=params, opt_state=state, **fields), *metrics

    def apply_gradients(self, *, grads: PyTree, **kwargs: object) -> Self:
        """The keyword arguments that this library knows, such as `grad_scale`, go to `step`.

        Others replace fields, as in Flax, and so does any that names a field of a subclass.
        """
        return self._apply(step, grads, kwargs)[0]

    def apply_gradients_with_metrics(
        self, *, grads: PyTree, **kwargs: object
    ) -> tuple[Self, Metrics]:
        """Like `apply_gradients`, but also returns the metrics of `optax_ext.step_with_metrics`."""
        state, metrics = self._apply(step_with_metrics, grads, kwargs)
        return state, metrics

    def value_and_apply(
        self,
        loss_fn: Callable[..., PyTree],
        /,
        *args: object,
        has_aux: bool = False,
        **extra: object,
    ) -> tuple[PyTree, Self]:
        """`optax_ext.value_and_step` for `loss_fn(params, *args)`.

        The loss gets the keywords that it names, and `step` the others.

        Returns:
            The loss, or with `has_aux` the loss and the auxiliary result, and then the new state.
        """
        if isinstance(self.params, Mapping) and OVERWRITE_WITH_GRADIENT in self.params:
            # These statistics are replaced by their gradients, which only the ordinary step gives.
            for_loss, for_step = shared_out(loss_fn, len(args), extra)
            objective = Objective(
                loss=lambda params: loss_fn(params, *args, **for_loss),
                params=self.params,
                state=self.opt_state,
                has_aux=has_aux,
            )
            objective.check_is_unscaled()
            grads, value = objective.gradients()
            return value, self._apply(functools.partial(step, **for_step), grads, {})[0]
        train_step = value_and_step(loss_fn, self.tx, has_aux=has_aux)
        value, params, state = train_step(self.params, self.opt_state, *args, **extra)
        return value, self.replace(step=self.step + 1, params=params, opt_state=state)
