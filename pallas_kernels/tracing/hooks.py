"""Teaches JAX a primitive that is lowered late, and that drops the results which nothing uses."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self

import jax

from pallas_kernels.tracing.jaxprs import MOVED


class Form(Protocol):
    """All that an equation holds beside its operands."""

    @property
    def types(self) -> tuple[Any, ...]: ...

    @property
    def callbacks(self) -> frozenset[Any]: ...

    def portable(self, *operands: jax.Array) -> list[jax.Array]:
        """The results from plain array operations, which JAX can run and transform."""

    def narrowed(self, used: Sequence[bool]) -> tuple[Self, list[int]]:
        """A form with at least the used results, and the old positions of all that it has."""


def _narrowed(used: list[bool], equation: Any) -> tuple[list[bool], Any]:
    form: Form = equation.params["form"]
    if not any(used) and not form.callbacks:
        return [False] * len(equation.invars), None
    form, kept = form.narrowed(used)
    outputs = [equation.outvars[position] for position in kept]
    narrow = equation.replace(outvars=outputs, params=equation.params | {"form": form})
    return [True] * len(equation.invars), narrow


def _drop_unused(
    give_up: Callable[[Exception], None], used: list[bool], *rest: Any
) -> tuple[list[bool], Any]:
    """If JAX has changed, nothing is dropped here, and XLA drops what it can."""
    try:
        # JAX 0.12 passes one argument more than 0.10.
        (equation,) = rest[1:] if len(rest) == 2 else rest
        return _narrowed(used, equation)
    except (*MOVED, TypeError, ValueError) as error:
        give_up(error)
        equation = next(x for x in rest if hasattr(x, "primitive"))
        return [True] * len(equation.invars), equation


def define(name: str, *, lower: Callable[..., Any], give_up: Callable[[Exception], None]) -> Any:
    """A primitive whose equations have a `Form`. `give_up` is told if JAX has changed."""
    from jax.extend.core import Primitive
    from jax.interpreters import ad, batching, mlir, partial_eval

    primitive, zero = Primitive(name), ad.Zero

    def differentiate(primals: Any, tangents: Any, *, form: Form, **_: Any) -> Any:
        moving = {i: x for i, x in enumerate(tangents) if not isinstance(x, zero)}

        def call(moved: dict[int, jax.Array]) -> Any:
            return form.portable(*(moved.get(i, x) for i, x in enumerate(primals)))

        return jax.jvp(call, ({i: primals[i] for i in moving},), (moving,))

    def batch(axis: Any, operands: Any, axes: Any, **params: Any) -> Any:
        if all(position is None for position in axes):
            outputs = primitive.bind(*operands, **params)
            return outputs, [None] * len(outputs)
        mapped = jax.vmap(
            params["form"].portable, tuple(axes), axis_size=axis.size, spmd_axis_name=axis.spmd_name
        )
        outputs = mapped(*operands)
        return outputs, [0] * len(outputs)

    primitive.multiple_results = True
    primitive.def_impl(lambda *operands, form, **_: form.portable(*operands))
    primitive.def_effectful_abstract_eval(lambda *_, form, **__: (form.types, form.callbacks))
    partial_eval.dce_rules[primitive] = functools.partial(_drop_unused, give_up)
    mlir.register_lowering(primitive, lower)
    ad.primitive_jvps[primitive] = differentiate
    batching.fancy_primitive_batchers[primitive] = batch
    return primitive
