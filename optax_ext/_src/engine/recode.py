"""Between a leaf's stored slots and plain floats, outside of any update."""

import functools

import jax
import jax.numpy as jnp

from optax_ext._src.engine import work
from optax_ext._src.engine.job import Job
from optax_ext._src.engine.plan import Plan
from optax_ext._src.engine.scalars import StepScalars
from optax_ext._src.formats.storage import Formats
from optax_ext._src.formats.weight import MASTER
from optax_ext._src.inputs.dtypes import widened
from pallas_kernels.running.dispatch import Request
from pallas_kernels.tasks.sharding import Placement
from pallas_kernels.tasks.task import Arrays, Body, Scalars, Tile


def _on_shards(body: Body, formats: Formats, arrays: Arrays, results: tuple[str, ...]) -> Arrays:
    like = arrays[formats.shared_array or formats.slots[0][0].name]
    dtype = formats.weight.dtype
    plan = Plan(
        position=0, shape=like.shape, dtype=dtype, update_dtype=dtype, placement=Placement.of(like)
    )
    return work.run([Job(plan, arrays, body, results)], StepScalars({}), Request("xla"))[0]


@functools.partial(jax.jit, static_argnums=0)
def decoded(formats: Formats, stored: Arrays) -> Arrays:
    def body(stored: Arrays, scalars: Scalars, tile: Tile) -> Arrays:
        return {names[slot]: x for slot, x in formats.decode(stored, tile).items()}

    # Under its slot's own name, a value would take the place of the codes.
    names = {slot.name: f"{slot.name}_value" for slot, _ in formats.slots}
    results = _on_shards(body, formats, stored, tuple(names.values()))
    return {slot: results[name] for slot, name in names.items()}


@functools.partial(jax.jit, static_argnums=0)
def encoded(formats: Formats, values: Arrays) -> Arrays:
    """Rounds to nearest."""

    def body(values: Arrays, scalars: Scalars, tile: Tile) -> Arrays:
        wide = {name: x.astype(widened(formats.weight.dtype)) for name, x in values.items()}
        for slot, format in formats.slots:
            if format.scale_dtype is not None and not slot.signed:
                wide[slot.name] = jnp.abs(wide[slot.name])  # These codes would take -0 for a NaN.
        return formats.encode(wide, None, tile, {})

    shape = values[formats.slots[0][0].name].shape
    return _on_shards(body, formats, values, tuple(formats.layout(shape).keys() - {MASTER}))
