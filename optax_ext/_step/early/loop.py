"""A backward scan, rebuilt so that each layer's gradient goes straight into its jobs."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from optax_ext._driver import work
from optax_ext._driver.job import Job
from optax_ext._frontend.trees import PyTree, is_inexact
from optax_ext._step.early.plan import Batch, LoopPlan, Use
from pallas_kernels.graph import Node, Step
from pallas_kernels.places import fenced
from pallas_kernels.task import Arrays


def values_of(nodes: PyTree) -> PyTree:
    return jax.tree.map(lambda node: node.value, nodes)


def _by_batch(uses: Sequence[Use]) -> dict[Batch, list[Use]]:
    groups: dict[Batch, list[Use]] = {}
    for use in uses:
        groups.setdefault(use.batch, []).append(use)
    return groups


def _layer_gradient(path: Sequence[Node], outputs: Sequence[jax.Array]) -> jax.Array:
    """A result of the scan's body, after all that lies between the scan and the job."""
    source, *conversions = path
    grad = outputs[source.position][None]
    for node in conversions:
        if node.step and node.operation != "sharding_constraint":  # That may split the layers.
            (grad,) = node.step.equation.run(grad)
    return grad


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
    after: Sequence[jax.Array],
) -> list[Arrays]:
    """The stacked arrays of each job, with this layer updated."""
    written = dict(stored)
    for batch, uses in _by_batch(list(stored)).items():
        own = [_layer_job(use, gradients, stored[use]) for use in uses]
        scalars = values_of(batch.scalars).of_jobs([use.number for use in uses])
        floats = [
            x for x in after if is_inexact(x) and not jax.typeof(x).sharding.mesh.explicit_axes
        ]
        results = work.run(own, scalars._replace(layer=layer), batch.request, after=floats)
        written.update(zip(uses, results, strict=True))
    return list(written.values())


class Loop:
    def __init__(self, step: Step, plan: LoopPlan) -> None:
        self._step = step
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
        nodes = [*self._step.outputs[: self._scan.carries], *self._plan.kept]
        for node, value in zip(nodes, [*carry, *kept], strict=True):
            node.value = value

    def second_pass(self) -> None:
        self._run(readings=[], updates=self.updates, kept=[])

    def _run(
        self, readings: Sequence[Use], updates: Sequence[Use], kept: Sequence[Node]
    ) -> tuple[Sequence[jax.Array], Sequence[jax.Array]]:
        """The scan's final carry, and those of its stacked results that are `kept`."""
        scan, inputs = self._scan, self._step.inputs
        constants = values_of(inputs[: scan.constants])
        first_carry = values_of(inputs[scan.constants : scan.constants + scan.carries])
        sliced = inputs[scan.constants + scan.carries :]
        overwritten = [{k: use.job.arrays[k] for k in use.job.results} for use in updates]
        paths = {use.path[-1]: use.path for use in (*readings, *updates)}

        def run_layer(carried: PyTree, layer: jax.Array) -> PyTree:
            carry, arrays = carried
            # A layer is read before it is updated. Read from the old array, it would cost a copy.
            current = dict(zip(jax.tree.leaves(overwritten), jax.tree.leaves(arrays), strict=True))
            stacks = (current.get(node, node.value) for node in sliced)
            slices = [lax.dynamic_index_in_dim(x, layer, keepdims=False) for x in stacks]
            outputs = scan.body(*constants, *carry, *slices)
            carry = list(outputs[: scan.carries])
            stacked = [outputs[node.position] for node in kept]
            grads = [_layer_gradient(path, outputs) for path in paths.values()]

            # Without the barrier, XLA may read a weight after its update, and so has to copy it.
            carry, stacked, grads, arrays = fenced((carry, stacked, grads, arrays))
            gradients = dict(zip(paths, grads, strict=True))
            stored = dict(zip(updates, arrays, strict=True))
            arrays = _update_layer(layer, gradients, stored, after=(*carry, *stacked, *grads))
            return (carry, arrays), (stacked, _read_layer(readings, gradients))

        layers = jnp.arange(scan.options["length"], dtype=jnp.int32)
        first = list(first_carry), values_of(overwritten)
        (carry, arrays), (stacked, sums) = lax.scan(run_layer, first, layers, **scan.options)
        self.written.update(zip(updates, arrays, strict=True))
        self.sums.update(zip(_by_batch(readings), jax.tree.map(jnp.sum, sums), strict=True))
        return carry, stacked
