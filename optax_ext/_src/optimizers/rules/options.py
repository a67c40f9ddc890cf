"""The options of a rule's factory, checked."""

import dataclasses

import jax

from optax_ext._src.formats.storage import Storage
from optax_ext._src.inputs import checks
from optax_ext._src.inputs.checks import Number
from optax_ext._src.optimizers.rules.base import Rule
from optax_ext._src.optimizers.settings import Arguments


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
