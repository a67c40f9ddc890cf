"""Reads and steers JAX's lowering, where the chip and the donated arguments are known at last."""

import concurrent.futures
import contextlib
import functools
import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from pallas_kernels.tracing.jaxprs import MOVED, Jaxpr
from pallas_kernels.tracing.target import Target

T = TypeVar("T")
_DONATED = ("tf.aliasing_output", "jax.buffer_donor")
_MEMORY, _HOST = "mhlo.memory_kind", "pinned_host"


def _may_overwrite(main: Any) -> bool:
    """Whether a program, given as its MLIR function, owns buffers that a kernel may overwrite.

    It owns its donated arguments, and a loop owns what it carries. XLA protects any other operand
    of an in-place kernel with a copy. So a wrong answer costs copies, and never changes a result.
    """
    arguments = main.attributes["arg_attrs"] if "arg_attrs" in main.attributes else ()  # noqa: SIM401
    if any(mark in argument for argument in arguments for mark in _DONATED):
        return True
    # JAX attaches a loop to the module only once it is finished, so only the call stack shows it.
    return any(frame.f_code.co_name == "_while_lowering" for frame, _ in traceback.walk_stack(None))


def _memory_kind(attributes: Any) -> str | None:
    return attributes[_MEMORY].value if _MEMORY in attributes else None


def check_memory_is_in_types(context: Any) -> None:
    """XLA aborts the process if an argument on the host is donated to a result on the device."""
    try:
        main = context.module_context.symbol_table["main"].attributes
        donated = [x for x in main["arg_attrs"] if _DONATED[0] in x and _memory_kind(x) == _HOST]
        kinds = {_memory_kind(main["res_attrs"][x[_DONATED[0]].value]) for x in donated}
    except MOVED:
        return
    if "device" in kinds:
        raise ValueError(
            "The step takes an array from host memory and would return it on the device, since "
            "the array's type does not say where it lies. JAX records that only for a "
            "NamedSharding. Restore or describe the array with one, such as jax.NamedSharding("
            'jax.make_mesh((1,), ("x",)), jax.P(), memory_kind="pinned_host").'
        )


@functools.cache
def asking_for_devices() -> Jaxpr:
    """JAX tells a lowering its devices only if a callback lies among some equation's params."""
    return jax.make_jaxpr(lambda: jax.pure_callback(tuple, ()))()


def _device(module: Any, platform: str) -> Any:
    """None for an exported program, which may run on any chip of its platform."""
    if module.lowering_parameters.for_export or module.backend is None:
        return None
    devices = getattr(module.axis_context, "device_assignment", None)
    with contextlib.suppress(ValueError):  # Within shard_map, JAX does not show the mesh.
        devices = devices or [x for x in jax.sharding.get_mesh().devices.flat if x]
    devices = devices or module.backend.devices()
    local = module.backend.local_devices()
    device = next((x for x in devices if x in local), devices[0])
    return device if Target.of_device(device, partitioned=False).platform == platform else None


def target_of(context: Any, *, interpret: bool, is_left_to_host: bool) -> Target:
    module = context.module_context
    platforms = context.platforms or module.platforms
    if len(platforms) != 1 or (is_left_to_host and platforms[0] != "cpu"):
        return Target()
    axes = module.axis_context
    if hasattr(axes, "manual_axes"):
        partitioned = any(n > 1 for a, n in axes.mesh.shape.items() if a not in axes.manual_axes)
    else:
        partitioned = axes.num_devices > 1
    return Target(
        platform=platforms[0],
        device=_device(module, platforms[0]),
        partitioned=partitioned,
        in_place=_may_overwrite(module.symbol_table["main"]),
        interpret=interpret,
    )


def lower(context: Any, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    from jax.interpreters import mlir

    return mlir.lower_fun(lambda *leaves: jax.tree.leaves(function(*leaves)))(context, *operands)


def lower_with_kernels(context: Any, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """If it fails, it leaves the module fit for another attempt."""
    # shard_map has checked how the values vary by now, and Mosaic GPU refuses types that say so.
    unvarying = jax.sharding.ManualAxisType()
    unmarked = [x.update(manual_axis_type=unvarying) for x in context.avals_in]
    inner = context.replace(avals_in=unmarked)
    module = context.module_context
    known = len(module.module.body.operations)
    try:
        with jax.config._value_holders["check_vma"](False):  # type: ignore[operator]
            results = lower(inner, function, operands)
    except Exception:
        _erase_unfinished(module, known)
        raise
    context.set_tokens_out(inner.tokens_out)
    return results


def _erase_unfinished(module: Any, known: int) -> None:
    """Removes the functions that a failed lowering began, beyond the `known` first ones.

    JAX's caches know only the finished ones. Those stay, like the operations that were already
    written in place, and XLA drops what nothing uses.
    """
    for function in list(module.module.body.operations)[known:]:
        body = list(function.regions[0].blocks[0].operations)
        if not body or body[-1].operation.name != "func.return":
            module.symbol_table.erase(function)


def _without_mesh() -> Any:
    """Within a `shard_map`, JAX lets only the abstract mesh be changed."""
    try:
        return jax.set_mesh(None)
    except ValueError:
        return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


def apart(function: Callable[[], T]) -> T:
    """Calls a function outside the caller's trace, mesh and lowering, which belong to a thread."""
    in_this_mode = jax.enable_x64(jax.config.jax_enable_x64)(function)
    try:
        call = concurrent.futures.ThreadPoolExecutor(1).submit(in_this_mode)
    except RuntimeError:  # Python starts no worker once its main thread has ended.
        with jax.core.eval_context(), _without_mesh():
            return function()
    return call.result()
