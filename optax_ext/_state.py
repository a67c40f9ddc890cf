"""The state tree, which is the checkpoint format, and a leaf-by-leaf view of it."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from optax_ext._storage import MASTER, Formats, is_scale, scale_name
from optax_ext._trees import Tree, is_inexact, type_of
from pallas_kernels.backends.xla import whole
from pallas_kernels.sharding import Placement, on_shards
from pallas_kernels.task import Arrays

if TYPE_CHECKING:
    from optax_ext._options import Options

_SHARED_FIELDS = ("master", "skipped", "scales", "leaf_count", "tallies", "tags")
LEAF_COUNT = "leaf_count"


def state_type(name: str, slots: Sequence[str], *, module: str) -> Any:
    """The named tuple for a rule with these slots. What the options do not need is None."""
    state = collections.namedtuple(name, ("count", *slots, *_SHARED_FIELDS), module=module)  # type: ignore[misc]
    jax.export.register_namedtuple_serialization(state, serialized_name=f"optax_ext.{name}")
    return state


@dataclasses.dataclass
class Unpacked:
    """A state with one entry for each leaf of the parameters."""

    count: Any
    skipped: Any
    tallies: Arrays
    """The tallies that all leaves share."""
    stored: list[Arrays]
    """Each leaf's moments, scales and master. Empty for a leaf that is not trained."""
    counters: list[Arrays]
    """Each leaf's own count and tallies, under `per_leaf_count`."""


def pack(options: "Options", tree: Tree, state: Unpacked, tags: Any, *, with_master: bool) -> Any:
    def field(entries: list[Arrays], name: str) -> Any:
        return tree.build(entry.get(name) for entry in entries)

    slots = [slot.name for slot in options.rule.slots]
    fields = dict.fromkeys(options.rule.state_type._fields)
    fields |= {slot: field(state.stored, slot) for slot in slots}
    fields |= {"count": state.count, "skipped": state.skipped, "tags": tags}
    if with_master:
        fields[MASTER] = field(state.stored, MASTER)
    if options.storage.state_dtype == "int8":
        fields["scales"] = {slot: field(state.stored, scale_name(slot)) for slot in slots}
    tallies = state.tallies
    if options.per_leaf_count:
        fields[LEAF_COUNT] = field(state.counters, LEAF_COUNT)
        tallies = {name: field(state.counters, name) for name in options.rule.tally_names}
    return options.rule.state_type(**fields | {"tallies": tallies or None})


def misfit(option: str, finding: str) -> NoReturn:
    raise ValueError(
        f"The state does not fit this optimizer's {option}: {finding}. Use the options and "
        "parameters that the state was made with, or convert it with optax_ext.interop.convert."
    )


def check_kind(options: "Options", state: Any) -> None:
    """Checks what does not depend on the parameters."""
    expected = options.rule.state_type
    if not isinstance(state, expected):
        raise TypeError(
            f"The state is a {type(state).__name__}, not an {expected.__name__}. Pass what this "
            "optimizer's init returned, restore a checkpoint into that structure, or import an "
            "Optax state with optax_ext.interop.from_optax."
        )
    # Where no leaf is trained, a tree-shaped field may be None under any options.
    has_leaves = bool(jax.tree.leaves(getattr(state, options.rule.slots[0].name)))
    for slot, option in options.rule.optional_slots.items():
        absent = getattr(state, slot) is None
        if has_leaves and absent == getattr(options.rule, option):
            misfit(option, f"it has {'no' if absent else 'a'} {slot}")
    if (state.scales is None) == (options.storage.state_dtype == "int8"):
        misfit("state_dtype", "it holds floats" if state.scales is None else "it holds int8 codes")
    if (state.leaf_count is None) == options.per_leaf_count and has_leaves:
        misfit(
            "per_leaf_count",
            "it has one count" if options.per_leaf_count else "each leaf has a count",
        )
    for tag in sorted(set(state.tags or ()) ^ options.tags):
        option, value = tag.split("_is_")
        misfit(option, f'it was{" not" * (tag in options.tags)} made with {option}="{value}"')
    if set(state.tallies or ()) != set(options.rule.tally_names):
        misfit("convention", f"it has the running products {sorted(state.tallies or ())}")


def unpack(options: "Options", tree: Tree, state: Any) -> Unpacked:
    def by_leaf(fields: dict[str, Any]) -> list[Arrays]:
        entries: list[Arrays] = [{} for _ in tree.leaves]
        for name, field in fields.items():
            leaves = tree.leaves_of(field, f"The state's {name}", "Call init on these parameters.")
            for entry, leaf in zip(entries, leaves, strict=True):
                if leaf is not None:
                    entry[name] = leaf
        return entries

    stored = {slot.name: getattr(state, slot.name) for slot in options.rule.slots}
    stored |= {scale_name(slot): scales for slot, scales in (state.scales or {}).items()}
    tallies, counters = dict(state.tallies or {}), {}
    if options.per_leaf_count:
        tallies, counters = {}, tallies | {LEAF_COUNT: state.leaf_count}
    entries = by_leaf(stored | {MASTER: state.master})
    return Unpacked(state.count, state.skipped, tallies, entries, by_leaf(counters))


def check_leaf(formats: Formats, shape: tuple[int, ...], stored: Arrays, path: str) -> None:
    expected = formats.layout(shape)
    for name in sorted(expected.keys() | stored.keys()):
        found = type_of(stored.get(name))
        wanted_shape, wanted_dtype = expected.get(name, (None, None))
        if found is None or wanted_dtype is None or found.dtype != wanted_dtype:
            option = {MASTER: "master_weights", "mu": "state_dtype or mu_dtype"}.get(
                name, "state_dtype"
            )
            misfit(
                option,
                f"the {name} of the {formats.dtype} parameter {path} is "
                f"{getattr(found, 'dtype', None)}, not {wanted_dtype}",
            )
        if found.shape != wanted_shape:
            raise ValueError(
                f"The state's {name} of {path} has shape {found.shape}, not {wanted_shape}. "
                "Call init on these parameters."
            )


def scale_spec(placement: Placement, shape: tuple[int, ...]) -> PartitionSpec:
    """Scales are split like their leaf, except along a last axis whose shards cut blocks."""
    spec = placement.spec
    return spec if placement.keeps_blocks_whole(shape) else PartitionSpec(*spec[:-1], None)


@functools.partial(jax.jit, static_argnums=0)
def _fresh_leaf(formats: Formats, param: jax.Array) -> Arrays:
    # Zeros that are computed from the parameter keep its sharding on an automatic mesh.
    def zeros(like: jax.Array, dtype: Any) -> jax.Array:
        return jnp.where(like == like, jnp.zeros((), dtype), jnp.zeros((), dtype))

    def per_block(x: jax.Array) -> jax.Array:
        return whole.block_max((x == x).astype(jnp.float32))

    blocks = param
    if formats.has_blocks:
        placement = Placement.of(param)
        spec = scale_spec(placement, param.shape)
        blocks = on_shards(
            per_block, placement.for_blocks(param.shape), [param], [placement.spec], spec
        )
    stored = {
        name: zeros(blocks if is_scale(name) else param, dtype)
        for name, (_, dtype) in formats.layout(param.shape).items()
    }
    return stored | ({MASTER: formats.master.init(param)} if formats.master else {})


def fresh(options: "Options", tree: Tree) -> Unpacked:
    """The state before the first step."""
    stored: list[Arrays] = []
    for path, param in zip(tree.paths, tree.leaves, strict=True):
        if is_inexact(param):
            param = (
                jnp.zeros_like(param)
                if isinstance(param, jax.ShapeDtypeStruct)
                else jnp.asarray(param)
            )
            stored.append(_fresh_leaf(options.formats(param.shape, param.dtype, path), param))
        else:
            stored.append({})
    widths = [jnp.finfo(type_of(x).dtype).bits for x in tree.leaves if is_inexact(x)]
    dtype = np.float64 if 64 in widths else np.float32

    # Counters lie on the parameters' mesh from the start, as they do after a step.
    known = [x.sharding for x in jax.tree.leaves(stored) if not isinstance(x, jax.core.Tracer)]
    everywhere = next(
        (s.update(spec=PartitionSpec()) for s in known if isinstance(s, NamedSharding)), None
    )

    def tallies() -> Arrays:
        return {name: jnp.zeros((), dtype, device=everywhere) for name in options.rule.tally_names}

    def count() -> jax.Array:
        return jnp.zeros((), jnp.int32, device=everywhere)

    own = options.per_leaf_count
    counters = [tallies() | {LEAF_COUNT: count()} if own and entry else {} for entry in stored]
    return Unpacked(count(), count(), {} if own else tallies(), stored, counters)
