"""Reads a finished trace. The functions raise one of `MOVED` if jaxprs have changed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax

T = TypeVar("T")
Jaxpr = Any
"""A closed jaxpr, as `jax.make_jaxpr` returns it."""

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


class Equation(NamedTuple):
    """One operation of a traced function."""

    name: str
    params: Mapping[str, Any]
    avals: Sequence[Any]
    """The types of its results."""
    run: Callable[..., Sequence[jax.Array]]
    has_effects: bool = False
    input_avals: Sequence[Any] = ()

    @property
    def callee(self) -> Jaxpr:
        """The function that it calls, if that is all that it does."""
        return self.params.get(_CALLEE.get(self.name, ""))

    def walk(self) -> Iterator["Equation"]:
        """The equation, and all that lie in its calls, branches and loops."""
        from jax.extend.core import jaxprs_in_params

        yield self
        for jaxpr in jaxprs_in_params(self.params):
            for eqn in body_of(jaxpr).eqns:
                yield from _equation(eqn).walk()


def body_of(jaxpr: Jaxpr) -> Any:
    return jaxpr.jaxpr if hasattr(jaxpr, "jaxpr") else jaxpr


def is_literal(variable: Any) -> bool:
    return hasattr(variable, "val")


def _equation(eqn: Any) -> Equation:
    from jax.extend.source_info_util import current_name_stack, user_context

    primitive = eqn.primitive
    bind_params, context = primitive.get_bind_params, eqn.ctx
    traceback, scopes = eqn.source_info.traceback, eqn.source_info.name_stack

    def run(*inputs: Any) -> Sequence[jax.Array]:
        with context.manager, user_context(traceback, name_stack=current_name_stack() + scopes):
            results = primitive.bind(*inputs, **bind_params(eqn.params))
        return results if primitive.multiple_results else [results]

    return Equation(
        name=primitive.name,
        params=eqn.params,
        avals=[x.aval for x in eqn.outvars],
        run=run,
        # JAX counts the use of a named axis as an effect, but nothing can observe that one.
        has_effects=any(type(x).__name__ != "NamedAxisEffect" for x in eqn.effects),
        input_avals=[x.aval for x in eqn.invars],
    )


def interpret(
    jaxpr: Jaxpr,
    args: Sequence[T],
    *,
    constant: Callable[[Any, Any], T],
    apply: Callable[[Equation, list[T]], Sequence[T]],
    prunes: bool = False,
) -> list[T]:
    """Goes through a jaxpr with values of any kind. `constant` takes a type and an array.

    If it `prunes`, JAX first drops all that no result needs, as it does before it compiles.
    """
    from jax.interpreters.partial_eval import dce_jaxpr

    body = body_of(jaxpr)
    values = dict(zip(body.invars, args, strict=True))
    for variable, value in zip(body.constvars, getattr(jaxpr, "consts", ()), strict=True):
        values[variable] = constant(variable.aval, value)
    if prunes:
        body, _ = dce_jaxpr(body, [True] * len(body.outvars), instantiate=True)

    def read(variable: Any) -> T:
        return constant(variable.aval, variable.val) if is_literal(variable) else values[variable]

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
        body = body_of(params["jaxpr"])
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


def new_operation(name: str, result_type: Callable[[Any], Any]) -> Callable[[Any], jax.Array]:
    """An operation that can only be traced, for a code generator to recognise by its name."""
    from jax.extend.core import Primitive

    primitive = Primitive(name)
    primitive.def_abstract_eval(result_type)
    return primitive.bind


MOVED = (AttributeError, ImportError, KeyError)
"""What is raised where JAX has renamed or moved something."""
