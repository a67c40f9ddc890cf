"""A factory's arguments, checked and split into what shapes the code and what is an operand."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from optax_ext import _checks
from optax_ext._storage import Formats, Storage, formats_for
from optax_ext.rules.base import Rule
from pallas_kernels.dispatch import Request


@dataclasses.dataclass(frozen=True)
class Options:
    """Everything that changes the compiled program."""

    rule: Rule
    storage: Storage
    request: Request
    decoupled: bool
    maximize: bool
    per_leaf_count: bool
    skip_nonfinite: bool
    lazy: bool
    stochastic: bool

    def formats(self, shape: tuple[int, ...], dtype: Any, path: str) -> Formats:
        return formats_for(self.rule, self.storage, shape, dtype, path)

    @property
    def tags(self) -> set[str]:
        """Names for the state's `tags`, which keep a checkpoint from being read as another kind."""
        tags = dict(self.rule.tags)
        if self.storage.master_weights in ("int16", "int8"):
            tags["master_weights"] = self.storage.master_weights
        return {f"{option}_is_{value}" for option, value in tags.items()}


def read_options(rule_type: Any, arguments: Mapping[str, Any], *, decoupled: bool) -> Options:
    def flag(name: str) -> bool:
        return bool(_checks.one_of(name, arguments[name], (False, True)))

    def dtype(name: str, *allowed: str) -> str | None:
        return _checks.dtype_name(name, arguments.get(name), (None, *allowed))

    backend = _checks.one_of("backend", arguments["backend"], ("auto", "xla", "cpu", "gpu", "tpu"))
    if flag("interpret") and backend not in ("gpu", "tpu"):
        raise ValueError('interpret=True needs a kernel to run: pass backend="gpu" or "tpu".')
    rounding = _checks.one_of("rounding", arguments["rounding"], ("stochastic", "nearest"))
    rule_options = {
        field.name: flag(field.name) if field.type is bool else arguments[field.name]
        for field in dataclasses.fields(rule_type)
    }
    return Options(
        rule=rule_type(**rule_options),
        storage=Storage(
            state_dtype=dtype("state_dtype", "float32", "bfloat16", "int8"),
            mu_dtype=dtype("mu_dtype", "float64", "float32", "bfloat16", "float16"),
            master_weights=dtype("master_weights", "float32", "int16", "int8"),
        ),
        request=Request(backend, flag("interpret")),
        decoupled=decoupled,
        maximize=flag("maximize"),
        per_leaf_count=flag("per_leaf_count"),
        skip_nonfinite=flag("skip_nonfinite"),
        lazy=flag("lazy"),
        stochastic=rounding == "stochastic",
    )


def read_rule_hyperparameters(rule: Rule, arguments: Mapping[str, Any]) -> dict[str, Any]:
    hyper = {name: _checks.non_negative(name, arguments[name]) for name in rule.offsets}
    for name in rule.decay_rates:
        hyper[name] = _checks.decay_rate(name, arguments[name])
        # Taken from a Python float, this keeps digits that float32 would lose.
        hyper[f"one_minus_{name}"] = 1 - hyper[name]
    return hyper


def read_step_hyperparameters(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Numbers or schedules. What is switched off is left out."""
    hyper = {"seed": _checks.seed(arguments["seed"])}
    if arguments["clip_norm"] is not None:
        hyper["clip_norm"] = _checks.positive("clip_norm", arguments["clip_norm"])
    if "learning_rate" in arguments:
        rate, remedy = arguments["learning_rate"], "To ascend, pass maximize=True."
        hyper["learning_rate"] = (
            rate if callable(rate) else _checks.non_negative("learning_rate", rate, remedy)
        )
    decay: Any = arguments.get("weight_decay")
    if decay is not None and not callable(decay):
        decay = _checks.non_negative("weight_decay", decay)
    if isinstance(decay, jax.Array) or decay:
        hyper["weight_decay"] = decay
    return hyper
