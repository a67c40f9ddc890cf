"""A factory's options and a step's extra arguments, checked and grouped."""

import dataclasses
import difflib
import warnings
from collections.abc import Mapping
from typing import NamedTuple

import jax

from optax_ext._frontend import checks
from optax_ext._frontend.checks import Number
from optax_ext.formats.storage import Storage
from optax_ext.rules.base import Rule
from pallas_kernels.dispatch import Request

STEP_ARGUMENTS = ("grad_scale", "skip_update", "found_inf")


def handed_on(extra: Mapping[str, object]) -> dict[str, object]:
    """What a wrapper passes on, once it has acted on the step's own arguments."""
    return {name: x for name, x in extra.items() if name not in STEP_ARGUMENTS}


class Switches(NamedTuple):
    maximize: bool
    per_leaf_count: bool
    lazy: bool


@dataclasses.dataclass(frozen=True)
class Options:
    """What shapes the compiled program of a rule."""

    rule: Rule
    storage: Storage
    request: Request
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

    def for_call(self, extra: Mapping[str, object]) -> "Guards":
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


def checked_guards(clip_norm: object, skip_nonfinite: object, skip_above: object) -> Guards:
    return Guards(
        checks.flag("skip_nonfinite", skip_nonfinite),
        None if clip_norm is None else checks.positive("clip_norm", clip_norm),
        None if skip_above is None else checks.positive("skip_above", skip_above),
    )


def checked_request(backend: str, interpret: bool) -> Request:
    checks.one_of("backend", backend, ("auto", "xla", "cpu", "gpu", "tpu"))
    if checks.flag("interpret", interpret) and backend not in ("gpu", "tpu"):
        raise ValueError('interpret=True needs a Pallas kernel: pass backend="gpu" or "tpu".')
    return Request(backend, bool(interpret))


def checked_storage(
    master_weights: object, state_dtype: object, rounding: str, **slot_dtypes: object
) -> Storage:
    floats = ("float64", "float32", "bfloat16", "float16", "complex64", "complex128")
    names = {
        slot: checks.dtype_name(f"{slot}_dtype", x, *floats) for slot, x in slot_dtypes.items()
    }
    storage = Storage(
        checks.dtype_name("master_weights", master_weights, "float32", "int16", "int8"),
        checks.dtype_name("state_dtype", state_dtype, "float32", "bfloat16", "int8"),
        checks.one_of("rounding", rounding, ("stochastic", "nearest")) == "stochastic",
        tuple(names.items()),
    )
    if storage.state_dtype == "int8" and not storage.stochastic:
        warnings.warn(
            'state_dtype="int8" does not train well with rounding="nearest", which loses the '
            'small changes of the moments. Use rounding="stochastic".',
            stacklevel=3,
        )
    return storage


def checked_hyperparameters(rule: Rule, given: Mapping[str, object]) -> dict[str, Number]:
    hyper = {k: checks.non_negative(k, x) for k, x in given.items() if k not in rule.decay_rates}
    for name in rule.decay_rates:
        hyper[name] = checks.decay_rate(name, given[name])
        # Taken from a Python float, this keeps digits that float32 would lose.
        hyper[f"one_minus_{name}"] = 1 - hyper[name]
    return {
        k: x
        for k, x in hyper.items()
        if k not in rule.optional_terms or isinstance(x, jax.Array) or x
    }
