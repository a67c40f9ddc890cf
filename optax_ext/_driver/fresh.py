"""The state before the first step."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._driver.fit import tag_names
from optax_ext._frontend.trees import Leaf, PyTree, Tree
from optax_ext.formats.storage import Formats, is_scale
from optax_ext.formats.weight import MASTER
from pallas_kernels.backends.xla.whole import block_max
from pallas_kernels.places import any_on_host, in_memory_of, is_concrete
from pallas_kernels.sharding import Placement, on_shards
from pallas_kernels.task import Arrays


def as_array(param: Leaf) -> jax.Array:
    return jnp.zeros_like(param) if isinstance(param, jax.ShapeDtypeStruct) else jnp.asarray(param)


def _zeros_from(like: jax.Array, dtype: np.dtype) -> jax.Array:
    """Zeros that are computed from an array keep its sharding on an automatic mesh."""
    return jnp.where(like == like, jnp.zeros((), dtype), jnp.zeros((), dtype))


@functools.partial(jax.jit, static_argnums=0)
def fresh_leaf(formats: Formats, param: jax.Array) -> Arrays:
    """The master, and zeros in each slot."""
    placement = Placement.of(param)
    stored = {}
    for name, (_, dtype) in formats.layout(param.shape).items():
        like = param
        if is_scale(name):
            like = on_shards(
                lambda x: block_max((x == x).astype(jnp.float32)),
                placement.for_blocks(param.shape),
                args=[param],
                in_specs=[placement.spec],
                out_specs=placement.blocks_spec(param.shape),
            )
        stored[name] = _zeros_from(like, dtype)
    if master := formats.weight.master:
        stored[MASTER] = master.encode(param.astype(jnp.float32), None)[1]
    return stored


def near(params: PyTree, state: PyTree) -> PyTree:
    """A fresh state in its parameters' memory, with its counters on their mesh, as after a step."""
    known = [x.sharding for x in jax.tree.leaves(state) if is_concrete(x)]
    mesh = next((x.mesh for x in known if isinstance(x, jax.NamedSharding)), None)
    if mesh is None and not any_on_host(params):
        return state
    tree = Tree.of(params)

    def place(x: Leaf, owner: int | None) -> Leaf:
        if mesh and is_concrete(x) and not x.committed and not x.ndim:
            x = jax.device_put(x, jax.NamedSharding(mesh, jax.P()))
        return x if owner is None or not jnp.ndim(x) else in_memory_of(x, tree.leaves[owner])

    arrays, structure = jax.tree.flatten(state)
    return jax.tree.unflatten(structure, map(place, arrays, tree.owners(state)))


def zero(dtype: str = "int32") -> jax.Array:
    return jnp.zeros((), dtype)


def fresh_tags(tags: Mapping[str, str]) -> Arrays | None:
    return {tag: jnp.ones((), jnp.int8) for tag in tag_names(tags)} or None
