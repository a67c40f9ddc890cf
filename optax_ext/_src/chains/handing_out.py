"""Makes a leaf's update of its job's results, with a link to its new weight."""

import functools
import itertools
from collections.abc import Callable

import jax

from optax_ext._src.chains.stepping import is_stepping
from optax_ext._src.contract.pending import Finished
from optax_ext._src.engine.changed_sum import counters_in, stochastic_sum
from optax_ext._src.engine.plan import Leaves
from optax_ext._src.formats.weight import PARAM, STEP, UPDATE, WeightFormat
from optax_ext._src.inputs.trees import Leaf, PyTree, Tree
from pallas_kernels.running.primitive import sees_sums
from pallas_kernels.tasks.memory import before_fetch, fetched, in_memory_of
from pallas_kernels.tasks.task import Arrays
from pallas_kernels.tracing.update_tracer import Destination, with_destination


def _destination(old: Leaf, result: Arrays, rounding: Callable[..., Arrays]) -> Destination | None:
    """What lets the caller's own sum of the weight and the update take the job's results."""
    new = in_memory_of(result.get(PARAM), old)
    if STEP not in result:
        return None if new is None else Destination(old, new)

    def after(step: jax.Array) -> jax.Array:
        return rounding(step, weight=old, format=WeightFormat(old.dtype))[PARAM]

    return Destination(
        old,
        new,
        exact=result[STEP],
        after=after,
        old_on_device=fetched(old),
        is_aimed=new is not None,
    )


def updates_of(leaves: Leaves, finished: Finished, *, state: PyTree, params: PyTree) -> list[Leaf]:
    """`state` and `params` are the caller's own. Each update lies in its weight's memory."""
    olds = Tree.of(params).leaves if leaves.has_params else map(before_fetch, leaves.grads)
    is_linked = leaves.has_params and sees_sums()
    rounding = functools.partial(stochastic_sum, seed=finished.seed, counters=counters_in(state))

    def update_of(position: int, old: Leaf) -> Leaf:
        result = finished.results.get(position)
        update = in_memory_of(leaves.no_update(position) if result is None else result[UPDATE], old)
        if is_linked and result is None:
            return with_destination(update, Destination(old, old))
        if not is_linked or result is None or is_stepping():
            return update
        destination = _destination(old, result, functools.partial(rounding, position=position))
        return with_destination(update, destination) if destination else update

    return list(itertools.starmap(update_of, enumerate(olds)))
