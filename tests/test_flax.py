"""Flax's and Equinox's training loops."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen, nnx, serialization
from flax.training import dynamic_scale, train_state

import optax_ext
import optax_ext.flax
from benchmarks.storage import FIVE_BYTES
from optax_ext import interop
from tests.helpers import advance, assert_close, assert_identical, random_tree

X = random_tree({"x": (8, 64)})["x"]


def nnx_run(optimizer_type, tx, dtype="float32", **extra):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(64, 64, param_dtype=dtype, rngs=rngs), nnx.Linear(64, 2, rngs=rngs)
    )
    optimizer = optimizer_type(model, tx, wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer):
        return optimizer.update(
            model, nnx.grad(lambda model: jnp.mean(model(X) ** 2))(model), **extra
        )

    updates = [step(model, optimizer) for _ in range(3)][-1]
    assert optimizer.step[...] == 3
    return nnx.to_pure_dict(nnx.state(model)), nnx.to_pure_dict(updates), optimizer


@pytest.mark.parametrize("optimizer_type", [nnx.Optimizer, optax_ext.flax.Optimizer])
def test_nnx_gives_the_optax_result(optimizer_type):
    def tx(library):
        adamw = library.adamw(
            0.01, eps=1e-3, weight_decay=0.1, mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p)
        )
        return optax.chain(optax.clip_by_global_norm(1.0), adamw)

    assert_close(nnx_run(optimizer_type, tx(optax_ext))[:2], nnx_run(nnx.Optimizer, tx(optax))[:2])


@pytest.mark.parametrize("optimizer_type", [nnx.Optimizer, optax_ext.flax.Optimizer])
@pytest.mark.parametrize(
    "options", [{}, dict(per_leaf_count=True, convention="paddle", **FIVE_BYTES)], ids=str
)
def test_nnx_takes_mixed_dtypes_and_forwards_the_skip(optimizer_type, options):
    tx = optax_ext.adam(0.01, eps=1e-3, **options)
    moved, _, optimizer = nnx_run(optimizer_type, tx, "bfloat16")
    still, _, skipping = nnx_run(optimizer_type, tx, "bfloat16", skip_update=True)
    assert (optimizer.opt_state.count[...], skipping.opt_state.skipped[...]) == (3, 3)
    assert_identical(still, nnx_run(nnx.Optimizer, optax.set_to_zero(), "bfloat16")[0])
    assert jnp.mean(moved["layers"][0]["kernel"] != still["layers"][0]["kernel"]) > 0.9


def test_our_wrappers_run_kernels_without_jit(kernel):
    tx = optax_ext.adam(0.25, **kernel)
    state = optax_ext.flax.TrainState.create(apply_fn=None, params={"w": jnp.ones(128)}, tx=tx)
    model = nnx.Dict(w=nnx.Param(jnp.ones(128)))
    optimizer = optax_ext.flax.Optimizer(model, tx, wrt=nnx.Param)
    assert isinstance(optimizer, nnx.Optimizer)
    assert isinstance(state, train_state.TrainState)
    optimizer.update(model, nnx.state(model))
    assert_close(
        [model.w[...], state.apply_gradients(grads=state.params).params["w"]],
        [jnp.full(128, 0.75)] * 2,
    )


def linen_state(state_type, tx):
    model = linen.Dense(2)
    state = state_type.create(apply_fn=model.apply, params=model.init(jax.random.key(0), X), tx=tx)
    return state, lambda params: jnp.mean(model.apply(params, X) ** 2)


@pytest.mark.parametrize("state_type", [train_state.TrainState, optax_ext.flax.TrainState])
def test_linen_with_dynamic_scale_gives_the_optax_result(state_type):
    def run(state, loss):
        @jax.jit
        def step(state, scale):
            scale, finite, _, grads = scale.value_and_grad(loss)(state.params)
            new = state.apply_gradients(grads=grads)
            return jax.tree.map(lambda a, b: jnp.where(finite, a, b), new, state), scale

        scale = dynamic_scale.DynamicScale()
        for _ in range(3):
            state, scale = step(state, scale)
        return state.params, state.step

    assert_close(
        run(*linen_state(state_type, optax_ext.adamw(0.01))),
        run(*linen_state(train_state.TrainState, optax.adamw(0.01))),
    )


def test_train_state_forwards_the_scale_and_the_skip():
    state, loss = linen_state(optax_ext.flax.TrainState, optax_ext.adam(0.01, eps=0.1))
    grads = jax.grad(loss)(state.params)
    scaled = state.apply_gradients(
        grads=optax.tree.scale(64, grads), grad_scale=64.0, apply_fn=None
    )
    assert_close(scaled.params, state.apply_gradients(grads=grads).params)
    assert scaled.apply_fn is None
    assert_identical(state.apply_gradients(grads=grads, skip_update=True).params, state.params)


def test_train_state_overwrites_fp8_statistics_with_their_gradients():
    tree = {"params": {"w": jnp.ones(2)}, "_overwrite_with_gradient": {"amax": jnp.ones(2)}}
    grads = optax.tree.scale(7.0, tree)
    ours, theirs = (
        state_type.create(apply_fn=None, params=tree, tx=optax_ext.adam(0.1)).apply_gradients(
            grads=grads
        )
        for state_type in (optax_ext.flax.TrainState, train_state.TrainState)
    )
    assert_close(ours.params, theirs.params)


@pytest.mark.parametrize("whole_model", [False, True])
def test_equinox_filtered_trees(whole_model):
    eqx = pytest.importorskip("equinox")
    model = eqx.nn.MLP(64, 2, 8, 1, key=jax.random.key(0))
    params = eqx.filter(model, eqx.is_inexact_array)
    grads = eqx.filter_grad(lambda model: jnp.mean(jax.vmap(model)(X) ** 2))(model)
    mask = jax.tree.map(lambda x: x.ndim > 1, params)
    tx, theirs = (
        library.adamw(0.01, weight_decay=0.1, mask=mask) for library in (optax_ext, optax)
    )
    expected = eqx.apply_updates(params, theirs.update(grads, theirs.init(params), params)[0])

    given, state = model if whole_model else params, tx.init(params)
    results = [
        step(tx, grads, state, given)[0]
        for step in (optax_ext.step, eqx.filter_jit(optax_ext.step))
    ]
    for new in (*results, eqx.apply_updates(given, tx.update(grads, state, given)[0])):
        assert_close(eqx.filter(new, eqx.is_inexact_array), expected)
        assert new.activation is given.activation


def test_importing_the_library_imports_no_framework():
    frameworks = {"flax", "equinox", "torch", "paddle"}
    code = f"import sys, optax_ext.interop; assert not {frameworks} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_our_optimizer_is_generic_and_returns_the_masters_change():
    model = nnx.Dict(w=nnx.Param(jnp.ones(2, "bfloat16")))
    optimizer = optax_ext.flax.Optimizer[nnx.Dict](model, optax_ext.adam(1e-3), wrt=nnx.Param)
    updates = optimizer.update(model, nnx.state(model))
    assert_close(jax.tree.leaves(updates), [jnp.full(2, -1e-3)], rtol=2**-7)


def test_options_may_be_trees_of_variables():
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0), kernel_init=nnx.initializers.ones)
    scales = jax.tree.map(lambda x: float(x.ndim), nnx.state(model, nnx.Param))
    optimizer = optax_ext.flax.Optimizer(model, optax_ext.adam(0.1, lr_scale=scales), wrt=nnx.Param)
    optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    assert_close((model.kernel[0, 0], model.bias[0]), (0.8, -0.1))


def test_the_state_of_an_nnx_optimizer_converts():
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    old, new = (optax.MultiSteps(optax_ext.adam(0.1, amsgrad=flag), 2) for flag in (False, True))
    optimizer = optax_ext.flax.Optimizer(model, old, wrt=nnx.Param)
    for _ in range(3):
        optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    state = interop.convert(optimizer.opt_state, old, new, nnx.state(model, nnx.Param))
    assert (state.mini_step, state.inner_opt_state.count) == (1, 1)
    assert_close(state.inner_opt_state.nu_max["bias"][...], jnp.full(2, 1e-3))


@pytest.mark.parametrize(
    "kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit], ids=str
)
@pytest.mark.parametrize("options", [dict(state_dtype="int8"), dict(per_leaf_count=True)], ids=str)
def test_sharding_names_stay_off_arrays_of_other_shapes(kind, options):
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices("cpu")[:4])):
        init = nnx.with_partitioning(nnx.initializers.ones, (None, "x"))
        model = nnx.Linear(64, 192, kernel_init=init, rngs=nnx.Rngs(0))
        optimizer = optax_ext.flax.Optimizer(model, optax_ext.adam(0.1, **options), wrt=nnx.Param)
        optimizer.update(model, nnx.state(model))
        assert_close(model.kernel[...], jnp.full((64, 192), 0.9))


@pytest.mark.parametrize(
    ("made", "used", "option"),
    [
        ({}, dict(state_dtype="int8"), "state_dtype"),
        (dict(state_dtype="int8"), {}, "state_dtype"),
        (dict(master_weights=None), {}, "master_weights"),
        ({}, dict(master_weights=None), "master_weights"),
        (dict(per_leaf_count=True), {}, "per_leaf_count"),
        (dict(amsgrad=True), {}, "amsgrad"),
        (dict(master_weights="int16"), {}, "master_weights"),
    ],
    ids=str,
)
def test_a_checkpoint_of_another_mode_names_the_option(made, used, option, route):
    params = {"w": jnp.ones((64, 64), "bfloat16")}
    tx, stored = optax_ext.adam(0.1, **used), optax_ext.adam(0.1, **made).init(params)
    # Without a target, Flax restores whatever the checkpoint holds.
    state = type(stored)(**serialization.msgpack_restore(serialization.to_bytes(stored)))
    with pytest.raises(ValueError, match=option):
        advance(tx, route, params, state, params)


def test_step_takes_a_whole_equinox_model_under_inject_hyperparams():
    eqx = pytest.importorskip("equinox")
    model = eqx.nn.MLP(2, 1, 4, 1, key=jax.random.key(0))
    tx, arrays = optax.inject_hyperparams(optax_ext.adam)(0.1), eqx.filter(model, eqx.is_array)
    for step in (optax_ext.step, eqx.filter_jit(optax_ext.step)):
        new, _ = step(tx, jax.tree.map(jnp.ones_like, arrays), tx.init(arrays), model)
        assert new.activation is model.activation
        assert_close(new.layers[0].weight, model.layers[0].weight - 0.1)
