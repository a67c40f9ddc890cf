"""A factory's options and a step's extra arguments, checked and grouped."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from optax_ext._src.formats.storage import BY_LEAF, CODES, Storage
from optax_ext._src.inputs import checks
from optax_ext._src.inputs.extra import Guards
from optax_ext._src.inputs.optax_internals import as_given, check_not_truncated
from optax_ext._src.inputs.trees import PyTree, Tree
from pallas_kernels.running.dispatch import Request

Arguments = Mapping[str, Any]
"""Those of a public factory, by name."""


class Settings(NamedTuple):
    """The options that the factories and `fuse` share."""

    storage: Storage
    guards: Guards
    request: Request
    seed: np.uint32 | jax.Array
    state_dtypes: PyTree
    """The option as it was given, which matters if it differs by leaf."""
    against_int4: str | None
    """What cannot train in 4 bits, if anything."""

    @classmethod
    def of(cls, arguments: Arguments, *, against_int4: str | None) -> "Settings":
        check_not_truncated(arguments)
        if arguments["rounding"] == "nearest":
            against_int4 = 'rounding="nearest"'
        elif arguments.get("mu_dtype") is not None:
            against_int4 = "a mu_dtype of its own"
        limits = {k: arguments[k] for k in ("clip_norm", "skip_above") if arguments[k] is not None}
        guards = Guards(
            skip_nonfinite=checks.flag("skip_nonfinite", arguments["skip_nonfinite"]),
            **{name: checks.positive(name, limit) for name, limit in limits.items()},  # type: ignore[arg-type]
        )
        request = _checked_request(arguments["backend"], arguments["interpret"])
        return cls(
            storage=_checked_storage(arguments, against_int4),
            guards=guards,
            request=request,
            seed=checks.seed(arguments["seed"]),
            state_dtypes=arguments["state_dtype"],
            against_int4=against_int4,
        )

    def storages(self, tree: Tree, params: PyTree) -> list[Storage]:
        """Each leaf's own."""
        if self.storage.state_dtype != BY_LEAF or not tree.leaves:
            return [self.storage] * len(tree.leaves)
        dtypes = tree.option("state_dtype", self.state_dtypes, params)
        return [
            _with_state_dtype(self.storage, f"state_dtype at {path}", dtype, self.against_int4)
            for path, dtype in zip(tree.paths, dtypes, strict=True)
        ]


def _checked_request(backend: str, interpret: bool) -> Request:
    checks.one_of("backend", backend, ("auto", "xla", "cpu", "gpu", "tpu"))
    if checks.flag("interpret", interpret) and backend not in ("gpu", "tpu"):
        raise ValueError('interpret=True needs a Pallas kernel: pass backend="gpu" or "tpu".')
    return Request(backend, bool(interpret))


def _checked_storage(arguments: Arguments, against_int4: str | None) -> Storage:
    def dtype(name: str, *allowed: str) -> str | None:
        return checks.dtype_name(name, arguments.get(name), *allowed)

    floats = ("float64", "float32", "bfloat16", "float16", "complex64", "complex128")
    rounding = checks.one_of("rounding", arguments["rounding"], ("stochastic", "nearest"))
    storage = Storage(
        master_weights=dtype("master_weights", "float32", "int16", "int8"),
        state_dtype=BY_LEAF,
        stochastic=rounding == "stochastic",
        slot_dtypes=(("mu", dtype("mu_dtype", *floats)),),
    )
    given = as_given(arguments["state_dtype"])
    is_function = callable(given) and not isinstance(given, type)
    if is_function or not (given is None or jax.tree_util.all_leaves([given])):
        return storage
    return _with_state_dtype(storage, "state_dtype", given, against_int4)


def _with_state_dtype(
    storage: Storage, option: str, given: object, against_int4: str | None
) -> Storage:
    name = checks.dtype_name(option, given, "float32", "bfloat16", *CODES)
    if name == "int4" and against_int4:
        raise ValueError(
            f'{option} is "int4", which does not train with {against_int4}. Use "int8".'
        )
    if name == "int8" and not storage.stochastic:
        warnings.warn(
            'state_dtype="int8" does not train well with rounding="nearest", which loses the '
            'small changes of the moments. Use rounding="stochastic".',
            stacklevel=6,
        )
    return dataclasses.replace(storage, state_dtype=name)
