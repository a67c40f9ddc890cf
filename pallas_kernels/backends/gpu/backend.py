"""Says which tasks the GPU kernels take, and launches them."""

from collections.abc import Sequence

import jax
import numpy as np

from pallas_kernels.backends import limits
from pallas_kernels.backends.gpu import config, flat, ragged
from pallas_kernels.backends.gpu.memory import WARPS
from pallas_kernels.backends.scalar_table import ScalarTable
from pallas_kernels.tasks.task import BLOCK, Arrays, Scalars, Source, Task
from pallas_kernels.tracing.target import Target

_GENERATIONS = (8, 9, 10, 12)  # Ampere and Ada, Hopper, and two kinds of Blackwell.


def why_not_on_target(target: Target) -> str | None:
    if jax.__version_info__ < (0, 11, 2):
        return f"the GPU kernel needs JAX 0.11.2 or newer, not {jax.__version__}"
    if target.platform != "cuda" or target.interpret or target.device is None:
        return limits.other_platform(target, "cuda")
    capability = target.device.compute_capability
    if int(capability.split(".")[0]) not in _GENERATIONS:
        return f"the GPU kernel needs compute capability 8, 9, 10 or 12, not {capability}"
    return None


def _is_ragged(task: Task) -> bool:
    """Whether the task's blocks fail to line up with its flat memory, a block to each warp."""
    return bool(task.blocks and (task.shape[-1] % BLOCK or task.size % (WARPS * BLOCK)))


def why_not_for_task(task: Task, scalars: Scalars, target: Target) -> str | None:
    if _is_ragged(task) and (task.shape[-1] < BLOCK or task.size // task.shape[-1] < WARPS):
        return f"ragged blocks need at least {WARPS} rows and {BLOCK} columns"
    if _is_ragged(task) and task.shape[-1] * config.current().ragged_rows >= 2**31:
        return "its rows end within a block, and are too long for 32-bit strides"
    if task.stacked and not _is_ragged(task) and task.size % flat.LOAD_BYTES:
        return f"its layers are no multiple of {flat.LOAD_BYTES} elements, and so are not aligned"
    return limits.foreign_dtype(task)


def why_xla_is_faster(task: Task, target: Target) -> str | None:
    return limits.lost_fusion(task, Source.FUSIBLE)


def run(tasks: Sequence[Task], scalars: Scalars, target: Target) -> list[Arrays]:
    """Runs the tasks in as few launches as the limit on a kernel's arguments allows."""
    table = ScalarTable.pack(scalars)
    sizes = config.current()
    mode = {"config": sizes, "in_place": target.in_place, "interpret": target.interpret}
    results, launches, shared = {}, [], []
    for position, task in enumerate(tasks):
        if _is_ragged(task):
            number = np.array([task.number], np.int32)
            results[position] = ragged.update(task.anonymous(), table, number, **mode)
        elif task.source != Source.ARGUMENT and task.size >= sizes.fewest_elements_alone:
            launches.append([position])
        else:
            shared.append(position)
    for launch in flat.launches([tasks[position] for position in shared], sizes):
        launches.append([shared[member] for member in launch])
    for positions in launches:
        numbers = np.array([tasks[position].number for position in positions], np.int32)
        members = [tasks[position] for position in positions]
        results.update(zip(positions, flat.update(members, table, numbers, **mode), strict=True))
    return [results[position] for position in range(len(tasks))]


def sums(tasks: Sequence[Task], target: Target) -> list[Arrays]:
    return [flat.total(tasks, config=config.current(), interpret=target.interpret)]
