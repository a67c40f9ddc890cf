"""Makes an Optax transformation of what each of ours supplies: a fresh state, and `drive`."""

import abc
import dataclasses
from typing import NamedTuple

import jax
import optax

from optax_ext._src.chains import listener
from optax_ext._src.chains.cover import scaled_again
from optax_ext._src.chains.eager import compiled, compiled_with_extra, is_traced
from optax_ext._src.chains.owner import Owner
from optax_ext._src.chains.stepping import as_stored
from optax_ext._src.inputs.checks import Number
from optax_ext._src.inputs.extra import Extra, check_weight
from optax_ext._src.inputs.trees import Leaf, PyTree
from optax_ext._src.state.fresh import near, unshared
from pallas_kernels.running import primitive
from pallas_kernels.tasks.barriers import fenced
from pallas_kernels.tasks.memory import (
    any_on_host,
    back_in_memory_of,
    before_fetch,
    fetched,
    mapped,
)
from pallas_kernels.tracing.tracers import is_left_to_host


class Driven(NamedTuple):
    updates: PyTree
    state: PyTree
    overflowed: jax.Array | None = None
    """Under `Guards.drops_overflow`, whether the call was dropped."""
    rates: tuple[Number, ...] = ()
    """From one that leaves its record to the guard around it, the learning rates."""


def _for_jobs(x: Leaf) -> Leaf:
    """An array of the state where it is stored, and a counter on the device."""
    return before_fetch(x) if getattr(x, "ndim", 0) else fetched(x)


class Transformation(Owner, abc.ABC):
    """Its two methods get arrays where they are stored, which may be host memory."""

    needs_jit: bool = False
    """Whether it traces anew on each call, so that a call outside `jit` has to be compiled."""

    @abc.abstractmethod
    def fresh_state(self, params: PyTree) -> PyTree: ...

    @abc.abstractmethod
    def drive(self, grads: PyTree, state: PyTree, params: PyTree, extra: Extra) -> Driven:
        """One update, through a `Driver`. The new state may lie in any memory."""

    def _init(self, params: PyTree) -> PyTree:
        params = mapped(before_fetch, params)
        return near(params, self.fresh_state(params))

    def init(self, params: PyTree) -> PyTree:
        # Only within one program can arrays in host memory be taken a part at a time.
        is_eager = any_on_host(params) and not is_traced(params) and not listener.is_heard()
        state = near(params, compiled(self._init, params)) if is_eager else self._init(params)
        state = unshared(state, params)
        listener.current().parts.append(listener.Part(self, params, state))
        return state

    def _update(self, grads: PyTree, state: PyTree, params: PyTree, extra: Extra) -> PyTree:
        stored = mapped(_for_jobs, state)
        if is_traced(state) and is_left_to_host():
            # XLA aborts if it can simplify any of the host's operations to an argument.
            stored = jax.tree.map(fenced, stored)
        grads, extra = scaled_again(grads, extra)
        driven = self.drive(grads, stored, as_stored(params), extra)
        return driven.updates, back_in_memory_of(driven.state, state)

    def update(
        self, updates: PyTree, state: PyTree, params: PyTree = None, **extra: object
    ) -> tuple[PyTree, PyTree]:
        check_weight(state, extra)
        needs_jit = self.needs_jit or any_on_host(state)
        if needs_jit and not is_traced(updates, state, params, extra) and not primitive.sees_sums():
            return compiled_with_extra(self._update, updates, state, params, extra=extra)
        return self._update(updates, state, params, extra)

    def for_optax(self) -> optax.GradientTransformationExtraArgs:
        tx = OwnTransformation(self.init, self.update)
        tx.owner = self
        return tx


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Wrapper(Transformation):
    tx: optax.GradientTransformation

    @property
    def aims_at_weights(self) -> bool:
        owner = owner_of(self.tx)
        return owner is None or owner.aims_at_weights

    @property
    def keeps_masters(self) -> bool:
        owner = owner_of(self.tx)
        return owner is None or owner.keeps_masters


class Transparent(Wrapper):
    """A wrapper whose state is that of `tx`."""

    def fresh_state(self, params: PyTree) -> PyTree:
        return self.tx.init(params)

    def init(self, params: PyTree) -> PyTree:
        return self.fresh_state(params)

    def rates_at(self, state: PyTree) -> tuple[Number, ...]:
        owner = owner_of(self.tx)
        return owner.rates_at(state) if owner else ()


class OwnTransformation(optax.GradientTransformationExtraArgs):
    """One of ours, with nothing around it. A copy with another `update` has no owner."""

    owner: Transformation | None = None


def owner_of(tx: optax.GradientTransformation) -> Transformation | None:
    return tx.owner if isinstance(tx, OwnTransformation) else None
