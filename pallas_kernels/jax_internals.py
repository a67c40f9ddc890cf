"""Everything that leans on the insides of JAX: its traces, its jaxprs and its lowering.

Nothing of those is imported before it is used, so a change in JAX cannot break an import. Each
function says what happens if JAX has changed. That may cost speed, and never changes a result.
"""

import contextlib
import dataclasses
import functools
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from pallas_kernels.target import Target

T = TypeVar("T")
Jaxpr = Any
"""A closed jaxpr, as `jax.make_jaxpr` returns it."""

MOVED = (AttributeError, ImportError, KeyError)
"""What is raised where JAX has renamed or moved something."""

_CALLEE = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "checkpoint": "jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
}
_SCAN_PARAMS = {
    *("jaxpr", "length", "reverse", "unroll"),
    *("num_consts", "num_carry", "ft_in", "ft_out"),
}
PLACEHOLDER = "placeholder"
_DONATED = ("tf.aliasing_output", "jax.buffer_donor")


# Reading a finished trace.


class Equation(NamedTuple):
    """One operation of a traced function."""

    name: str
    params: Mapping[str, Any]
    avals: Sequence[Any]
    """The types of its results."""
    run: Callable[..., Sequence[jax.Array]]
    has_effects: bool = False
    callee: Jaxpr = None
    """The function that it calls, if that is all that it does."""
    branches: Sequence[Jaxpr] = ()
    """Those of a `cond`, which take its inputs after the first."""


def _body(jaxpr: Jaxpr) -> Any:
    return jaxpr.jaxpr if hasattr(jaxpr, "jaxpr") else jaxpr


def _is_literal(variable: Any) -> bool:
    return hasattr(variable, "val")


def _equation(eqn: Any) -> Equation:
    primitive = eqn.primitive
    bind_params, context = primitive.get_bind_params, eqn.ctx

    def run(*inputs: Any) -> Sequence[jax.Array]:
        with context.manager:
            results = primitive.bind(*inputs, **bind_params(eqn.params))
        return results if primitive.multiple_results else [results]

    return Equation(
        name=primitive.name,
        params=eqn.params,
        avals=[x.aval for x in eqn.outvars],
        run=run,
        # JAX counts the use of a named axis as an effect, but nothing can observe that one.
        has_effects=any(type(x).__name__ != "NamedAxisEffect" for x in eqn.effects),
        callee=eqn.params.get(_CALLEE.get(primitive.name)),
        branches=eqn.params["branches"] if primitive.name == "cond" else (),
    )


def equations(jaxpr: Jaxpr) -> Iterator[Equation]:
    return map(_equation, _body(jaxpr).eqns)


def interpret(
    jaxpr: Jaxpr,
    args: Sequence[T],
    *,
    constant: Callable[[Any, Any], T],
    apply: Callable[[Equation, list[T]], Sequence[T]],
) -> list[T]:
    """Goes through a jaxpr with values of any kind. `constant` takes a type and an array.

    It raises one of `MOVED` if jaxprs have changed.
    """
    body = _body(jaxpr)
    values = dict(zip(body.invars, args, strict=True))
    for variable, value in zip(body.constvars, getattr(jaxpr, "consts", ()), strict=True):
        values[variable] = constant(variable.aval, value)

    def read(variable: Any) -> T:
        return constant(variable.aval, variable.val) if _is_literal(variable) else values[variable]

    for eqn in body.eqns:
        results = apply(_equation(eqn), [read(x) for x in eqn.invars])
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(x) for x in body.outvars]


class Scan(NamedTuple):
    """A `lax.scan`, whose inputs are constants, a carry, and then the arrays that it slices."""

    body: Callable[..., Sequence[jax.Array]]
    constants: int
    carries: int
    options: Mapping[str, Any]
    """The remaining arguments of `lax.scan`."""


def scan_of(equation: Equation, inputs: Sequence[Any]) -> Scan | None:
    """`inputs` are the types of the equation's. It is None for a form that is not known."""
    params = equation.params
    try:
        from jax.extend.core import jaxpr_as_fun

        if "ft_in" in params:
            constants, carries, _ = map(len, params["ft_in"].unpack())
        else:
            constants, carries = params["num_consts"], params["num_carry"]
        body = _body(params["jaxpr"])
        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        expected = [
            (params["length"], *x.aval.shape) if position >= whole else x.aval.shape
            for variables, whole in ((body.invars, constants + carries), (body.outvars, carries))
            for position, x in enumerate(variables)
        ]
        is_as_expected = expected == [x.shape for x in (*inputs, *equation.avals)]
    except (*MOVED, TypeError, ValueError):
        return None
    if params.keys() - _SCAN_PARAMS or not is_as_expected:
        return None
    return Scan(jaxpr_as_fun(params["jaxpr"]), constants, carries, options)


@functools.cache
def _placeholder_primitive() -> Any:
    from jax.extend.core import Primitive

    primitive = Primitive(PLACEHOLDER)
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_, meaning, types: types)
    return primitive


def placeholder(meaning: object, inputs: Sequence[Any], types: Sequence[Any]) -> list[jax.Array]:
    """An operation that can only be traced. Its equation has the parameter "meaning"."""
    return _placeholder_primitive().bind(*inputs, meaning=meaning, types=tuple(types))


def new_operation(name: str, result_type: Callable[[Any], Any]) -> Callable[[Any], jax.Array]:
    """An operation that can only be traced, for a code generator to recognise by its name."""
    from jax.extend.core import Primitive

    primitive = Primitive(name)
    primitive.def_abstract_eval(result_type)
    return primitive.bind


# Reading a trace that is still being recorded.


def current_trace() -> object:
    """Equal only within one trace. If JAX has changed, it is equal to nothing."""
    try:
        from jax.extend.core import get_opaque_trace_state

        return get_opaque_trace_state()
    except (*MOVED, TypeError):
        return object()


@dataclasses.dataclass(frozen=True)
class _Inner:
    """A value inside a function that the traced program calls."""

    variable: Any
    jaxpr: Any
    argument: Callable[[int], Any]
    """The caller's value for an argument. A call may have thousands, so none is made early."""

    @property
    def dtype(self) -> np.dtype:
        return self.variable.aval.dtype


Value = jax.Array | _Inner


class Operation(NamedTuple):
    name: str
    input: Callable[[int], Value]
    count: int  # type: ignore[assignment]
    """The number of inputs."""


@functools.lru_cache(maxsize=8)
def _makers(jaxpr: Any) -> dict[Any, tuple[Any, int]]:
    """For each variable, its equation, or None for an argument, and its position there."""
    makers = {x: (eqn, i) for eqn in jaxpr.eqns for i, x in enumerate(eqn.outvars)}
    return makers | {x: (None, i) for i, x in enumerate(jaxpr.invars)}


_recent_results: dict[int, dict[int, int]] = {}


def _position_among_results(eqn: Any, variable: Any) -> int:
    """`eqn.outvars.index(variable)`, without a search for each of a call's many results."""
    position = _recent_results.get(id(eqn), {}).get(id(variable), 0)
    if position >= len(eqn.outvars) or eqn.outvars[position] is not variable:
        if len(_recent_results) > 8:
            _recent_results.clear()
        positions = _recent_results[id(eqn)] = {id(x): i for i, x in enumerate(eqn.outvars)}
        position = positions[id(variable)]
    return position


def _producer(x: Value) -> Operation | None:
    eqn: Any
    if isinstance(x, _Inner):
        if _is_literal(x.variable) or x.variable not in _makers(x.jaxpr):
            return None
        eqn, position = _makers(x.jaxpr)[x.variable]
        if eqn is None:
            return Operation("copy", lambda _: x.argument(position), 1)
        operation = Operation(
            eqn.primitive.name,
            lambda i: dataclasses.replace(x, variable=eqn.invars[i]),
            len(eqn.invars),
        )
    else:
        eqn = getattr(x, "parent", None)
        if not (inputs := getattr(eqn, "in_tracers", [])):
            return None
        operation = Operation(eqn.primitive.name, inputs.__getitem__, len(inputs))
    if operation.name not in ("jit", "remat2", "checkpoint"):
        return operation
    if not isinstance(x, _Inner):
        position = _position_among_results(eqn, x.val)  # type: ignore[attr-defined]
    callee = _body(eqn.params["jaxpr"])
    return _producer(_Inner(callee.outvars[position], callee, operation.input))


def producer(x: Value) -> Operation | None:
    """The operation that computes a value, looking into jitted and rematerialised functions.

    It is None for an argument, and if JAX has changed.
    """
    try:
        return _producer(x)
    except MOVED:
        return None


# Choosing code while lowering. `lax.platform_dependent` would trace every kernel on every
# platform, and shows neither the chip nor the number of devices. A primitive's lowering sees both.


@dataclasses.dataclass(frozen=True, eq=False)
class Attempt:
    """Two functions `(target, *args)` with the same results, which close over no tracer."""

    first: Callable[..., Any]
    second: Callable[..., Any] | None
    """What takes over if `first` fails. Without it, the failure is raised."""
    on_failure: Callable[[Target, Exception], None]
    """Is told once `second` has taken over."""
    interpret: bool


def for_target(attempt: Attempt, *args: Any) -> Any:
    """Calls one of the functions, as soon as JAX knows which device it compiles for.

    Under `vmap` and differentiation, the target is the portable one. An error that the portable
    code raises too is no failure of the attempt, and is raised at once.
    """
    leaves, tree = jax.tree.flatten(args)

    def flat(function: Callable[..., Any], target: Target, *leaves: jax.Array) -> Any:
        return function(target, *jax.tree.unflatten(tree, leaves))

    trace = jax.make_jaxpr(flat, static_argnums=(0, 1), return_shape=True)
    portable, results = trace(attempt.first, Target(), *leaves)
    # An interpreter runs through ordered callbacks, which JAX must know of before it lowers.
    interpreted = Target("cpu", interpret=True)
    effects = trace(attempt.first, interpreted, *leaves)[0].effects if attempt.interpret else ()
    callbacks = frozenset(effect for effect in effects if "IOEffect" in type(effect).__name__)
    try:
        outputs = _for_target_primitive().bind(
            *leaves, portable=portable, flat=flat, attempt=attempt, callbacks=callbacks
        )
    except (*MOVED, TypeError) as error:
        if attempt.second is None:
            raise
        attempt.on_failure(Target(), error)
        return attempt.second(Target(), *args)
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


def _lowering_device(module: Any, platform: str) -> Any:
    """None for an exported program, which may run on any chip of its platform."""
    if module.lowering_parameters.for_export or module.backend is None:
        return None
    assigned = getattr(module.axis_context, "device_assignment", None) or module.backend.devices()
    local = module.backend.local_devices()
    device = next((x for x in assigned if x in local), assigned[0])
    return device if Target.of_device(device, partitioned=False).platform == platform else None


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
    return Target(
        platform=platforms[0],
        device=_lowering_device(module, platforms[0]),
        partitioned=partitioned,
        in_place=_may_overwrite(module.symbol_table["main"]),
        interpret=interpret,
    )


def _lower_function(context: Any, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    from jax.interpreters import mlir

    return mlir.lower_fun(lambda *leaves: jax.tree.leaves(function(*leaves)))(context, *operands)


def _lower_kernels(
    context: Any, function: Callable[..., Any], operands: Sequence[Any], target: Target
) -> Any:
    # shard_map has checked how the values vary by now, and Mosaic GPU refuses types that say so.
    unvarying = jax.sharding.ManualAxisType()
    unmarked = [x.update(manual_axis_type=unvarying) for x in context.avals_in]
    inner = context.replace(avals_in=unmarked)
    # Mosaic GPU compiles for the default device's generation.
    is_gpu = target.platform == "cuda"
    with jax.default_device(target.device) if is_gpu else contextlib.nullcontext():
        results = _lower_function(inner, function, operands)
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


def _lower(
    context: Any, *operands: Any, flat: Callable[..., Any], attempt: Attempt, **_: Any
) -> Any:
    target = Target()
    known = len(context.module_context.module.body.operations)
    try:
        target = _lowering_target(context, interpret=attempt.interpret)
        first = functools.partial(flat, attempt.first, target)
        return _lower_kernels(context, first, operands, target)
    except Exception as error:
        if attempt.second is None:
            raise
        _erase_unfinished(context.module_context, known)
        second = functools.partial(flat, attempt.second, target)
        results = _lower_function(context, second, operands)
        attempt.on_failure(target, error)
        return results


@functools.cache
def _for_target_primitive() -> Any:
    from jax.extend.core import Primitive, jaxpr_as_fun
    from jax.interpreters import ad, batching, mlir

    primitive, zero = Primitive("for_target"), ad.Zero

    def differentiate(primals: Any, tangents: Any, *, portable: Jaxpr, **_: Any) -> Any:
        moving = {i: x for i, x in enumerate(tangents) if not isinstance(x, zero)}

        def call(moved: dict[int, jax.Array]) -> Any:
            return jaxpr_as_fun(portable)(*(moved.get(i, x) for i, x in enumerate(primals)))

        return jax.jvp(call, ({i: primals[i] for i in moving},), (moving,))

    def batch(axis: Any, args: Any, axes: Any, **params: Any) -> Any:
        if all(position is None for position in axes):
            outputs = primitive.bind(*args, **params)
            return outputs, [None] * len(outputs)
        mapped = jax.vmap(jaxpr_as_fun(params["portable"]), tuple(axes), axis_size=axis.size)
        outputs = mapped(*args)
        return outputs, [0] * len(outputs)

    primitive.multiple_results = True
    primitive.def_impl(lambda *args, portable, **_: jaxpr_as_fun(portable)(*args))
    primitive.def_effectful_abstract_eval(
        lambda *args, portable, callbacks, **_: (portable.out_avals, callbacks)
    )
    mlir.register_lowering(primitive, _lower)
    ad.primitive_jvps[primitive] = differentiate
    batching.fancy_primitive_batchers[primitive] = batch
    return primitive
