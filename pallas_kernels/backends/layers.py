"""Gives a kernel a task with a factor for each layer, by running it on one layer at a time."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.backends.interface import Backend
from pallas_kernels.tasks.task import LAYER, Arrays, Scalars, Task
from pallas_kernels.tracing.target import Target

_MOST_SMALL_LAYERS = 256
_FEWEST_FOR_A_CALL = 2**16


def why_not_for_task(task: Task, scalars: Scalars) -> str | None:
    if not task.broadcasts:
        return None
    name = min(task.broadcasts)
    if any(x.size != x.shape[0] for x in task.broadcasts.values()):
        return f"its {name} varies along more than the first axis"
    if task.blocks and len(task.shape) == 1:
        return f"its {name} varies within a block"
    if task.stacked:
        return None
    if task.shape[0] > _MOST_SMALL_LAYERS and task.size // task.shape[0] < _FEWEST_FOR_A_CALL:
        return f"its {name} has so many values that a call for each would be slow"
    if not _one_layer(task).result_dtypes(_types(task, scalars)).keys() <= task.operands.keys():
        return f"with an array as {name}, a kernel works only in place"
    return None


def _one_layer(task: Task) -> Task:
    layers = task.layers if task.stacked else task.shape[0]
    stacked = task.stacked or frozenset(task.operands)
    return dataclasses.replace(task, broadcasts={}, stacked=stacked, layers=layers)


def _types(task: Task, scalars: Scalars) -> Scalars:
    dtypes = {name: x.dtype for name, x in task.broadcasts.items()} | {LAYER: jnp.int32}
    return scalars | {name: jnp.zeros((), dtype) for name, dtype in dtypes.items()}


def as_a_kernel_gets_it(task: Task, scalars: Scalars) -> tuple[Task, Scalars]:
    """The task and its scalars, of which only the types count."""
    return (_one_layer(task), _types(task, scalars)) if task.broadcasts else (task, scalars)


def _scalars_by_layer(tasks: Sequence[Task], layers: int) -> Arrays:
    """For each of the tasks' broadcast arrays: a row for each layer, a column for each task."""
    by_number = {task.number: task for task in tasks}
    columns = [by_number.get(number, tasks[0]) for number in range(max(by_number) + 1)]
    return {
        name: jnp.stack([jnp.broadcast_to(x.broadcasts[name].ravel(), layers) for x in columns], 1)
        for name in tasks[0].broadcasts
    }


def _run_alike(
    kernel: Backend, tasks: Sequence[Task], scalars: Scalars, target: Target
) -> list[Arrays]:
    layered = [_one_layer(task) for task in tasks]
    table = _scalars_by_layer(tasks, layered[0].layers)

    def run_layer(layer: jax.Array, written: list[Arrays]) -> list[Arrays]:
        own = {name: rows[layer] for name, rows in table.items()} | {LAYER: layer}
        current = [
            x.with_operands(x.operands | new) for x, new in zip(layered, written, strict=True)
        ]
        return kernel.run(current, scalars | own, dataclasses.replace(target, in_place=True))

    names = [x.result_dtypes(_types(tasks[0], scalars)) for x in layered]
    old = [{k: task.operands[k] for k in own} for task, own in zip(tasks, names, strict=True)]
    if tasks[0].stacked:
        return run_layer(scalars[LAYER], old)
    return lax.fori_loop(jnp.int32(0), jnp.int32(layered[0].layers), run_layer, old)


def run(kernel: Backend, tasks: Sequence[Task], scalars: Scalars, target: Target) -> list[Arrays]:
    """`kernel.run`, for tasks of which some may have broadcast arrays."""
    if any(task.stacked for task in tasks):  # The other layers have to stay as they are.
        target = dataclasses.replace(target, in_place=True)
    groups: dict[tuple[object, ...], list[int]] = {}
    for position, task in enumerate(tasks):
        key = (_one_layer(task).layers, *sorted(task.broadcasts)) if task.broadcasts else ()
        groups.setdefault(key, []).append(position)
    results: dict[int, Arrays] = {}
    for key, positions in groups.items():
        alike = [tasks[position] for position in positions]
        if not key:
            written = kernel.run(alike, scalars, target)
        else:
            written = _run_alike(kernel, alike, scalars, target)
        results.update(zip(positions, written, strict=True))
    return [results[position] for position in range(len(tasks))]
