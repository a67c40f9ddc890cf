"""Makes a step's `grad_scale` and its skip cover transformations that know neither."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ext._src.chains.listener import Record
from optax_ext._src.engine.scalars import StepScalars
from optax_ext._src.inputs.dtypes import widened
from optax_ext._src.inputs.extra import STEP_ARGUMENTS, Extra, Guards
from optax_ext._src.inputs.row_grad import RowGrad
from optax_ext._src.inputs.trees import Leaf, PyTree, Tree, is_array, is_inexact, is_trainable
from optax_ext._src.state.counts import any_of
from optax_ext._src.state.search import OwnState, find, replace
from optax_ext._src.state.windows import with_a_skip
from optax_ext.states import LossScaleState
from pallas_kernels.tasks.memory import in_device_memory


def guards_in(extra: Extra) -> Guards:
    return Guards().for_call({name: extra.get(name) for name in STEP_ARGUMENTS})


def prepared(step: StepScalars, grads: PyTree) -> PyTree:
    """The gradients in float32 or wider, times the step's factors."""

    def of_leaf(grad: Leaf) -> Leaf:
        if isinstance(grad, RowGrad):
            return grad._replace(rows=of_leaf(grad.rows))
        if not is_trainable(grad):
            return grad
        return step.prepared(jnp.asarray(grad, widened(jax.typeof(grad).dtype)))

    tree = Tree.of(grads)
    return tree.build(map(of_leaf, tree.leaves))


class _Unscaled(NamedTuple):
    originals: Mapping[int, Leaf]
    """By the `id` of each unscaled array."""
    scale: object


_unscaled = contextvars.ContextVar[_Unscaled | None]("unscaled", default=None)


@contextlib.contextmanager
def unscaled(grads: PyTree, scale: object) -> Iterator[PyTree]:
    """Gives the gradients over the scale, in their own dtypes. Meanwhile `scaled_again` works."""
    guards = guards_in({"grad_scale": scale})
    is_double = any(x.dtype == jnp.float64 for x in jax.tree.leaves(grads) if hasattr(x, "dtype"))
    factor = 1 / jnp.asarray(guards.grad_scale, "float64" if is_double else "float32")
    originals, structure = jax.tree.flatten(grads)
    wide = jax.tree.leaves(prepared(StepScalars({}, grad_factor=factor), grads))
    results = [
        x.astype(jax.typeof(old).dtype) if is_trainable(old) else x
        for x, old in zip(wide, originals, strict=True)
    ]
    token = _unscaled.set(_Unscaled(dict(zip(map(id, results), originals, strict=True)), scale))
    try:
        yield jax.tree.unflatten(structure, results)
    finally:
        _unscaled.reset(token)


def scaled_again(grads: PyTree, extra: Extra) -> tuple[PyTree, Extra]:
    """If nothing has touched the unscaled gradients, the scaled ones, which a kernel unscales."""
    known = _unscaled.get()
    if known is None or extra.get("grad_scale") is not None:
        return grads, extra
    floats = [x for x in jax.tree.leaves(grads) if is_trainable(x)]
    if not floats or any(id(x) not in known.originals for x in floats):
        return grads, extra
    grads = jax.tree.map(lambda x: known.originals.get(id(x), x), grads)
    return grads, {**extra, "grad_scale": known.scale}


@dataclasses.dataclass(frozen=True)
class Skip:
    """Undoes what a chain has done in a step that is to be skipped."""

    is_skipped: jax.Array
    has_reached_ours: bool
    """If so, our transformations have held still by themselves. A wrapper may drop the flag."""

    @classmethod
    def of(cls, extra: Extra, records: Sequence[Record]) -> "Skip | None":
        if not (flags := guards_in(extra).skips):
            return None
        return cls(any_of(flags), all(record.has_skip_flag for record in records))

    def update(self, update: Leaf) -> Leaf:
        if not is_array(update):
            return update
        update = in_device_memory(update)
        nothing = jnp.full_like(update, -0.0 if is_inexact(update) else 0)
        return jnp.where(self.is_skipped, nothing, update)

    def array(self, old: Leaf, new: Leaf) -> Leaf:
        if old is new or not is_array(old) or not is_array(new):
            return new
        return jnp.where(self.is_skipped, *in_device_memory((old, new)))

    def state(self, old: PyTree, new: PyTree) -> PyTree:
        def is_left_alone(node: PyTree) -> bool:
            return self.has_reached_ours and isinstance(node, OwnState)

        olds = dict(jax.tree.leaves_with_path(old))
        held = jax.tree.map_with_path(
            lambda path, x: self.array(olds.get(path), x), new, is_leaf=is_left_alone
        )
        if not self.has_reached_ours:
            return with_a_skip(held, self.is_skipped)
        before = iter(find(optax.MultiStepsState, old))
        return replace(optax.MultiStepsState, lambda x: self._rescaled(next(before), x), held)

    def _rescaled(self, old: PyTree, held: PyTree) -> PyTree:
        """A loss scale inside `optax.MultiSteps` may have fallen, while the sum is held."""
        if not (scales := find(LossScaleState, old)):
            return held
        change = find(LossScaleState, held)[-1].loss_scale / scales[-1].loss_scale
        factor = jnp.where(self.is_skipped, change, 1)
        total = jax.tree.map(lambda x: (x * factor).astype(x.dtype), held.acc_grads)
        return held._replace(acc_grads=total)
