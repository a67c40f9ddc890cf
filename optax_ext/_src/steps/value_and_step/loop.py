"""A scan, rebuilt so that each layer's gradient goes straight into its jobs, and so that it fetches
from host memory one layer at a time.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from optax_ext._src.engine import streaming, work
from optax_ext._src.engine.job import Job
from optax_ext._src.inputs.trees import PyTree, is_inexact
from optax_ext._src.steps.value_and_step.plan import Batch, LoopPlan, Use
from optax_ext._src.steps.value_and_step.training_graph import fetch_of
from pallas_kernels.places import any_on_host, fenced, is_on_host
from pallas_kernels.task import Arrays
from pallas_kernels.tracing.graph import Node, Operation


def values_of(nodes: PyTree) -> PyTree:
    return jax.tree.map(lambda node: node.value, nodes)


def _by_batch(uses: Sequence[Use]) -> dict[Batch, list[Use]]:
    groups: dict[Batch, list[Use]] = {}
    for use in uses:
        groups.setdefault(use.batch, []).append(use)
    return groups


def _along(path: Sequence[Node], layer: jax.Array) -> jax.Array:
    """A layer of the first node, after the conversions that lead to the last."""
    for node in path[1:]:
        # A constraint may split the layers, and the layer is on the device already.
        if node.maker and node.operation not in ("sharding_constraint", "device_put"):
            (layer,) = node.maker.equation.run(layer)
    return layer


def _layer_job(use: Use, gradients: Mapping[Node, jax.Array], written: Arrays) -> Job:
    grad = gradients[use.path[-1]]
    job = values_of(use.job)
    return dataclasses.replace(
        job,
        plan=dataclasses.replace(job.plan, grad=grad),
        arrays=job.arrays | written,
        in_one_layer=use.batch.updates,
    )


def _read_layer(readings: Sequence[Use], gradients: Mapping[Node, jax.Array]) -> list[Arrays]:
    """This layer's share of each batch's sums."""
    return [
        work.total([_layer_job(use, gradients, {}) for use in uses], batch.request)
        for batch, uses in _by_batch(readings).items()
    ]


def _update_layer(
    layer: jax.Array,
    gradients: Mapping[Node, jax.Array],
    stored: Mapping[Use, Arrays],
    *,
    fetched: Mapping[Node, jax.Array],
    after: Sequence[jax.Array],
) -> list[Arrays]:
    """The stacked arrays of each job, with this layer updated. It is `fetched` from the host."""

    def job_of(use: Use) -> Job:
        job = _layer_job(use, gradients, stored[use])
        if not any_on_host(job):
            return job
        nodes: dict[str, Node] = use.job.arrays  # type: ignore[assignment]
        arrays = {name: fetched.get(nodes[name], x) for name, x in job.arrays.items()}
        return streaming.cut_out(streaming.layer_of(dataclasses.replace(job, arrays=arrays), layer))

    written = dict(stored)
    floats = [x for x in after if is_inexact(x) and not jax.typeof(x).sharding.mesh.explicit_axes]
    for batch, uses in _by_batch(list(stored)).items():
        jobs = list(map(job_of, uses))
        scalars = values_of(batch.scalars).of_jobs([use.number for use in uses])
        results = work.run(jobs, scalars._replace(layer=layer), batch.request, after=floats)
        for use, job, own in zip(uses, jobs, results, strict=True):
            written[use] = streaming.with_layer(stored[use], own, layer) if job.is_cut_out else own
    return list(written.values())


class Loop:
    def __init__(self, operation: Operation, plan: LoopPlan) -> None:
        self._operation = operation
        self._scan = plan.scan
        self._plan = plan
        self.readings = [use for use in plan.uses if not use.batch.updates]
        self.updates = [use for use in plan.uses if use.batch.updates]
        self.sums: dict[Batch, Arrays] = {}
        self.written: dict[Use, Arrays] = {}

    def first_pass(self) -> None:
        """Gives the scan's results their values. It updates too, unless that has to wait."""
        updates = [] if self._plan.runs_twice else self.updates
        carry, kept = self._run(self.readings, updates, self._plan.kept)
        nodes = [*self._operation.outputs[: self._scan.carries], *self._plan.kept]
        for node, value in zip(nodes, [*carry, *kept], strict=True):
            node.value = value

    def second_pass(self) -> None:
        self._run(readings=[], updates=self.updates, kept=[])

    def _run(
        self, readings: Sequence[Use], updates: Sequence[Use], kept: Sequence[Node]
    ) -> tuple[Sequence[jax.Array], Sequence[jax.Array]]:
        """The scan's final carry, and those of its stacked results that are `kept`."""
        scan, inputs = self._scan, self._operation.inputs
        constants = values_of(inputs[: scan.constants])
        first_carry = values_of(inputs[scan.constants : scan.constants + scan.carries])
        sliced = inputs[scan.constants + scan.carries :]
        overwritten = [{k: use.job.arrays[k] for k in use.job.results} for use in updates]
        paths = {use.path[-1]: use.path for use in (*readings, *updates)}
        fetches = {node: path for node in sliced if (path := fetch_of(node))}
        read = [path[0] for path in fetches.values()]
        read += jax.tree.leaves([use.job.arrays for use in updates])
        on_host = [node for node in dict.fromkeys(read) if is_on_host(node.value)]

        def run_layer(carried: PyTree, layers: tuple[jax.Array, jax.Array]) -> PyTree:
            carry, arrays, ahead = carried
            layer, following = layers
            # A layer is read before it is updated. Read from the old array, it would cost a copy.
            current = dict(zip(jax.tree.leaves(overwritten), jax.tree.leaves(arrays), strict=True))
            fetched = dict(zip(on_host, ahead, strict=True))
            ahead = streaming.layer_of([current.get(x, x.value) for x in on_host], following)

            def sliced_from(node: Node) -> jax.Array:
                if path := fetches.get(node):
                    return _along(path, fetched[path[0]])[0]
                stack = current.get(node, node.value)
                return lax.dynamic_index_in_dim(stack, layer, keepdims=False)

            outputs = scan.body(*constants, *carry, *map(sliced_from, sliced))
            carry = list(outputs[: scan.carries])
            stacked = [outputs[node.position] for node in kept]
            grads = [_along(path, outputs[path[0].position][None]) for path in paths.values()]

            # Without the barrier, XLA may read a weight after its update, and so has to copy it.
            carry, stacked, grads, arrays, ahead = fenced((carry, stacked, grads, arrays, ahead))
            gradients = dict(zip(paths, grads, strict=True))
            stored = dict(zip(updates, arrays, strict=True))
            after = *carry, *stacked, *grads
            arrays = _update_layer(layer, gradients, stored, fetched=fetched, after=after)
            return (carry, arrays, ahead), (stacked, _read_layer(readings, gradients))

        last, is_reversed = scan.options["length"] - 1, scan.options["reverse"]
        numbers = streaming.layers_and_next(last + 1, reverse=is_reversed)
        ahead = streaming.layer_of(values_of(on_host), last if is_reversed else 0)
        first = list(first_carry), values_of(overwritten), ahead
        (carry, arrays, _), (stacked, sums) = lax.scan(run_layer, first, numbers, **scan.options)
        self.written.update(zip(updates, arrays, strict=True))
        self.sums.update(zip(_by_batch(readings), jax.tree.map(jnp.sum, sums), strict=True))
        return carry, stacked
