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
from pallas_kernels.backends.xla.whole import block_max
from pallas_kernels.tasks.memory import (
    any_on_host,
    before_fetch,
    in_device_memory,
    in_memory_of,
    is_concrete,
    is_on_host,
    mapped,
)
from pallas_kernels.tasks.sharding import Placement, is_stack, on_shards
from pallas_kernels.tasks.task import Arrays

_MOST_IN_A_COUNTER = 256
"""Elements. Most counters are scalars, but the shares of `clip_in_one_pass` are a vector."""


def as_array(param: Leaf) -> jax.Array:
    return jnp.zeros_like(param) if isinstance(param, jax.ShapeDtypeStruct) else jnp.asarray(param)


def zeros_from(like: jax.Array, dtype: np.dtype) -> jax.Array:
    """Zeros that are computed from an array keep its sharding on an automatic mesh."""
    return jnp.where(like == like, jnp.zeros((), dtype), jnp.zeros((), dtype))


def made_near(param: Leaf, make: Callable[[jax.Array], PyTree], source: jax.Array) -> PyTree:
    """`make(source)`, which for a stack in host memory goes there a layer at a time."""
    param, source = before_fetch(param), before_fetch(source)
    if not is_on_host(param) or source.shape != param.shape or is_concrete(source):
        return make(in_device_memory(source))

    def made(part: jax.Array, of_param: jax.Array) -> PyTree:
        part, of_param = in_device_memory((part, of_param))
        # Under `jit`, Optax's `zeros_like` knows nothing of the mesh. This ties it to the weight's.
        return make(part if source is param else jnp.where(of_param == of_param, part, part))

    def of_layer(layers: tuple[jax.Array, jax.Array]) -> PyTree:
        return jax.device_put(made(*layers), jax.memory.Space.Host)

    if not is_stack(param.shape, Placement.of(param)):
        return made(source, param)
    return jax.device_put(jax.lax.map(of_layer, (source, param)), jax.memory.Space.Host)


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
        if mesh and is_concrete(x) and not x.committed and x.size <= _MOST_IN_A_COUNTER:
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


def unshared(tree: PyTree, others: PyTree) -> PyTree:
    """A tree in which no array occurs twice, or in `others`, so that both can be donated."""
    seen = set(map(id, jax.tree.leaves(others)))

    def distinct(x: Leaf) -> Leaf:
        is_shared = isinstance(x, jax.Array) and id(x) in seen
        seen.add(id(x))
        return jnp.copy(x) if is_shared else x

    return mapped(distinct, tree)
