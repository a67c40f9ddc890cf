import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding

import optax_ext.flax
from optax_ext import accumulate, adam, fuse, get_masters, set_masters
from tests.helpers import assert_close, assert_identical, random_tree, train, types

EXACT = {"w": jnp.array([1.003, 0.5011]), "b": jnp.array([0.1]), "ids": jnp.arange(2)}
PARAMS = {"w": jnp.zeros(2, "bfloat16"), "b": jnp.zeros(1), "ids": jnp.zeros(2, "int32")}
GRADS = {"w": jnp.ones(2, "bfloat16"), "b": jnp.ones(1), "ids": None}
CHAINS = {
    "alone": lambda **how: adam(1e-4, **how),
    "nested": lambda **how: optax.chain(
        optax.identity(), optax.inject_hyperparams(adam, hyperparam_dtype="float32")(1e-4, **how)
    ),
    "partition": lambda **how: optax.partition(
        {0: adam(1e-4, **how), 1: adam(1e-4)}, dict(w=0, b=1, ids=1)
    ),
    "accumulate": lambda **how: accumulate(adam(1e-4, **how), 1),
    "fuse": lambda **how: fuse(optax.scale(-1e-4), **how),
}


@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize(
    ("master", "error"), [("float32", 0), ("int16", 0), ("int8", 2**-16), (None, 2**-8)]
)
@pytest.mark.parametrize("jitted", [False, True])
def test_weights_go_in_and_come_out_as_exactly_as_the_storage_allows(chain, master, error, jitted):
    tx = CHAINS[chain](master_weights=master)
    getter, setter = (
        jax.jit(f, static_argnums=0) if jitted else f for f in (get_masters, set_masters)
    )
    params, state = setter(tx, tx.init(PARAMS), PARAMS, EXACT)
    assert types((params, state)) == types((PARAMS, tx.init(PARAMS)))
    assert_identical(params["w"], EXACT["w"].astype("bfloat16"))
    assert_close(getter(tx, state, params), EXACT, rtol=error, atol=0)
    params, state = train(tx, params, [GRADS], state=state)
    assert_close(getter(tx, state, params)["w"], EXACT["w"] - 1e-4, rtol=3 * error, atol=1e-7)


def test_the_moments_stay_and_an_overwritten_weight_wins():
    tx = adam(0.1)
    params, before = train(tx, PARAMS, [GRADS])
    params, state = set_masters(tx, before, params, EXACT)
    assert_identical(state._replace(master=None), before._replace(master=None))
    assert_close(
        get_masters(tx, state, params | {"w": jnp.full(2, 7, "bfloat16")})["w"], np.full(2, 7)
    )


def test_plain_optax_has_only_the_weights():
    tx, params = optax.sgd(0.1), jnp.ones(2, "float16")
    assert_identical(get_masters(tx, tx.init(params), params), jnp.ones(2))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_each_leaf_keeps_its_sharding(kind):
    mesh = jax.make_mesh((8,), ("x",), (kind,), devices=jax.devices("cpu"))
    sharding, weights = NamedSharding(mesh, jax.P(None, "x")), random_tree({"w": (3, 16)})
    tx, params = (
        adam(0.1, master_weights="int16"),
        jax.device_put({"w": jnp.ones((3, 16), "bfloat16")}, sharding),
    )
    params, state = set_masters(tx, tx.init(params), params, jax.device_get(weights))
    exported = get_masters(tx, state, params)
    assert_identical(exported, weights)
    assert all(
        x["w"].sharding.is_equivalent_to(sharding, 2) for x in (params, state.master, exported)
    )


def test_nnx_and_equinox_models_are_taken_as_they_are():
    model = nnx.Dict(w=nnx.Param(PARAMS["w"]))
    optimizer = optax_ext.flax.Optimizer(model, adam(0.1), wrt=nnx.Param)
    weights = jax.tree.map(lambda _: EXACT["w"], nnx.state(model))
    params, optimizer.opt_state = set_masters(
        optimizer.tx, optimizer.opt_state, nnx.state(model), weights
    )
    nnx.update(model, params)
    assert_identical(
        get_masters(optimizer.tx, optimizer.opt_state, nnx.state(model))["w"][...], EXACT["w"]
    )

    eqx = pytest.importorskip("equinox")
    network = eqx.nn.Sequential(
        [eqx.nn.MLP(2, 1, 4, 1, dtype="bfloat16", key=jax.random.key(0)), eqx.nn.Dropout(0.5)]
    )
    state = adam(0.1).init(eqx.filter(network, eqx.is_inexact_array))
    assert get_masters(adam(0.1), state, network)[0].layers[0].weight.dtype == jnp.float32


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (EXACT | {"w": jnp.ones(3)}, r"shape \(3,\) at w"),
        ({"w": EXACT["w"]}, r"lacks \['b'\]"),
        (EXACT | {"other": jnp.ones(1)}, r"extra \['other'\]"),
    ],
)
def test_weights_that_do_not_fit_are_named(weights, message):
    with pytest.raises(ValueError, match=message):
        set_masters(adam(0.1), adam(0.1).init(PARAMS), PARAMS, weights)


@pytest.mark.parametrize(
    "other", [optax.sgd(0.1), adam(0.1, master_weights="int16"), optax_ext.adadelta()]
)
def test_another_optimizers_state_is_refused(other):
    with pytest.raises(ValueError, match="does not belong"):
        get_masters(adam(0.1), other.init(PARAMS), PARAMS)


def test_masters_of_rearranged_parameters_are_refused_unless_fuse_keeps_them():
    params, exact = {"w": PARAMS["w"]}, {"w": EXACT["w"]}
    tx = optax.flatten(adam(0.1))
    with pytest.raises(ValueError, match=r"rearranges.*fuse"):
        get_masters(tx, tx.init(params), params)
    tx = fuse(tx)
    params, state = set_masters(tx, tx.init(params), params, exact)
    assert_identical(get_masters(tx, state, params), exact)
