"""Compiles steps for accelerators that are not there, and reads what the compiler made of them."""

import functools
import math
import re
from pathlib import Path
from typing import Any

import jax
import optax
from jax.experimental import topologies

import optax_ext
from benchmarks import trees
from benchmarks.models import Model

TPUS = ("v4:2x2x1", "v5e:2x2", "v5p:2x2x1", "v6e:2x2", "tpu7x:2x2x1")
GPUS = {
    "t4": (7, 5),
    "a100": (8, 0),
    "l40": (8, 9),
    "h100": (9, 0),
    "b200": (10, 0),
    "5090": (12, 0),
}


@functools.cache
def devices(name: str, count: int = 1) -> list[Any]:
    """Devices of a chip in `TPUS` or `GPUS`. A GPU is an H100 with that compute capability."""
    if name == "cpu":
        return jax.devices("cpu")[:count]
    if name in GPUS:
        config = (Path(__file__).parent / "h100.txtpb").read_text()
        major, minor = GPUS[name]
        # XLA reports these features for every real device from Hopper on.
        features = "feature_extension: ACCELERATED_FEATURES" * (major >= 9)
        config = config.replace("major: 9", f"major: {major} minor: {minor} {features}")
        return topologies.get_topology_desc(
            name, "cuda", target_config=config, topology=f"1x1x{count}"
        ).devices
    return topologies.get_topology_desc(name, "tpu").devices[:count]


def abstract(shapes: trees.Shapes, dtype: str, device: str) -> list[jax.ShapeDtypeStruct]:
    sharding = jax.sharding.make_single_device_sharding(devices(device)[0])
    return [jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for shape in shapes]


def update_and_apply(tx: Any, grads: Any, state: Any, params: Any, **extra: Any) -> tuple[Any, Any]:
    updates, state = tx.update(grads, state, params, **extra)
    return optax.apply_updates(params, updates), state


def lower(step: Any, tx: Any, params: Any, grads: Any = None, *, donate: bool = True) -> Any:
    """Lowers a step, with the state split like the parameter of its rank, or not at all."""
    shardings = {x.ndim: x.sharding for x in jax.tree.leaves(params)}
    first = next(iter(shardings.values()))
    shardings[0] = first.update(spec=jax.P()) if hasattr(first, "spec") else first
    state = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(
            x.shape, x.dtype, sharding=shardings.get(x.ndim, shardings[0])
        ),
        jax.eval_shape(tx.init, params),
    )
    jitted = jax.jit(
        lambda params, state, grads: step(tx, grads, state, params),
        donate_argnums=(0, 1) if donate else (),
    )
    return jitted.lower(params, state, params if grads is None else grads)


def launches(compiled: Any) -> list[str]:
    """The lines of the program that each start a kernel or a copy."""
    lines = compiled.as_text().splitlines()
    # What lies inside a fusion or a reduction is part of its launch.
    inner = set(re.findall(r"(?:calls|to_apply)=%([\w.-]+)", "\n".join(lines)))
    found, name = [], None
    for line in lines:
        if header := re.match(r"(?:ENTRY )?%([\w.-]+) \(", line):
            name = header[1]
        elif name not in inner and re.search(r" (fusion|custom-call|copy)\(", line):
            found.append(line)
    return [line for line in found if "AllocateBuffer" not in line]


def kernels(compiled: Any) -> list[str]:
    """The launches that are ours."""
    ours = "mosaic_gpu|tpu_custom_call|pallas_kernels_"
    return [line for line in launches(compiled) if re.search(ours, line)]


def temporary_bytes_per_parameter(compiled: Any, params: Any) -> float:
    size = sum(math.prod(x.sharding.shard_shape(x.shape)) for x in jax.tree.leaves(params))
    return compiled.memory_analysis().temp_size_in_bytes / size


def _arrays(types: str) -> list[tuple[int, list[int]]]:
    """The bytes of an element and the shape, of each array that the text names."""
    found = re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", types)
    return [(int(bits or 8) // 8, [int(x) for x in sides.split(",") if x]) for bits, sides in found]


def _arrays_of_launches(compiled: Any, lines: list[str]) -> list[list[tuple[int, list[int]]]]:
    types = dict(re.findall(r"%([\w.-]+) = (.*?) [a-z][\w-]*\(", compiled.as_text()))
    found = []
    for line in lines:
        result, operands = re.search(r" = (.*?) [a-z][\w-]*\((.*?)\)(?:,|$)", line).groups()
        # cuBLAS returns its workspace as a second result.
        result = result.rpartition(", s8[")[0] or result if "cublas" in line else result
        names = re.findall(r"%([\w.-]+)", operands)
        found.append(_arrays(" ".join([result, *(types[name] for name in names)])))
    return found


def bytes_moved(compiled: Any, only: list[str] | None = None) -> int:
    """The bytes of the operands and results of every launch. A loop's launches count once."""
    each = _arrays_of_launches(compiled, only or launches(compiled))
    return sum(itemsize * math.prod(shape) for arrays in each for itemsize, shape in arrays)


def bytes_moved_by_layer(compiled: Any, layers: int) -> int:
    """The same for a program whose loops all scan over this many layers, with each round counted.

    In a round, a launch touches one layer of a stacked array, unless it is a copy.
    """
    text = compiled.as_text()
    loops = re.findall(r" = (\(.*\)) while\(.*body=%([\w.-]+)", text)
    carried = (shape for types, _ in loops for _, shape in _arrays(types))
    stacked = {math.prod(shape) for shape in carried if shape[:1] == [layers]}
    bodies = (re.search(rf"^%{re.escape(name)} .*?^}}", text, re.M | re.S)[0] for _, name in loops)
    looped = {line for body in bodies for line in body.splitlines()}
    lines = launches(compiled)
    total = 0
    for line, arrays in zip(lines, _arrays_of_launches(compiled, lines), strict=True):
        for itemsize, shape in arrays:
            is_sliced = math.prod(shape) in stacked and not re.search(r"%copy| copy\(", line[:60])
            total += (
                itemsize * math.prod(shape) * (layers if line in looped and not is_sliced else 1)
            )
    return total


def peak_bytes(compiled: Any) -> int:
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return held - memory.alias_size_in_bytes


def parameters(model: Model, dtype: str, device: str) -> Any:
    return jax.tree.map(
        lambda shape: abstract([shape], dtype, device)[0],
        model.shapes,
        is_leaf=lambda node: isinstance(node, tuple),
    )


def whole_step(step: Any, tx: Any, model: Model, dtype: str, device: str) -> Any:
    """A compiled, donated training step: the backward pass, and then the optimizer."""

    def train(tx: Any, batch: jax.Array, state: Any, params: Any) -> Any:
        return step(tx, jax.grad(model.loss)(params, batch), state, params)

    (batch,) = abstract([model.batch.shape], model.batch.dtype, device)
    return lower(train, tx, parameters(model, dtype, device), batch).compile()


def early_step(tx: Any, model: Model, dtype: str, device: str) -> Any:
    """`whole_step`, through `value_and_step`."""

    def train(tx: Any, batch: jax.Array, state: Any, params: Any) -> Any:
        return optax_ext.value_and_step(model.loss, tx)(params, state, batch)[1:]

    (batch,) = abstract([model.batch.shape], model.batch.dtype, device)
    return lower(train, tx, parameters(model, dtype, device), batch).compile()
