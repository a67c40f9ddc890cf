"""Steers XLA's code for the CPU, where each result gets a loop of its own.

XLA copies an operand that one loop reads and another overwrites, unless their order is certain.
It drops optimisation barriers too early to help, so this uses data dependencies that are always
true, and divisions by one, since XLA stores a quotient rather than divide twice.
"""

import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, Literal

from pallas_kernels.backends.xla.whole import evaluate
from pallas_kernels.task import Arrays, Scalars, Task

FEWEST_TO_ORDER = 2**16
"""Smaller arrays stay in the cache, where a copy costs less than compiling an order does."""


def _true_after(arrays: Iterable[jax.Array]) -> jax.Array:
    """True, which XLA cannot compute before the arrays exist."""
    corners = [x[(0,) * x.ndim] for x in arrays]
    bits = [(x != jnp.zeros_like(x)).astype(jnp.int32) for x in corners]
    return functools.reduce(jnp.bitwise_or, bits) | 2 != 0


def computed_once(scalar: jax.Array) -> jax.Array:
    """The scalar, which XLA then stores, rather than compute in each loop that reads it."""
    return lax.div(scalar, _true_after([scalar]).astype(scalar.dtype))


def _operands_read(jaxpr: Jaxpr, names: list[str], *, through_results: bool) -> list[set[str]]:
    """For each result, the operands that it depends on."""
    reads = {x: {name} for x, name in zip(jaxpr.invars, names, strict=False)}
    for equation in jaxpr.eqns:
        inputs = [x for x in equation.invars if not isinstance(x, Literal)]
        sources = [reads.get(x, set()) for x in inputs if through_results or x not in jaxpr.outvars]
        reads |= dict.fromkeys(equation.outvars, set().union(*sources))
    return [set() if isinstance(x, Literal) else reads.get(x, set()) for x in jaxpr.outvars]


def _written_last(task: Task, scalars: Scalars) -> set[str]:
    """The results that overwrite what another loop reads, and those that they need."""

    def on_operands(operands: Arrays, scalars: Scalars) -> Arrays:
        return evaluate(task.with_operands(operands), scalars)

    closed, results = jax.make_jaxpr(on_operands, return_shape=True)(task.operands, scalars)
    reads = functools.partial(_operands_read, closed.jaxpr, sorted(task.operands))
    # A loop that needs another result reads it from memory.
    in_loop = dict(zip(results, reads(through_results=False), strict=True))
    last: set[str] = set()
    for name, needs in zip(results, reads(through_results=True), strict=True):
        readers = {other for other in results if other != name and name in in_loop[other]}
        if readers and not readers & needs:
            last |= needs & results.keys()
    return last


@jax.jit
def evaluate_in_order(task: Task, scalars: Scalars) -> Arrays:
    last = _written_last(task, scalars)
    first = {name: x for name, x in evaluate(task, scalars).items() if name not in last}
    if not first or not last:
        return evaluate(task, scalars)
    done = _true_after(first.values())
    waiting = {name: jnp.where(done, x, jnp.zeros((), x.dtype)) for name, x in scalars.items()}
    return evaluate(task, waiting) | first
