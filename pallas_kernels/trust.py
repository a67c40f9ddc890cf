"""What this process has learnt about each kernel: that it has proved itself, or how it failed."""

import concurrent.futures
import functools
import threading
import warnings
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax

from pallas_kernels import backends, proof
from pallas_kernels.target import Target
from pallas_kernels.task import Scalars, Task

T = TypeVar("T")
SWITCH = "OPTAX_EXT_BACKEND"

_lock = threading.RLock()
_failures: dict[str | None, str] = {}
"""By the kernel's name. A failure under None, of JAX's hooks, concerns them all."""
_proved: set[tuple[str, bool]] = set()
"""The kernel's name, and whether the sample was the one with blocks and layers."""
_compiled_alone: dict[Hashable, str | None] = {}


class ProofError(RuntimeError):
    """A kernel has failed its self-check where XLA cannot take over."""


def forget() -> None:
    for known in (_failures, _proved, _compiled_alone):
        known.clear()


def cause(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"


def _warn(reason: str) -> None:
    warnings.warn(
        f"optax_ext runs on XLA, because {reason}. The results are right, but may be slower. "
        f"Set {SWITCH}=xla to turn the kernels and this warning off.",
        RuntimeWarning,
        stacklevel=2,
    )


def failure(name: str) -> str | None:
    return _failures.get(name) or _failures.get(None)


def revoke(name: str | None, reason: str) -> None:
    """Leaves all further work of this kernel to XLA, with one warning."""
    with _lock:
        is_news = name not in _failures
        _failures.setdefault(name, reason)
    if is_news:
        _warn(reason)


def apart(function: Callable[[], T]) -> T:
    """Calls a function outside the caller's trace, mesh and lowering, which belong to a thread."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(jax.enable_x64(jax.config.jax_enable_x64)(function)).result()


def lowered(function: Callable[..., Any], args: Any, device: Any) -> Any:
    """The function, lowered for one device and for arguments of these types."""
    sharding = jax.sharding.make_single_device_sharding(device)
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    return jax.jit(function).trace(*types).lower()


def _self_check(name: str, target: Target, *, stacked: bool) -> str | None:
    """What goes wrong on the device. A kernel that cannot even be lowered raises."""
    sample = proof.sample(stacked=stacked)
    on_kernel = functools.partial(proof.on_kernel, backends.load(name), target)
    with jax.default_device(target.device), concurrent.futures.ThreadPoolExecutor(1) as pool:
        # XLA compiles its own program while the kernel is being generated.
        reference = pool.submit(lowered(proof.on_xla, sample, target.device).compile)
        program = lowered(on_kernel, sample, target.device)
        try:
            arguments = jax.device_put(sample, target.device)
            results = program.compile()(*arguments), reference.result()(*arguments)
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
        raise ProofError(f'backend="{name}" cannot run: {reason}. Use backend="auto".')
    if jax.process_count() > 1:
        raise ProofError(
            f"In process {jax.process_index()}, {reason}. All processes must compile the same "
            f"program, so set {SWITCH}=xla in each of them."
        )
    revoke(name, reason)


def fails_to_compile(name: str, task: Task, scalars: Scalars, target: Target) -> str | None:
    """Compiles the task's kernel by itself, since a compiler's error would end the whole step."""
    args = [task.anonymous()], scalars
    leaves, structure = jax.tree.flatten(args)
    key = name, structure, *((x.shape, x.dtype) for x in leaves)
    run = functools.partial(backends.load(name).run, target=target)
    with _lock:
        if key in _compiled_alone:
            return _compiled_alone[key]
        is_first_failure = not any(_compiled_alone.values())
        reason = None
        try:
            apart(lambda: lowered(run, args, target.device).compile())
        except Exception as error:
            reason = f"the {name.upper()} kernel does not compile ({cause(error)})"
        _compiled_alone[key] = reason
    if reason and is_first_failure:
        _warn(reason)
    return reason
