"""The state of `fuse`, and how it stores the wrapped transformation's arrays narrow."""

import functools
import warnings
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ext._src.chains.visible import wide
from optax_ext._src.engine import recode
from optax_ext._src.formats.base import Slot, SlotFormat
from optax_ext._src.formats.floats import Floats
from optax_ext._src.formats.log_codes import LogCodes
from optax_ext._src.formats.storage import Formats, Storage, scale_name
from optax_ext._src.formats.weight import WeightFormat
from optax_ext._src.inputs.trees import Leaf, Name, PyTree, Tree
from optax_ext._src.state.fields import by_name, fresh_field
from optax_ext._src.state.fit import misfit
from optax_ext._src.state.fresh import made_near
from optax_ext._src.state.fresh_entries import FreshEntries
from optax_ext._src.state.search import FusedState, replace
from optax_ext.states import CodedFuseState, FuseState
from pallas_kernels.tasks.barriers import fenced

_CODES = LogCodes(signed=True)
_SLOT = "entry"
_CODED = Formats(WeightFormat(np.dtype("float32")), ((Slot(_SLOT, signed=True), _CODES),))


class Stored(NamedTuple):
    """One array of the inner state, as it lies in memory."""

    array: Leaf
    scale: jax.Array | None = None

    @property
    def format(self) -> SlotFormat:
        return Floats(self.array.dtype) if self.scale is None else _CODES

    def named(self, name: str) -> dict[str, Leaf]:
        return {name: self.array} | ({} if self.scale is None else {scale_name(name): self.scale})

    def replaced_from(self, arrays: Mapping[str, Leaf], name: str) -> "Stored":
        return Stored(arrays.get(name, self.array), arrays.get(scale_name(name), self.scale))

    def widened(self) -> Leaf:
        if self.scale is None:
            return wide(self.array)
        return recode.decoded(_CODED, self.named(_SLOT))[_SLOT]


def stored_as(dtype: np.dtype, x: jax.Array) -> Stored:
    """Rounds to nearest."""
    if dtype != _CODES.dtype:
        return Stored(x.astype(dtype))
    # XLA would spend minutes on encoding a fresh state's zeros while it compiles.
    return Stored(None).replaced_from(recode.encoded(_CODED, {_SLOT: fenced(x)}), _SLOT)


def _label(field: str, leaf: Name) -> str:
    """The name of a leaf's entry in a field of the inner state."""
    return "/".join([field, *leaf] if field else leaf)


def stored_entries(state: FusedState) -> dict[Name, Stored]:
    """Each leaf of the inner state."""
    scales = {
        _label(field, name): scale
        for field, tree in getattr(state, "scales", {}).items()
        for name, scale in by_name(tree).items()
    }
    entries = Tree.of(state.inner_state).by_name.items()
    return {name: Stored(x, scales.get(str(name))) for name, x in entries}


def with_entries(state: FusedState, inner: PyTree, entries: Mapping[Name, Stored]) -> FusedState:
    """The state with these entries, in the structure of `inner`."""
    tree = Tree.of(inner)
    arrays = (entries[k].array if k in entries else x for k, x in tree.by_name.items())
    state = state._replace(inner_state=tree.build(arrays))
    if isinstance(state, FuseState):
        return state
    by_text = {str(name): x.scale for name, x in entries.items() if x.scale is not None}

    def scales_of(field: str, old: Tree) -> PyTree:
        return old.build(by_text.get(_label(field, k), x) for k, x in old.by_name.items())

    return state._replace(scales={k: scales_of(k, Tree.of(x)) for k, x in state.scales.items()})


class Narrowing:
    """Which arrays of the inner state are narrow. Only a trace of its `init` can tell."""

    def __init__(
        self,
        init: optax.TransformInitFn,
        params: PyTree,
        storages: Sequence[Storage],
        coded: Container[Name],
    ) -> None:
        """`coded` are the entries that have scales in the state at hand."""
        self._tree = Tree.of(params)
        self._fresh = FreshEntries(init, params)
        self._dtypes: dict[Name, np.dtype] = {}
        for name, (position, kind) in self._fresh.like_parameter.items():
            if kind.ndim and kind.dtype == jnp.float32:
                # Steps far below its last place add up in a copy of the weights.
                is_copy = name in self._fresh.copies
                dtype = storages[position].narrow_dtype(kind.shape, has_scales=name in coded)
                dtype = None if is_copy else dtype
                self._dtypes[name] = jnp.dtype(dtype or "float32")

    def narrowed(self, state: FusedState, params: Tree) -> FusedState:
        """A fresh state, whose inner state is still as `init` made it."""
        values = Tree.of(state.inner_state).by_name
        entries = {}
        for name, dtype in self._dtypes.items():
            param = params.leaves[self._fresh.like_parameter[name][0]]
            entries[name] = made_near(param, functools.partial(stored_as, dtype), values[name])
        if isinstance(state, FuseState):
            return with_entries(state, state.inner_state, entries)
        fields = {self._field(name) for name, x in entries.items() if x.scale is not None}
        empty = self._tree.build(None for _ in self._tree.leaves)
        state = state._replace(scales=dict.fromkeys(fields, empty))
        state = with_entries(state, state.inner_state, entries)
        assert isinstance(state, CodedFuseState)
        scales = {k: fresh_field(self._tree, Tree.of(x).leaves) for k, x in state.scales.items()}
        return state._replace(scales=scales)

    def _field(self, name: Name) -> str:
        position, _ = self._fresh.like_parameter[name]
        return str(Name(name[: len(name) - len(self._tree.names[position])]))

    def restored(self, state: FusedState) -> PyTree:
        """The inner state as the wrapped transformation sees it."""
        entries = stored_entries(state)
        for name in self._dtypes.keys() & entries.keys():
            self._check(name, jax.typeof(entries[name].array).dtype)
        values = (x.widened() if k in self._dtypes else x.array for k, x in entries.items())
        return Tree.of(state.inner_state).build(values)

    def _check(self, name: Name, found: np.dtype) -> None:
        if name in self._fresh.copies and found == jnp.bfloat16:
            warnings.warn(
                f"The state's {name} copies the weights, but is stored in bfloat16, which loses "
                "small steps. Widen it with optax_ext.interop.convert(state, tx, tx, params).",
                stacklevel=2,
            )
        elif found.itemsize <= 4 and found != self._dtypes[name]:
            misfit("state_dtype", f"its {name} is {found}, not {self._dtypes[name]}")


def _decoded(state: CodedFuseState) -> FuseState:
    coded = {k: x for k, x in stored_entries(state).items() if x.scale is not None}
    entries = {name: Stored(x.widened()) for name, x in coded.items()}
    return with_entries(FuseState(*state[:-1]), state.inner_state, entries)  # type: ignore[return-value]


without_codes = functools.partial(replace, CodedFuseState, _decoded)
"""Any chain's state, with floats in place of the codes that `fuse` keeps."""


def with_codes_like(plain: PyTree, like: PyTree) -> PyTree:
    """Undoes `without_codes`, for a state that has the structure of `like`."""

    def encoded(like: PyTree, state: PyTree) -> PyTree:
        if not isinstance(like, CodedFuseState):
            return state
        values = Tree.of(state.inner_state).by_name
        coded = (k for k, x in stored_entries(like).items() if x.scale is not None)
        entries = {name: stored_as(_CODES.dtype, values[name]) for name in coded}
        return with_entries(
            CodedFuseState(**state._asdict(), scales=like.scales), state.inner_state, entries
        )

    return jax.tree.map(encoded, like, plain, is_leaf=lambda x: isinstance(x, CodedFuseState))
