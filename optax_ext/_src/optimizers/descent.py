"""The arguments that turn a rule's direction into a step: the rate, the decay and their trees."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from optax_ext._src.inputs import checks
from optax_ext._src.inputs.checks import Number
from optax_ext._src.inputs.trees import Leaf, PyTree, Tree
from optax_ext._src.optimizers.settings import Arguments

Scheduled = Number | Callable[[jax.Array], object]
PerLeaf = np.ndarray | list[Number] | None


class Rates(NamedTuple):
    """The rate and the decay of one step, and each updated leaf's factor on them."""

    rate: Number
    decay: Number | None
    lr_scale: PerLeaf
    mask: PerLeaf
    lr_arrays: dict[int, jax.Array]
    """By the leaf's position, an `lr_scale` that is an array. Its scalar is then 1."""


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
        ascent = "To ascend, pass maximize=True." if "maximize" in arguments else ""
        return cls(
            learning_rate=checked("learning_rate", rate, ascent),
            weight_decay=decay if isinstance(decay, jax.Array) or decay else None,
            mask=arguments[mask_name],
            lr_scale=arguments["lr_scale"],
            mask_name=mask_name,
            decoupled=decoupled,
        )

    def rate_at(self, count: jax.Array) -> Number:
        return _value_at(count, "learning_rate", self.learning_rate)

    def rates_in_any_trace(self, count: jax.Array) -> tuple[Number, ...]:
        """The rate, unless it is a traced value, whose own trace may have ended."""
        return () if isinstance(self.learning_rate, jax.core.Tracer) else (self.rate_at(count),)

    def at(self, count: jax.Array, tree: Tree, params: PyTree, positions: Sequence[int]) -> Rates:
        def values_of(name: str, option: PyTree) -> dict[int, Leaf]:
            values = None if option is None else tree.option(name, option, params)
            return {} if values is None else {i: values[i] for i in positions}

        def per_leaf(name: str, values: dict[int, Leaf]) -> PerLeaf:
            used = [checks.non_negative(f"{name} at {tree.paths[i]}", x) for i, x in values.items()]
            if any(isinstance(x, jax.Array) for x in used):
                return used
            return np.array(used, float) if used else None

        scales = {i: 1 if x is None else x for i, x in values_of("lr_scale", self.lr_scale).items()}
        decayed = values_of(self.mask_name, self.mask)
        if undecided := [i for i, x in decayed.items() if x is None]:
            raise TypeError(
                f"{self.mask_name} at {tree.paths[undecided[0]]} is None. Give each leaf True or "
                "False. With by_path, pass one of them as the default."
            )
        arrays = {
            i: checks.factors(f"lr_scale at {tree.paths[i]}", x, np.shape(tree.leaves[i]))
            for i, x in scales.items()
            if isinstance(x, np.ndarray | jax.Array) and x.ndim
        }
        decay = self.weight_decay
        return Rates(
            rate=self.rate_at(count),
            decay=None if decay is None else _value_at(count, "weight_decay", decay),
            lr_scale=per_leaf("lr_scale", scales | dict.fromkeys(arrays, 1)),
            mask=per_leaf(self.mask_name, decayed),
            lr_arrays=arrays,
        )
