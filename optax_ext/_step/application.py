"""Runs any transformation so that ours, where they come last, write the parameters themselves."""

import dataclasses
import functools
import inspect
import warnings
from collections.abc import Container, Mapping
from typing import NamedTuple

import optax

from optax_ext._driver.listener import Call, Listener, listening
from optax_ext._frontend.options import STEP_ARGUMENTS, Extra
from optax_ext._frontend.trees import Leaf, PyTree, Tree
from pallas_kernels.jax_internals import current_trace
from pallas_kernels.places import split_like


@dataclasses.dataclass
class _Recorder(Listener):
    shardings: Mapping[str, object]
    writers: Container[int]
    """The numbers of the calls that may write parameters."""
    measures: bool = False
    per_leaf: bool = False
    rehearses: bool = False
    calls: list[Call] = dataclasses.field(default_factory=list)

    def wants_params(self) -> bool:
        return len(self.calls) in self.writers

    def sharding(self, path: str) -> object:
        return self.shardings.get(path)

    def updated(self, call: Call) -> None:
        self.calls.append(call._replace(trace=current_trace()))


class Outcome(NamedTuple):
    leaves: list[Leaf]
    """Each leaf's update, or after `apply`, its new value."""
    state: PyTree
    calls: list[Call]
    """Those of our transformations."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Application:
    """A transformation and what it is applied to."""

    tx: optax.GradientTransformation
    grads: PyTree
    state: PyTree
    params: PyTree
    shardings: Mapping[str, object]
    """By the leaf's path."""
    extra: Extra
    measures: bool = False
    per_leaf: bool = False

    @functools.cached_property
    def tree(self) -> Tree:
        return Tree.of(self.grads if self.params is None else self.params)

    def _accepted(self) -> Extra:
        """What `tx.update` takes. `optax.MultiSteps` takes any, but its type does not say so."""
        parameters = inspect.signature(self.tx.update).parameters if self.extra else {}
        takes_any = any(x.kind == x.VAR_KEYWORD for x in parameters.values())
        return {name: x for name, x in self.extra.items() if takes_any or name in parameters}

    def recorder(self, writers: Container[int] = (), *, rehearses: bool = False) -> _Recorder:
        return _Recorder(self.shardings, writers, self.measures, self.per_leaf, rehearses)

    def update(self, *, writers: Container[int] = (), rehearses: bool = False) -> Outcome:
        params = None if self.params is None else self.tree.build(self.tree.leaves)
        with listening(self.recorder(writers, rehearses=rehearses)) as recorder:
            updates, state = self.tx.update(self.grads, self.state, params, **self._accepted())
        remedy = "Pass one gradient or None for each leaf."
        leaves = self.tree.leaves_of(updates, "The gradient tree", remedy)
        return Outcome(leaves, state, recorder.calls)

    def apply(self, writers: Container[int]) -> Outcome:
        updates, state, calls = self.update(writers=writers)
        given = [name for name in STEP_ARGUMENTS if self.extra.get(name) is not None]
        if given and any(x.guards.grad_scale is None and not x.guards.skips for x in calls):
            warnings.warn(
                f"A wrapper in tx drops {given[0]} before it reaches the optimizer. For "
                "optax.MultiSteps in a chain, use optax_ext.accumulate, or put it outermost.",
                stacklevel=2,
            )
        written = {(id(x.param), id(x.update)): x.new_param for call in calls for x in call.moves}

        def applied(param: Leaf, update: Leaf) -> Leaf:
            if (new := written.get((id(param), id(update)))) is not None:
                return new
            if update is None:
                return param
            return split_like(optax.apply_updates(param, update), param)

        return Outcome(list(map(applied, self.tree.leaves, updates)), state, calls)


def shardings_by_path(params: Tree, shardings: PyTree) -> dict[str, object]:
    if shardings is None:
        return {}
    values = params.spread(shardings, "shardings", "Pass a prefix of the parameters' tree.")
    return dict(zip(params.paths, values, strict=True))
