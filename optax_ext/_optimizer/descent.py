"""The arguments that turn a rule's direction into a step: the rate, the decay and their trees."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from optax_ext._frontend import checks
from optax_ext._frontend.checks import Number
from optax_ext._frontend.options import Arguments
from optax_ext._frontend.trees import PyTree, Tree

Scheduled = Number | Callable[[jax.Array], object]
PerLeaf = np.ndarray | list[Number] | None


class Rates(NamedTuple):
    """The rate and the decay of one step, and each updated leaf's factor on them."""

    rate: Number
    decay: Number | None
    lr_scale: PerLeaf
    mask: PerLeaf


def _value_at(count: jax.Array, name: str, x: Scheduled) -> Number:
    return checks.scalar(f"The value of the {name} schedule", x(count)) if callable(x) else x


@dataclasses.dataclass(frozen=True, kw_only=True)
class Descent:
    learning_rate: Scheduled
    weight_decay: Scheduled | None
    mask: PyTree
    lr_scale: PyTree
    mask_name: str
    decoupled: bool

    @classmethod
    def of(cls, arguments: Arguments, *, decoupled: bool = False) -> "Descent":
        def checked(name: str, x: object, remedy: str = "") -> Scheduled:
            return x if callable(x) else checks.non_negative(name, x, remedy)

        rate, decay = arguments["learning_rate"], arguments["weight_decay"]
        decay = checked("weight_decay", 0 if decay is None else decay)
        mask_name = "mask" if "mask" in arguments else "weight_decay_mask"
        return cls(
            learning_rate=checked("learning_rate", rate, "To ascend, pass maximize=True."),
            weight_decay=decay if isinstance(decay, jax.Array) or decay else None,
            mask=arguments[mask_name],
            lr_scale=arguments["lr_scale"],
            mask_name=mask_name,
            decoupled=decoupled,
        )

    def rate_at(self, count: jax.Array) -> Number:
        return _value_at(count, "learning_rate", self.learning_rate)

    def at(self, count: jax.Array, tree: Tree, params: PyTree, positions: Sequence[int]) -> Rates:
        def per_leaf(name: str, option: PyTree) -> PerLeaf:
            if option is None:
                return None
            values = tree.option(name, option, params)
            used = [checks.non_negative(f"{name} at {tree.paths[i]}", values[i]) for i in positions]
            return used if any(isinstance(x, jax.Array) for x in used) else np.array(used, float)

        decay = self.weight_decay
        return Rates(
            rate=self.rate_at(count),
            decay=None if decay is None else _value_at(count, "weight_decay", decay),
            lr_scale=per_leaf("lr_scale", self.lr_scale),
            mask=per_leaf(self.mask_name, self.mask),
        )
