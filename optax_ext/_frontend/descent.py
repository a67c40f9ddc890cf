"""The arguments that turn a rule's direction into a step: the rate, the decay and their trees."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from optax_ext._frontend import checks
from optax_ext._frontend.checks import Number
from optax_ext._frontend.trees import PyTree, Tree

Scheduled = Number | Callable[[jax.Array], object]
PerLeaf = np.ndarray | list[Number] | None
Factory = TypeVar("Factory", bound=Callable[..., object])


class Rates(NamedTuple):
    """The rate and the decay of one step, and each updated leaf's factor on them."""

    rate: Number
    decay: Number | None
    lr_scale: PerLeaf
    mask: PerLeaf


@dataclasses.dataclass(frozen=True)
class Descent:
    learning_rate: Scheduled
    weight_decay: Scheduled | None
    mask: PyTree
    lr_scale: PyTree
    mask_name: str
    decoupled: bool

    def at(self, count: jax.Array, tree: Tree, params: PyTree, positions: Sequence[int]) -> Rates:
        def now(name: str, x: Scheduled) -> Number:
            return (
                checks.scalar(f"The value of the {name} schedule", x(count)) if callable(x) else x
            )

        def per_leaf(name: str, option: PyTree) -> PerLeaf:
            if option is None:
                return None
            option = option.function if isinstance(option, _Kept) else option
            remedy = "Pass a prefix of the parameters' tree, or a function that returns one."
            values = tree.spread(option(params) if _is_function(option) else option, name, remedy)
            own = [checks.non_negative(f"{name} at {tree.paths[i]}", values[i]) for i in positions]
            return own if any(isinstance(x, jax.Array) for x in own) else np.array(own, float)

        return Rates(
            now("learning_rate", self.learning_rate),
            None if self.weight_decay is None else now("weight_decay", self.weight_decay),
            per_leaf("lr_scale", self.lr_scale),
            per_leaf(self.mask_name, self.mask),
        )


def checked_descent(
    rate: object,
    decay: object,
    mask: PyTree,
    lr_scale: PyTree,
    mask_name: str = "mask",
    decoupled: bool = False,
) -> Descent:
    def checked(name: str, x: object, remedy: str = "") -> Scheduled:
        return x if callable(x) else checks.non_negative(name, x, remedy)

    strength = checked("weight_decay", 0 if decay is None else decay)
    return Descent(
        checked("learning_rate", rate, "To ascend, pass maximize=True."),
        strength if isinstance(strength, jax.Array) or strength else None,
        *(mask, lr_scale, mask_name, decoupled),
    )


def _is_function(option: PyTree) -> bool:
    """An Equinox module can be called, but here it is a tree."""
    return callable(option) and all(map(callable, jax.tree.leaves(option)))


@dataclasses.dataclass(frozen=True)
class _Kept:
    """Holds a tree option, and cannot be called."""

    function: PyTree


def _is_schedule(option: Callable[..., object]) -> bool:
    """A function of the parameters maps a tree to a tree, or else cannot take a count."""

    def result(argument: PyTree) -> PyTree:
        try:
            return jax.eval_shape(option, argument)
        except Exception:
            return None

    of_count, of_tree = result(np.int32(0)), result({"leaf": np.ones((2, 2))})
    return isinstance(of_count, jax.ShapeDtypeStruct) and not isinstance(of_tree, dict)


class _Signature(inspect.Signature):
    def bind(self, /, *args: object, **kwargs: object) -> inspect.BoundArguments:
        bound = super().bind(*args, **kwargs)
        for name in bound.arguments.keys() & {"mask", "weight_decay_mask", "lr_scale"}:
            if callable(option := bound.arguments[name]) and not _is_schedule(option):
                bound.arguments[name] = _Kept(option)
        return bound


def keeps_tree_functions(factory: Factory) -> Factory:
    """Keeps `optax.inject_hyperparams` from taking a function of the parameters for a schedule.

    It binds its arguments with the factory's signature, and then picks out whatever is callable.
    """
    vars(factory)["__signature__"] = _Signature.from_callable(factory)
    return factory
