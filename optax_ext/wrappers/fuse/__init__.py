"""`fuse`: this library's kernels, master weights and guards for any Optax transformation.

`call` runs one update. It makes a `trace` of `tx.update`, cuts each leaf's elementwise `tail` out
of that as a `program`, and hands it to the driver through `leaves`. XLA computes the rest.
"""

import dataclasses

import optax
from jax.typing import ArrayLike, DTypeLike

from optax_ext._driver.fit import check_meaning, check_type
from optax_ext._driver.fresh import as_array, fresh_leaf, fresh_tags, zero
from optax_ext._driver.plan import is_trainable
from optax_ext._driver.transformation import Transformation
from optax_ext._frontend import checks
from optax_ext._frontend.options import Extra, Settings
from optax_ext._frontend.trees import PyTree, Tree
from optax_ext._step.parts import find, has_master_field, is_own
from optax_ext.formats.weight import MASTER
from optax_ext.wrappers.fuse.call import FusedCall
from optax_ext.wrappers.fuse.state import FuseState, narrowed, wide
from optax_ext.wrappers.inner import visible
from pallas_kernels.task import Arrays


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _Fused(Transformation):
    tx: optax.GradientTransformation
    settings: Settings

    needs_jit = True

    @property
    def _tags(self) -> dict[str, str]:
        is_narrow = self.settings.storage.state_dtype == "bfloat16"
        return self.settings.storage.tags | ({"state_dtype": "bfloat16"} if is_narrow else {})

    def fresh_state(self, params: PyTree) -> FuseState:
        tree = Tree.of(params)
        arrays = [as_array(x) if is_trainable(x) else x for x in tree.leaves]
        masters: list[Arrays] = [
            fresh_leaf(self.settings.storage.weight_formats(x.dtype, path), x)
            if is_trainable(x)
            else {}
            for path, x in zip(tree.paths, arrays, strict=True)
        ]
        has_master = has_master_field(self, self.settings.storage, params, masters)
        seen = tree.build(wide(visible(x)) for x in arrays)
        inner = self.tx.init(seen)
        if has_master and any(map(_asks_for_masters, find(is_own, inner))):
            raise ValueError(
                "fuse keeps the master weights, and a layer inside it asks for its own. Pass "
                "master_weights to the outer fuse alone, or drop one of the two layers."
            )
        if self.settings.storage.state_dtype == "bfloat16" and tree.leaves:
            inner = narrowed(self.tx, seen, inner)
        return FuseState(
            inner_state=inner,
            master=tree.build(x.get(MASTER) for x in masters) if has_master else None,
            steps=zero(),
            skipped=zero(),
            tags=fresh_tags(self._tags),
        )

    def drive(
        self, grads: PyTree, state: FuseState, params: PyTree, extra: Extra
    ) -> tuple[PyTree, FuseState]:
        check_type(state, FuseState)
        check_meaning(state, self.settings.storage, self._tags)
        return FusedCall(self, grads, state, params, extra).run()


def _asks_for_masters(state: PyTree) -> bool:
    """An optimizer's default does not: it sees float32 weights, and so keeps none."""
    return isinstance(state, FuseState) or any(
        tag.startswith("master_weights") for tag in state.tags or ()
    )


def fuse(
    tx: optax.GradientTransformation,
    *,
    master_weights: DTypeLike | None = "float32",
    state_dtype: DTypeLike | None = None,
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
        state_dtype: None, or "bfloat16" to narrow each array of the state that is shaped like
            its parameter. A copy of the weights is never narrowed.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_ext
        >>> tx, params = optax_ext.fuse(optax.lion(1e-3, weight_decay=0)), jnp.ones(1, "bfloat16")
        >>> params, state = optax_ext.step(tx, jnp.ones(1), tx.init(params), params)
        >>> print(params, optax_ext.get_masters(tx, state, params))
        [1] [0.999]
    """
    if checks.dtype_name("state_dtype", state_dtype, "float32", "bfloat16", "int8") == "int8":
        raise ValueError(
            'fuse cannot use state_dtype="int8", whose codes must know what each moment means. '
            'Pass state_dtype="bfloat16", or use optax_ext.adamw.'
        )
    return _Fused(tx=checks.transformation(tx), settings=Settings.of(locals())).for_optax()
