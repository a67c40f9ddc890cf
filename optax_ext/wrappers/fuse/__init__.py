"""`fuse`: this library's kernels, master weights and guards for any Optax transformation.

`call` runs one update. It checks its `inputs`, traces `tx.update` into a `graph`, cuts each leaf's
elementwise `tail` out of that as a `program`, and runs it in a `body` through `leaves`. XLA
computes the rest.
"""

import dataclasses

import optax
from jax.typing import ArrayLike, DTypeLike

from optax_ext._frontend import checks
from optax_ext._frontend.options import Guards, checked_guards, checked_request, checked_storage
from optax_ext._frontend.state import check_meaning, check_type
from optax_ext._frontend.trees import PyTree, Tree, is_inexact
from optax_ext._step.base import Transformation
from optax_ext._step.parts import find, is_mapped_with_masters, is_own
from optax_ext._update.fresh import as_array, fresh_tags, zero
from optax_ext.formats.weight import MASTER
from optax_ext.wrappers.fuse import call
from optax_ext.wrappers.fuse.call import Settings
from optax_ext.wrappers.fuse.state import FuseState, narrowed, wide
from pallas_kernels.dispatch import Request


@dataclasses.dataclass(frozen=True, eq=False)
class _Fused(Transformation):
    settings: Settings
    guards: Guards

    needs_jit = True

    @property
    def request(self) -> Request:
        return self.settings.request

    @property
    def _tags(self) -> dict[str, str]:
        storage = self.settings.storage
        return storage.tags | (
            {"state_dtype": "bfloat16"} if storage.state_dtype == "bfloat16" else {}
        )

    def start(self, params: PyTree) -> FuseState:
        tree, storage = Tree.of(params), self.settings.storage
        arrays = [as_array(x) if is_inexact(x) else x for x in tree.leaves]
        formats = [
            is_inexact(x) and storage.weight(x.dtype, path)
            for path, x in zip(tree.paths, arrays, strict=True)
        ]
        masters = [
            f.write(wide(x), None)[MASTER] if f and f.master else None
            for f, x in zip(formats, arrays, strict=True)
        ]
        has_master = any(x is not None for x in masters)
        if not tree.leaves and storage.master_weights:
            has_master = is_mapped_with_masters(self, params)

        inner = self.settings.tx.init(tree.build(map(wide, arrays)) if tree.leaves else params)
        if has_master and any(map(_asks_for_masters, find(is_own, inner))):
            raise ValueError(
                "fuse keeps the master weights, and a layer inside it asks for its own. Pass "
                "master_weights to the outer fuse alone, or drop one of the two layers."
            )
        inner = narrowed(tree, inner) if storage.state_dtype == "bfloat16" else inner
        return FuseState(
            inner,
            tree.build(masters) if has_master else None,
            zero(),
            zero(),
            fresh_tags(self._tags),
        )

    def proceed(
        self, grads: PyTree, state: FuseState, params: PyTree, extra: dict[str, object]
    ) -> tuple[PyTree, FuseState]:
        check_type(state, FuseState)
        check_meaning(state, self.settings.storage, self._tags)
        return call.update(self.settings, self.guards.for_call(extra), grads, state, params, extra)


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
            its parameter.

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
    storage, request = (
        checked_storage(master_weights, state_dtype, rounding),
        checked_request(backend, interpret),
    )
    settings = Settings(checks.transformation(tx), storage, request, checks.seed(seed))
    return _Fused(settings, checked_guards(clip_norm, skip_nonfinite, skip_above)).for_optax()
