"""Drop-in subclasses of Flax's optimizer wrappers that go through `optax_ext.step`."""

from typing import Self, TypeVar

from flax import nnx
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state

from optax_ext._frontend.options import STEP_ARGUMENTS
from optax_ext._frontend.trees import Leaf, PyTree, Tree
from optax_ext._step.masters import read_masters
from optax_ext._step.step import step

__all__ = ["Optimizer", "TrainState"]

M = TypeVar("M", bound=nnx.Module)


def _exact(params: PyTree, state: PyTree) -> list[Leaf]:
    masters = read_masters(state, params)
    return [masters.get(name, x) for name, x in Tree.of(params).by_name.items()]


class Optimizer(nnx.Optimizer[M]):
    """`flax.nnx.Optimizer`, with update and apply in one pass over memory."""

    def update(self, model: M, grads: PyTree, /, **kwargs: object) -> PyTree:
        """Updates the model in place. Keyword arguments, such as `grad_scale`, go to `step`.

        Returns:
            The change of each parameter, or of its master weight if it has one. Under `jit` it
            costs nothing unless it is used.
        """
        params, grads = (
            nnx.as_pure(nnx.state(x, self.wrt, graph=self.graph)) for x in (model, grads)
        )
        old = nnx.as_pure(self.opt_state)
        new_params, state = step(self.tx, grads, old, params, **nnx.as_pure(kwargs))
        nnx.update(model, new_params)
        nnx.update(self.opt_state, nnx.state(state, graph=self.graph))
        self.step[...] += 1
        tree, before, after = Tree.of(params), _exact(params, old), _exact(new_params, state)
        return tree.build(
            None if x is None else (b - a).astype(x.dtype)
            for x, a, b in zip(tree.leaves, before, after, strict=True)
        )


class TrainState(train_state.TrainState):
    """`flax.training.train_state.TrainState`, with update and apply in one pass over memory."""

    def apply_gradients(self, *, grads: PyTree, **kwargs: object) -> Self:
        """`grad_scale`, `skip_update`, `found_inf` and `shardings` go to `step`.

        Other keyword arguments replace fields, as in Flax.
        """
        extra = {
            name: kwargs.pop(name) for name in (*STEP_ARGUMENTS, "shardings") if name in kwargs
        }
        params: PyTree
        if OVERWRITE_WITH_GRADIENT in grads:
            params, state = step(
                self.tx, grads["params"], self.opt_state, self.params["params"], **extra
            )
            params = {"params": params, OVERWRITE_WITH_GRADIENT: grads[OVERWRITE_WITH_GRADIENT]}
        else:
            params, state = step(self.tx, grads, self.opt_state, self.params, **extra)
        return self.replace(step=self.step + 1, params=params, opt_state=state, **kwargs)
