"""The state before the first step."""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._src.formats.storage import Formats, is_scale
from optax_ext._src.formats.weight import MASTER
from optax_ext._src.inputs.trees import Leaf, PyTree, Tree
from optax_ext._src.state.fit import tag_names
from pallas_kernels.places import (
    any_on_host,
    in_device_memory,
    in_memory_of,
    is_concrete,
    is_on_host,
)
from pallas_kernels.sharding import Placement, is_stack, on_shards
from pallas_kernels.task import Arrays
from pallas_kernels.xla.whole import block_max


def as_array(param: Leaf) -> jax.Array:
    return jnp.zeros_like(param) if isinstance(param, jax.ShapeDtypeStruct) else jnp.asarray(param)


def zeros_from(like: jax.Array, dtype: np.dtype) -> jax.Array:
    """Zeros that are computed from an array keep its sharding on an automatic mesh."""
    return jnp.where(like == like, jnp.zeros((), dtype), jnp.zeros((), dtype))


def split_alike(params: PyTree, state: PyTree) -> PyTree:
    """The fresh state of anyone's transformation, split like parameters that are in host memory.

    Those are initialised under `jit`, where `zeros_like` knows nothing of the mesh.
    """
    if not any_on_host(params):
        return state
    tree = Tree.of(params)

    def tied(x: Leaf, owner: int | None) -> Leaf:
        if owner is None or not jnp.ndim(x) or x.shape != tree.leaves[owner].shape:
            return x
        param = in_device_memory(tree.leaves[owner])
        return x if is_on_host(x) else jnp.where(param == param, x, x)

    arrays, structure = jax.tree.flatten(state)
    return jax.tree.unflatten(structure, map(tied, arrays, tree.owners(state)))


def made_near(param: Leaf, make: Callable[[jax.Array], PyTree], source: jax.Array) -> PyTree:
    """`make(source)`, which for a stack in host memory goes there a layer at a time."""
    is_alike = is_on_host(param) and source.shape == param.shape and not is_concrete(source)
    if not is_alike or not is_stack(param.shape, Placement.of(param)):
        return make(in_device_memory(source))

    def of_layer(layer: jax.Array) -> PyTree:
        return jax.device_put(make(in_device_memory(layer)), jax.memory.Space.Host)

    return jax.device_put(jax.lax.map(of_layer, source), jax.memory.Space.Host)


def fresh_leaf(formats: Formats, param: jax.Array) -> Arrays:
    """The master, and zeros in each slot."""
    return made_near(param, functools.partial(_fresh_arrays, formats), param)


@functools.partial(jax.jit, static_argnums=0)
def _fresh_arrays(formats: Formats, param: jax.Array) -> Arrays:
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
        stored[name] = zeros_from(like, dtype)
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
        if owner is None or not jnp.ndim(x):
            return x
        if not is_on_host(x):
            x = made_near(tree.leaves[owner], lambda layer: layer, x)
        return in_memory_of(x, tree.leaves[owner])

    arrays, structure = jax.tree.flatten(state)
    return jax.tree.unflatten(structure, map(place, arrays, tree.owners(state)))


def fresh_tags(tags: Mapping[str, str]) -> Arrays | None:
    return {tag: jnp.ones((), jnp.int8) for tag in tag_names(tags)} or None
