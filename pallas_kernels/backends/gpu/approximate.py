"""The GPU's own reciprocal and root, without the instructions that rescale an extreme operand."""

from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import llvm, vector

from pallas_kernels.tasks.task import Tile


def _approximated(instruction: str, x: jax.Array, layout: Any) -> jax.Array:
    asm = f"{instruction}.approx.ftz.f32 $0, $1;"

    def on_register(register: Any) -> Any:
        lanes = [vector.extract(register, [], [lane]) for lane in range(register.type.shape[0])]
        results = [llvm.inline_asm(lane.type, [lane], asm, "=f,f") for lane in lanes]
        return vector.from_elements(register.type, results)

    kind = plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=layout)

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=kind)
    def apply(_: Any, array: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        registers = np.frompyfunc(on_register, 1, 1)(array.registers)
        return mgpu.FragmentedArray(_registers=registers, _layout=array.layout, _is_signed=None)

    return apply(x)


def quickened(tile: Tile, layout: Any, *, has_blocks: bool) -> Tile:
    """Only codes need the quicker root, since plain floats wait for memory."""
    tile = tile._replace(divide=lambda a, b: a * _approximated("rcp", b, layout))
    return tile._replace(root=lambda x: _approximated("sqrt", x, layout)) if has_blocks else tile
