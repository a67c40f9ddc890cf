"""What one of our transformations can tell the code around it."""

from collections.abc import Container

import numpy as np

from optax_ext._src.engine.plan import needs_params
from optax_ext._src.inputs.checks import Number
from optax_ext._src.inputs.dtypes import is_half
from optax_ext._src.inputs.extra import Extra
from optax_ext._src.inputs.trees import Name, PyTree


class Owner:
    """The object behind an Optax transformation of ours. These defaults are an optimizer's."""

    @property
    def follows_guards(self) -> bool:
        """Whether it unscales and skips by itself, as a call's extra arguments ask."""
        return True

    @property
    def drops_overflows(self) -> bool:
        """Whether it also acts on `Guards.drops_overflow`."""
        return self.follows_guards

    @property
    def aims_at_weights(self) -> bool:
        """Whether its updates are changes of the weights, rather than a bare direction."""
        return True

    @property
    def keeps_masters(self) -> bool:
        """Whether its state shows, by their masters, which weights are 16-bit."""
        return False

    def check_can_do_without_param(self, path: str, dtype: np.dtype, *, has_master: bool) -> None:
        """A 16-bit weight has to be seen. Where no master would show one, its gradient does."""
        if has_master or (is_half(dtype) and not self.keeps_masters):
            raise needs_params(f"The 16-bit weight {path}")

    def unread(self, grads: PyTree, state: PyTree, params: PyTree, extra: Extra) -> Container[Name]:
        """The gradients that a guard around it must not count."""
        return ()

    def rates_at(self, state: PyTree) -> tuple[Number, ...]:
        """The learning rates of the update that starts from this state, if it can tell."""
        return ()
