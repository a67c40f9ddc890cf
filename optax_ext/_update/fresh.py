"""The state before the first step."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._frontend.options import Options
from optax_ext._frontend.state import Clock, LeafState, Unpacked, tag_names
from optax_ext._frontend.trees import Leaf, Tree, is_inexact
from optax_ext.formats.storage import Formats, is_scale
from optax_ext.formats.weight import MASTER
from pallas_kernels.backends.xla.whole import block_max
from pallas_kernels.sharding import Placement, on_shards
from pallas_kernels.task import Arrays


def as_array(param: Leaf) -> jax.Array:
    return jnp.zeros_like(param) if isinstance(param, jax.ShapeDtypeStruct) else jnp.asarray(param)


def zeros_from(like: jax.Array, dtype: np.dtype) -> jax.Array:
    """Zeros that are computed from an array keep its sharding on an automatic mesh."""
    return jnp.where(like == like, jnp.zeros((), dtype), jnp.zeros((), dtype))


@functools.partial(jax.jit, static_argnums=0)
def fresh_leaf(formats: Formats, param: jax.Array) -> Arrays:
    layout, blocks, placement = formats.layout(param.shape), param, Placement.of(param)
    if any(map(is_scale, layout)):
        blocks = on_shards(
            lambda x: block_max((x == x).astype(jnp.float32)),
            placement.for_blocks(param.shape),
            [param],
            [placement.spec],
            placement.blocks_spec(param.shape),
        )
    stored = {k: zeros_from(blocks if is_scale(k) else param, x) for k, (_, x) in layout.items()}
    if master := formats.weight.master:
        stored[MASTER] = master.encode(param.astype(jnp.float32), None)[1]
    return stored


def zero(dtype: str = "int32") -> jax.Array:
    return jnp.zeros((), dtype)


def fresh_tags(tags: Mapping[str, str]) -> Arrays | None:
    return {tag: jnp.ones((), jnp.int8) for tag in tag_names(tags)} or None


def fresh(options: Options, tree: Tree) -> Unpacked:
    def arrays(path: str, param: jax.Array) -> Arrays:
        formats = options.storage.formats(options.rule, param.shape, param.dtype, path)
        return fresh_leaf(formats, param)

    pairs = zip(tree.paths, tree.leaves, strict=True)
    stored = [arrays(path, as_array(x)) if is_inexact(x) else {} for path, x in pairs]
    widths = [jnp.finfo(jax.typeof(x).dtype).bits for x in tree.leaves if is_inexact(x)]
    own = options.per_leaf_count

    def clock(*, with_tallies: bool) -> Clock:
        names = options.rule.tally_names if with_tallies else ()
        return Clock(zero(), {name: zero(dtype=f"float{max([32, *widths])}") for name in names})

    leaves = [LeafState(x, clock(with_tallies=True) if own and x else None) for x in stored]
    return Unpacked(clock(with_tallies=not own), zero(), leaves)
