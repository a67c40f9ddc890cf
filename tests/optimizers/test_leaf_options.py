"""`lr_scale` as an array, and `state_dtype` that differs by leaf."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext
from benchmarks.storage import FIVE_BYTES
from optax_ext import interop
from tests.helpers import (
    OPTAX_VERSION,
    assert_close,
    assert_identical,
    assert_same_up_to_ties,
    random_tree,
    train,
    types,
)

BY_LAYER = np.array([0, 0.5, 1]).reshape(3, 1, 1)


def test_each_stacked_layer_moves_at_its_own_rate(route):
    tx = optax_ext.adam(0.1, lr_scale=BY_LAYER)
    new, _ = train(tx, jnp.zeros((3, 2, 4)), [jnp.ones((3, 2, 4))], route)
    assert_close(new[:, 1, 2], jnp.array([0, -0.05, -0.1]))


@pytest.mark.parametrize(("dtype", "storage"), [("float32", {}), ("bfloat16", FIVE_BYTES)], ids=str)
def test_a_rate_for_each_layer_keeps_the_kernel(dtype, storage, kernel):
    shapes = {"whole": (3, 16, 128), "ragged": (3, 48, 45), "plain": (8, 128)}
    scales = {"whole": BY_LAYER, "ragged": 1 - BY_LAYER, "plain": 0.3}
    params = random_tree(shapes, dtype)
    factory = functools.partial(optax_ext.adamw, 0.01, lr_scale=scales, **storage)
    gradients = [random_tree(shapes, dtype, seed) for seed in (1, 2)]
    assert {x.backend for x in optax_ext.explain(factory(**kernel), params).leaves} == {
        kernel["backend"]
    }
    assert_same_up_to_ties(
        train(factory(**kernel), params, gradients),
        train(factory(backend="xla"), params, gradients),
    )


def test_under_fuse_a_factor_for_each_layer_keeps_the_kernel_too(kernel):
    chain = optax.chain(optax.sgd(0.1, 0.9), optax.stateless(lambda x, _: x * BY_LAYER.astype("f")))
    params, tx = random_tree({"w": (3, 8, 128)})["w"], optax_ext.fuse(chain, **kernel)
    (leaf,) = optax_ext.explain(tx, params).leaves
    assert (leaf.backend, "XLA" in leaf.reason) == (kernel["backend"], False)
    assert_close(train(tx, params, [params] * 2)[0], train(chain, params, [params] * 2)[0])


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("shape", [(4,), (5, 1), (3, 5, 4), (1, 1)], ids=str)
def test_any_array_that_broadcasts_scales_the_step_and_the_decay(shape, dtype):
    params = random_tree({"w": (3, 5, 4)}, dtype)
    scale = np.random.default_rng(0).uniform(size=shape).astype("float32")
    whole, _ = train(optax_ext.adamw(0.1, weight_decay=0.5), params, [params])
    scaled, _ = train(optax_ext.adamw(0.1, weight_decay=0.5, lr_scale=scale), params, [params])
    assert_close(scaled["w"] - params["w"], scale * np.asarray(whole["w"] - params["w"]))


def test_explain_says_why_an_array_along_another_axis_goes_to_xla(on_cpu):
    (leaf,) = optax_ext.explain(optax_ext.adam(0.1, lr_scale=np.ones(4)), jnp.ones((3, 4))).leaves
    assert (leaf.backend, leaf.reason) == (
        "xla",
        "its lr_scale varies along more than the first axis",
    )


@pytest.mark.every_version
def test_it_may_be_injected_and_follows_lazy_rows():
    factory = optax.inject_hyperparams(optax_ext.adam, "lazy", hyperparam_dtype=jnp.float32)
    tx = factory(0.1, lr_scale=jnp.arange(4.0)[:, None], lazy=True)
    grad = optax_ext.RowGrad(jnp.array([3, 1]), jnp.ones((2, 2)))
    assert_close(train(tx, jnp.zeros((4, 2)), [grad])[0][:, 0], jnp.array([0, -0.1, 0, -0.3]))


@pytest.mark.every_version
@pytest.mark.parametrize("factory", [optax_ext.adam, optax_ext.adadelta, optax_ext.muon])
def test_injection_never_truncates_the_rate_to_the_ids_of_rows(factory):
    options = {"matrices": False} if factory is optax_ext.muon else {}
    tx, params = optax.inject_hyperparams(factory)(0.1, **options), jnp.zeros((4, 2))
    grad = optax_ext.RowGrad(jnp.array([3, 1]), jnp.ones((2, 2)))
    try:
        assert train(tx, params, [grad])[0][3, 0] < 0
    except ValueError as error:
        assert "hyperparam_dtype=jnp.float32" in str(error)
        assert OPTAX_VERSION < (0, 2, 9)


@pytest.mark.parametrize("spec", [jax.P("x"), jax.P(None, "x")], ids=str)
def test_it_is_split_with_its_leaf(spec, on_cpu):
    mesh = jax.make_mesh(
        (2,), ("x",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2]
    )
    params = random_tree({"w": (4, 6, 8)})
    tx = optax_ext.adam(0.1, lr_scale=np.arange(4.0).reshape(4, 1, 1))
    split = jax.device_put(params, jax.NamedSharding(mesh, spec))
    assert_close(train(tx, split, [split])[0], train(tx, params, [params])[0])


@pytest.mark.parametrize(
    ("scale", "message"),
    [
        (np.ones(3), r"lr_scale at \['w'\] has shape \(3,\).*\(3, 4\).*reshape it to \(3, 1\)"),
        (np.ones((1, 3, 4)), "does not broadcast"),
        (np.array([[1], [-1], [0]]), r"lr_scale at \['w'\]=-1 must be finite and at least 0"),
        (np.array([[1], [np.nan], [0]]), "must be finite"),
    ],
)
def test_an_array_that_does_not_fit_is_refused(scale, message):
    params = {"w": jnp.ones((3, 4))}
    with pytest.raises(ValueError, match=message):
        train(optax_ext.adam(0.1, lr_scale=scale), params, [params])


FRONT_ENDS = {
    "adam": functools.partial(optax_ext.adam, 0.01),
    "fuse": functools.partial(optax_ext.fuse, optax.adam(0.01)),
}
SHAPES = {"embedding": (64, 64), "half": (64, 64), "layers": (64, 64)}
DTYPES = {"embedding": None, "half": jnp.bfloat16, "layers": "int8"}


@pytest.mark.parametrize("name", FRONT_ENDS)
@pytest.mark.parametrize("option", [DTYPES, lambda _: DTYPES], ids=["tree", "function"])
def test_each_leaf_trains_as_under_its_own_state_dtype(name, option):
    params = random_tree(SHAPES)
    tx = FRONT_ENDS[name](state_dtype=option)
    new, state = train(tx, params, [params] * 3)
    mu = state.mu if name == "adam" else state.inner_state[0].mu
    assert [x.dtype for x in mu.values()] == ["float32", "bfloat16", "int8"]
    for leaf, dtype in DTYPES.items():
        alike, _ = train(FRONT_ENDS[name](state_dtype=dtype), params, [params] * 3)
        assert_close(new[leaf], alike[leaf])
    wide = FRONT_ENDS[name]()
    again = interop.convert(interop.convert(state, tx, wide, new), wide, tx, new)
    assert types(again) == types(state)
    assert_close(*(interop.convert(x, tx, wide, new) for x in (again, state)), rtol=0.13, atol=0)
    assert_identical(optax.tree.map_params(tx, lambda x: x, state), state)


@pytest.mark.parametrize("name", FRONT_ENDS)
def test_a_wrong_state_dtype_names_its_leaf(name):
    params, factory = random_tree(SHAPES), FRONT_ENDS[name]
    with pytest.raises(ValueError, match=r"state_dtype at \['half'\]='int2'"):
        factory(state_dtype=DTYPES | {"half": "int2"}).init(params)
    state = factory(state_dtype=DTYPES).init(params)
    with pytest.raises(ValueError, match=r"does not fit.*state_dtype.*half"):
        train(factory(state_dtype=DTYPES | {"half": None}), params, [params], state=state)
