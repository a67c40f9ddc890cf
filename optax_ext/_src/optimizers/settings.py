"""A factory's options and a step's extra arguments, checked and grouped."""

import dataclasses
import difflib
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from optax_ext._src.formats.storage import CODES, Storage
from optax_ext._src.inputs import checks
from optax_ext._src.inputs.checks import Number
from optax_ext._src.inputs.optax_internals import as_given, check_not_truncated
from optax_ext._src.inputs.trees import PyTree, Tree
from optax_ext._src.optimizers.rules.base import Rule
from pallas_kernels.dispatch import Request

STEP_ARGUMENTS = ("grad_scale", "skip_update", "found_inf")
WINDOW_ARGUMENTS = ("batch_weight", "close_window")
KNOWN_ARGUMENTS = (*STEP_ARGUMENTS, *WINDOW_ARGUMENTS, "shardings")
DROPS_OVERFLOW = "optax_ext_drops_overflow"
"""The extra argument with which `dynamic_loss_scale` sets `Guards.drops_overflow`."""
GRAD_SHRINK = "optax_ext_grad_shrink"
"""The extra argument with which an outer guard sets `Guards.grad_shrink`."""
BY_LEAF = "by_leaf"
"""The `state_dtype` of a storage that stands for several."""


Arguments = Mapping[str, Any]
"""Those of a public factory, by name."""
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
