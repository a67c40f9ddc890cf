"""Gathers the metrics of one step."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import optax

from optax_ext._src.chains.call import Call, HeardUpdate
from optax_ext._src.chains.cover import guards_in
from optax_ext._src.chains.listener import Measures, Meter, Move, Record
from optax_ext._src.chains.traced import TracedStep
from optax_ext._src.chains.whole_step import StepResults
from optax_ext._src.contract.pending import Finished
from optax_ext._src.engine.body import GRAD_NORM, UPDATE_SQUARES
from optax_ext._src.formats.weight import PARAM
from optax_ext._src.inputs.trees import Leaf, PyTree, is_array
from optax_ext._src.state.counts import any_of, has_skipped, which_have_counted
from optax_ext._src.state.search import WindowState
from optax_ext._src.steps.metrics.norms import GradientNorms, Norms, update_norms
from optax_ext._src.steps.metrics.rates import rates_used

Metrics = dict[str, PyTree]


def _offered(moves: Iterable[Move], name: str) -> Norms:
    return {move.path: move.results[name] for move in moves if name in move.results}


@dataclasses.dataclass(frozen=True)
class StepMeter(Meter):
    per_leaf: bool

    is_on = True

    def rates(self, old: PyTree, new: PyTree, records: Sequence[Record]) -> tuple[jax.Array, ...]:
        return rates_used(old, new, records)

    def known(self, call: Call, heard: HeardUpdate, weights: Mapping[int, Leaf]) -> Measures:
        leaves = call.gradients()
        given = dict(zip(leaves.tree.paths, leaves.grads, strict=True))
        records = [x for x in heard.records if x.is_at_hand(heard.state)]
        norms: dict[tuple[tuple[str, ...], ...], jax.Array] = {}
        for record in reversed(records):
            paths = tuple(x.path for x in record.moves)
            if record.finished.window_norm is not None:
                norms[paths, ()] = record.finished.window_norm
            elif record.norm is not None:
                altered = tuple(x.path for x in record.moves if x.grad is not given.get(x.path))
                norms[tuple(x for x in paths if x not in altered), altered] = record.norm
        moves = {move.path: move for record in records for move in record.moves}.values()
        by_path = {call.tree.paths[i]: x for i, x in weights.items()}
        final = (x for x in moves if PARAM in x.results and x.results[PARAM] is by_path.get(x.path))
        return Measures(
            rates=rates_used(call.state, heard.state, heard.records),
            norms=norms,
            grad_norms=_offered(moves, GRAD_NORM),
            update_norms=jax.tree.map(jnp.sqrt, _offered(final, UPDATE_SQUARES)),
        )

    def behind_a_gate(
        self, step: TracedStep, call: Call, ending: Finished, known: Measures
    ) -> Finished:
        norms = GradientNorms(call, step.usage, step.request)
        if self.per_leaf:
            grad_norms = norms.by_leaf(known)
            weights = {i: x[PARAM] for i, x in ending.results.items() if PARAM in x}
            moved = update_norms(call, weights, ending.state, known.update_norms)
            for position, result in ending.results.items():
                path = call.tree.paths[position]
                result[UPDATE_SQUARES] = jnp.float32(moved.get(path, 0)) ** 2
                if path in grad_norms:
                    result[GRAD_NORM] = grad_norms[path]
        return dataclasses.replace(ending, window_norm=norms.together(known))

    def metrics(self, step: TracedStep, call: Call, results: StepResults) -> Metrics:
        old, new, known = call.state, results.state, results.measures
        norms = GradientNorms(call, step.usage, step.request)
        skipped = any_of([has_skipped(old, new), *guards_in(call.extra).skips])
        metrics: Metrics = {"grad_norm": norms.together(known), "skipped": skipped}
        if known.rates:
            metrics["learning_rate"] = known.rates if len(known.rates) > 1 else known.rates[0]
        if closed := which_have_counted(WindowState, "windows", old, new):
            given_up = which_have_counted(WindowState, "skipped_windows", old, new)
            metrics["applied"] = any_of(closed + given_up)

        def as_tree(by_path: Norms) -> PyTree:
            leaves = zip(call.tree.paths, call.tree.leaves, strict=True)
            zero = jnp.float32(0)
            return call.tree.build(by_path.get(k, zero) if is_array(x) else None for k, x in leaves)

        if self.per_leaf:
            moved = update_norms(call, results.weights, new, known.update_norms)
            metrics["grad_norms"] = as_tree(norms.by_leaf(known))
            metrics["update_norms"] = as_tree(moved)
            metrics["update_norm"] = optax.tree.norm(metrics["update_norms"])
        return metrics
