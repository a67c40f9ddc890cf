"""One `update` of any transformation, and the sums that give the new weights.

No number here depends on reading a trace. Either a final update is the very object that one of our
transformations handed out with its new weight, or the step is taken again with plain updates.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._src.chains import cover, listener
from optax_ext._src.chains.call import Call, HeardUpdate, applied
from optax_ext._src.chains.listener import Measures, Move, Record
from optax_ext._src.chains.stepping import PlainLeaves, stepping
from optax_ext._src.engine.changed_sum import counters_in, stochastic_sum
from optax_ext._src.engine.scalars import StepScalars
from optax_ext._src.formats.weight import MASTER, PARAM, STEP, WeightFormat
from optax_ext._src.inputs.trees import Leaf, PyTree, is_array, is_half_array
from optax_ext._src.state.masters import read_masters, stored_masters, with_stored_masters
from optax_ext._src.state.search import OwnState, find
from optax_ext.states import LossScaleState
from pallas_kernels.tasks.placing import split_like
from pallas_kernels.tracing.update_tracer import aimed, leads_from


class StepResults(NamedTuple):
    updates: dict[int, Leaf]
    steps: dict[int, Leaf]
    """The exact updates of 16-bit weights, in float32."""
    weights: dict[int, Leaf]
    """Empty if there are no parameters."""
    state: PyTree
    measures: Measures


@dataclasses.dataclass(frozen=True, kw_only=True)
class Approach:
    """How a step is taken."""

    plain: PlainLeaves
    """By the paths that our transformations see, which a wrapper may have changed."""
    summed: frozenset[int] = frozenset()
    """The positions of the leaves whose plain updates this step adds, and not one around it."""
    widens: bool = False
    """Whether the chain works in float32, whatever is stored in 16 bits."""
    covers: bool = False
    """Whether the chain may hold a transformation that knows no `grad_scale` and no skip."""
    retraces: bool = False


def has_own_scale(call: Call) -> bool:
    """Whether it has a `grad_scale`. A loss scale in the chain has to get that, to refuse it."""
    return call.extra.get("grad_scale") is not None and not find(LossScaleState, call.state)


def _is_own(node: PyTree) -> bool:
    return isinstance(node, OwnState)


def _with_dtypes_of(state: PyTree, like: PyTree) -> PyTree:
    halves = {path: x for path, x in jax.tree.leaves_with_path(like) if is_half_array(x)}

    def narrowed(path: jax.tree_util.KeyPath, x: Leaf) -> Leaf:
        return x.astype(halves[path].dtype) if path in halves else x

    return jax.tree.map_with_path(narrowed, state, is_leaf=_is_own)


class WholeStep:
    """The call's arrays are on the device. Making one calls `tx.update`."""

    def __init__(self, call: Call, approach: Approach) -> None:
        self._call = call
        self._approach = approach
        self._params = {} if call.params is None else dict(enumerate(call.tree.leaves))
        self._exact = self._exact_weights()
        self._seen = self._widened() if approach.widens else call
        self.heard = self._update()
        self._moves = collections.defaultdict[str, list[Move]](list)
        for record in self.heard.records:
            for move in record.moves:
                self._moves[move.path].append(move)

    def _exact_weights(self) -> dict[int, jax.Array]:
        """Those of the leaves that get plain updates."""
        tree, approach = self._call.tree, self._approach
        masters = read_masters(self._call.state, self._call.params) if approach.plain else {}
        return {
            i: split_like(masters.get(tree.names[i], jnp.asarray(x, jnp.float32)), x)
            for i, x in self._params.items()
            if is_half_array(x) and (i in approach.summed or tree.paths[i] in approach.plain)
        }

    def _widened(self) -> Call:
        def wide(x: PyTree) -> PyTree:
            return x.astype(jnp.float32) if is_half_array(x) else x

        call = self._call
        return dataclasses.replace(
            call,
            grads=cover.prepared(StepScalars({}), call.grads),
            state=jax.tree.map(wide, call.state, is_leaf=_is_own),
            params=None if call.params is None else call.tree.filled(self._exact),
        )

    def _update(self) -> HeardUpdate:
        call = self._seen
        with stepping(self._approach.plain), contextlib.ExitStack() as contexts:
            if self._approach.covers and has_own_scale(call):
                extra = dict(call.extra)
                grads = contexts.enter_context(cover.unscaled(call.grads, extra.pop("grad_scale")))
                call = dataclasses.replace(call, grads=grads, extra=extra)
            return call.update(retraces=self._approach.retraces)

    def _untouched_move(self, position: int) -> Move | None:
        """The one that offers the leaf's new weight, if the chain has not changed its update."""
        param = self._params[position]
        moves = self._moves.get(self._call.tree.paths[position], [])
        if not moves or (len(moves) > 1 and is_half_array(param)):
            return None
        last = moves[-1]
        is_untouched = last.update is self.heard.updates[position] and last.param is param
        return last if is_untouched and PARAM in last.results else None

    def better_approach(self) -> Approach | None:
        """The one that this step needs, if it would lose small steps as it was taken."""
        approach, tree = self._approach, self._call.tree
        is_unheard = len(self.heard.records) < len(find(OwnState, self._call.state))
        if is_unheard and not approach.retraces:
            return dataclasses.replace(approach, retraces=True)
        positions = {tree.paths[i]: i for i in self._params}
        masters = stored_masters(self._call.state)
        plain = {}
        for path, moves in self._moves.items():
            dtype = next((x.param.dtype for x in moves if STEP in x.results), None)
            position = positions.get(path)
            if dtype is None or path in approach.plain:
                continue
            if position is None or not self._untouched_move(position):
                master = None if position is None else masters.get(tree.names[position])
                plain[path] = WeightFormat.of(dtype, getattr(master, "dtype", None))
        if not plain:
            return None
        summed = {positions[path] for path in plain.keys() & positions.keys()}
        if plain.keys() - positions.keys():  # A wrapper has rearranged the leaves.
            summed |= {i for path, i in positions.items() if path not in self._moves}
        summed = {i for i in summed if tree.paths[i] not in approach.plain}
        return dataclasses.replace(
            approach,
            plain={**approach.plain, **plain},
            summed=approach.summed | {i for i in summed if is_half_array(self._params[i])},
            widens=True,
        )

    def _sum(self, position: int, step: jax.Array, master: Leaf) -> dict[str, jax.Array]:
        param = self._params[position]
        results = stochastic_sum(
            step,
            weight=self._exact[position],
            format=WeightFormat.of(param.dtype, getattr(master, "dtype", None)),
            seed=_seed(self.heard.records),
            position=position,
            counters=counters_in(tuple(find(OwnState, self._call.state))),
        )
        homes = {PARAM: param, MASTER: master}
        return {name: split_like(x, homes[name]) for name, x in results.items()}

    def results(self) -> StepResults:
        call, state = self._call, self.heard.state
        skip = cover.Skip.of(call.extra, self.heard.records) if self._approach.covers else None
        state = _with_dtypes_of(state, call.state) if self._approach.widens else state
        state = skip.state(call.state, state) if skip else state
        updates = {i: x for i, x in enumerate(self.heard.updates) if is_array(x)}
        weights, steps = dict(self._params), {}
        masters, moved_masters = stored_masters(call.state), {}
        for position in sorted(self._params.keys() & updates.keys()):
            param, update = self._params[position], updates[position]
            if move := self._untouched_move(position):
                weights[position] = move.results[PARAM]
                if skip and not skip.has_reached_ours:
                    weights[position] = skip.array(param, weights[position])
                steps[position] = move.results.get(STEP, update)
                continue
            if skip and not leads_from(param, update):
                update = skip.update(update)
            steps[position] = update
            if position not in self._approach.summed:
                weights[position] = applied(param, update)
                continue
            name = call.tree.names[position]
            is_its_own = name in masters and masters[name].shape == param.shape
            results = self._sum(position, update, masters.get(name) if is_its_own else None)
            weights[position] = results[PARAM]
            updates[position] = aimed(param, results[PARAM])
            if MASTER in results:
                moved_masters[name] = results[MASTER]
        return StepResults(
            updates=updates,
            steps={i: x.astype("float32") for i, x in steps.items() if is_half_array(weights[i])},
            weights=weights,
            state=with_stored_masters(state, moved_masters) if moved_masters else state,
            measures=listener.current().meter.known(self._seen, self.heard, weights),
        )


def _seed(records: Sequence[Record]) -> np.uint32:
    """A traced one may belong to a `cond` that has ended."""
    seeds = (record.finished.seed for record in reversed(records))
    return next((x for x in seeds if isinstance(x, np.uint32)), np.uint32(0))
