"""The extra arguments of one call of `update`, and the guards that they ask for."""

import dataclasses
import difflib
import warnings
from collections.abc import Mapping

import jax
import optax

from optax_ext._src.inputs import checks
from optax_ext._src.inputs.checks import Number
from optax_ext._src.inputs.trees import PyTree

STEP_ARGUMENTS = ("grad_scale", "skip_update", "found_inf")


WINDOW_ARGUMENTS = ("batch_weight", "close_window")


KNOWN_ARGUMENTS = (*STEP_ARGUMENTS, *WINDOW_ARGUMENTS, "shardings")


Extra = Mapping[str, object]
"""The extra arguments of one call of `update`."""


def handed_on(extra: Extra) -> Extra:
    """Those that the guards do not act on."""
    return {name: x for name, x in extra.items() if name not in STEP_ARGUMENTS}


def check_weight(state: PyTree, extra: Extra) -> None:
    """Checks `batch_weight` while it is still a number, before a call outside `jit` is compiled."""
    if extra.get("batch_weight") is not None and optax.tree.get_all_with_path(
        state, "total_weight"
    ):
        checks.batch_weight(extra["batch_weight"])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Guards:
    """What happens to the gradients as a whole before they are used."""

    skip_nonfinite: bool = dataclasses.field(default=False, metadata={"static": True})
    clip_norm: Number | None = None
    skip_above: Number | None = None
    grad_scale: Number | None = None
    skips: tuple[Number, ...] = ()
    """The step is skipped if any of these is true."""
    drops_overflow: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether a call with a gradient that is not finite leaves all of the state as it was."""
    is_empty: jax.Array | None = None
    """Whether the call has no weight, so that its gradient cannot count as an overflow."""
    shares: jax.Array | None = None
    """Those of `clip_in_one_pass`, by which the norm for `clip_norm` may be forecast."""

    @property
    def may_skip_by_norm(self) -> bool:
        return self.skip_above is not None or self.skip_nonfinite or self.drops_overflow

    @property
    def needs_norm(self) -> bool:
        return self.clip_norm is not None or self.may_skip_by_norm

    def for_call(self, extra: Extra) -> "Guards":
        """These guards, with the extra arguments of one call of `update`."""
        for name in extra.keys() - set(KNOWN_ARGUMENTS):
            for meant in difflib.get_close_matches(name, KNOWN_ARGUMENTS, 1, 0.82):
                warnings.warn(f"optax_ext ignores {name}=. Did you mean {meant}=?", stacklevel=3)
        given = {k: checks.single(extra[k]) for k in STEP_ARGUMENTS if extra.get(k) is not None}
        scale = given.pop("grad_scale", None)
        if scale is not None and self.grad_scale is not None:
            raise ValueError("dynamic_loss_scale unscales by its own scale. Drop grad_scale=.")
        return dataclasses.replace(
            self,
            grad_scale=self.grad_scale if scale is None else checks.positive("grad_scale", scale),
            skips=(*self.skips, *(checks.scalar(name, flag) for name, flag in given.items())),
        )
