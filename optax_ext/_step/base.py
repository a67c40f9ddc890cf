"""What all of this library's transformations have in common."""

import optax

from optax_ext._frontend import places
from optax_ext._frontend.trees import PyTree
from optax_ext._step.eager import compiled, is_traced
from optax_ext._step.listener import NOBODY, Part, current


class Transformation:
    """Subclasses work on arrays in device memory, and report each call to the listener."""

    needs_jit: bool = False
    """Whether it traces anew on each call, so that a call outside `jit` has to be compiled."""

    @property
    def aims_at_weights(self) -> bool:
        """Whether its updates, if they are applied as they are, move 16-bit weights correctly."""
        return True

    @property
    def is_lazy(self) -> bool:
        return False

    def start(self, params: PyTree) -> PyTree:
        raise NotImplementedError

    def proceed(
        self, grads: PyTree, state: PyTree, params: PyTree, extra: dict[str, object]
    ) -> tuple[PyTree, PyTree]:
        raise NotImplementedError

    def init(self, params: PyTree) -> PyTree:
        state = places.beside(params, self.start(places.in_device_memory(params)))
        current.get().initialised(Part(self, params, state))
        return state

    def update(
        self, updates: PyTree, state: PyTree, params: PyTree = None, **extra: object
    ) -> tuple[PyTree, PyTree]:
        args = *map(places.in_device_memory, (updates, state, params)), extra
        is_eager = self.needs_jit and current.get() is NOBODY and not is_traced(args)
        new = compiled(self.proceed, *args) if is_eager else self.proceed(*args)
        return places.back_in_memory_of(new, (updates if params is None else params, state))

    def for_optax(self) -> optax.GradientTransformationExtraArgs:
        return optax.GradientTransformationExtraArgs(self.init, self.update)
