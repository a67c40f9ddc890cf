"""Drop-in subclasses of Flax's optimizer wrappers that go through `optax_ext.step`."""

import functools
from collections.abc import Callable, Mapping
from typing import Self, TypeVar

import jax
from flax import nnx
from flax.training import train_state

from optax_ext._src.inputs.boxes import is_variable
from optax_ext._src.inputs.extra import STEP_ARGUMENTS, WINDOW_ARGUMENTS
from optax_ext._src.inputs.trees import Leaf, PyTree, Tree
from optax_ext._src.state.masters import read_masters
from optax_ext._src.steps.metrics import Metrics
from optax_ext._src.steps.step import step, step_with_metrics
from optax_ext._src.steps.value_and_step.api import value_and_step
from pallas_kernels.places import in_device_memory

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

        Other variables, such as random streams and batch statistics, change as they do under
        `nnx.value_and_grad`. Keyword arguments go to `step`.

        Returns:
            The loss, or with `has_aux`, the loss and the auxiliary result.
        """
        objects = model, [x for x in args if _has_variables(x)]
        definition, before = nnx.split(objects, graph=self.graph)

        def loss_of(params: PyTree) -> PyTree:
            own = own_model, own_objects = nnx.merge(definition, before, copy=True)
            nnx.update(own_model, params)
            copies = iter(own_objects)
            value = loss_fn(own_model, *(next(copies) if _has_variables(x) else x for x in args))
            loss, _ = value if has_aux else (value, None)
            # A variable that kept its value may be a weight, which must not outlive its update.
            old = set(map(id, jax.tree.leaves((before, params))))
            after = nnx.to_flat_state(nnx.as_pure(nnx.state(own, graph=self.graph)))
            changed = [
                (path, x) for path, x in after if not set(map(id, jax.tree.leaves(x))) <= old
            ]
            return loss, (value, nnx.from_flat_state(changed))

        def how(tx: PyTree, _: None, state: PyTree, params: PyTree, **extra: object) -> PyTree:
            train_step = value_and_step(loss_of, tx, has_aux=True)
            (_, (value, changed)), params, state = train_step(params, state, **extra)
            nnx.update(objects, changed)
            return params, state, value

        return self._apply(how, model, None, extra)[2]


class TrainState(train_state.TrainState):
    """`flax.training.train_state.TrainState`, with metrics and this library's keyword arguments."""

    def _apply(self, how: Stepper, grads: PyTree, fields: dict[str, object]) -> tuple[PyTree, ...]:
        # A subclass may have a field of such a name.
        optional = (k for k in (*WINDOW_ARGUMENTS, "per_leaf") if not hasattr(self, k))
        extra = {k: fields.pop(k) for k in (*STEP_ARGUMENTS, "shardings", *optional) if k in fields}
        is_fp8 = OVERWRITE_WITH_GRADIENT in grads
        own, params = (grads["params"], self.params["params"]) if is_fp8 else (grads, self.params)
        params, state, *metrics = how(self.tx, own, self.opt_state, params, **extra)
        if is_fp8:
            params = {"params": params, OVERWRITE_WITH_GRADIENT: grads[OVERWRITE_WITH_GRADIENT]}
        return self.replace(step=self.step + 1, params=params, opt_state=state, **fields), *metrics

    def apply_gradients(self, *, grads: PyTree, **kwargs: object) -> Self:
        """The keyword arguments that this library knows, such as `grad_scale`, go to `step`.

        Others replace fields, as in Flax.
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
        """`optax_ext.value_and_step` for `loss_fn(params, *args)`. Keyword arguments go to `step`.

        Returns:
            The loss, or with `has_aux` the loss and the auxiliary result, and then the new state.
        """
        if isinstance(self.params, Mapping) and OVERWRITE_WITH_GRADIENT in self.params:
            # These statistics are replaced by their gradients, which only the ordinary step gives.
            value, grads = jax.value_and_grad(loss_fn, has_aux=has_aux)(self.params, *args)
            return value, self._apply(functools.partial(step, **extra), grads, {})[0]
        train_step = value_and_step(loss_fn, self.tx, has_aux=has_aux)
        value, params, state = train_step(self.params, self.opt_state, *args, **extra)
        return value, self.replace(step=self.step + 1, params=params, opt_state=state)
