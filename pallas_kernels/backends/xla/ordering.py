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

from pallas_kernels.backends.xla.whole import evaluate
from pallas_kernels.tasks.task import Arrays, Scalars, Task
from pallas_kernels.tracing.graph import Graph, no_call

FEWEST_TO_ORDER = 2**16
"""Smaller arrays stay in the cache, where a copy costs less than compiling an order does."""
_DIVIDES = "a division"


def true_after(arrays: Iterable[jax.Array]) -> jax.Array:
    """True, which XLA cannot compute before the arrays exist."""
    corners = [x[(0,) * x.ndim] for x in arrays]
    bits = [(x != jnp.zeros_like(x)).astype(jnp.int32) for x in corners]
    return functools.reduce(jnp.bitwise_or, bits) | 2 != 0


def held_back(x: jax.Array, *, until: jax.Array) -> jax.Array:
    """`x`, which one CPU cannot compute before the other array. Elsewhere nothing changes."""
    if any(not jax.typeof(y).sharding.mesh.empty or not y.size for y in (x, until)):
        return x
    is_due = lax.platform_dependent([until], cpu=true_after, default=lambda _: jnp.array(True))
    return jnp.where(is_due, x, jnp.zeros((), x.dtype))


def computed_once(scalar: jax.Array) -> jax.Array:
    """The scalar, which XLA then stores, rather than compute in each loop that reads it."""
    return lax.div(scalar, true_after([scalar]).astype(scalar.dtype))


def _in_loops(graph: Graph, *, through_results: bool) -> dict[str, set[str]]:
    """For each result, the operands that it depends on, and `_DIVIDES` if it divides arrays."""
    reads = {node: {name} for name, node in graph.inputs[0].items()}
    results = set(graph.outputs.values())
    for operation in graph.operations:
        inputs = [x for x in operation.inputs if through_results or x not in results]
        needs = set[str]().union(*(reads.get(x, ()) for x in inputs))
        if needs and operation.equation.name == "div":
            needs.add(_DIVIDES)
        reads |= dict.fromkeys(operation.outputs, needs)
    return {name: reads.get(node, set()) for name, node in graph.outputs.items()}


def _written_last(graph: Graph) -> set[str]:
    """The results that overwrite what another loop reads, and those that they need."""
    # A loop that needs another result reads it from memory.
    in_loop = _in_loops(graph, through_results=False)
    last: set[str] = set()
    for name, needs in _in_loops(graph, through_results=True).items():
        readers = {other for other in in_loop if other != name and name in in_loop[other]}
        if readers and not readers & needs:
            last |= needs & in_loop.keys()
    return last


def _after(arrays: Arrays, scalars: Scalars) -> Scalars:
    done = true_after(arrays.values())
    return {name: jnp.where(done, x, jnp.zeros((), x.dtype)) for name, x in scalars.items()}


@functools.partial(jax.jit, static_argnames="partitioned")
def evaluate_in_order(task: Task, scalars: Scalars, *, partitioned: bool) -> Arrays:
    def on_operands(operands: Arrays, scalars: Scalars) -> Arrays:
        return evaluate(task.with_operands(operands), scalars)

    graph = Graph(on_operands, task.operands, scalars, opens=no_call)
    results = graph.evaluate(graph.outputs, given={})
    in_loop = _in_loops(graph, through_results=False)
    dividing = [k for k, x in results.items() if x.dtype.itemsize < 4 and _DIVIDES in in_loop[k]]
    if len(dividing) > 1 and scalars:
        # XLA would store their common quotient in float32. With other scalars, each has its own.
        for name in dividing[1:]:
            scalars = _after(scalars, scalars)
            results[name] = evaluate(task, scalars)[name]
        return results
    last = _written_last(graph)
    first = {name: x for name, x in results.items() if name not in last}
    # The devices of a mesh would have to talk, to wait for an array.
    if not first or not last or partitioned:
        return results
    return evaluate(task, _after(first, scalars)) | first
