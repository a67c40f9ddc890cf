"""4-bit state: its codes, how far it travels, and its way through every path."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from jax.sharding import AxisType

import optax_ext
from benchmarks.distance import (
    beside_a_loud_one,
    distance_ratio,
    distances,
    noisy,
    ratios_by_period,
    shrinking,
)
from benchmarks.storage import FIVE_BYTES, THREE_BYTES
from optax_ext import interop
from tests.helpers import assert_same_up_to_ties, jitted_advance, random_tree, train

SHAPES = {"stack": (2, 32, 96), "ragged": (70, 75), "small": (9,)}
GRADS = [random_tree(SHAPES, "bfloat16", seed) for seed in (1, 2, 3)]
PARAMS = random_tree(SHAPES, "bfloat16")


def as_the_manual_decodes(state, leaf):
    byte = np.asarray(state.mu[leaf]).astype(np.int32)
    mu_scale, nu_scale = (
        np.repeat(np.asarray(state.scales[k][leaf], np.int32), 32, -1)[..., : byte.shape[-1]]
        for k in ("mu", "nu")
    )
    below = 14 - (byte & 15)
    exponent = np.where(nu_scale < -113, 16 * nu_scale + 1948 - 4 * below, nu_scale - below)
    nu = np.where(byte & 15, 2.0**exponent, 0).astype(np.float32)
    unit = 2.0 ** np.floor(np.log2(nu, where=nu > 0, out=np.zeros_like(nu)) / 2)
    octaves, quarters = np.divmod(mu_scale, 4)
    return (byte >> 4) * 2.0**octaves * (1 + quarters * (quarters + 12) / 64) * unit, nu


def test_the_manual_defines_the_codes():
    tx, plain = optax_ext.adam(0.01, **THREE_BYTES), optax_ext.adam(0.01, master_weights=None)
    loud = [x | {"ragged": x["ragged"].at[:, 0].mul(1e3)} for x in GRADS]
    params, state = train(tx, PARAMS, loud)
    assert state.scales["nu"]["ragged"].min() < -113 < state.scales["nu"]["ragged"].max()
    floats = interop.convert(state, tx, plain, params)
    mu, nu = as_the_manual_decodes(state, "ragged")
    np.testing.assert_array_equal(floats.nu["ragged"], nu)
    np.testing.assert_array_equal(floats.mu["ragged"], mu)
    assert np.abs(mu).max() > 0.1


def test_it_takes_under_1_1_bytes_and_a_small_leaf_keeps_floats():
    params = {"large": jnp.zeros((64, 128), jnp.bfloat16), "small": jnp.zeros(9, jnp.bfloat16)}
    tx = optax_ext.adamw(0.01, **THREE_BYTES)
    large, small = optax_ext.explain(tx, params).leaves
    assert (large.state_bytes, small.state_bytes) == (64 * 128 * 17 // 16, 9 * 8)
    assert len(serialization.to_bytes(tx.init(params))) < 1.15 * 64 * 128


@pytest.mark.parametrize("master", [None, "int8", "float32"])
def test_each_kernel_equals_xla(kernel, master):
    options = {"state_dtype": "int4", "master_weights": master, "clip_norm": 1.0}
    actual, expected = (
        train(optax_ext.adamw(0.01, **options, **backend), PARAMS, GRADS[:2])
        for backend in (kernel, {"backend": "xla"})
    )
    assert_same_up_to_ties(actual, expected)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_split_run_equals_the_whole_one(axis_type):
    tx = optax_ext.adamw(0.01, **THREE_BYTES)
    mesh = jax.make_mesh((2,), ("x",), axis_types=(axis_type,))
    split = jax.NamedSharding(mesh, jax.P(None, "x"))
    params, grads = ({"stack": x["stack"]} for x in (PARAMS, GRADS[0]))
    expected = jitted_advance(tx, "update", grads, tx.init(params), params)
    params, grads = jax.device_put((params, grads), split)
    actual = jitted_advance(tx, "update", grads, tx.init(params), params)
    assert actual[1].mu["stack"].sharding.is_equivalent_to(split, 3)
    assert_same_up_to_ties(actual, expected)


def test_each_leaf_follows_its_own_choice():
    choices = {"stack": "int4", "ragged": "int8", "small": None}
    mixed, _ = train(optax_ext.adamw(0.01, state_dtype=choices), PARAMS, GRADS)
    for leaf, dtype in choices.items():
        alone, _ = train(optax_ext.adamw(0.01, state_dtype=dtype), PARAMS, GRADS)
        assert_same_up_to_ties(mixed[leaf], alone[leaf])


def test_it_travels_as_far_as_float32():
    assert 0.95 < distance_ratio(noisy, range(2000), "int4") < 1.05


def test_no_period_of_the_gradient_resonates_with_the_rounding():
    # Fibonacci numbers were the worst for a fixed turn, and powers of two could be for a round.
    periods = [2, 3, 8, 21, 34, 51, 55, 64, 89, 128, 144, 150]
    np.testing.assert_allclose(ratios_by_period(periods, "int4"), 1, atol=0.1)


def test_converting_rounds_each_moment_to_its_nearest_code():
    plain, tx = optax_ext.adam(0.01), optax_ext.adam(0.01, state_dtype="int4")
    loud = [x | {"stack": x["stack"].at[0, :, 0].multiply(1e3)} for x in GRADS]
    params, state = train(plain, PARAMS, loud)
    coded = interop.convert(state, plain, tx, params)
    back = interop.convert(coded, tx, plain, params)
    ratio = back.nu["stack"] / state.nu["stack"]
    is_wide = np.repeat(coded.scales["nu"]["stack"] < -113, 32, -1)
    assert ratio[~is_wide].min() >= 2 / 3 and ratio[~is_wide].max() <= 4 / 3
    assert ratio[is_wide].min() >= 1 / 4 and ratio[is_wide].max() <= 4
    error = (back.mu["stack"] - state.mu["stack"]) / np.sqrt(state.nu["stack"])
    assert np.abs(error).mean() < 0.1 * np.abs(state.mu["stack"] / np.sqrt(state.nu["stack"])).max()
    again = interop.convert(interop.convert(back, plain, tx, params), tx, plain, params)
    moves = back.mu["stack"] != 0
    np.testing.assert_array_equal(again.nu["stack"][moves], back.nu["stack"][moves])
    np.testing.assert_array_equal(again.mu["stack"], back.mu["stack"])


def test_each_block_of_mu_uses_nearly_all_codes_whatever_its_size():
    plain, tx = optax_ext.adam(0.01), optax_ext.adam(0.01, state_dtype="int4")
    mu = np.float32(2.0 ** np.linspace(-20, 20, 4001)[:, None] * np.linspace(-1, 1, 32))
    state = plain.init(mu)._replace(mu=jnp.asarray(mu), nu=jnp.ones_like(mu))
    codes = np.asarray(interop.convert(state, plain, tx, mu).mu) >> 4
    assert set(codes[:, -1]) == set(-codes[:, 0]) == {6, 7}


@pytest.mark.parametrize("value", [0.0, 1e-30, 1e18, np.inf, np.nan])
def test_an_extreme_gradient_spoils_no_neighbour(value):
    tx, params = optax_ext.adam(0.01, state_dtype="int4"), jnp.zeros((64, 64))
    new, _ = train(tx, params, [jnp.ones((64, 64)).at[0, 0].set(value)] * 3)
    assert np.isfinite(new[0, 0]) == np.isfinite(value)
    assert np.abs(new.ravel()[1:]).max() < 0.1
    assert new[1:].mean() == pytest.approx(-0.03, rel=0.1)


@pytest.mark.parametrize(
    "build",
    [
        lambda: optax_ext.adamw(0.01, amsgrad=True, state_dtype="int4"),
        lambda: optax_ext.adadelta(state_dtype="int4"),
        lambda: optax_ext.adam(0.01, b1=0.99, state_dtype="int4"),
        lambda: optax.inject_hyperparams(optax_ext.adam)(0.01, b1=0.99, state_dtype="int4").init(
            jnp.ones(2)
        ),
        lambda: optax_ext.adam(0.01, state_dtype="int4", rounding="nearest"),
        lambda: optax_ext.adam(0.01, state_dtype="int4", mu_dtype="float32"),
        lambda: optax_ext.fuse(optax.lion(0.01), state_dtype="int4"),
        lambda: optax_ext.fuse(optax.lion(0.01), state_dtype={"a": "int4"}).init(
            {"a": jnp.ones(2)}
        ),
    ],
)
def test_what_cannot_train_in_it_names_int8(build):
    with pytest.raises(ValueError, match='"int8"'):
        build()


@pytest.mark.parametrize("other", [{"master_weights": None}, FIVE_BYTES | {"master_weights": None}])
def test_other_options_refuse_the_state_and_it_theirs(other):
    coded, plain = optax_ext.adam(0.01, **THREE_BYTES), optax_ext.adam(0.01, **other)
    for tx, maker in ((coded, plain), (plain, coded)):
        with pytest.raises(ValueError, match=r"state_dtype.*int4"):
            tx.update(GRADS[0], maker.init(PARAMS), PARAMS)


def test_a_loud_gradient_does_not_stall_its_block():
    @jax.jit
    def by_column(first, later):
        def gradient(number):
            return beside_a_loud_one(number, jnp.where(number, later, first))

        return distances(gradient, range(1000), state_dtype="int4")[:, 1:32].mean(0)

    for loud in ((100.0, 100.0), (1e3, 1e3), (1e4, 1e4), (1e5, 1.0)):
        np.testing.assert_allclose(by_column(*loud), 1000, rtol=0.25)


@pytest.mark.parametrize("b1", [0.9, 0.95])
def test_steps_keep_their_length_after_the_gradients_shrink(b1):
    assert 0.75 < distance_ratio(shrinking, range(8000, 10_000), "int4", b1=b1) < 1.25
