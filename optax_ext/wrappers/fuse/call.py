"""One update of a fused transformation: guard, trace, cut off the tails, and run them."""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ext._frontend.options import Guards, handed_on
from optax_ext._frontend.origin import Origin, origin_of
from optax_ext._frontend.plan import warn_of_underflow
from optax_ext._frontend.row_grad import RowGrad
from optax_ext._frontend.trees import GRADIENT_REMEDY, Leaf, PyTree, Tree, is_inexact
from optax_ext._step.listener import NOBODY, Call, Move, Work, current, listening
from optax_ext._step.metrics import rates_used
from optax_ext._step.rehearsal import Application
from optax_ext._update.advance import difference
from optax_ext._update.guards import guard, largest_safe_norm, reading
from optax_ext._update.scalars import StepScalars, next_count
from optax_ext.formats.storage import Storage
from optax_ext.formats.weight import MASTER, PARAM, UPDATE
from optax_ext.wrappers.fuse import leaves
from optax_ext.wrappers.fuse.graph import Graph, Node
from optax_ext.wrappers.fuse.inputs import Inputs, filled
from optax_ext.wrappers.fuse.leaves import Entry, FusedLeaf
from optax_ext.wrappers.fuse.program import OPERATIONS
from optax_ext.wrappers.fuse.state import FuseState, owner, restored, wide
from pallas_kernels.dispatch import Request

Entries = Mapping[jax.tree_util.KeyPath, Entry]
_prepared = jax.jit(lambda step, grad: step.prepared(wide(grad)))


class Settings(NamedTuple):
    tx: optax.GradientTransformation
    storage: Storage
    request: Request
    seed: np.uint32 | jax.Array


def _guarded(
    inputs: Inputs, guards: Guards, request: Request
) -> tuple[dict[int, Origin], StepScalars, jax.Array | None]:
    """Each gradient's origin, the scalars that the guards give, and the norm."""
    origins, readings = {}, []
    for position, (grad, placement) in inputs.gradients.items():
        origins[position] = origin_of(grad, request, is_read_twice=guards.needs_norm)
        readings.append(reading(origins[position].array, grad.shape, placement))
    dtypes = {weight.format.working_dtype for weight in inputs.weights.values()}
    dtype = np.result_type(np.float32, *dtypes)
    return origins, *guard(guards, readings, request, dtype, largest_safe_norm(dtypes))


def _trace(
    settings: Settings,
    inputs: Inputs,
    inner: PyTree,
    step: StepScalars,
    extra: Mapping[str, object],
    *,
    measures: bool,
) -> Graph:
    """The graph from gradients, state and weights to each leaf's update, the state and the rates.

    Its arguments are decoded here, but XLA drops what only the tails read.
    """
    tx, tree, frozen = settings.tx, inputs.tree, inputs.frozen
    grads = {i: _prepared(step, x.dense) for i, x in inputs.gradients.items()}
    exact = {i: x.exact() for i, x in inputs.weights.items() if inputs.has_params}
    # Many of Optax's transformations cannot take None, so they get zeros, to no effect.
    grads |= {own: jnp.zeros_like(exact[i]) for i, own in frozen.items()}
    if settings.storage.state_dtype == "bfloat16":
        fresh = jax.eval_shape(lambda: tx.init(filled(tree, exact or grads)))
        inner = restored(tree, inner, fresh)
    extra = handed_on(extra)
    has_rows = any(isinstance(x, RowGrad) for x in inputs.grads.leaves)

    def update(grads: Mapping[int, Leaf], inner: PyTree, exact: Mapping[int, Leaf]) -> PyTree:
        params = Tree.of(filled(tree, exact) if inputs.has_params else None)
        application = Application(
            tx, filled(inputs.grads, grads), inner, params, inputs.shardings, extra
        )
        updates, new, calls = application.call(())
        if has_rows and any(work.job.lazy for call in calls for work in call.work()):
            raise ValueError("fuse makes a RowGrad dense. Keep a lazy optimizer outside of it.")
        own = tree.leaves_of(updates, "The gradient tree", GRADIENT_REMEDY)
        moving = {i: own[i] for i in inputs.weights if is_inexact(own[i]) and i not in frozen}
        kept = {
            path: x
            for path, x in jax.tree.leaves_with_path(inner)
            if frozen and tree.owner(path) in frozen
        }
        new = jax.tree.map_with_path(kept.get, new)
        return moving, new, rates_used(inner, new, calls) if measures else ()

    return Graph(update, (grads, inner, exact), {*OPERATIONS, "broadcast_in_dim"})


def _entries(graph: Graph, inner: PyTree) -> Entries:
    new = dict(jax.tree.leaves_with_path(graph.outputs[1]))
    pairs = zip(jax.tree.leaves_with_path(graph.inputs[1]), jax.tree.leaves(inner), strict=True)
    return {path: Entry(jnp.asarray(x), old, new[path]) for (path, old), x in pairs if path in new}


def _cut(
    graph: Graph, inputs: Inputs, origins: Mapping[int, Origin], entries: Entries, *, may_skip: bool
) -> list[FusedLeaf]:
    """Cuts out each leaf's tail, and has XLA compute all that lies in none."""
    (grad_nodes, _, param_nodes), (updates, new_state, rates) = graph.inputs, graph.outputs
    owned, loose = collections.defaultdict(list), []
    for path, node in jax.tree.leaves_with_path(new_state):
        entry = entries.get(path)
        position = (
            owner(inputs.tree, path, entry.stored) if entry and entry.is_float_throughout else None
        )
        if entry and position in updates:
            owned[position].append(entry)
        else:
            loose.append(node)
    fused = []
    for i, update in updates.items():
        own = inputs.grad_positions[i]
        grad, node = (origins[own], grad_nodes[own]) if own in origins else (Origin(None), None)
        fused.append(
            FusedLeaf(i, inputs.weights[i], param_nodes.get(i), grad, node, update, owned[i])
        )

    def wanted() -> list[Node]:
        return [*loose, *rates, *(node for leaf in fused for node in leaf.needs)]

    if not may_skip:  # A skip keeps the old state, so the new one cannot take its place early.
        computed = graph.on_the_way_to(wanted())
        fused = [leaf.without(computed) for leaf in fused]
    graph.compute(wanted())
    return fused


def _moves(inputs: Inputs, results: Mapping[int, leaves.Result]) -> list[Move]:
    def move(position: int, path: str) -> Move:
        param = inputs.tree.leaves[position] if inputs.has_params else None
        grad = inputs.given_gradient(position)
        if position not in results:
            return Move.idle(path, param, grad)
        arrays, weight = results[position].arrays, inputs.weights[position]
        if PARAM in arrays:
            update = difference(arrays[PARAM], param, weight.update_dtype)
            return Move(path, param, grad, update, arrays[PARAM])
        warn_of_underflow(weight.update_dtype, weight.format.dtype, path)
        return Move(path, param, grad, arrays[UPDATE], None)

    return [move(position, path) for position, path in enumerate(inputs.tree.paths)]


def _unless_skipped(step: StepScalars, new: jax.Array, old: jax.Array) -> jax.Array:
    return new if step.enabled is None else jnp.where(step.enabled, new, old)


def _inner_state(
    graph: Graph, entries: Entries, results: Sequence[leaves.Result], step: StepScalars
) -> PyTree:
    written = {
        entry.old: result.arrays.get(name, entry.stored)
        for result in results
        for name, entry in result.leaf.named.items()
    }

    def stored(path: jax.tree_util.KeyPath, node: Node) -> Leaf:
        if (entry := entries.get(path)) is None:
            return node.value
        if entry.old in written:
            return written[entry.old]
        new = jnp.asarray(node.value, entry.stored.dtype if entry.is_narrowed else None)
        return _unless_skipped(step, new, entry.stored)

    return jax.tree.map_with_path(stored, graph.outputs[1])


def update(
    settings: Settings,
    guards: Guards,
    grads: PyTree,
    state: FuseState,
    params: PyTree,
    extra: Mapping[str, object],
) -> tuple[PyTree, FuseState]:
    listener, (_, storage, request, seed) = current.get(), settings
    inputs = Inputs(grads, state, params, storage, listener.sharding)
    count, writes = (
        next_count(state.steps, seeds_noise=True),
        inputs.has_params and listener.wants_params(),
    )
    with listening(NOBODY):
        origins, step, norm = _guarded(inputs, guards, request)
        graph = _trace(settings, inputs, state.inner_state, step, extra, measures=listener.measures)
        entries = _entries(graph, state.inner_state)
        fused = _cut(graph, inputs, origins, entries, may_skip=step.enabled is not None)
        nodes = set(graph.inputs[2].values())
        work = [
            leaf.job(nodes, writes_param=writes, stochastic=storage.stochastic) for leaf in fused
        ]
        results = leaves.run(fused, work, step, seed, count, request)

    def described() -> list[Work]:
        return [
            Work(
                inputs.tree.paths[i],
                x.leaf.state_bytes,
                x.job,
                x.scalars,
                request,
                x.leaf.tail.describe(),
            )
            for i, x in results.items()
        ]

    rates = tuple(node.value for node in graph.outputs[2])
    call = listener.updated(
        Call(_moves(inputs, results), guards, request, described, True, norm, rates)
    )
    masters = (
        (results[i].arrays if i in results else old).get(MASTER)
        for i, old in enumerate(inputs.masters)
    )
    return inputs.tree.build(move.update for move in call.moves), state._replace(
        inner_state=_inner_state(graph, entries, list(results.values()), step),
        master=None if state.master is None else inputs.tree.build(masters),
        steps=_unless_skipped(step, count, state.steps),
        skipped=_unless_skipped(step, state.skipped, next_count(state.skipped)),
    )
