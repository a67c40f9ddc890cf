"""Within `shard_map`, a result that depends on how leaves are split is never guessed."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import P

import optax_ext
from optax_ext import with_shardings
from tests.helpers import advance, assert_close, assert_same_up_to_ties, random_tree, train

pytestmark = [pytest.mark.usefixtures("on_cpu"), pytest.mark.every_version]
CLIPPED = optax_ext.fuse(optax.sgd(1.0), clip_norm=1.0)
MUON = optax_ext.muon(1.0, matrices=True)


def mesh_of(*sizes):
    auto = (jax.sharding.AxisType.Auto,) * len(sizes)
    return jax.make_mesh(sizes, ("x", "y")[: len(sizes)], auto, devices=jax.devices("cpu"))


def first_step(tx, grads, specs, *, mesh=None, route="update", **how):
    def local(grads):
        zeros = optax.tree.zeros_like(grads)
        return advance(tx, route, grads, tx.init(zeros), zeros)[0]

    mesh = mesh or mesh_of(2)
    return jax.jit(jax.shard_map(local, mesh=mesh, in_specs=(specs,), out_specs=specs, **how))(
        grads
    )


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize(
    "tx",
    [
        CLIPPED,
        MUON,
        optax_ext.adam(1.0, skip_nonfinite=True),
        optax_ext.dynamic_loss_scale(optax.sgd(1.0)),
        optax_ext.accumulate(CLIPPED, 2),
    ],
)
def test_a_split_that_we_were_not_told_of_shows_both_remedies(tx, check_vma, route):
    with pytest.raises(ValueError, match=r"with_shardings\(tx, specs\).*\(tx, jax.P\(\)\)"):
        first_step(tx, jnp.ones((4, 4)), P("x"), route=route, check_vma=check_vma)


@pytest.mark.parametrize("sizes", [(2,), (2, 2)], ids=["all manual", "partly manual"])
@pytest.mark.parametrize(("told", "expected"), [(P(), [-0.5, -1]), (P("x"), [-0.005, -1])])
def test_each_remedy_gives_its_own_result(told, expected, sizes):
    tx, grads = with_shardings(CLIPPED, told), jnp.array([0.5, 100])
    steps = first_step(tx, grads, P("x"), mesh=mesh_of(*sizes), axis_names={"x"})
    assert_close(steps, jnp.array(expected), rtol=1e-4)


def test_gradients_that_every_device_shares_need_no_telling():
    assert_close(first_step(CLIPPED, jnp.array([3.0, 4]), P()), jnp.array([-0.6, -0.8]))


@pytest.mark.parametrize("check_vma", [True, False])
def test_muon_takes_matrices_of_one_shape_that_are_split_in_different_ways(check_vma):
    grads = random_tree({"experts": (2, 8, 16), "whole": (8, 16), "rows": (16, 16)})
    specs = {"experts": P("x"), "whole": P(), "rows": P("x")}
    steps = first_step(with_shardings(MUON, specs), grads, specs, check_vma=check_vma)
    assert_close(steps, train(MUON, optax.tree.zeros_like(grads), [grads])[0], atol=0.005)


@pytest.mark.parametrize(
    "tx",
    [
        optax_ext.adam(0.1, state_dtype="int8"),
        optax_ext.adam(0.1, state_dtype="int4"),
        optax_ext.fuse(optax.adam(0.1), state_dtype="int8"),
    ],
)
def test_a_shard_that_is_too_small_for_codes_keeps_those_of_its_leaf(tx):
    params = random_tree({"w": (8, 768)})
    run = params, tx.init(params)
    specs = jax.tree.map(lambda x: P(None, "x") if x.ndim else P(), run)
    told = with_shardings(tx, P(None, "x"))

    def local(params, state):
        return optax_ext.step(told, params, state, params)

    found = jax.jit(jax.shard_map(local, mesh=mesh_of(4), in_specs=specs, out_specs=specs))(*run)
    assert_same_up_to_ties(found, train(tx, params, [params]))


@pytest.mark.parametrize("follower", [optax.identity(), optax.scale(0.5)], ids=["last", "scaled"])
def test_told_shards_beside_a_whole_leaf_have_the_noise_and_the_metrics_of_one_device(follower):
    specs = {"split": jax.P("x"), "whole": jax.P()}
    inner = optax.chain(optax_ext.adam(0.1, state_dtype="bfloat16"), follower)
    params = {"split": jnp.arange(8.0), "whole": jnp.ones(3)}

    def step(tx, params):
        new, state, metrics = optax_ext.step_with_metrics(
            tx, params, tx.init(params), params, per_leaf=True
        )
        return (new, state[0].mu), metrics

    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "x")
    on_shards = jax.shard_map(
        lambda params: step(optax_ext.with_shardings(inner, specs), params),
        mesh=mesh,
        in_specs=(specs,),
        out_specs=((specs, specs), jax.P()),
    )
    assert_close(jax.jit(on_shards)(params), step(inner, params))
