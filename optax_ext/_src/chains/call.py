"""One call of any transformation's `update`, with a record of what ours did within it."""

import dataclasses
import functools
import inspect
from typing import NamedTuple

import optax

from optax_ext._src.chains import listener
from optax_ext._src.chains.listener import Listener, Record
from optax_ext._src.engine.plan import Leaves, plan_leaves
from optax_ext._src.inputs.extra import Extra
from optax_ext._src.inputs.trees import Leaf, Mismatch, PyTree, Tree
from pallas_kernels.tasks.placing import split_like
from pallas_kernels.tracing.update_tracer import leads_from


class HeardUpdate(NamedTuple):
    updates: list[Leaf]
    state: PyTree
    records: list[Record]


def accepted(tx: optax.GradientTransformation, extra: Extra) -> Extra:
    """What `tx.update` takes. `optax.MultiSteps` takes any, but its type does not say so."""
    parameters = inspect.signature(tx.update).parameters if extra else {}
    takes_any = any(x.kind == x.VAR_KEYWORD for x in parameters.values())
    return {name: x for name, x in extra.items() if takes_any or name in parameters}


def applied(param: Leaf, update: Leaf) -> Leaf:
    """`optax.apply_updates` for one leaf, which may also be one that has no update."""
    if update is None:
        return param
    if leads_from(param, update):
        return update.destination.weight()
    return split_like(optax.apply_updates(param, update), param)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Call:
    """A transformation, and the arguments of its `update`."""

    tx: optax.GradientTransformation
    grads: PyTree
    state: PyTree
    params: PyTree
    extra: Extra

    @functools.cached_property
    def tree(self) -> Tree:
        return Tree.of(self.grads if self.params is None else self.params)

    def gradients(self) -> Leaves:
        try:
            return plan_leaves(self.grads, self.params, template=self.grads)
        except Mismatch:  # tx has taken them, so they are meant to differ from the parameters.
            return plan_leaves(self.grads, None, template=self.grads)

    def update(self, *, retraces: bool = True) -> HeardUpdate:
        """Unless it `retraces`, a jitted `update` that has run before leaves no record."""
        params = None if self.params is None else self.tree.build(self.tree.leaves)
        extra = accepted(self.tx, self.extra)
        with listener.listening(Listener(listener.current().meter), retraces=retraces) as inner:
            updates, state = self.tx.update(self.grads, self.state, params, **extra)
        remedy = "Pass one gradient or None for each leaf."
        leaves = self.tree.leaves_of(updates, "The gradient tree", remedy)
        return HeardUpdate(leaves, state, inner.records)
