"""What all of this library's transformations have in common."""

import dataclasses
from collections.abc import Container
from typing import NamedTuple

import jax
import optax

from optax_ext._src.chains import listener
from optax_ext._src.chains.eager import compiled, compiled_with_extra, is_traced
from optax_ext._src.inputs.checks import Number
from optax_ext._src.inputs.trees import Name, PyTree
from optax_ext._src.optimizers.settings import Extra, check_weight
from optax_ext._src.state.fresh import near
from pallas_kernels import places
from pallas_kernels.tracing import primitive
from pallas_kernels.tracing.tracers import is_left_to_host


class Driven(NamedTuple):
    updates: PyTree
    state: PyTree
    overflowed: jax.Array | None = None
    """Under `Guards.drops_overflow`, whether the call was dropped."""
    rates: tuple[Number, ...] = ()
    """From one that leaves its record to the guard around it, the learning rates."""


class Transformation:
    """Subclasses work on arrays in device memory, and take each update through a `Driver`."""

    needs_jit: bool = False
    """Whether it traces anew on each call, so that a call outside `jit` has to be compiled."""
    follows_guards: bool = True
    """Whether it unscales and skips by itself, as a call's extra arguments ask."""
    drops_overflows: bool = True
    """Whether it acts on `Guards.drops_overflow`."""

    @property
    def aims_at_weights(self) -> bool:
        """Whether its updates are changes of the weights, rather than a bare direction."""
        return True

    @property
    def keeps_masters(self) -> bool:
        """Whether its state shows, by their masters, which weights are 16-bit."""
        return False

    def unread(self, grads: PyTree, state: PyTree, params: PyTree, extra: Extra) -> Container[Name]:
        """The gradients that a guard around it must not count."""
        return ()

    def rates_at(self, state: PyTree) -> tuple[Number, ...]:
        """The learning rates of the update that starts from this state, if it can tell."""
        return ()

    def fresh_state(self, params: PyTree) -> PyTree:
        raise NotImplementedError

    def drive(self, grads: PyTree, state: PyTree, params: PyTree, extra: Extra) -> Driven:
        raise NotImplementedError

    def _init(self, params: PyTree) -> PyTree:
        return near(params, self.fresh_state(places.in_device_memory(params)))

    def init(self, params: PyTree) -> PyTree:
        # Only within one program can arrays in host memory be taken a part at a time.
        is_eager = places.any_on_host(params) and not is_traced(params) and not listener.is_heard()
        state = near(params, compiled(self._init, params)) if is_eager else self._init(params)
        state = places.unshared(state, params)
        listener.current().parts.append(listener.Part(self, params, state))
        return state

    def _update(self, grads: PyTree, state: PyTree, params: PyTree, extra: Extra) -> PyTree:
        fetched = places.in_device_memory({"grads": grads, "state": state, "params": params})
        if is_traced(state) and is_left_to_host():
            # XLA aborts if it can simplify any of the host's operations to an argument.
            fetched["state"] = jax.tree.map(places.fenced, fetched["state"])
        updates, new = self.drive(**fetched, extra=extra)[:2]
        return places.back_in_memory_of(
            (updates, new), (grads if params is None else params, state)
        )

    def update(
        self, updates: PyTree, state: PyTree, params: PyTree = None, **extra: object
    ) -> tuple[PyTree, PyTree]:
        check_weight(state, extra)
        args = updates, state, params, extra
        needs_jit = self.needs_jit or places.any_on_host(state)
        is_eager = needs_jit and not is_traced(args) and not primitive.sees_sums()
        if is_eager:
            return compiled_with_extra(self._update, updates, state, params, extra=extra)
        return self._update(*args)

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

    def init(self, params: PyTree) -> PyTree:
        return self.tx.init(params)

    def rates_at(self, state: PyTree) -> tuple[Number, ...]:
        owner = owner_of(self.tx)
        return owner.rates_at(state) if owner else ()


class OwnTransformation(optax.GradientTransformationExtraArgs):
    """One of ours, with nothing around it. A copy with another `update` has no owner."""

    owner: Transformation | None = None


def owner_of(tx: optax.GradientTransformation) -> Transformation | None:
    return tx.owner if isinstance(tx, OwnTransformation) else None
