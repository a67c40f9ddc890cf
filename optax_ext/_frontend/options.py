"""A factory's options and a step's extra arguments, checked and grouped."""

import dataclasses
import difflib
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from optax_ext._frontend import checks
from optax_ext._frontend.checks import Number
from optax_ext.formats.storage import Storage
from optax_ext.rules.base import Rule
from pallas_kernels.dispatch import Request

STEP_ARGUMENTS = ("grad_scale", "skip_update", "found_inf")


Arguments = Mapping[str, Any]
"""Those of a public factory, by name."""
Extra = Mapping[str, object]
"""The extra arguments of one call of `update`."""


def handed_on(extra: Extra) -> Extra:
    """What a wrapper passes on, once it has acted on the step's own arguments."""
    return {name: x for name, x in extra.items() if name not in STEP_ARGUMENTS}


@dataclasses.dataclass(frozen=True)
class Options:
    """What shapes the compiled program of a rule."""

    rule: Rule
    storage: Storage
    maximize: bool
    per_leaf_count: bool
    lazy: bool

    @property
    def tags(self) -> dict[str, str]:
        return {**self.rule.tags, **self.storage.tags}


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

    @property
    def needs_norm(self) -> bool:
        return self.skip_nonfinite or self.clip_norm is not None or self.skip_above is not None

    def for_call(self, extra: Extra) -> "Guards":
        """These guards, with the extra arguments of one call of `update`."""
        for name in extra.keys() - {*STEP_ARGUMENTS, "shardings"}:
            for meant in difflib.get_close_matches(name, [*STEP_ARGUMENTS, "shardings"], 1, 0.82):
                warnings.warn(f"optax_ext ignores {name}=. Did you mean {meant}=?", stacklevel=3)
        given = {k: checks.single(extra[k]) for k in STEP_ARGUMENTS if extra.get(k) is not None}
        scale = given.pop("grad_scale", None)
        return dataclasses.replace(
            self,
            grad_scale=None if scale is None else checks.positive("grad_scale", scale),
            skips=tuple(checks.scalar(name, flag) for name, flag in given.items()),
        )


class Settings(NamedTuple):
    """The options that the factories and `fuse` share."""

    storage: Storage
    guards: Guards
    request: Request
    seed: np.uint32 | jax.Array

    @classmethod
    def of(cls, arguments: Arguments) -> "Settings":
        limits = {k: arguments[k] for k in ("clip_norm", "skip_above") if arguments[k] is not None}
        guards = Guards(
            skip_nonfinite=checks.flag("skip_nonfinite", arguments["skip_nonfinite"]),
            **{name: checks.positive(name, limit) for name, limit in limits.items()},  # type: ignore[arg-type]
        )
        request = _checked_request(arguments["backend"], arguments["interpret"])
        return cls(_checked_storage(arguments), guards, request, checks.seed(arguments["seed"]))


def _checked_request(backend: str, interpret: bool) -> Request:
    checks.one_of("backend", backend, ("auto", "xla", "cpu", "gpu", "tpu"))
    if checks.flag("interpret", interpret) and backend not in ("gpu", "tpu"):
        raise ValueError('interpret=True needs a Pallas kernel: pass backend="gpu" or "tpu".')
    return Request(backend, bool(interpret))


def _checked_storage(arguments: Arguments) -> Storage:
    def dtype(name: str, *allowed: str) -> str | None:
        return checks.dtype_name(name, arguments.get(name), *allowed)

    floats = ("float64", "float32", "bfloat16", "float16", "complex64", "complex128")
    rounding = checks.one_of("rounding", arguments["rounding"], ("stochastic", "nearest"))
    storage = Storage(
        master_weights=dtype("master_weights", "float32", "int16", "int8"),
        state_dtype=dtype("state_dtype", "float32", "bfloat16", "int8"),
        stochastic=rounding == "stochastic",
        slot_dtypes=(("mu", dtype("mu_dtype", *floats)),),
    )
    if storage.state_dtype == "int8" and not storage.stochastic:
        warnings.warn(
            'state_dtype="int8" does not train well with rounding="nearest", which loses the '
            'small changes of the moments. Use rounding="stochastic".',
            stacklevel=5,
        )
    return storage


def checked_hyperparameters(rule: Rule, given: Arguments) -> dict[str, Number]:
    hyper = {name: checks.non_negative(name, given[name]) for name in rule.terms}
    for name in rule.decay_rates:
        hyper[name] = checks.decay_rate(name, given[name])
        # Taken from a Python float, this keeps digits that float32 would lose.
        hyper[f"one_minus_{name}"] = 1 - hyper[name]
    return {
        k: x
        for k, x in hyper.items()
        if k not in rule.optional_terms or isinstance(x, jax.Array) or x
    }
