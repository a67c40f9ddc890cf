"""Flax's and Equinox's training loops."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen, nnx
from flax.training import dynamic_scale, train_state

import optax_ext
import optax_ext.flax
from benchmarks.storage import FIVE_BYTES
from tests.helpers import assert_close, assert_identical, random_tree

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
