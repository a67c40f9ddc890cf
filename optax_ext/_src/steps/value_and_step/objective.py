"""The caller's loss, as the backward pass needs it: of the float leaves alone, and scaled."""

import dataclasses
import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._src.inputs.extra import KNOWN_ARGUMENTS, Extra
from optax_ext._src.inputs.trees import Leaf, PyTree, Tree, is_inexact
from optax_ext._src.state.search import find
from optax_ext.states import LossScaleState
from pallas_kernels.tasks.memory import in_device_memory
from pallas_kernels.tracing.graph import Graph, no_call
from pallas_kernels.tracing.tracers import comes_from

_OURS = {*KNOWN_ARGUMENTS, "per_leaf"}


def shared_out(loss_fn: Callable[..., PyTree], args: int, extra: Extra) -> tuple[Extra, Extra]:
    """The keywords of `loss_fn(params, *args)`, and those of the step. Ours always reach that."""
    if not extra:
        return {}, {}
    parameters = list(inspect.signature(loss_fn).parameters.values())
    unbound = [x for x in parameters[1 + args :] if x.kind == x.POSITIONAL_OR_KEYWORD]
    named = {x.name for x in parameters if x in unbound or x.kind == x.KEYWORD_ONLY}
    takes_any = any(x.kind == x.VAR_KEYWORD for x in parameters)
    for_loss = {k: x for k, x in extra.items() if k in named or (takes_any and k not in _OURS)}
    return for_loss, {k: x for k, x in extra.items() if k not in named or k in _OURS}


def _loss_scales(state: PyTree) -> list[jax.Array]:
    scalers = find(LossScaleState, state)
    return [x for own in scalers for x in (own.loss_scale, *_loss_scales(own.inner_state))]


def _trained(tree: Tree) -> dict[int, Leaf]:
    """Beside functions and other settings, as in an Equinox model, a Python float is one too."""
    floats = {i: x for i, x in enumerate(tree.leaves) if is_inexact(x)}
    if len(floats) == sum(x is not None for x in tree.leaves):
        return floats
    return {i: x for i, x in floats.items() if isinstance(x, jax.Array | np.ndarray | np.generic)}


def value_of(results: PyTree, *, has_aux: bool) -> jax.Array:
    is_sequence = isinstance(results, tuple | list)
    if has_aux and not (is_sequence and len(results) == 2):
        raise TypeError("With has_aux=True, the loss function must return a pair: (loss, aux).")
    if is_sequence and not has_aux:
        raise TypeError(
            f"The loss function returns {len(results)} results. Return the pair (loss, aux), and "
            "pass has_aux=True."
        )
    return results[0] if has_aux else results


@dataclasses.dataclass(frozen=True, kw_only=True)
class Objective:
    loss: Callable[[PyTree], PyTree]
    params: PyTree
    state: PyTree
    has_aux: bool = False

    def _scale(self) -> jax.Array | None:
        scales = _loss_scales(self.state)
        if len(scales) > 1:
            raise ValueError(
                f"tx holds {len(scales)} loss scales, but a loss can have only one. Put one "
                "dynamic_loss_scale around all of tx."
            )
        return scales[0] if scales else None

    def check_is_unscaled(self) -> None:
        if (scale := self._scale()) is None:
            return

        def value() -> jax.Array:
            return value_of(self.loss(in_device_memory(self.params)), has_aux=self.has_aux)

        graph = Graph(value, opens=no_call, prunes=True)
        if any(comes_from(node.value, scale) for node in graph.read_by([graph.outputs])):
            raise ValueError(
                "The loss reads state.loss_scale, but value_and_step applies that scale itself. "
                "Return the plain loss."
            )

    def gradients(self, seed: jax.Array | None = None) -> tuple[PyTree, PyTree]:
        """They are multiplied by the seed and the loss scale. The loss's own results follow."""
        tree = Tree.of(in_device_memory(self.params))
        factors = [x for x in (seed, in_device_memory(self._scale())) if x is not None]

        def scaled(trained: dict[int, Leaf]) -> tuple[jax.Array, PyTree]:
            results = self.loss(tree.filled(trained))
            value = value_of(results, has_aux=self.has_aux)
            for factor in factors:
                value = value * jnp.asarray(factor, jnp.result_type(value))
            return value, results

        grads, results = jax.grad(scaled, has_aux=True)(_trained(tree))
        return tree.build(map(grads.get, range(len(tree.leaves)))), results
