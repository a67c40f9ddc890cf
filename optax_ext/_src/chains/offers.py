"""Decides which results a leaf has beside its update, for whoever adds that."""

from optax_ext._src.chains.stepping import is_stepping, plain_leaves
from optax_ext._src.engine.plan import Leaves, Plan
from optax_ext._src.inputs.dtypes import is_half
from pallas_kernels.running.primitive import sees_sums


class Offers:
    """JAX drops each result that nobody takes, and a job then does not compute it."""

    def __init__(self, leaves: Leaves, *, aims_at_weights: bool) -> None:
        self.moves_weights = leaves.has_params and aims_at_weights
        self._has_takers = leaves.has_params and (sees_sums() or is_stepping())
        self._plain = plain_leaves()

    def is_plain(self, plan: Plan) -> bool:
        """Whether a step of ours has asked for the plain step, which it adds to the master."""
        return plan.path in self._plain and is_half(plan.dtype)

    def new_weight(self, plan: Plan) -> bool:
        return self._has_takers and self.moves_weights and not self.is_plain(plan)

    def exact_step(self, plan: Plan) -> bool:
        return self._has_takers and is_half(plan.dtype) and not self.is_plain(plan)
