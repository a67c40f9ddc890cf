"""Everything that leans on the insides of Optax. If those change, no step fails."""

import dataclasses
import inspect
import itertools
import traceback
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
import optax

Factory = TypeVar("Factory", bound=Callable[..., object])

_MAPS = {("jax", name) for name in ("map", "tree_map", "map_with_path", "tree_map_with_path")}
_HAND_ON = {"masked", "partition", "inject_hyperparams"}
_TREE_OPTIONS = {"mask", "weight_decay_mask", "lr_scale", "state_dtype", "matrices", "shardings"}


def being_mapped() -> tuple[optax.TransformInitFn, Any] | None:
    """The `init` and the state that `optax.tree.map_params` is working on, if it can be seen.

    It calls `init` on a placeholder to learn which fields are shaped like the parameters. For the
    masters that depends on the real parameters, which only its own arguments show.
    """
    for frame, _ in traceback.walk_stack(None):
        arguments = frame.f_locals if frame.f_code.co_name == "tree_map_params" else {}
        if "initable" in arguments and "state" in arguments:
            return getattr(arguments["initable"], "init", arguments["initable"]), arguments["state"]
    return None


def mapping_transformation() -> str | None:
    """The name of the Optax code under which `jax.tree.map` is taking a tree apart, if it is.

    The wrappers that only hand gradients on do not count, and neither does our own code.
    """
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    calls = (
        (x.f_globals.get("__name__", "").partition(".")[0], x.f_code.co_qualname) for x in frames
    )
    outer = itertools.dropwhile(lambda call: call[0] == "optax_ext", calls)
    groups = (list(group) for _, group in itertools.groupby(outer, key=lambda call: call[0]))
    if next(groups, [()])[-1] not in _MAPS:
        return None
    package, name = next((x[0] for x in groups if x[0][0] in ("optax", "optax_ext")), ("", ""))
    name = name.partition(".")[0]
    return name if package == "optax" and name not in _HAND_ON else None


def injected_rate(state: Any) -> Any:
    """The learning rate in a state of `optax.inject_hyperparams`, or None."""
    return getattr(state, "hyperparams", {}).get("learning_rate")


def check_not_truncated(arguments: Mapping[str, Any]) -> None:
    """Older `optax.inject_hyperparams` casts every float to the dtype of the first gradient."""
    arrays = [x for name, x in arguments.items() if isinstance(x, jax.Array) and name != "seed"]
    if len(arrays) > 2 and all(x.dtype.kind in "iu" for x in arrays):
        raise ValueError(
            "All hyperparameters are integers, as optax.inject_hyperparams makes them if the first "
            "gradient is a RowGrad or an integer. Pass it hyperparam_dtype=jnp.float32."
        )


@dataclasses.dataclass(frozen=True)
class _Kept:
    """Holds a tree option, and cannot be called."""

    option: Any


def as_given(option: Any) -> Any:
    return option.option if isinstance(option, _Kept) else option


def _is_schedule(option: Callable[..., object]) -> bool:
    """A function of the parameters maps a tree to a tree, or else cannot take a count."""

    def result(argument: Any) -> Any:
        try:
            return jax.eval_shape(option, argument)
        except Exception:
            return None

    takes_count = isinstance(result(np.int32(0)), jax.ShapeDtypeStruct)
    return takes_count and not isinstance(result({"leaf": np.ones((2, 2))}), dict)


class _KeepingSignature(inspect.Signature):
    def bind(self, /, *args: object, **kwargs: object) -> inspect.BoundArguments:
        bound = super().bind(*args, **kwargs)
        for name in bound.arguments.keys() & _TREE_OPTIONS:
            if callable(option := bound.arguments[name]) and not _is_schedule(option):
                bound.arguments[name] = _Kept(option)
        if steps := self.parameters.get("ns_steps"):  # It would become an array.
            bound.arguments[steps.name] = _Kept(bound.arguments.get(steps.name, steps.default))
        return bound


def keeps_tree_functions(factory: Factory) -> Factory:
    """Keeps `optax.inject_hyperparams` from taking a function of the parameters for a schedule.

    It binds its arguments with the factory's signature, and then picks out whatever is callable.
    """
    vars(factory)["__signature__"] = _KeepingSignature.from_callable(factory)
    return factory
