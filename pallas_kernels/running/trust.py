"""What this process has learnt about each kernel: that it has proved itself, or how it failed."""

import functools
import os
import threading
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import jax

from pallas_kernels.backends import interface
from pallas_kernels.running import proof
from pallas_kernels.tasks.task import Scalars, Task
from pallas_kernels.tracing.graph import Graph
from pallas_kernels.tracing.lowering import apart
from pallas_kernels.tracing.target import Target

SWITCH = "OPTAX_EXT_BACKEND"
_QUICKLY = {"xla_backend_optimization_level": 0}

_lock = threading.RLock()
_failures: dict[str | None, str] = {}
"""By the kernel's name. A failure under None, of JAX's hooks, concerns them all."""
_proved: set[tuple[str, bool]] = set()
"""The kernel's name, and whether the sample was the one with blocks and layers."""
_compiled_alone: dict[Hashable, str | None] = {}


class KernelError(RuntimeError):
    """A kernel has failed where XLA cannot take over."""


def forget() -> None:
    for known in (_failures, _proved, _compiled_alone):
        known.clear()


def cause(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"


def switch() -> str:
    return os.environ.get(SWITCH, "").strip().lower() or "auto"


def _warn(reason: str) -> None:
    if switch() == "xla":
        return
    warnings.warn(
        f"optax_ext runs on XLA, because {reason}. The results are right, but may be slower. "
        f"Set {SWITCH}=xla to turn the kernels and this warning off.",
        RuntimeWarning,
        stacklevel=2,
    )


def failure(name: str | None) -> str | None:
    return _failures.get(name) or _failures.get(None)


def _revoke(name: str | None, reason: str) -> None:
    """Leaves all further work of this kernel to XLA, with one warning."""
    if name:
        _check_is_alone(reason)
    with _lock:
        is_news = name not in _failures
        _failures.setdefault(name, reason)
    if is_news:
        _warn(reason)


def _check_is_alone(reason: str) -> None:
    if jax.process_count() > 1:
        raise KernelError(
            f"In process {jax.process_index()}, {reason}. All processes must compile the same "
            f"program, so set {SWITCH}=xla in each of them."
        )


def give_up(target: Target, error: Exception, *, forced: bool = False) -> None:
    """Revokes the target's kernel, or with no platform all kernels. A forced one raises."""
    if forced or isinstance(error, KernelError | Warning):
        raise error
    name = interface.KERNEL_OF_PLATFORM.get(target.platform or "")
    culprit = f"the {name.upper()} kernel" if name else f"our hook into JAX {jax.__version__}"
    _revoke(name, f"{culprit} failed ({cause(error)})")


def checked(graph: Graph) -> Graph:
    """If JAX's traces can no longer be read, the kernels' other hooks are not trusted either."""
    if graph.failure:
        give_up(Target(), graph.failure)
    return graph


def lowered(function: Callable[..., Any], args: Any, device: Any) -> Any:
    """The function, lowered for one device and for arguments of these types."""
    sharding = jax.sharding.make_single_device_sharding(device)
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    with jax.default_device(device):
        return jax.jit(function).trace(*types).lower()


def _self_check(name: str, target: Target, *, stacked: bool) -> str | None:
    """What goes wrong on the device. A kernel that cannot even be lowered raises."""
    kernel = interface.load(name)
    with jax.default_device(target.device):
        sample = proof.sample(kernel, target, stacked=stacked)
        program = lowered(functools.partial(proof.on_kernel, kernel, target), sample, target.device)
        reference = lowered(proof.on_xla, sample, target.device).compile(_QUICKLY)
        try:
            arguments = jax.device_put(sample, target.device)
            results = program.compile()(*arguments), reference(*arguments)
            return proof.difference(*jax.device_get(results))
        except jax.errors.JaxRuntimeError as error:
            return cause(error)


def prove(name: str, target: Target, *, forced: bool, stacked: bool = False) -> None:
    """Runs the kernel's self-check, unless it has passed. A failure revokes it, or is raised."""
    with _lock:
        if (name, stacked) in _proved or not target.can_run:
            return
        if (finding := apart(lambda: _self_check(name, target, stacked=stacked))) is None:
            _proved.add((name, stacked))
            return
    reason = f"the {name.upper()} kernel failed its self-check ({finding})"
    if forced:
        raise KernelError(f'backend="{name}" cannot run: {reason}. Use backend="auto".')
    _revoke(name, reason)


def fails_to_compile(name: str, task: Task, scalars: Scalars, target: Target) -> str | None:
    """Compiles the task's kernel by itself, since a compiler's error would end the whole step."""
    args = [task.anonymous()], scalars
    leaves, structure = jax.tree.flatten(args)
    key = name, structure, *((x.shape, x.dtype) for x in leaves)
    run = functools.partial(interface.load(name).run, target=target)
    with _lock:
        if key in _compiled_alone:
            return _compiled_alone[key]
        is_first_failure = not any(_compiled_alone.values())
        reason = None
        try:
            apart(lambda: lowered(run, args, target.device).compile())
        except Exception as error:
            reason = f"the {name.upper()} kernel does not compile ({cause(error)})"
            _check_is_alone(reason)
        _compiled_alone[key] = reason
    if reason and is_first_failure:
        _warn(reason)
    return reason
