"""Fetches the next round's parts of the stacks in host memory, while this round computes.

XLA keeps only two transfers in flight on a GPU, and starts each as early as it can. Left alone, it
would wait for all fetches but two before it computes anything. So the round is cut into stretches
at its matrix products, and barriers give each stretch two fetches of its own.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax

from optax_ext._src.engine.layering import Layering
from optax_ext._src.inputs.trees import PyTree
from optax_ext._src.steps.value_and_step.remat import RematGraph
from optax_ext._src.steps.value_and_step.uses import values_of
from pallas_kernels.tasks.barriers import fenced
from pallas_kernels.tracing.graph import PRODUCTS
from pallas_kernels.tracing.jaxprs import Equation

T = TypeVar("T")

_IN_FLIGHT = 2


def _has_product(equation: Equation) -> bool:
    return any(x.name in PRODUCTS for x in equation.walk())


def _is_worth_opening(call: Equation) -> bool:
    return call.name != "custom_jvp_call" and _has_product(call)


class Prefetch:
    """For one round: call `beside` with the layer's work, and then `finish`."""

    def __init__(self, stacks: Sequence[tuple[jax.Array, Layering]], following: jax.Array) -> None:
        self._stacks = stacks
        self._following = following
        self._done: dict[int, jax.Array] = {}
        self._in_flight: dict[int, jax.Array] = {}

    def _start(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            stack, layering = self._stacks[number]
            self._in_flight[number] = layering.part(stack, self._following)

    def _wait_with(self, results: T) -> T:
        """Whatever is started later needs the index, and so waits for these results too."""
        results, arrived, self._following = fenced((results, self._in_flight, self._following))
        self._done |= arrived
        self._in_flight = {}
        return results

    def beside(self, work: Callable[[], PyTree], *, is_followed_by_update: bool) -> PyTree:
        """The work's results. The last fetches are left in flight."""
        if not self._stacks:
            return work()
        graph = RematGraph(work, opens=_is_worth_opening, prunes=True)
        products = [x for x in graph.operations if graph.is_readable and _has_product(x.equation)]
        parts = max(len(products) + is_followed_by_update, 1)
        stretches = min(parts, math.ceil(len(self._stacks) / _IN_FLIGHT))
        ends = {products[number * parts // stretches - 1] for number in range(1, stretches)}
        by_size = sorted(range(len(self._stacks)), key=lambda i: -self._stacks[i][0].nbytes)
        shares = (by_size[number::stretches] for number in range(stretches))

        self._start(next(shares))
        for operation in graph.operations:
            operation.run()
            if operation in ends:
                results = self._wait_with(values_of(operation.outputs))
                for node, value in zip(operation.outputs, results, strict=True):
                    node.value = value
                self._start(next(shares))
        return values_of(graph.outputs)

    def finish(self, updated: T) -> tuple[T, list[jax.Array]]:
        """The updated parts, and the fetched ones.

        Unless it is certain that a stack is read before it is written, XLA copies it.
        """
        updated = self._wait_with(updated) if self._stacks else updated
        return updated, [self._done[number] for number in range(len(self._stacks))]
