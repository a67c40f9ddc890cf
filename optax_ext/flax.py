"""Drop-in subclasses of Flax's optimizer wrappers that go through `optax_ext.step`."""

from typing import Any, Self

import jax
from flax import nnx
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state

from optax_ext._step import step

__all__ = ["Optimizer", "TrainState"]

_STEP_ARGUMENTS = ("grad_scale", "skip_update", "found_inf", "shardings")


class Optimizer(nnx.Optimizer[Any]):
    """`flax.nnx.Optimizer`, with update and apply in one pass over memory."""

    def update(self, model: Any, grads: Any, /, **kwargs: Any) -> Any:
        """Updates the model in place. Keyword arguments, such as `grad_scale`, go to `step`.

        Returns:
            The change of each parameter. Under `jit` it costs nothing unless it is used.
        """
        params, grads = (
            nnx.as_pure(nnx.state(x, self.wrt, graph=self.graph)) for x in (model, grads)
        )
        state = nnx.as_pure(self.opt_state)
        new_params, state = step(self.tx, grads, state, params, **nnx.as_pure(kwargs))
        nnx.update(model, new_params)
        nnx.update(self.opt_state, nnx.state(state, graph=self.graph))
        self.step[...] += 1
        return jax.tree.map(lambda new, old: new - old, new_params, params)


class TrainState(train_state.TrainState):
    """`flax.training.train_state.TrainState`, with update and apply in one pass over memory."""

    def apply_gradients(self, *, grads: Any, **kwargs: Any) -> Self:
        """`grad_scale`, `skip_update`, `found_inf` and `shardings` go to `step`.

        Other keyword arguments replace fields, as in Flax.
        """
        extra = {name: kwargs.pop(name) for name in _STEP_ARGUMENTS if name in kwargs}
        params: Any
        if OVERWRITE_WITH_GRADIENT in grads:
            params, state = step(
                self.tx, grads["params"], self.opt_state, self.params["params"], **extra
            )
            params = {"params": params, OVERWRITE_WITH_GRADIENT: grads[OVERWRITE_WITH_GRADIENT]}
        else:
            params, state = step(self.tx, grads, self.opt_state, self.params, **extra)
        return self.replace(step=self.step + 1, params=params, opt_state=state, **kwargs)
