"""Makes and checks the state in which `fuse` and Muon keep masters beside an inner state."""

import dataclasses

import optax

from optax_ext._src.chains.parts import has_master_field, has_scales_field, mapped_states
from optax_ext._src.chains.visible import visible, wide
from optax_ext._src.contract.transformation import Transformation
from optax_ext._src.formats.weight import MASTER
from optax_ext._src.inputs.trees import PyTree, Tree, is_trainable
from optax_ext._src.optimizers.fuse.state import Narrowing, stored_entries
from optax_ext._src.optimizers.settings import Settings
from optax_ext._src.state.counts import zero
from optax_ext._src.state.fields import fresh_field
from optax_ext._src.state.fit import check_meaning, check_type
from optax_ext._src.state.fresh import as_array, fresh_leaf, fresh_tags
from optax_ext._src.state.search import FusedState, MasterKeeper, find, replace
from optax_ext.states import CodedFuseState, FuseState, MuonState
from pallas_kernels.tasks.task import Arrays


@dataclasses.dataclass(frozen=True, kw_only=True)
class Keeping:
    init: optax.TransformInitFn
    """That of the inner state."""
    settings: Settings

    @property
    def _tags(self) -> dict[str, str]:
        storage = self.settings.storage
        if storage.state_dtype in (None, "float32"):
            return storage.tags
        return storage.tags | {"state_dtype": str(storage.state_dtype)}

    def narrowing(self, tree: Tree, params: PyTree, state: FusedState) -> Narrowing | None:
        if "state_dtype" not in self._tags or not tree.leaves:
            return None
        coded = {name for name, x in stored_entries(state).items() if x.scale is not None}
        return Narrowing(self.init, _as_seen(tree), self.settings.storages(tree, params), coded)

    def fresh_state(self, owner: Transformation, params: PyTree) -> FusedState:
        tree = Tree.of(params)
        arrays = [as_array(x) if is_trainable(x) else x for x in tree.leaves]
        masters: list[Arrays] = [
            fresh_leaf(self.settings.storage.weight_formats(x.dtype, path), x)
            if is_trainable(x)
            else {}
            for path, x in zip(tree.paths, arrays, strict=True)
        ]
        has_master = has_master_field(owner, self.settings.storage, params, masters)
        inner = self.init(_as_seen(tree))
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
            owner, self.settings.storage, params, self.settings.storages(tree, params)
        ):
            state = CodedFuseState(
                **state._asdict(), scales=self._placeholder_scales(owner, params)
            )
        narrowing = self.narrowing(tree, params, state)
        return narrowing.narrowed(state, tree) if narrowing else state

    def _placeholder_scales(self, owner: Transformation, params: PyTree) -> dict[str, PyTree]:
        """Empty, unless `optax.tree.map_params` asks which fields mirror the parameters."""
        states = mapped_states(owner, params) or ()
        return {field: params for state in states for field in getattr(state, "scales", None) or ()}

    def check_kind(self, state: FusedState) -> None:
        if not isinstance(state, CodedFuseState):
            check_type(state, FuseState)
        check_meaning(state, self.settings.storage, self._tags)


def _as_seen(params: Tree) -> PyTree:
    arrays = (as_array(x) if is_trainable(x) else x for x in params.leaves)
    return params.build(wide(visible(x)) for x in arrays)


def _asks_for_masters(state: PyTree) -> bool:
    """An optimizer's default does not: it sees float32 weights, and so keeps none."""
    tags = [tag for own in find(MasterKeeper, state) for tag in own.tags or ()]
    outside_muon = find(MasterKeeper, replace(MuonState, lambda _: None, state))
    has_fuse = any(isinstance(own, FusedState) for own in outside_muon)
    return has_fuse or any(tag.startswith("master_weights") for tag in tags)
