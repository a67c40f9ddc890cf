"""Arrays in host memory pass through the device a layer at a time, and give the same results."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.compute_on import compute_on

import optax_ext
from benchmarks.compiled import abstract, kernels, lower, peak_bytes, update_and_apply
from benchmarks.models import Model, llama_of
from benchmarks.offloaded import fetches_in_loops, host_bytes, offloaded_init, offloaded_step
from benchmarks.storage import FIVE_BYTES, THREE_BYTES
from tests.helpers import assert_same_up_to_ties, memory, on_host, random_tree

SHAPES = {"w": (4, 64, 64), "gain": (4, 64), "head": (64, 96)}
INPUT = np.random.default_rng(0).normal(size=(8, 64)).astype("float32")
OPTIMIZERS = {
    "adamw": optax_ext.adamw(0.01, clip_norm=0.1),
    "5 bytes": optax_ext.adamw(0.01, clip_norm=0.1, **FIVE_BYTES),
    "3 bytes": optax_ext.adamw(0.01, **THREE_BYTES),
    "fuse": optax_ext.fuse(optax.lion(0.01), **FIVE_BYTES),
    "accumulate": optax_ext.accumulate(optax_ext.adamw(0.01, clip_norm=0.1), 2),
}


def loss(params, x):
    def layer(x, weights):
        return jnp.tanh(x @ weights[0]) * weights[1][None], None

    x, _ = jax.lax.scan(
        jax.checkpoint(layer), x.astype(jnp.bfloat16), (params["w"], params["gain"])
    )
    return jnp.mean((x @ params["head"]).astype(jnp.float32) ** 2)


def train_step(tx, route):
    def train(params, state, x):
        if route == "value_and_step":
            return optax_ext.value_and_step(loss, tx)(params, state, x)[1:]
        apply = optax_ext.step if route == "step" else update_and_apply
        return apply(tx, jax.grad(loss)(params, x), state, params)

    return jax.jit(train)


@pytest.mark.parametrize(
    ("name", "route", "weights_too"),
    [
        *((name, "value_and_step", True) for name in OPTIMIZERS),
        ("5 bytes", "update", False),
        ("3 bytes", "step", False),
    ],
)
def test_the_results_equal_those_on_the_device(name, route, weights_too):
    tx, params = OPTIMIZERS[name], random_tree(SHAPES, "bfloat16", 0)
    x, train = INPUT, train_step(tx, route)
    expected = params, tx.init(params)
    actual = on_host(params) if weights_too else params, tx.init(on_host(params))
    for _ in range(2):
        expected, actual = train(*expected, x), train(*actual, x)
    assert memory(actual[0]) == {"pinned_host" if weights_too else "device"}
    assert memory(actual[1]) == {"pinned_host"}
    assert not np.array_equal(expected[0]["w"], params["w"])
    assert_same_up_to_ties(actual, expected)


@pytest.mark.parametrize("route", ["update", "value_and_step"])
def test_muon_takes_its_state_from_the_host_a_layer_at_a_time(route):
    params = random_tree(SHAPES, "bfloat16", 0)
    marks = optax_ext.matrices_of(loss, params, INPUT)
    tx = optax_ext.muon(0.01, matrices=marks, clip_norm=1.0, **FIVE_BYTES)
    train, state = train_step(tx, route), tx.init(on_host(params))
    assert "a layer at a time" in optax_ext.explain(tx, params, state=state).fetches["['w']"]
    actual = train(params, state, INPUT)
    assert memory(actual[1]) == {"pinned_host"}
    assert_same_up_to_ties(actual, train(params, tx.init(params), INPUT))


def test_the_metrics_keep_every_rate():
    params = random_tree(SHAPES, "bfloat16", 0)
    marks = optax_ext.matrices_of(loss, params, INPUT)
    muon = optax_ext.muon(0.5, matrices=marks, others=optax_ext.adam(0.25))
    tx = optax_ext.dynamic_loss_scale(optax_ext.accumulate(muon, 2))
    rates = jax.jit(
        lambda x: optax_ext.step_with_metrics(tx, params, x, params)[2]["learning_rate"]
    )
    assert rates(tx.init(on_host(params))) == (0.5, 0.25)


def test_state_that_is_split_over_an_explicit_mesh_streams_too():
    mesh = jax.make_mesh((2,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))
    split = jax.NamedSharding(mesh, jax.P(None, None, "x"))
    params = jax.device_put(random_tree(SHAPES, "bfloat16")["w"], split)
    tx = OPTIMIZERS["5 bytes"]
    actual, expected = (
        jax.jit(functools.partial(update_and_apply, tx))(params, tx.init(x), params)
        for x in (on_host(params), params)
    )
    assert memory(actual[1]) == {"pinned_host"}
    assert_same_up_to_ties(actual, expected)


def test_weights_that_the_loss_casts_are_still_fetched_by_layer():
    tx, params = OPTIMIZERS["adamw"], random_tree(SHAPES, "float32", 0)
    x = INPUT

    def casting(params):
        return loss(optax.tree.cast(params, jnp.bfloat16), x)

    train = jax.jit(optax_ext.value_and_step(casting, tx))
    assert_same_up_to_ties(*(train(own, tx.init(own)) for own in (on_host(params), params)))
    report = optax_ext.explain(tx, on_host(params), loss_of=casting)
    assert report.fetches["['w']"] == "a layer at a time"


def test_explain_counts_both_memories_and_says_what_is_fetched_whole():
    tx, params = OPTIMIZERS["5 bytes"], random_tree(SHAPES, "bfloat16", 0)
    state = tx.init(on_host(params))
    report = optax_ext.explain(tx, params, state=state)
    arrays = jax.tree.leaves((params, state))
    assert report.host_bytes == sum(x.nbytes for x in arrays if memory(x) == {"pinned_host"})
    assert report.device_bytes == sum(x.nbytes for x in arrays) - report.host_bytes
    assert report.fetches["['w']"] == "a layer at a time"
    assert "no stack of layers" in report.fetches["['head']"]
    assert f"{report.host_bytes:,} on the host" in repr(report)
    assert optax_ext.explain(tx, params).host_bytes == 0

    trusting = optax_ext.fuse(optax.lamb(0.01))
    report = optax_ext.explain(trusting, params, state=trusting.init(on_host(params)))
    assert report.fetches["['w']"].endswith("its optimizer is not elementwise")


def test_orbax_restores_into_host_memory(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    tx, params = OPTIMIZERS["5 bytes"], on_host(random_tree(SHAPES, "bfloat16", 0))
    run = params, tx.init(params)
    target = jax.tree.map(ocp.utils.to_shape_dtype_struct, run)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", run)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "run", target)
    assert memory(restored) == {"pinned_host"}
    assert_same_up_to_ties(restored, run)

    params = random_tree(SHAPES, "bfloat16", 0)
    expected = train_step(tx, "step")(params, run[1], INPUT)
    later = jax.jit(train_step(tx, "step"), donate_argnums=1)(params, restored[1], INPUT)
    assert memory(later[1]) == {"pinned_host"}
    assert_same_up_to_ties(later, expected)


@pytest.mark.every_version
def test_a_step_compiles_ahead_on_the_shardings_of_a_fresh_state():
    tx, params = OPTIMIZERS["5 bytes"], random_tree(SHAPES, "bfloat16", 0)
    run = params, tx.init(on_host(params))
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), run)
    train = jax.jit(train_step(tx, "value_and_step"), donate_argnums=(0, 1))
    assert memory(train.lower(*types, INPUT).compile()(*run, INPUT)[1]) == {"pinned_host"}

    device = jax.sharding.make_single_device_sharding(jax.local_devices()[0])
    host = device.with_memory_kind("pinned_host")
    unnamed = jax.tree.map(lambda x: x.update(sharding=host if x.ndim else device), types[1])
    with pytest.raises(ValueError, match=r"host memory.*NamedSharding"):
        train.lower(types[0], unnamed, INPUT)


@pytest.mark.parametrize(
    "tx",
    [
        optax_ext.muon(0.01, matrices=True, state_dtype="int8"),
        optax_ext.fuse(optax.lamb(0.01), state_dtype="int8"),
    ],
)
def test_codes_on_the_host_serve_an_update_that_is_not_elementwise(tx):
    def scanned(stack):
        x = jnp.ones((2, 40), jnp.bfloat16)
        return (
            jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stack)[0].astype("float32").sum()
        )

    stack = random_tree({"w": (3, 40, 40)}, "bfloat16", scale=0.1)["w"]
    train = jax.jit(optax_ext.value_and_step(scanned, tx))
    assert_same_up_to_ties(*(train(x, tx.init(x)) for x in (on_host(stack), stack)))


LAYERS, WIDTH = 32, 2048
DEEP = Model(
    {"w": (LAYERS, WIDTH, WIDTH), "gain": (LAYERS, WIDTH), "head": (WIDTH, 96)},
    jax.ShapeDtypeStruct((8, WIDTH), jnp.float32),
    loss,
)
_STEP = functools.partial(offloaded_step, model=DEEP)


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize(
    ("name", "build", "on_device", "stored"),
    [
        ("5 bytes", functools.partial(_STEP, early=False), 4.6, 3.1),
        ("5 bytes", functools.partial(_STEP, early=True), 2.6, 3.1),
        ("5 bytes", functools.partial(_STEP, early=True, weights_on_host=True), 0.7, 5.15),
        ("accumulate", functools.partial(_STEP, early=True, weights_on_host=True), 2, 18.1),
    ],
)
def test_an_h100_holds_a_few_layers_and_the_host_no_copy(name, build, on_device, stored):
    program = build(OPTIMIZERS[name])
    assert kernels(program)
    assert peak_bytes(program) < on_device * LAYERS * WIDTH**2
    assert host_bytes(program) < stored * LAYERS * WIDTH**2


@pytest.mark.usefixtures("compiler")
def test_each_fetch_of_the_next_layer_overlaps_this_layers_work():
    model = llama_of(layers=8, width=512, mlp_width=1024, words=512, tokens=128)
    program = offloaded_step(OPTIMIZERS["3 bytes"], model, early=True, weights_on_host=True)
    # Each of 9 weights in the forward scan, and then again with its 3 arrays of state.
    assert fetches_in_loops(program) == {"all": 9 * 5, "overlapping": 9 * 5}


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("name", ["adamw", "5 bytes", "fuse", "accumulate"])
def test_making_the_state_needs_a_few_layers_of_the_device(name):
    assert peak_bytes(offloaded_init(OPTIMIZERS[name], DEEP)) < 0.7 * LAYERS * WIDTH**2


@pytest.mark.usefixtures("compiler")
def test_a_state_that_the_caller_fetches_whole_is_still_streamed():
    five = OPTIMIZERS["5 bytes"]

    def fetching(grads, state, params):
        return five.update(grads, jax.device_put(state, jax.memory.Space.Device), params)

    program = _STEP(optax.GradientTransformation(five.init, fetching), early=False)
    assert peak_bytes(program) < 4.6 * LAYERS * WIDTH**2


def test_no_loop_computes_the_next_layer_from_its_counter():
    """Some releases of XLA replace the index `min(i + 1, last)` of a slice by `i`."""
    tx, params = optax_ext.adam(0.1, backend="xla"), jnp.ones((4, 64, 64))
    step = jax.jit(functools.partial(update_and_apply, tx))
    text = step.lower(params, tx.init(on_host(params)), params).as_text()
    assert re.search(r"optimization_barrier .*: tensor<4xi32>, tensor<4xi32>", text)
    assert not re.search(r"minimum .*: tensor<i32>", text)


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("name", ["adamw", "5 bytes", "fuse"])
def test_an_update_that_the_host_computes_compiles_for_an_h100(name):
    def on_the_host(tx, *arguments):
        options = {"compute_type": "device_host", "out_memory_spaces": jax.memory.Space.Device}
        return compute_on(functools.partial(update_and_apply, tx), **options)(*arguments)

    program = lower(
        on_the_host, OPTIMIZERS[name], abstract([(64, 64)], "bfloat16", "h100")
    ).compile()
    assert "HostExecute" in program.as_text() and not kernels(program)
