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


DROPS_OVERFLOW = "optax_ext_drops_overflow"
"""The extra argument with which `dynamic_loss_scale` sets `Guards.drops_overflow`."""


GRAD_SHRINK = "optax_ext_grad_shrink"
"""The extra argument with which an outer guard sets `Guards.grad_shrink`."""


Extra = Mapping[str, object]
"""The extra arguments of one call of `update`."""


def handed_on(extra: Extra) -> Extra:
    """What a wrapper passes on, once it has acted on the step's own arguments."""
    acted_on = *STEP_ARGUMENTS, DROPS_OVERFLOW, GRAD_SHRINK
    return {name: x for name, x in extra.items() if name not in acted_on}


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
    grad_shrink: jax.Array | None = None
    """A factor that comes first, where a clip needs a larger scale than a float can hold."""
    skips: tuple[Number, ...] = ()
    """The step is skipped if any of these is true."""
    drops_overflow: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether a call with a gradient that is not finite leaves all of the state as it was."""

    @property
    def needs_norm(self) -> bool:
        has_limit = self.clip_norm is not None or self.skip_above is not None
        return has_limit or self.skip_nonfinite or self.drops_overflow

    def for_call(self, extra: Extra) -> "Guards":
        """These guards, with the extra arguments of one call of `update`."""
        for name in extra.keys() - set(KNOWN_ARGUMENTS):
            for meant in difflib.get_close_matches(name, KNOWN_ARGUMENTS, 1, 0.82):
                warnings.warn(f"optax_ext ignores {name}=. Did you mean {meant}=?", stacklevel=3)
        given = {k: checks.single(extra[k]) for k in STEP_ARGUMENTS if extra.get(k) is not None}
        scale = given.pop("grad_scale", None)
        return dataclasses.replace(
            self,
            grad_scale=None if scale is None else checks.positive("grad_scale", scale),
            grad_shrink=extra.get(GRAD_SHRINK),  # type: ignore[arg-type]
            skips=tuple(checks.scalar(name, flag) for name, flag in given.items()),
            drops_overflow=DROPS_OVERFLOW in extra,
        )
