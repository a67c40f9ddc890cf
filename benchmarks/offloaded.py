"""Compiles steps whose arrays lie in the host memory of an H100 that is not there."""

import re
from typing import Any
from unittest import mock

import jax

import optax_ext
from benchmarks.compiled import devices, kernels, parameters, update_and_apply
from benchmarks.models import Model


class _OnHost(jax.NamedSharding):
    """A device that only compiles lists no kinds of memory, so `with_memory_kind` refuses."""

    memory_kind = "pinned_host"

    def __hash__(self) -> int:
        """Else JAX takes it for the same sharding on the device."""
        return super().__hash__() + 1


def placed(tree: Any, *, on_host: bool) -> Any:
    mesh = jax.sharding.Mesh(devices("h100"), ("x",), axis_types=(jax.sharding.AxisType.Auto,))

    def place(x: Any) -> jax.ShapeDtypeStruct:
        kind = _OnHost if on_host and x.ndim else jax.NamedSharding
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=kind(mesh, jax.P()))

    return jax.tree.map(place, tree)


def compiled(function: Any, *args: Any, results: Any, donated: tuple[int, ...] = ()) -> Any:
    """JAX cannot ask such a device where a program leaves its results, so it is told not to."""
    homes = jax.tree.map(lambda x: x.sharding, results)
    lowered = jax.jit(function, donate_argnums=donated, out_shardings=homes).lower(*args)
    check = "jax._src.interpreters.pxla._maybe_get_and_check_out_shardings"
    with mock.patch(check, lambda _, shardings, *args, **kwargs: shardings):
        return lowered.compile()


def _types(tx: Any, model: Model, *, weights_on_host: bool) -> tuple[Any, Any]:
    params = parameters(model, "bfloat16", "h100")
    state = jax.eval_shape(tx.init, params)
    return placed(params, on_host=weights_on_host), placed(state, on_host=True)


def offloaded_step(tx: Any, model: Model, *, early: bool, weights_on_host: bool = False) -> Any:
    """A whole step with the state on the host, through `value_and_step` or else `update`."""

    def train(params: Any, state: Any, batch: jax.Array) -> Any:
        if early:
            return optax_ext.value_and_step(model.loss, tx)(params, state, batch)[1:]
        return update_and_apply(tx, jax.grad(model.loss)(params, batch), state, params)

    stored = _types(tx, model, weights_on_host=weights_on_host)
    batch = placed(model.batch, on_host=False)
    return compiled(train, *stored, batch, results=stored, donated=(0, 1))


def offloaded_init(tx: Any, model: Model) -> Any:
    params, state = _types(tx, model, weights_on_host=True)
    return compiled(tx.init, params, results=state)


def fetches_in_loops(program: Any) -> dict[str, int]:
    """How many there are, and how many have a product or our kernel between start and end."""
    text, ours = program.as_text(), kernels(program)
    overlaps: dict[str, bool] = {}
    for name in re.findall(r"body=%([\w.-]+)", text):
        in_flight = set()
        for line in re.search(rf"^%{re.escape(name)} .*?^}}", text, re.M | re.S)[0].splitlines():
            if start := re.match(r" *%(dynamic-slice-start\S*) = \(\(\S*S\(5\)", line):
                in_flight.add(start[1])
                overlaps[start[1]] = False
            elif end := re.search(r"-done\(%(\S+)\)", line):
                in_flight.discard(end[1])
            elif line in ours or re.search("cublas|gemm", line):
                overlaps |= dict.fromkeys(in_flight, True)
    return {"all": len(overlaps), "overlapping": sum(overlaps.values())}


def host_bytes(program: Any) -> int:
    memory = program.memory_analysis()
    held = memory.host_argument_size_in_bytes + memory.host_output_size_in_bytes
    return held + memory.host_temp_size_in_bytes - memory.host_alias_size_in_bytes
