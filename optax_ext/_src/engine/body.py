"""What every backend runs on each element of a leaf: decode, do the maths, encode."""

import dataclasses
from collections.abc import Callable, Container

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._src.engine.scalars import StepScalars
from optax_ext._src.formats.storage import Formats
from optax_ext._src.formats.weight import MASTER, PARAM, STEP, UPDATE
from optax_ext._src.inputs.dtypes import widened
from pallas_kernels.tasks.task import Arrays, Scalars, Tile

GRAD = "grad"
GRAD_NORM, UPDATE_SQUARES = "grad_norm", "update_squares"
"""Scalars among the results of a leaf, where its metrics are wanted."""

Maths = Callable[[Arrays, StepScalars, Tile], Arrays]
"""A front end's own, hashable formula. It gets the unscaled and clipped `GRAD`, the exact `PARAM`
and the slots, all as plain floats. It returns the new slots, and the weight's `UPDATE`."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class LeafBody:
    maths: Maths
    formats: Formats
    noisy: bool
    writes_param: bool = False
    update_dtype: np.dtype | None = None
    """None to give no update."""
    is_aimed: bool = True
    """If so, a 16-bit weight's update leads to its next rounding, and its master moves too."""
    writes_step: bool = False

    def without(self, dropped: Container[str]) -> "LeafBody":
        return dataclasses.replace(
            self,
            writes_param=self.writes_param and PARAM not in dropped,
            update_dtype=None if UPDATE in dropped else self.update_dtype,
            writes_step=self.writes_step and STEP not in dropped,
        )

    def __call__(self, operands: Arrays, scalars: Scalars, tile: Tile) -> Arrays:
        format = self.formats.weight
        step = StepScalars.of(scalars, format.working_dtype)
        counter = step.counter(operands, tile) if self.formats.shared_array else None
        noise = step.noise(operands, tile) if self.noisy else None

        values = dict(operands)
        if PARAM in operands:
            weight = operands[PARAM].astype(widened(format.dtype))
            values[PARAM] = format.read(weight, operands.get(MASTER))
        if GRAD in operands:
            values[GRAD] = step.prepared(operands[GRAD].astype(widened(format.dtype)))
        values |= self.formats.decode(operands, tile)

        results = self.maths(values, step, tile)
        change = results.pop(UPDATE, None)
        results = self.formats.encode(results, noise, tile, step.own, counter=counter)
        if change is None:
            return results
        change = change.astype(widened(format.dtype))
        if self.writes_step:
            results[STEP] = change
        if self.update_dtype is not None and not self.is_aimed:
            results[UPDATE] = change.astype(self.update_dtype)
        elif self.update_dtype is not None:
            results |= format.update(weight, values[PARAM], change, noise, self.update_dtype)
        if self.writes_param:  # This master replaces the one that goes with the update.
            results |= format.write(values[PARAM] + change, noise)
        return results


def squared_change(old: jax.Array, new: jax.Array) -> jax.Array:
    return jnp.where(new == old, 0, jnp.abs(new - old)) ** 2


@dataclasses.dataclass(frozen=True)
class Change:
    """How far a body would move each exact weight, squared. It writes nothing."""

    body: LeafBody

    def __call__(self, operands: Arrays, scalars: Scalars, tile: Tile) -> Arrays:
        results = self.body(operands, scalars, tile)
        old, new = (
            self.body.formats.weight.as_stored(x[PARAM], x.get(MASTER)) for x in (operands, results)
        )
        return {UPDATE_SQUARES: squared_change(old, new)}
