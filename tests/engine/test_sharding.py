"""Sharded steps equal the one-device run, and move no arrays between devices."""

import functools
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_ext
from benchmarks.storage import EIGHT_BYTES, FIVE_BYTES
from tests.engine import distributed_run
from tests.helpers import (
    advance,
    assert_close,
    assert_same_up_to_ties,
    backend_options,
    random_tree,
    train,
)

SHAPES = dict(rows=(64, 64), columns=(32, 256), both=(64, 128), joint=(128, 40), whole=(5,))
SPECS = dict(rows=P("x"), columns=P(None, "y"), both=P("y", "x"), joint=P(("x", "y")), whole=P())
MESHES = {
    "explicit": (AxisType.Explicit,) * 2,
    "automatic": (AxisType.Auto,) * 2,
    "specs given": (AxisType.Auto,) * 2,
    "mixed": (AxisType.Explicit, AxisType.Auto),
}
OPTIMIZERS = {
    name: optax_ext.adamw(0.01, eps=1e-3, **options)
    for name, options in {
        "plain": dict(amsgrad=True, per_leaf_count=True),
        "8 bytes, clipped": dict(clip_norm=1.0, skip_nonfinite=True, **EIGHT_BYTES),
        "5 bytes": FIVE_BYTES,
    }.items()
}


pytestmark = pytest.mark.usefixtures("on_cpu")


def make_mesh(kind):
    return jax.make_mesh((2, 4), ("x", "y"), MESHES[kind], devices=jax.devices("cpu"))


def shardings_on(mesh, specs):
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)


def collectives(compiled):
    """The result type of each collective."""
    pattern = (
        r"= (.*?) (?:all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)[a-z-]*\("
    )
    return re.findall(pattern, compiled.as_text())


def assert_only_scalars_move(compiled, *, any_at_all):
    assert bool(collectives(compiled)) == any_at_all
    assert not any(re.search(r"\[\d", result) for result in collectives(compiled))


def assert_sharded_like(tree, shardings):
    for key, x in jax.tree.leaves_with_path(tree):
        assert not x.ndim or x.sharding.is_equivalent_to(shardings[key[-1].key], x.ndim), key


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("kind", MESHES)
def test_equals_the_one_device_run(kind, name, route):
    tx, shardings = OPTIMIZERS[name], shardings_on(make_mesh(kind), SPECS)
    whole = random_tree(SHAPES, "bfloat16"), random_tree(SHAPES, "bfloat16", 1)
    params, grads = (jax.device_put(tree, shardings) for tree in whole)
    state = jax.jit(tx.init)(params)
    assert_sharded_like(state, shardings)
    assert_sharded_like(tx.init(params), shardings)

    extra = dict(shardings=shardings) if kind == "specs given" else {}
    step = (
        jax.jit(functools.partial(advance, tx, route, **extra))
        .lower(grads, state, params)
        .compile()
    )
    assert_only_scalars_move(step, any_at_all="clipped" in name)
    result = step(grads, state, params)
    assert_sharded_like(result, shardings)
    assert_same_up_to_ties(result, train(tx, whole[0], [whole[1]], route))


def test_an_unjitted_step_reads_the_shardings_from_the_arrays():
    tx, shardings = OPTIMIZERS["5 bytes"], shardings_on(make_mesh("automatic"), SPECS)
    whole = random_tree(SHAPES, "bfloat16")
    params = jax.device_put(whole, shardings)
    result = optax_ext.step(tx, params, tx.init(params), params)
    assert_sharded_like(result, shardings)
    assert_same_up_to_ties(result, train(tx, whole, [whole]))


@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_shard_map_the_norm_is_global(check_vma):
    mesh, tx = (
        make_mesh("automatic"),
        optax_ext.adamw(0.01, eps=1e-3, clip_norm=1.0, skip_nonfinite=True),
    )
    params = random_tree(SHAPES)

    @jax.shard_map(mesh=mesh, in_specs=(SPECS,), out_specs=SPECS, check_vma=check_vma)
    def step(params):
        return optax_ext.step(tx, params, tx.init(params), params, shardings=SPECS)[0]

    sharded = jax.device_put(params, shardings_on(mesh, SPECS))
    compiled = jax.jit(step).lower(sharded).compile()
    assert_only_scalars_move(compiled, any_at_all=True)
    assert_close(compiled(sharded), train(tx, params, [params])[0])


def test_pmap_works():
    tx, params = optax_ext.adam(0.1), jnp.ones((8, 3))
    step = jax.pmap(lambda x: optax_ext.step(tx, x, tx.init(x), x)[0], devices=jax.devices("cpu"))
    assert_close(step(params), 0.9 * params)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("kind", ["explicit", "automatic", "specs given"])
def test_row_gradients_on_a_sharded_table(kind, lazy):
    tx, sharding = (
        optax_ext.adamw(0.1, lazy=lazy, **FIVE_BYTES),
        NamedSharding(make_mesh(kind), P("y", "x")),
    )
    tree = random_tree({"table": (64, 128), "rows": (6, 128)}, "bfloat16")
    grad = optax_ext.RowGrad(jnp.array([63, 0, 17, 17, -1, 64]), tree["rows"])
    table, extra = (
        jax.device_put(tree["table"], sharding),
        dict(shardings=sharding) if kind == "specs given" else {},
    )
    args = grad, tx.init(table), table
    step = jax.jit(functools.partial(optax_ext.step, tx, **extra)).lower(*args).compile()
    if kind != "automatic":
        assert_only_scalars_move(step, any_at_all=False)
    assert not any(re.search(r"\[(64|16),", result) for result in collectives(step))
    assert_same_up_to_ties(step(*args), train(tx, tree["table"], [grad]))


@pytest.mark.parametrize("kind", ["explicit", "automatic", "specs given"])
def test_shards_that_cut_through_blocks_give_the_same_codes(kind):
    tx, sharding = optax_ext.adamw(0.1, **FIVE_BYTES), NamedSharding(make_mesh(kind), P("x", "y"))
    whole = random_tree({"w": (64, 80)}, "bfloat16")["w"]
    params, extra = (
        jax.device_put(whole, sharding),
        dict(shardings=sharding) if kind == "specs given" else {},
    )
    step = jax.jit(functools.partial(optax_ext.step, tx, **extra))
    assert_same_up_to_ties(step(params, tx.init(params), params), train(tx, whole, [whole]))
    assert kind == "automatic" or "a multiple of 32 wide" in str(
        optax_ext.explain(tx, params, **extra)
    )


def test_the_interpreted_tpu_kernel_runs_on_each_shard():
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    whole = random_tree({"w": (8, 256)}, "bfloat16")
    params = jax.device_put(whole, NamedSharding(mesh, P(None, "x")))
    kernel = optax_ext.adamw(0.1, **EIGHT_BYTES, **backend_options("tpu") | dict(interpret=True))
    assert_same_up_to_ties(
        train(kernel, params, [params]), train(optax_ext.adamw(0.1, **EIGHT_BYTES), whole, [whole])
    )


def test_vmap_and_grad_on_an_explicit_mesh():
    def total(rate, params):
        tx = optax.chain(optax.scale(2.0), optax_ext.adam(rate, clip_norm=1.0))
        return optax_ext.step(tx, params, tx.init(params), params)[0].sum()

    with jax.set_mesh(make_mesh("explicit")):
        slopes = jax.jit(jax.vmap(jax.grad(total), (0, None)))(
            jnp.array([0.1, 0.2]), jnp.ones(16, out_sharding=P("y"))
        )
    assert_close(slopes, np.full(2, -16.0))


def test_two_processes_end_with_the_result_of_one(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.engine.distributed_run", address]
    processes = [
        subprocess.Popen([*command, str(i), tmp_path / f"{i}.npz"], cwd=Path(__file__).parents[2])
        for i in (0, 1)
    ]
    try:
        assert [process.wait(timeout=240) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    for i in (0, 1):
        assert_same_up_to_ties(
            dict(np.load(tmp_path / f"{i}.npz")), distributed_run.run(jax.devices("cpu")[:1])
        )
