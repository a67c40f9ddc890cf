"""Checks that a state fits a transformation and its parameters."""

from collections.abc import Mapping
from typing import NoReturn

import jax
import numpy as np

from optax_ext._src.formats.storage import Formats, Storage, scale_name
from optax_ext._src.formats.weight import MASTER
from optax_ext._src.inputs.trees import PyTree, is_array
from optax_ext._src.state.fields import CALL_INIT
from optax_ext._src.state.search import State
from pallas_kernels.tasks.task import Arrays


def tag_names(tags: Mapping[str, str]) -> list[str]:
    return sorted(f"{option}_is_{value}" for option, value in tags.items())


def misfit(option: str, finding: str) -> NoReturn:
    raise ValueError(
        f"The state does not fit this optimizer's {option}: {finding}. Use the options and "
        "parameters that the state was made with, or convert it with optax_ext.interop.convert."
    )


def check_type(state: PyTree, expected: type) -> None:
    if not isinstance(state, expected):
        raise TypeError(
            f"The state is a {type(state).__name__}, but this optimizer's is {expected.__name__}. "
            "Pass what its init returned, restore a checkpoint into that structure, or convert "
            "the state with optax_ext.interop.from_optax or optax_ext.interop.convert."
        )


def check_meaning(state: State, storage: Storage, tags: Mapping[str, str]) -> None:
    if storage.master_weights is None and jax.tree.leaves(state.master):
        misfit("master_weights", "it has masters")
    found = set(state.tags or ())
    for tag in sorted(found ^ set(tag_names(tags))):
        option, value = tag.split("_is_")
        verb = "was" if tag in found else "was not"
        misfit(option, f'it {verb} made with {option}="{value}"')


def check_leaf(formats: Formats, shape: tuple[int, ...], stored: Arrays, path: str) -> None:
    layout = formats.layout(shape)
    if formats.slots and not stored:
        raise ValueError(f"The state has nothing for {path}. {CALL_INIT}")
    if stored.keys() != layout.keys() and scale_name("nu") in stored and "nu" not in stored:
        misfit("state_dtype", f'{path} was stored with state_dtype="int4"')
    for name in sorted(layout.keys() | stored.keys()):
        found = jax.typeof(stored[name]).dtype if is_array(stored.get(name)) else None
        wanted_shape, dtype = layout.get(name, (None, None))
        if found is None or dtype is None or found != dtype:
            options = {
                MASTER: "master_weights",
                "mu": "state_dtype or mu_dtype",
                "total": "sum_dtype",
            }
            misfit(
                options.get(name, "state_dtype"), f"the {name} of {path} is {found}, not {dtype}"
            )
        if np.shape(stored[name]) != wanted_shape:
            raise ValueError(
                f"The state's {name} of {path} has shape {np.shape(stored[name])}, not "
                f"{wanted_shape}. {CALL_INIT}"
            )
