"""Compiles steps for accelerators that are not there, and reads what the compiler made of them."""

import functools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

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


def update_in_cond(tx: Any, grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
    """As a trainer that accumulates or skips by itself calls an optimizer."""
    is_due = jax.tree.leaves(grads)[0].sum() > 0
    apply = functools.partial(update_and_apply, tx)
    return jax.lax.cond(
        is_due, apply, lambda _, state, params: (params, state), grads, state, params
    )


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
        elif name not in inner and re.search(r" (fusion|fusion-start|custom-call|copy)\(", line):
            found.append(line)
    return [line for line in found if "AllocateBuffer" not in line]


def kernels(compiled: Any) -> list[str]:
    """The launches that are ours. XLA may wrap one in a fusion with the slices that it takes."""
    ours = "mosaic_gpu|tpu_custom_call|pallas_kernels_"
    lines = compiled.as_text().splitlines()
    return [line for line in lines if " custom-call(" in line and re.search(ours, line)]


def backend_of(compiled: Any) -> str:
    """It is "kernel" if any of ours runs in the program, and else "xla"."""
    return "kernel" if kernels(compiled) else "xla"


def temporary_bytes_per_parameter(compiled: Any, params: Any) -> float:
    size = sum(math.prod(x.sharding.shard_shape(x.shape)) for x in jax.tree.leaves(params))
    return compiled.memory_analysis().temp_size_in_bytes / size


class _Array(NamedTuple):
    dtype: str
    size: int

    @property
    def nbytes(self) -> int:
        return self.size * int(re.sub(r"\D", "", self.dtype) or 8) // 8


def _arrays(types: str, *, with_side: int | None = None) -> list[_Array]:
    found = re.findall(r"(pred|[a-z]+\d+)\[([\d,]*)\]", types)
    shapes = ((dtype, [int(x) for x in sides.split(",") if x]) for dtype, sides in found)
    return [_Array(x, math.prod(shape)) for x, shape in shapes if with_side in (None, *shape)]


def _results_and_operands(compiled: Any, lines: list[str]) -> Iterator[tuple[list[_Array], ...]]:
    types = dict(re.findall(r"%([\w.-]+) = (.*?) [a-z][\w-]*\(", compiled.as_text()))
    for line in lines:
        result, operands = re.search(r" = (.*?) [a-z][\w-]*\((.*?)\)(?:,|$)", line).groups()
        # cuBLAS returns its workspace as a second result.
        result = result.rpartition(", s8[")[0] or result if "cublas" in line else result
        if " fusion-start(" in line:  # Its type repeats those of its operands first.
            result = result.partition("), ")[2]
        names = re.findall(r"%([\w.-]+)", operands)
        yield _arrays(result), _arrays(" ".join(types[name] for name in names))


def bytes_moved(compiled: Any, only: list[str] | None = None) -> int:
    """The bytes of the operands and results of every launch. A loop's launches count once."""
    each = _results_and_operands(compiled, only or launches(compiled))
    return sum(x.nbytes for results, operands in each for x in results + operands)


def bytes_moved_by_layer(compiled: Any, layers: int) -> int:
    """The same for a program whose loops all scan over this many layers, with each round counted.

    In a round, a launch touches one layer of a stacked array, unless it is a copy.
    """
    text, lines, ours = compiled.as_text(), launches(compiled), kernels(compiled)
    loops = re.findall(r" = (\(.*\)) while\(.*body=%([\w.-]+)", text)
    carried = {x for types, _ in loops for x in _arrays(types, with_side=layers)}
    bodies = (re.search(rf"^%{re.escape(name)} .*?^}}", text, re.M | re.S)[0] for _, name in loops)
    looped = {line for body in bodies for line in body.splitlines()}
    total = 0
    for line, (results, operands) in zip(
        lines, _results_and_operands(compiled, lines), strict=True
    ):
        is_copy = "copy" in line.partition("=")[0]
        stacked = results if line in ours else () if is_copy else carried
        if line not in ours:  # To write a layer in place, it need not read the old one.
            operands = [x for x in operands if x not in stacked or x not in results]
        rounds = layers if line in looped else 1
        total += sum(x.nbytes * (1 if x in stacked else rounds) for x in results + operands)
    return total


def peak_bytes(compiled: Any) -> int:
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return held - memory.alias_size_in_bytes


def parameters(model: Model, dtype: str, device: str) -> Any:
    return model.types(dtype, jax.sharding.make_single_device_sharding(devices(device)[0]))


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


def split_shardings(model: Model, count: int, axis_type: jax.sharding.AxisType) -> Any:
    """Each matrix is split along its second last axis over this many H100s, as under FSDP."""
    mesh = jax.sharding.Mesh(devices("h100", count), ("x",), axis_types=(axis_type,))

    def sharding(x: jax.ShapeDtypeStruct) -> jax.NamedSharding:
        is_large = x.ndim > 1 and x.size > 2**20
        return jax.NamedSharding(mesh, jax.P(*[None] * (x.ndim - 2), "x") if is_large else jax.P())

    return jax.tree.map(sharding, parameters(model, "float32", "h100"))


def split_types(tx: Any, model: Model, dtype: str, shardings: Any) -> tuple[Any, Any]:
    """The parameters, and their state split like them."""

    def placed(x: Any, sharding: jax.NamedSharding) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    params = jax.tree.map(placed, parameters(model, dtype, "h100"), shardings)
    whole = jax.tree.leaves(shardings)[0].update(spec=jax.P())
    by_shape = {x.shape[:-1]: x.sharding for x in jax.tree.leaves(params)}
    state = jax.eval_shape(tx.init, params)
    return params, jax.tree.map(lambda x: placed(x, by_shape.get(x.shape[:-1], whole)), state)


def step_on_mesh(step: Any, tx: Any, model: Model, dtype: str, shardings: Any) -> Any:
    """`whole_step`, with a sequence for each device."""
    params, state = split_types(tx, model, dtype, shardings)
    mesh = jax.tree.leaves(shardings)[0].mesh
    rows = jax.NamedSharding(mesh, jax.P("x"))
    batch = jax.ShapeDtypeStruct((mesh.size, *model.batch.shape[1:]), "int32", sharding=rows)

    def train(params: Any, state: Any, batch: jax.Array) -> Any:
        return step(tx, jax.grad(model.loss)(params, batch), state, params)

    homes = jax.tree.map(lambda x: x.sharding, (params, state))
    jitted = jax.jit(train, donate_argnums=(0, 1), out_shardings=homes)
    return jitted.lower(params, state, batch).compile()
