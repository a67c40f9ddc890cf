"""`fuse`, and the state that it starts from."""

import dataclasses

import optax
from jax.typing import ArrayLike, DTypeLike

from optax_ext._src.chains.driver import for_optax
from optax_ext._src.contract.pending import Pending
from optax_ext._src.contract.transformation import Transformation
from optax_ext._src.inputs import checks
from optax_ext._src.inputs.extra import Extra
from optax_ext._src.inputs.optax_internals import keeps_tree_functions
from optax_ext._src.inputs.trees import PyTree
from optax_ext._src.optimizers.fuse.call import FusedCall
from optax_ext._src.optimizers.fuse.keeping import Keeping
from optax_ext._src.optimizers.settings import Settings
from optax_ext._src.state.search import FusedState


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Fused(Transformation):
    tx: optax.GradientTransformation
    settings: Settings

    @property
    def keeping(self) -> Keeping:
        return Keeping(init=self.tx.init, settings=self.settings)

    @property
    def keeps_masters(self) -> bool:
        return self.settings.storage.master_weights is not None

    def fresh_state(self, params: PyTree) -> FusedState:
        return self.keeping.fresh_state(self, params)

    def prepare(self, grads: PyTree, state: FusedState, params: PyTree, extra: Extra) -> Pending:
        self.keeping.check_kind(state)
        call = FusedCall(self, tx=self.tx, keeping=self.keeping, state=state, extra=extra)
        return call.prepare(grads, params)


@keeps_tree_functions
def fuse(
    tx: optax.GradientTransformation,
    *,
    master_weights: DTypeLike | None = "float32",
    state_dtype: PyTree = None,
    rounding: str = "stochastic",
    seed: ArrayLike = 0,
    clip_norm: ArrayLike | None = None,
    skip_nonfinite: bool = False,
    skip_above: ArrayLike | None = None,
    backend: str = "auto",
    interpret: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Gives any Optax transformation this library's kernels, master weights and guards.

    `tx` sees float32 gradients, and the master weights as its parameters. So 16-bit weights follow
    the float32 run, whatever the chain holds. A skipped step leaves all of its state as it was.

    Args:
        tx: Any Optax transformation. Extra arguments reach it, except for `grad_scale`,
            `skip_update` and `found_inf`, which `fuse` acts on itself.
        master_weights: As for `adam`, which describes the arguments that follow too.
        state_dtype: None, or "bfloat16" or "int8" to narrow each array of the state that is
            shaped like its parameter. A copy of the weights is never narrowed. It may differ by
            leaf, as a tree prefix or a function of the parameters that returns one.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_ext
        >>> tx, params = optax_ext.fuse(optax.lion(1e-3, weight_decay=0)), jnp.ones(1, "bfloat16")
        >>> params, state = optax_ext.step(tx, jnp.ones(1), tx.init(params), params)
        >>> print(params, optax_ext.get_masters(tx, state, params))
        [1] [0.999]
    """
    settings = Settings.of(locals(), against_int4="fuse")
    return for_optax(Fused(tx=checks.transformation(tx), settings=settings))
