"""What every backend runs on each element of a fused leaf: decode, run the program, encode."""

import dataclasses

import numpy as np

from optax_ext._update.jobs import GRAD
from optax_ext._update.scalars import StepScalars
from optax_ext.formats.bits import stream
from optax_ext.formats.floats import Floats, widened
from optax_ext.formats.weight import MASTER, PARAM, UPDATE, WeightFormat
from optax_ext.wrappers.fuse.program import Program
from pallas_kernels.task import Arrays, Scalars, Tile


@dataclasses.dataclass(frozen=True)
class FusedBody:
    """The program's result `UPDATE` moves the weight. The others are entries of the state."""

    program: Program
    weight: WeightFormat
    narrowed: tuple[str, ...]
    """The entries that are stored in bfloat16, but which the program sees as float32."""
    grad_dtype: np.dtype | None
    update_dtype: np.dtype | None
    """None to write the parameter."""
    noisy: bool

    def __call__(self, operands: Arrays, scalars: Scalars, tile: Tile) -> Arrays:
        step, values = StepScalars.of(scalars), dict(operands)
        noise, weight = step.noise(operands, tile) if self.noisy else None, None
        if self.grad_dtype is not None:
            values[GRAD] = step.prepared(operands[GRAD].astype(self.grad_dtype))
        if PARAM in operands:
            weight = operands[PARAM].astype(widened(self.weight.dtype))
            values[PARAM] = self.weight.read(weight, operands.get(MASTER))
        formats = {name: Floats(operands[name].dtype) for name in self.narrowed}
        values |= {k: format.decode(operands[k], None, tile, None) for k, format in formats.items()}

        results = self.program.run(values, step.own)
        for number, (name, format) in enumerate(formats.items(), 1):
            if name in results:
                own_noise = None if noise is None else stream(noise, number)
                results[name] = format.encode(results[name], own_noise, tile, None).stored
        change = results.pop(UPDATE).astype(widened(self.weight.dtype))
        return results | self.weight.moved(
            weight, values.get(PARAM), change, noise, self.update_dtype
        )
