"""Runs any transformation so that ours, where they come last, write the parameters themselves."""

import dataclasses
import inspect
import warnings
from collections.abc import Container, Mapping

import jax
import optax
from jax.extend.core import get_opaque_trace_state

from optax_ext._frontend.options import STEP_ARGUMENTS
from optax_ext._frontend.places import split_like
from optax_ext._frontend.trees import GRADIENT_REMEDY, Leaf, PyTree, Tree, is_array
from optax_ext._step import frozen
from optax_ext._step.listener import Call, Listener, Move, listening
from optax_ext.formats.floats import is_half


def accepted(tx: optax.GradientTransformation, extra: Mapping[str, object]) -> dict[str, object]:
    """The extra arguments that `tx.update` takes. `optax.MultiSteps` takes any, but its type does
    not say so."""
    parameters = inspect.signature(tx.update).parameters if extra else {}
    takes_any = any(x.kind == x.VAR_KEYWORD for x in parameters.values())
    return {name: x for name, x in extra.items() if takes_any or name in parameters}


def _is_half(param: Leaf) -> bool:
    return is_array(param) and is_half(jax.typeof(param).dtype)


@dataclasses.dataclass
class _Recorder(Listener):
    shardings: Mapping[str, object]
    writers: Container[int] | None
    """The numbers of the calls that may write parameters. In a rehearsal it is None: all may."""
    measures: bool = False
    calls: list[Call] = dataclasses.field(default_factory=list)

    def wants_params(self) -> bool:
        return self.writers is None or len(self.calls) in self.writers

    def sharding(self, path: str) -> object:
        return self.shardings.get(path)

    def updated(self, call: Call) -> Call:
        def marked(move: Move) -> Move:
            if move.new_param is move.param or not _is_half(move.param):
                return move
            return move._replace(
                update=frozen.marked(move.update, aims_at_weight=call.aims_at_weights)
            )

        call = call._replace(trace=get_opaque_trace_state())
        self.calls.append(
            call._replace(moves=[*map(marked, call.moves)]) if self.writers is None else call
        )
        return self.calls[-1]


@dataclasses.dataclass(frozen=True)
class Application:
    """A transformation and what it is applied to."""

    tx: optax.GradientTransformation
    grads: PyTree
    state: PyTree
    params: Tree
    shardings: Mapping[str, object]
    """By the leaf's path."""
    extra: Mapping[str, object]
    measures: bool = False

    def call(self, writers: Container[int] | None) -> tuple[PyTree, PyTree, list[Call]]:
        """The updates, the new state, and the calls of our transformations."""
        params, extra = self.params.build(self.params.leaves), accepted(self.tx, self.extra)
        with listening(_Recorder(self.shardings, writers, self.measures)) as recorder:
            updates, state = self.tx.update(self.grads, self.state, params, **extra)
        return updates, state, recorder.calls

    def update(self, writers: Container[int] | None) -> tuple[list[Leaf], PyTree, list[Call]]:
        """The same, with one update for each leaf."""
        updates, state, calls = self.call(writers)
        return self.params.leaves_of(updates, "The gradient tree", GRADIENT_REMEDY), state, calls

    def rehearse(self) -> set[int]:
        """The numbers of the calls whose updates come out of `tx` untouched.

        Only those may write parameters: for any other, that would add a pass over memory.
        """
        if getattr(getattr(self.tx.update, "__self__", None), "aims_at_weights", False):
            return {0}  # It is one of ours, with nothing around it.
        writers, paths = set[int](), list[str]()

        def trace() -> list[jax.Array]:
            updates, _, calls = self.update(None)
            final = set(zip(map(id, self.params.leaves), map(id, updates), strict=True))
            for number, call in enumerate(calls):
                if all((id(move.param), id(move.update)) in final for move in call.moves):
                    writers.add(number)
            leaves = zip(self.params.paths, self.params.leaves, updates, strict=True)
            halves = {path: x for path, param, x in leaves if _is_half(param) and is_array(x)}
            paths.extend(halves)
            return list(halves.values())

        rehearsal = jax.make_jaxpr(trace)()
        if paths:
            frozen.warn_if_frozen(rehearsal.jaxpr, paths)
        return writers

    def apply(self) -> tuple[list[Leaf], PyTree, list[Call]]:
        """Each leaf's new value, the new state, and the calls of our transformations."""
        updates, state, calls = self.update(self.rehearse())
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
            return (
                param if update is None else split_like(optax.apply_updates(param, update), param)
            )

        return list(map(applied, self.params.leaves, updates)), state, calls


def shardings_by_path(params: Tree, shardings: PyTree) -> dict[str, object]:
    if shardings is None:
        return {}
    values = params.spread(shardings, "shardings", "Pass a prefix of the parameters' tree.")
    return dict(zip(params.paths, values, strict=True))
