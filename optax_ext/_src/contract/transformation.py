"""The object behind each of our Optax transformations."""

import abc
import dataclasses
from typing import Any

import numpy as np
import optax

from optax_ext._src.contract.pending import Pending
from optax_ext._src.engine.plan import needs_params
from optax_ext._src.inputs.checks import Number
from optax_ext._src.inputs.dtypes import is_half
from optax_ext._src.inputs.extra import Extra
from optax_ext._src.inputs.trees import PyTree


class Transformation(abc.ABC):
    """Its methods get all arrays on the device, wherever the caller keeps them."""

    needs_jit: bool = True
    """Whether it traces anew on each call, so that a call outside `jit` has to be compiled."""

    @abc.abstractmethod
    def fresh_state(self, params: PyTree) -> PyTree: ...

    @abc.abstractmethod
    def prepare(self, grads: PyTree, state: PyTree, params: PyTree, extra: Extra) -> Pending:
        """Checks the arguments, and says what the update will read.

        `params` may be None. `extra` lacks `grad_scale` and the flags, which the verdict carries.
        """

    @property
    def aims_at_weights(self) -> bool:
        """Whether its updates are changes of the weights, rather than a bare direction."""
        return True

    @property
    def keeps_masters(self) -> bool:
        """Whether its state shows, by their masters, which weights are 16-bit."""
        return True

    def rates_at(self, state: PyTree) -> tuple[Number, ...]:
        """The learning rates of the update that starts from this state, if it can tell."""
        return ()

    def check_can_do_without_param(self, path: str, dtype: np.dtype, *, has_master: bool) -> None:
        """A 16-bit weight has to be seen. Where no master would show one, its gradient does."""
        if has_master or (is_half(dtype) and not self.keeps_masters):
            raise needs_params(f"The 16-bit weight {path}")


class OwnTransformation(optax.GradientTransformationExtraArgs):
    """One of ours, with nothing around it. A copy with another `update` has no owner."""

    owner: Transformation | None = None

    @classmethod
    def of(cls, owner: Transformation, *, init: Any, update: Any) -> "OwnTransformation":
        tx = cls(init, update)
        tx.owner = owner
        return tx


def owner_of(tx: optax.GradientTransformation) -> Transformation | None:
    return tx.owner if isinstance(tx, OwnTransformation) else None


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
