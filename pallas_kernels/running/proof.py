"""A small update with which a kernel shows, on its device, that it computes what XLA does."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.backends.interface import Backend
from pallas_kernels.backends.xla.whole import evaluate
from pallas_kernels.tasks.task import (
    ENABLED,
    LAYER,
    Arrays,
    Scalars,
    Task,
    Tile,
    add,
    blocks_shape,
    of_task,
    row_major_strides,
)
from pallas_kernels.tracing.target import Target

_FLAT = ((32, 128), (37, 131))  # Whole tiles alone, and with every size of end.
_STACKED = ((2, 32, 128), (2, 9, 77))  # Whole blocks, and rows that end within a block.
_TOLERANCE = 1e-4  # Far above any difference in rounding, and far below one in the formula.


def _update(operands: Arrays, scalars: Scalars, tile: Tile) -> Arrays:
    """Uses each kind of operation that an optimizer and its formats do."""
    grad = operands["grad"].astype(jnp.float32)
    mu = operands["mu"] + grad
    param = operands["param"] - scalars["rate"] * tile.divide(mu, tile.root(grad * grad + 1))
    hashed = (tile.index() * 0x3779B1) >> 26
    # The formats work on a float's bits, and shift them by amounts that differ by element.
    bits = lax.bitcast_convert_type(grad, jnp.int32)
    places = 25 + (hashed & 3)
    shifted = (bits >> places) ^ lax.shift_right_logical(bits << (hashed & 7), places)
    code = hashed ^ shifted ^ operands["code"].astype(jnp.int32)
    flipped = lax.bitcast_convert_type(bits ^ ((hashed & 63) << 16), jnp.float32)
    results = {
        "param": param,
        "mu": mu,
        "half": (flipped + operands["half"].astype(jnp.float32)).astype(jnp.bfloat16),
    }
    if "scale" in operands:
        results["scale"] = tile.block_max(jnp.abs(code)).astype(jnp.int16)
        code = jnp.where(grad > 0, code, tile.spread(operands["scale"].astype(jnp.int32)))
    return results | {"code": code.astype(jnp.int8)}


def _square(operands: Arrays, scalars: Scalars, tile: Tile) -> Arrays:
    return {"square": operands["mu"] * operands["mu"]}


def sample(kernel: Backend, target: Target, *, stacked: bool) -> tuple[list[Task], Scalars]:
    """Tasks that the kernel takes, of NumPy arrays. The `stacked` ones have blocks and layers."""
    random = np.random.default_rng(0)

    def values(shape: tuple[int, ...], dtype: Any) -> Any:
        return random.uniform(-9, 9, shape).astype(dtype)

    dtypes = {"param": "float32", "mu": "float32", "code": "int8"}
    dtypes |= {"grad": "bfloat16", "half": "bfloat16"}
    tasks = []
    for number, shape in enumerate(_STACKED if stacked else _FLAT):
        elements = {name: values(shape, dtype) for name, dtype in dtypes.items()}
        task = Task(elements, {}, _update, strides=row_major_strides(shape), number=number)
        if stacked:
            blocks = {"scale": values(blocks_shape(shape), np.int16)}
            names = frozenset(elements | blocks)
            task = dataclasses.replace(task, blocks=blocks, stacked=names, layers=shape[0])
        tasks.append(task)
    rates = values((len(tasks),), np.float32)
    scalars: Any = {"rate": rates, ENABLED: np.True_, LAYER: np.int32(1)}
    return [x for x in tasks if not kernel.why_not_for_task(x, scalars, target)], scalars


def _to_sum(tasks: list[Task]) -> list[Task]:
    return [Task({"mu": task.elements["mu"]}, {}, _square) for task in tasks[:1]]


def on_kernel(kernel: Backend, target: Target, tasks: list[Task], scalars: Scalars) -> list[Arrays]:
    target = dataclasses.replace(target, in_place=True)
    sums = [add(kernel.sums([task], target)) for task in _to_sum(tasks)]
    return [*kernel.run(tasks, scalars, target), *sums]


def on_xla(tasks: list[Task], scalars: Scalars) -> list[Arrays]:
    updates = [evaluate(task, of_task(scalars, task.number)) for task in tasks]
    return [*updates, *(jax.tree.map(jnp.sum, evaluate(task, {})) for task in _to_sum(tasks))]


def difference(kernels: list[Arrays], xlas: list[Arrays]) -> str | None:
    """Where the results of `on_kernel` and `on_xla` differ, if they do."""
    for found, expected in zip(kernels, xlas, strict=True):
        for name, x in expected.items():
            wrong = ~np.isclose(
                np.float32(found[name]), np.float32(x), rtol=_TOLERANCE, atol=_TOLERANCE
            )
            if wrong.any():
                return f"{wrong.sum()} of {wrong.size} values of {name} differ from XLA's"
    return None
