"""State that lies elsewhere than its weights: split over replicated ones, or in host memory."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_ext
import optax_ext.flax
from benchmarks.compiled import devices, kernels
from benchmarks.storage import FIVE_BYTES
from tests.helpers import (
    EACH_CHIP,
    advance,
    assert_close,
    assert_same_up_to_ties,
    jitted_advance,
    memory,
    on_host,
    random_tree,
    train,
)

pytestmark = pytest.mark.every_version
SHAPES = {"w": (64, 128), "b": (16,)}
OPTIMIZERS = {
    "adamw": lambda **how: optax_ext.adamw(0.01, clip_norm=1.0, **how),
    "5 bytes": lambda **how: optax_ext.adamw(0.01, clip_norm=1.0, **FIVE_BYTES, **how),
    "accumulate": lambda **how: optax_ext.accumulate(
        optax_ext.adamw(0.01, clip_norm=1.0, **how), 2
    ),
    "fuse": lambda **how: optax_ext.fuse(optax.adamw(0.01), clip_norm=1.0, **how),
}
EACH = pytest.mark.parametrize("name", OPTIMIZERS)


def mesh_of(kind):
    return jax.make_mesh((8,), ("x",), (kind,), devices=jax.devices("cpu"))


def split(state, mesh):
    return jax.tree.map(lambda x: NamedSharding(mesh, P("x") if x.ndim else P()), state)


def assert_zero_1(params, state, shards=8):
    assert all(x.sharding.is_fully_replicated for x in jax.tree.leaves(params))
    for x in jax.tree.leaves(state):
        assert not x.ndim or x.sharding.shard_shape(x.shape)[0] * shards == x.shape[0]


def assert_only_gathers_weights_and_sums_the_norm(program, leaves):
    assert not re.search("all-to-all|collective-permute|reduce-scatter", program)
    gathered = "".join(re.findall(r"= (.*?) all-gather(?:-done)?\(", program))
    assert 1 <= gathered.count("[") <= leaves
    assert set(
        re.findall(r"\[(.*?)\]", "".join(re.findall(r"= (.*?) all-reduce(?:-start)?\(", program)))
    ) <= {"", "2"}


@EACH
@pytest.mark.parametrize(
    "how", ["explicit", "explicit, eager", "explicit, update", "automatic", "automatic, eager"]
)
def test_split_state_over_replicated_weights_gives_the_one_device_result(name, how, on_cpu):
    mesh = mesh_of(AxisType.Explicit if "explicit" in how else AxisType.Auto)
    tx, params, grads = OPTIMIZERS[name](), *(random_tree(SHAPES, "bfloat16", i) for i in range(2))
    route, state = "update" if "update" in how else "step", tx.init(params)
    expected = train(tx, params, [grads] * 2, route)
    homes = NamedSharding(mesh, P()), split(state, mesh)
    (params, state), grads = jax.device_put((params, state), homes), jax.device_put(grads, homes[0])

    def step(params, state, grads):
        extra = {"shardings": NamedSharding(mesh, P("x"))} if how == "automatic" else {}
        return advance(tx, route, grads, state, params, **extra)

    if "eager" not in how:
        step = (
            jax.jit(step, out_shardings=homes if how == "automatic" else None)
            .lower(params, state, grads)
            .compile()
        )
        assert kernels(step)
        assert_only_gathers_weights_and_sums_the_norm(step.as_text(), len(SHAPES))
    for _ in range(2):
        params, state = step(params, state, grads)
    assert_zero_1(params, state)
    assert_same_up_to_ties((params, state), expected)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=str)
def test_nnx_splits_the_state_by_optimizer_sharding(kind, on_cpu):
    with jax.set_mesh(mesh_of(kind)):
        weight = nnx.Param(
            jnp.ones((64, 128)), out_sharding=(None, None), optimizer_sharding=("x", None)
        )
        model = nnx.Dict(w=weight)
        optimizer = optax_ext.flax.Optimizer(model, optax_ext.adam(0.1), wrt=nnx.Param)
        update = nnx.jit(
            lambda model, optimizer: optimizer.update(model, nnx.state(model)) and None
        )
        assert "pallas_kernels" in update.lower(model, optimizer).as_text()
        update(model, optimizer)
    assert_zero_1(nnx.state(model), optimizer.opt_state)
    assert_close(model.w[...], jnp.full((64, 128), 0.9))


@EACH_CHIP
def test_split_state_compiles_for_four_chips(chip, compiler):
    mesh, tx = (
        Mesh(devices(chip, 4), ("x",), axis_types=(AxisType.Explicit,)),
        OPTIMIZERS["adamw"](),
    )
    params = [jax.ShapeDtypeStruct((4096, 1024), "bfloat16", sharding=NamedSharding(mesh, P()))] * 2
    state = jax.eval_shape(tx.init, params)
    state = jax.tree.map(
        lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), state, split(state, mesh)
    )
    step = jax.jit(lambda p, s, g: optax_ext.step(tx, g, s, p), donate_argnums=(0, 1))
    compiled = step.lower(params, state, params).compile()
    assert kernels(compiled)
    assert_zero_1(*compiled.out_info, shards=4)
    assert_only_gathers_weights_and_sums_the_norm(compiled.as_text(), 2)


@EACH
@pytest.mark.parametrize("jitted", [True, False])
def test_state_in_host_memory_stays_there(name, jitted, route):
    tx, params, grads = OPTIMIZERS[name](), *(random_tree(SHAPES, "bfloat16", i) for i in range(2))
    expected, state = (params, tx.init(params)), tx.init(on_host(params))
    assert memory(state) == {"pinned_host"}
    call = jitted_advance if jitted else advance
    for _ in range(2):
        expected = call(tx, route, grads, *expected[::-1])
        params, state = call(tx, route, grads, state, params)
    assert (memory(params), memory(state)) == ({"device"}, {"pinned_host"})
    assert_same_up_to_ties((params, state), expected)
    assert memory(optax_ext.get_masters(tx, state, params)) == {"device"}


def test_weights_in_host_memory_stay_there():
    tx, params = optax_ext.adam(0.1), on_host(jnp.ones(2))
    new, state = train(tx, params, [jnp.ones(2)])
    assert memory((new, state)) == {"pinned_host"}
    assert_close(new, jnp.full(2, 0.9))


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: optax_ext.fuse(tx, state_dtype="int8"),
        optax_ext.fuse,
        lambda tx: optax_ext.accumulate(tx, 1),
        lambda tx: optax_ext.dynamic_loss_scale(tx, 1),
    ],
    ids=["codes", "fuse", "accumulate", "loss scale"],
)
def test_the_state_of_a_wrapped_optimizer_keeps_the_mesh_of_weights_on_the_host(wrap, axis_type):
    mesh = jax.make_mesh((2,), ("x",), (axis_type,), devices=jax.devices("cpu")[:2])
    home = jax.NamedSharding(mesh, jax.P("x"), memory_kind="pinned_host")
    stack = home.update(spec=jax.P(None, "x"))
    tx = wrap(optax.lion(0.1, weight_decay=0))
    params = [
        jax.device_put(jnp.ones((64, 128)), home),
        jax.device_put(jnp.ones((2, 64, 64)), stack),
    ]
    state = tx.init(params)
    for x in (x for x in jax.tree.leaves(state) if x.ndim):
        assert x.sharding.is_equivalent_to({2: home, 3: stack}[x.ndim], x.ndim)
    new, _ = optax_ext.step(tx, params, state, params)
    assert [x.max() for x in jax.device_get(new)] == pytest.approx([0.9, 0.9])
