"""The wrapped transformation's update, as a graph from which each leaf's tail can be cut."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ext._src.chains import listener
from optax_ext._src.chains.call import Call
from optax_ext._src.chains.stepping import stepping
from optax_ext._src.chains.usage import usage_in
from optax_ext._src.chains.visible import visible, with_zeros
from optax_ext._src.engine.plan import Leaves
from optax_ext._src.inputs.dtypes import widened
from optax_ext._src.inputs.extra import Extra
from optax_ext._src.inputs.row_grad import RowGrad
from optax_ext._src.inputs.trees import Leaf, Name, PyTree, Tree, is_array, is_inexact
from optax_ext._src.optimizers.fuse.program import OPERATIONS
from optax_ext._src.optimizers.fuse.state import Stored
from pallas_kernels.running import trust
from pallas_kernels.tracing.graph import Graph, Node
from pallas_kernels.tracing.jaxprs import Equation

_SIMPLE = {*OPERATIONS, "broadcast_in_dim"}


def _is_simple(equation: Equation) -> bool:
    return equation.name in {*_SIMPLE, "jit"} or not any(aval.ndim for aval in equation.avals)


def _is_simple_scalar(equation: Equation) -> bool:
    return equation.name in _SIMPLE and not equation.avals[0].ndim


def _is_worth_opening(call: Equation) -> bool:
    """One with several results may be a whole jitted update."""
    return call.name == "jit" and (len(call.avals) > 1 or all(map(_is_simple, call.walk())))


class Entry(NamedTuple):
    """An array of the wrapped transformation's state."""

    stored: Stored
    old: Node
    new: Node
    owner: int | None
    """The position of its leaf, if it has that leaf's shape and keeps one float dtype."""

    @property
    def is_narrowed(self) -> bool:
        return self.stored.array.dtype != self.old.aval.dtype


class UpdateGraph:
    """`weights` and `gradients` are the same leaves, unless `tx` takes gradients of its own kind.

    The arguments hold the state and the weights as `tx` sees them. XLA drops what only tails read.
    """

    def __init__(
        self,
        tx: optax.GradientTransformation,
        *,
        weights: Leaves,
        gradients: Leaves,
        grads: Mapping[int, jax.Array],
        params: Mapping[int, jax.Array],
        state: PyTree,
        extra: Extra,
    ) -> None:
        self._tx = tx
        self._extra = extra
        self.weights = weights
        self.gradients = gradients
        self.graph = Graph(
            self._update, grads, state, params, opens=_is_worth_opening, shares=_is_simple_scalar
        )
        trust.checked(self.graph)
        self.grads, self.old_state, self.params = self.graph.inputs
        self.weight_nodes = set(self.params.values())
        self.updates, self.new_state, self.rates = self.graph.outputs
        self.usage = usage_in(
            self.graph,
            grads={gradients.tree.names[i]: node for i, node in self.grads.items()},
            updates={weights.tree.names[i]: node for i, node in self.updates.items()},
        )

    def _update(
        self, grads: Mapping[int, Leaf], state: PyTree, exact: Mapping[int, Leaf]
    ) -> PyTree:
        weights = self.weights
        params = weights.tree.build(
            exact.get(i, visible(x)) for i, x in enumerate(weights.tree.leaves)
        )
        seen = params if weights.has_params else None
        dense = with_zeros(self.gradients, grads)
        call = Call(tx=self._tx, grads=dense, state=state, params=seen, extra=self._extra)
        with stepping({}):  # It sees float32 weights, which a step around us has not widened.
            updates, new, records = call.update()
        if any(x.finished.lazy for x in records) and any(
            isinstance(x, RowGrad) for x in weights.grads
        ):
            raise ValueError("fuse makes a RowGrad dense. Keep a lazy optimizer outside of it.")

        trained = grads if self.gradients is weights else weights.plans
        changes = {}
        for position in filter(lambda i: is_array(updates[i]), trained):
            update = updates[position]
            dtype = widened(weights.plans[position].dtype)
            changes[position] = update if is_inexact(update) else jnp.asarray(update, dtype)
        new = weights.tree.with_entries(state, new, lambda i, old, x: x if i in trained else old)
        rates = listener.current().meter.rates(state, new, records)
        return changes, new, rates

    def entries(self, stored: Mapping[Name, Stored]) -> dict[Name, Entry]:
        """The arrays that both the `stored` state and the new one have."""
        tree = self.weights.tree
        new_nodes = Tree.of(self.new_state).by_name
        olds = [(k, x) for k, x in Tree.of(self.old_state).by_name.items() if x is not None]
        entries = {}
        for (name, old), owner in zip(olds, tree.owners(self.old_state), strict=True):
            if (new := new_nodes.get(name)) is None:
                continue
            is_stable = (old.aval.shape, old.aval.dtype) == (new.aval.shape, new.aval.dtype)
            fits = owner is not None and np.shape(tree.leaves[owner]) == old.aval.shape != ()
            is_owned = fits and is_stable and jnp.issubdtype(old.aval.dtype, jnp.inexact)
            own = stored[name]._replace(array=jnp.asarray(stored[name].array))
            entries[name] = Entry(own, old, new, owner if is_owned else None)
        return entries
