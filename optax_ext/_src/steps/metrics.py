"""The numbers that a training loop logs."""

from collections.abc import Mapping

import jax.numpy as jnp

from optax_ext._src.chains import listener
from optax_ext._src.chains.call import Call
from optax_ext._src.chains.cover import guards_in
from optax_ext._src.chains.measures import GradientNorms, Measures, Norms, update_norms
from optax_ext._src.chains.whole_step import needs_cover
from optax_ext._src.inputs.trees import Leaf, PyTree, is_array
from optax_ext._src.state.counts import any_of, has_skipped, which_have_counted
from optax_ext._src.state.search import WindowState

Metrics = dict[str, PyTree]


def metrics_of(
    call: Call, norms: GradientNorms, weights: Mapping[int, Leaf], new: PyTree, known: Measures
) -> Metrics:
    old = call.state
    is_told_to_skip = guards_in(call.extra).skips if needs_cover(call) else ()
    skipped = any_of([has_skipped(old, new), *is_told_to_skip])
    metrics: Metrics = {"grad_norm": norms.together(known), "skipped": skipped}
    if known.rates:
        metrics["learning_rate"] = known.rates if len(known.rates) > 1 else known.rates[0]
    if closed := which_have_counted(WindowState, "windows", old, new):
        metrics["applied"] = any_of(
            closed + which_have_counted(WindowState, "skipped_windows", old, new)
        )

    def as_tree(by_path: Norms) -> PyTree:
        leaves = zip(call.tree.paths, call.tree.leaves, strict=True)
        zero = jnp.float32(0)
        return call.tree.build(by_path.get(k, zero) if is_array(x) else None for k, x in leaves)

    if listener.current().per_leaf:
        metrics["grad_norms"] = as_tree(norms.by_leaf(known))
        metrics["update_norms"] = as_tree(update_norms(call, weights, new, known.update_norms))
    return metrics
