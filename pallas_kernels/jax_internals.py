"""Everything that leans on how JAX traces and lowers. `backend="xla"` never comes here.

`for_target` defers a choice of code until JAX knows which device it compiles for.
`lax.platform_dependent` would trace every kernel on every platform, and shows neither the chip
nor the number of devices. A primitive's lowering rule sees both. Under `vmap` and
differentiation the primitive dissolves into the portable code, which needs no further rules.

`producer` reads a trace that is still being recorded. Where JAX shows nothing it returns None,
which costs speed and never changes a result.
"""

import dataclasses
import functools
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.extend.core import Literal, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir
from jax.sharding import ManualAxisType

from pallas_kernels.target import Target

T = TypeVar("T")
_DONATED = ("tf.aliasing_output", "jax.buffer_donor")


@dataclasses.dataclass(frozen=True)
class _Inner:
    """A value inside a function that the traced program calls."""

    variable: Any
    jaxpr: Any
    arguments: Sequence[Any]

    @property
    def dtype(self) -> np.dtype:
        return self.variable.aval.dtype


Value = jax.Array | _Inner


class Operation(NamedTuple):
    name: str
    inputs: Sequence[Any]
    """Each is a `Value`."""


@functools.lru_cache(maxsize=8)
def _equations(jaxpr: Any) -> dict[Any, Any]:
    return {variable: equation for equation in jaxpr.eqns for variable in equation.outvars}


def producer(x: Value) -> Operation | None:
    """The operation that computes a value, looking into jitted and rematerialised functions."""
    equation: Any
    if isinstance(x, _Inner):
        variable, jaxpr = x.variable, x.jaxpr
        if isinstance(variable, Literal):
            return None
        if (equation := _equations(jaxpr).get(variable)) is None:
            argument = dict(zip(jaxpr.invars, x.arguments, strict=True)).get(variable)
            return None if argument is None else Operation("copy", [argument])
        inputs = [dataclasses.replace(x, variable=each) for each in equation.invars]
    else:
        equation, variable = getattr(x, "parent", None), getattr(x, "val", None)
        if not (inputs := getattr(equation, "in_tracers", [])):
            return None
    if equation.primitive.name not in ("jit", "remat2", "checkpoint"):
        return Operation(equation.primitive.name, inputs)
    callee = getattr(equation.params["jaxpr"], "jaxpr", equation.params["jaxpr"])
    return producer(_Inner(callee.outvars[equation.outvars.index(variable)], callee, inputs))


def for_target(function: Callable[..., T], *args: Any, interpret: bool = False) -> T:
    """Calls `function(target, *args)`, which must close over no tracer."""
    leaves, tree = jax.tree.flatten(args)

    def call(target: Target, *leaves: jax.Array) -> T:
        return function(target, *jax.tree.unflatten(tree, leaves))

    trace = jax.make_jaxpr(call, static_argnums=0, return_shape=True)
    portable, results = trace(Target(), *leaves)
    # An interpreter runs through ordered callbacks, which JAX must know of before it lowers.
    effects = trace(Target("cpu", interpret=True), *leaves)[0].effects if interpret else ()
    ordered = frozenset(effect for effect in effects if "IOEffect" in type(effect).__name__)
    outputs = _for_target.bind(
        *leaves, portable=portable, call=call, interpret=interpret, callbacks=ordered
    )
    return jax.tree.unflatten(jax.tree.structure(results), outputs)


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


def _lowering_target(context: Any, *, interpret: bool) -> Target:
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
    in_place = _may_overwrite(module.symbol_table["main"])
    return Target(platforms[0], device, partitioned, in_place, interpret)


def _lower(
    context: Any, *operands: Any, call: Callable[..., Any], interpret: bool, **_: Any
) -> Any:
    target = _lowering_target(context, interpret=interpret)
    rule = mlir.lower_fun(lambda *leaves: jax.tree.leaves(call(target, *leaves)))
    # shard_map has checked how the values vary by now, and Mosaic GPU refuses types that say so.
    unmarked = [x.update(manual_axis_type=ManualAxisType()) for x in context.avals_in]
    inner = context.replace(avals_in=unmarked)
    # Mosaic GPU compiles for the default device's generation.
    with jax.default_device(target.device) if target.platform == "cuda" else nullcontext():
        results = rule(inner, *operands)
    context.set_tokens_out(inner.tokens_out)
    return results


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
_for_target.def_impl(lambda *args, portable, **_: jaxpr_as_fun(portable)(*args))
_for_target.def_effectful_abstract_eval(
    lambda *args, portable, callbacks, **_: (portable.out_avals, callbacks)
)
mlir.register_lowering(_for_target, _lower)
ad.primitive_jvps[_for_target] = _differentiate
batching.fancy_primitive_batchers[_for_target] = _batch
