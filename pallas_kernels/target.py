"""Defers a choice of code until JAX knows which device it compiles for.

`lax.platform_dependent` would trace every kernel on every platform, and shows neither the chip
nor the number of devices. A primitive's lowering rule sees both. Under `vmap` and
differentiation the primitive dissolves into the portable code, which needs no further rules.
"""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

import jax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir
from jax.sharding import ManualAxisType

from pallas_kernels.donation import may_overwrite

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Target:
    """Where a program will run, as far as is known."""

    platform: str | None = None
    device: Any = None
    partitioned: bool = False
    """Whether XLA will split the program over devices, which it cannot do to a kernel."""
    in_place: bool = True
    """Whether a kernel can overwrite its operands without XLA copying them first."""

    @classmethod
    def of_device(cls, device: Any, *, partitioned: bool) -> "Target":
        platform = device.platform
        if platform == "gpu":
            platform = "rocm" if str(device.compute_capability).startswith("gfx") else "cuda"
        return cls(platform, device, partitioned)


def for_target(function: Callable[..., T], *args: Any) -> T:
    """Calls `function(target, *args)`, which must close over no tracer."""
    leaves, tree = jax.tree.flatten(args)

    def call(target: Target, *leaves: jax.Array) -> T:
        return function(target, *jax.tree.unflatten(tree, leaves))

    portable, results = jax.make_jaxpr(call, static_argnums=0, return_shape=True)(Target(), *leaves)
    outputs = _for_target.bind(*leaves, portable=portable, call=call)
    return jax.tree.unflatten(jax.tree.structure(results), outputs)


def _lowering_target(context: Any) -> Target:
    module = context.module_context
    platforms = context.platforms or module.platforms
    if len(platforms) != 1:
        return Target()
    axes = module.axis_context
    if hasattr(axes, "manual_axes"):
        partitioned = any(n > 1 for a, n in axes.mesh.shape.items() if a not in axes.manual_axes)
    else:
        partitioned = axes.num_devices > 1
    # An exported program may run on any chip of its platform.
    exported = module.lowering_parameters.for_export
    device = None if exported or module.backend is None else module.backend.devices()[0]
    if device and Target.of_device(device, partitioned=partitioned).platform != platforms[0]:
        device = None
    return Target(platforms[0], device, partitioned, may_overwrite(module.symbol_table["main"]))


def _lower(context: Any, *operands: Any, portable: Any, call: Callable[..., Any]) -> Any:
    target = _lowering_target(context)
    rule = mlir.lower_fun(lambda *leaves: jax.tree.leaves(call(target, *leaves)))
    # shard_map has checked how the values vary by now, and Mosaic GPU refuses types that say so.
    unmarked = [x.update(manual_axis_type=ManualAxisType()) for x in context.avals_in]
    # Mosaic GPU compiles for the default device's generation.
    with jax.default_device(target.device) if target.platform == "cuda" else nullcontext():
        return rule(context.replace(avals_in=unmarked), *operands)


def _differentiate(
    primals: Sequence[Any], tangents: Sequence[Any], *, portable: Any, **_: Any
) -> Any:
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

    def call(moved: dict[int, jax.Array]) -> Any:
        return jaxpr_as_fun(portable)(*(moved.get(i, x) for i, x in enumerate(primals)))

    return jax.jvp(call, ({i: primals[i] for i in moving},), (moving,))


def _batch(axis: Any, args: Sequence[Any], axes: Sequence[Any], **params: Any) -> Any:
    if all(position is None for position in axes):
        outputs = _for_target.bind(*args, **params)
        return outputs, [None] * len(outputs)
    outputs = jax.vmap(jaxpr_as_fun(params["portable"]), tuple(axes), axis_size=axis.size)(*args)
    return outputs, [0] * len(outputs)


_for_target = Primitive("for_target")
_for_target.multiple_results = True
_for_target.def_impl(lambda *args, portable, call: jaxpr_as_fun(portable)(*args))
_for_target.def_abstract_eval(lambda *args, portable, call: portable.out_avals)
mlir.register_lowering(_for_target, _lower)
ad.primitive_jvps[_for_target] = _differentiate
batching.fancy_primitive_batchers[_for_target] = _batch
