"""`fuse`, and the state that it starts from."""

import dataclasses

import optax
from jax.typing import ArrayLike, DTypeLike

from optax_ext._src.chains.parts import has_master_field, has_scales_field, mapped_states
from optax_ext._src.chains.transformation import Driven, Transformation
from optax_ext._src.chains.visible import visible, wide
from optax_ext._src.formats.weight import MASTER
from optax_ext._src.inputs import checks
from optax_ext._src.inputs.extra import Extra
from optax_ext._src.inputs.optax_internals import keeps_tree_functions
from optax_ext._src.inputs.trees import PyTree, Tree, is_trainable
from optax_ext._src.optimizers.fuse.call import FusedCall
from optax_ext._src.optimizers.fuse.state import Narrowing, stored_entries
from optax_ext._src.optimizers.settings import Settings
from optax_ext._src.state.counts import zero
from optax_ext._src.state.fields import fresh_field
from optax_ext._src.state.fit import check_meaning, check_type
from optax_ext._src.state.fresh import as_array, fresh_leaf, fresh_tags
from optax_ext._src.state.search import FusedState, MasterKeeper, find, replace
from optax_ext.states import CodedFuseState, FuseState, MuonState
from pallas_kernels.tasks.memory import in_device_memory
from pallas_kernels.tasks.task import Arrays


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Fused(Transformation):
    tx: optax.GradientTransformation
    settings: Settings

    needs_jit = True

    @property
    def _tags(self) -> dict[str, str]:
        storage = self.settings.storage
        if storage.state_dtype in (None, "float32"):
            return storage.tags
        return storage.tags | {"state_dtype": str(storage.state_dtype)}

    @property
    def keeps_masters(self) -> bool:
        return self.settings.storage.master_weights is not None

    def narrowing(self, tree: Tree, params: PyTree, state: FusedState) -> Narrowing | None:
        if "state_dtype" not in self._tags or not tree.leaves:
            return None
        coded = {name for name, x in stored_entries(state).items() if x.scale is not None}
        return Narrowing(self.tx, _as_seen(tree), self.settings.storages(tree, params), coded)

    def fresh_state(self, params: PyTree) -> FusedState:
        tree = Tree.of(params)
        arrays = [as_array(x) if is_trainable(x) else x for x in tree.leaves]
        masters: list[Arrays] = [
            fresh_leaf(self.settings.storage.weight_formats(x.dtype, path), x)
            if is_trainable(x)
            else {}
            for path, x in zip(tree.paths, arrays, strict=True)
        ]
        has_master = has_master_field(self, self.settings.storage, params, masters)
        inner = self.tx.init(_as_seen(tree))
        if has_master and _asks_for_masters(inner):
            raise ValueError(
                "fuse keeps the master weights, and a layer inside it asks for its own. Pass "
                "master_weights to the outer fuse alone, or drop one of the two layers."
            )
        state: FusedState = FuseState(
            inner_state=inner,
            master=fresh_field(tree, (x.get(MASTER) for x in masters)) if has_master else None,
            steps=zero(),
            skipped=zero(),
            tags=fresh_tags(self._tags),
        )
        if has_scales_field(
            self, self.settings.storage, params, self.settings.storages(tree, params)
        ):
            state = CodedFuseState(**state._asdict(), scales=self._placeholder_scales(params))
        narrowing = self.narrowing(tree, params, state)
        return narrowing.narrowed(state, tree) if narrowing else state

    def _placeholder_scales(self, params: PyTree) -> dict[str, PyTree]:
        """Empty, unless `optax.tree.map_params` asks which fields mirror the parameters."""
        states = mapped_states(self, params) or ()
        return {field: params for state in states for field in getattr(state, "scales", None) or ()}

    def check_kind(self, state: FusedState) -> None:
        if not isinstance(state, CodedFuseState):
            check_type(state, FuseState)
        check_meaning(state, self.settings.storage, self._tags)

    def drive(self, grads: PyTree, state: FusedState, params: PyTree, extra: Extra) -> Driven:
        self.check_kind(state)
        call = FusedCall(self, tx=self.tx, settings=self.settings, state=state, extra=extra)
        return call.run(grads, params, narrowing=self.narrowing)


def _as_seen(params: Tree) -> PyTree:
    arrays = (as_array(x) if is_trainable(x) else x for x in in_device_memory(params.leaves))
    return params.build(wide(visible(x)) for x in arrays)


def _asks_for_masters(state: PyTree) -> bool:
    """An optimizer's default does not: it sees float32 weights, and so keeps none."""
    tags = [tag for own in find(MasterKeeper, state) for tag in own.tags or ()]
    outside_muon = find(MasterKeeper, replace(MuonState, lambda _: None, state))
    has_fuse = any(isinstance(own, FusedState) for own in outside_muon)
    return has_fuse or any(tag.startswith("master_weights") for tag in tags)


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
    return Fused(tx=checks.transformation(tx), settings=settings).for_optax()
