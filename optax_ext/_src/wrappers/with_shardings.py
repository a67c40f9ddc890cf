"""`with_shardings`: tells a transformation once how its leaves are split."""

import dataclasses

import optax

from optax_ext._src.chains.call import accepted
from optax_ext._src.chains.transformation import Driven, Transparent, owner_of
from optax_ext._src.engine.shardings import telling
from optax_ext._src.inputs import checks
from optax_ext._src.inputs.extra import Extra
from optax_ext._src.inputs.optax_internals import keeps_tree_functions
from optax_ext._src.inputs.trees import PyTree


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _Told(Transparent):
    shardings: PyTree

    def update(
        self, updates: PyTree, state: PyTree, params: PyTree = None, **extra: object
    ) -> tuple[PyTree, PyTree]:
        with telling(self.shardings, updates if params is None else params):
            return self.tx.update(updates, state, params, **accepted(self.tx, extra))

    @property
    def follows_guards(self) -> bool:
        owner = owner_of(self.tx)
        return owner is not None and owner.follows_guards

    @property
    def drops_overflows(self) -> bool:
        owner = owner_of(self.tx)
        return owner is not None and owner.drops_overflows

    def drive(self, grads: PyTree, state: PyTree, params: PyTree, extra: Extra) -> Driven:
        owner = owner_of(self.tx)
        assert owner is not None
        with telling(self.shardings, grads if params is None else params):
            return owner.drive(grads, state, params, extra)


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
    return _Told(tx=checks.transformation(tx), shardings=shardings).for_optax()
