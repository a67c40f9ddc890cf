"""Says which tasks the CPU kernel takes, and calls it."""

import functools
import importlib.metadata
import platform
import re
import sys
from collections.abc import Sequence

import jax

from pallas_kernels.backends import limits, tiling
from pallas_kernels.backends.cpu import ffi
from pallas_kernels.backends.cpu.geometry import geometry_table
from pallas_kernels.backends.cpu.trace import Signature
from pallas_kernels.tasks.task import Arrays, Scalars, Task
from pallas_kernels.tracing.target import Target

_OLDEST_LLVMLITE = (0, 50)
_HOSTS = {("linux", "x86_64"), ("linux", "aarch64"), ("darwin", "arm64")}
_INSTALL = "Run pip install --upgrade llvmlite"
_FEWEST_FOR_ONE_LOOP = 2**19  # Smaller arrays gain more from sharing a call.
_MOST_TASKS = 32  # XLA's time to compile one call grows with the square of its operands.


@functools.cache
def _why_not_on_host() -> str | None:
    try:
        version = importlib.metadata.version("llvmlite")
    except importlib.metadata.PackageNotFoundError:
        return f"the CPU kernel needs llvmlite. {_INSTALL}"
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_LLVMLITE:
        return f"the CPU kernel needs llvmlite 0.50 or newer, not {version}. {_INSTALL}"
    from pallas_kernels.backends.cpu import machine

    if (sys.platform, platform.machine()) not in _HOSTS:
        host = f"{sys.platform} on {platform.machine()}"
        return f"the CPU kernel needs Linux on x86-64 or AArch64, or Apple Silicon, not {host}"
    if missing := machine.missing_features():
        return f"the CPU kernel needs a processor with {missing[0].upper()}"
    if not ffi.is_known(ffi.installed_version()):
        return (
            f"the CPU kernel does not know the calling interface of JAX {jax.__version__}. "
            "Upgrade optax-ext, or install an older JAX"
        )
    return None


def why_not_on_target(target: Target) -> str | None:
    if target.platform != "cpu":
        return f"the step is compiled for {target.platform}"
    if target.device is None:
        return "an exported program cannot hold code that is generated in this process"
    return _why_not_on_host()


def _signature(task: Task, scalars: Scalars, *, adds_up: bool = False) -> Signature:
    from pallas_kernels.backends.cpu import machine

    return Signature.of(task, scalars, machine.host().tuning, adds_up=adds_up)


def why_not_for_task(task: Task, scalars: Scalars, target: Target) -> str | None:
    from pallas_kernels.backends.cpu import instructions

    return instructions.lacks(_signature(task, scalars))


def why_xla_is_faster(task: Task, target: Target) -> str | None:
    wide = [x.dtype.itemsize >= 4 for x in task.elements.values()]
    # XLA decodes narrow storage again in the loop of each result, which no fusion makes up for.
    if not any(wide):
        return None
    if wide == [True, True] and task.size >= _FEWEST_FOR_ONE_LOOP and not task.fusible:
        return "with only two arrays, XLA needs only one loop too, and that is faster"
    return limits.lost_fusion(task)


def _call(
    tasks: Sequence[Task],
    scalars: Scalars,
    signature: Signature,
    result_types: Sequence[jax.ShapeDtypeStruct],
    aliases: dict[int, int],
) -> Sequence[jax.Array]:
    """Passes the geometry, then the scalars, then each task's operands, as `handler` reads them."""
    from pallas_kernels.backends.cpu import machine

    shared = [geometry_table(tasks, signature.tile), *(scalars[x.name] for x in signature.scalars)]
    operands = [task.operands[x.name] for task in tasks for x in signature.operands]
    aliases = {len(shared) + operand: result for operand, result in aliases.items()}
    call = jax.ffi.ffi_call(machine.register(signature), result_types, input_output_aliases=aliases)
    return call(*shared, *operands)


def _update(tasks: Sequence[Task], scalars: Scalars, *, in_place: bool) -> list[Arrays]:
    signature = _signature(tasks[0], scalars)
    operands, results = signature.operands, signature.results
    types = [
        jax.ShapeDtypeStruct(task.result_shape(x.name), x.dtype) for task in tasks for x in results
    ]
    aliases = {
        member * len(operands) + operand: member * len(results) + result
        for member in range(len(tasks))
        for operand, result in signature.overwritten
        if in_place
    }
    written = iter(_call(tasks, scalars, signature, types, aliases))
    return [{x.name: next(written) for x in results} for _ in tasks]


def _add_up(tasks: Sequence[Task]) -> Arrays:
    signature = _signature(tasks[0], {}, adds_up=True)
    types = [jax.ShapeDtypeStruct((), x.dtype) for x in signature.results]
    totals = _call(tasks, {}, signature, types, {})
    return {x.name: total for x, total in zip(signature.results, totals, strict=True)}


def run(tasks: Sequence[Task], scalars: Scalars, target: Target) -> list[Arrays]:
    results: dict[int, Arrays] = {}
    for alike in tiling.by_kind(tasks):
        for positions in (alike[i : i + _MOST_TASKS] for i in range(0, len(alike), _MOST_TASKS)):
            members = [tasks[position] for position in positions]
            written = _update(members, scalars, in_place=target.in_place)
            results.update(zip(positions, written, strict=True))
    return [results[position] for position in range(len(tasks))]


def sums(tasks: Sequence[Task], target: Target) -> list[Arrays]:
    # A sum overwrites nothing, so XLA takes any number of operands in its stride.
    return [
        _add_up([tasks[position] for position in positions]) for positions in tiling.by_kind(tasks)
    ]
