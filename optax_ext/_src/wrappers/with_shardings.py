"""`with_shardings`: tells a transformation once how its leaves are split."""

import dataclasses

import optax

from optax_ext._src.chains.call import accepted
from optax_ext._src.chains.foreign import Foreign, ours
from optax_ext._src.contract.pending import Finished, Pending
from optax_ext._src.contract.transformation import OwnTransformation, Wrapper
from optax_ext._src.engine.guards import Verdict
from optax_ext._src.engine.shardings import telling, telling_by_path
from optax_ext._src.inputs import checks
from optax_ext._src.inputs.checks import Number
from optax_ext._src.inputs.extra import Extra
from optax_ext._src.inputs.optax_internals import keeps_tree_functions
from optax_ext._src.inputs.trees import PyTree


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _Told(Wrapper):
    shardings: PyTree

    def update(
        self, updates: PyTree, state: PyTree, params: PyTree = None, **extra: object
    ) -> tuple[PyTree, PyTree]:
        """Called by itself, it leaves the update to `tx`, whoever wrote that."""
        with telling(self.shardings, updates if params is None else params):
            return self.tx.update(updates, state, params, **accepted(self.tx, extra))

    def fresh_state(self, params: PyTree) -> PyTree:
        return self.tx.init(params)

    def rates_at(self, state: PyTree) -> tuple[Number, ...]:
        return ours(self.tx).rates_at(state)

    def prepare(self, grads: PyTree, state: PyTree, params: PyTree, extra: Extra) -> Pending:
        with telling(self.shardings, grads if params is None else params):
            pending = ours(self.tx).prepare(grads, state, params, extra)

        def finish(verdict: Verdict) -> Finished:
            with telling_by_path(pending.leaves.shardings):
                return pending.finish(verdict)

        return dataclasses.replace(pending, finish=finish)


@keeps_tree_functions
def with_shardings(
    tx: optax.GradientTransformation, shardings: PyTree
) -> optax.GradientTransformationExtraArgs:
    """`tx`, told how each leaf is split, so that it gets the kernels on an automatic mesh.

    It says once what `step(..., shardings=)` says each time, and serves a plain `update` too. The
    state is that of `tx`, unchanged, so a run can take it up or drop it at any checkpoint.

    Args:
        tx: Any Optax transformation.
        shardings: How each leaf and its state are split: a tree prefix of `NamedSharding`s, or of
            `PartitionSpec`s if a mesh is set. It may be a function of the parameters that returns
            one. That is called within the step, where arrays have shapes but no `sharding`. Under
            `pmap`, `jax.P()` says that every device holds whole parameters.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, optax_ext
        >>> mesh = jax.sharding.Mesh(jax.devices()[:1], "data")
        >>> split = jax.NamedSharding(mesh, jax.P("data"))
        >>> tx, params = optax_ext.with_shardings(optax_ext.adam(0.25), split), jnp.ones(2)
        >>> updates, state = jax.jit(tx.update)(params, tx.init(params), params)
        >>> print(optax.apply_updates(params, updates).round(2))
        [0.75 0.75]
    """
    wrapper = _Told(tx=checks.transformation(tx), shardings=shardings)
    as_foreign = Foreign(tx=optax.GradientTransformationExtraArgs(tx.init, wrapper.update))
    owner = as_foreign if isinstance(ours(tx), Foreign) else wrapper
    return OwnTransformation.of(owner, init=tx.init, update=wrapper.update)
