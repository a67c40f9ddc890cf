"""Compact state: the formats alone, and training with them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_ext
from benchmarks.storage import EIGHT_BYTES, FIVE_BYTES
from optax_ext._src.formats import bits
from optax_ext._src.formats.log_codes import LogCodes
from optax_ext._src.formats.master_bits import MasterBits
from optax_ext._src.formats.ratio_codes import RatioCodes
from optax_ext.interop import convert
from pallas_kernels.backends.xla.whole import whole_tile
from tests.helpers import assert_identical, random_tree, repeat, train, wide

SHAPE = (64, 128)
SPECIAL = np.array(
    [0.0, -0.0, np.inf, -np.inf, np.nan, 3.4028235e38, 1.2e-38, 65504, 6e-8], np.float32
)
STORAGE = pytest.mark.parametrize("state_dtype", [None, "bfloat16", "int8"])


def any_floats():
    patterns = np.random.default_rng(0).integers(-(2**31), 2**31, 2**18).astype(np.int32)
    ties = patterns & -0x10000 | 0x8000
    return jnp.asarray(np.concatenate([patterns.view(np.float32), ties.view(np.float32), SPECIAL]))


def noise(shape):
    return bits.noise_at(jnp.arange(np.prod(shape), dtype=jnp.int32)).reshape(shape)


def assert_same_floats(actual, expected):
    actual, expected = np.asarray(actual, np.float32), np.asarray(expected, np.float32)
    assert_identical(*(np.where(np.isnan(x), np.float32(np.nan), x) for x in (actual, expected)))


def moments(state, options, params):
    """The state in float32."""
    return convert(
        state,
        optax_ext.adam(0.0, **options),
        optax_ext.adam(0.0, amsgrad=options.get("amsgrad", False)),
        params,
    )


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_rounding_to_nearest_is_the_conversion(dtype):
    x = any_floats()
    x = x[~(jnp.abs(x) < 1.2e-38)]  # CPUs and TPUs flush float32 subnormals.
    rounded = np.asarray(bits.round_to(x, dtype))
    with np.errstate(over="ignore", invalid="ignore"):
        assert_same_floats(rounded.astype(dtype), np.asarray(x).astype(dtype))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("value", [1.0001, -0.99995, 1.3e-7, 0.5])
def test_stochastic_rounding_picks_a_neighbour_without_bias(dtype, value):
    rounded = bits.round_to(jnp.full(2**18, value), dtype, noise(2**18))
    assert_identical(rounded.astype(dtype).astype("float32"), rounded)
    assert len(np.unique(rounded)) == (1 if value == 0.5 else 2)
    assert abs(wide(rounded).mean() - np.float32(value)) <= np.ptp(rounded) / 250


def test_sixteen_bits_give_back_every_float32():
    format, x = MasterBits(jnp.dtype("int16")), any_floats()
    weight, stored = format.encode(x, None)
    assert not np.any(np.asarray(weight).view(np.int32) & 0xFFFF)
    assert_same_floats(format.decode(weight, stored), x)


def test_eight_bits_round_without_bias_and_keep_special_values():
    format, x = MasterBits(jnp.dtype("int8")), jnp.full(2**18, 1.00001)
    decoded = wide(format.decode(*format.encode(x, noise(2**18))))
    assert np.abs(decoded - 1.00001).max() < 2**-15
    assert abs(decoded.mean() - wide(x[0])) < 2**-15 / 250
    special = jnp.asarray(SPECIAL[:5])
    assert_same_floats(format.decode(*format.encode(special, jnp.full(5, -1))), special)


@pytest.mark.parametrize("storage", [EIGHT_BYTES, FIVE_BYTES], ids=str)
def test_special_weights_survive_a_step(storage, backend, route):
    params = jnp.asarray(np.resize(SPECIAL[:5], 128), "bfloat16")
    new, _ = train(
        optax_ext.adamw(0.1, **storage, **backend), params, [jnp.zeros_like(params)], route
    )
    assert_same_floats(new, params)


def test_a_step_with_sixteen_bits_is_the_float32_step():
    params, steps = (
        random_tree({"w": SHAPE}, "bfloat16"),
        [random_tree({"w": SHAPE}, seed=i) for i in (1, 2, 3)],
    )
    new, state = train(optax_ext.adam(0.01, master_weights="int16"), params, steps)
    exact, _ = train(optax_ext.adam(0.01), {"w": params["w"].astype("float32")}, steps)
    joined = MasterBits(jnp.dtype("int16")).decode(new["w"].astype("float32"), state.master["w"])
    np.testing.assert_allclose(joined, exact["w"], rtol=3e-7, atol=1e-8)


@pytest.mark.parametrize("scale", [1e-33, 1e-13, 1.0, 1e37])
def test_codes_neither_underflow_nor_overflow(scale):
    tile, rng = whole_tile((8, 77)), np.random.default_rng(0)
    nu = jnp.asarray(scale * 10 ** rng.uniform(-4, 0, (8, 77)), "float32")
    mu = jnp.sqrt(nu) * jnp.asarray(
        rng.uniform(0.3, 1, nu.shape) * rng.choice([-1, 1], nu.shape), "float32"
    )
    for format, x, bound in ((LogCodes(), nu, None), (RatioCodes(), mu, nu)):
        decoded = format.decode(*format.encode(x, noise(x.shape), tile, bound)[:2], tile, bound)
        np.testing.assert_allclose(decoded, x, rtol=2**-4)
        again = format.decode(
            *format.encode(decoded, ~noise(x.shape), tile, bound)[:2], tile, bound
        )
        assert_identical(again, decoded)


@pytest.mark.parametrize("format", [LogCodes(), LogCodes(signed=True), RatioCodes()], ids=str)
def test_a_nan_stays_visible_and_spares_its_block(format):
    tile, x = whole_tile((32,)), jnp.ones(32).at[:3].set(jnp.array([np.nan, np.inf, 0]))
    decoded = format.decode(*format.encode(x, None, tile, jnp.ones(32)[0])[:2], tile, jnp.ones(32))
    assert not np.isfinite(decoded[:2]).any()
    assert_identical(decoded[2:], x[2:])


@pytest.mark.parametrize(
    ("storage", "most"), [({}, 14), (EIGHT_BYTES, 8), (FIVE_BYTES, 5.1)], ids=str
)
def test_bytes_for_each_parameter(storage, most):
    params, tx = jax.ShapeDtypeStruct((1024, 4096), "bfloat16"), optax_ext.adamw(0.1, **storage)
    arrays = [x for x in jax.tree.leaves(jax.eval_shape(tx.init, params)) if x.ndim]
    stored = sum(x.size * x.dtype.itemsize for x in arrays)
    assert most - 0.01 < 2 + stored / params.size <= most
    assert optax_ext.explain(tx, params).leaves[0].state_bytes == stored


def test_small_leaves_stay_float32():
    state = optax_ext.adam(0.1, state_dtype=jnp.int8).init([jnp.ones(4095), jnp.ones(4096)])
    assert [x.dtype for x in state.nu] == ["float32", "int8"]


@pytest.mark.parametrize(("storage", "limit"), [(EIGHT_BYTES, 0.02), (FIVE_BYTES, 0.1)], ids=str)
@pytest.mark.parametrize("rule", ["adamw", "amsgrad", "adadelta"])
def test_stays_close_to_the_float32_run(rule, storage, limit):
    def final(params, **storage):
        tx = optax_ext.adamw(1e-3, amsgrad=rule == "amsgrad", **storage)
        tx = optax_ext.adadelta(**storage) if rule == "adadelta" else tx
        return wide(
            repeat(tx, params, lambda i: scales * jax.random.normal(jax.random.key(i), SHAPE), 300)[
                0
            ]
        )

    scales = 10 ** jnp.asarray(np.random.default_rng(1).uniform(-4, 0, SHAPE))
    start = random_tree({"w": SHAPE}, "bfloat16", scale=0.02)["w"]
    exact = final(start.astype("float32"))
    assert np.linalg.norm(final(start, **storage) - exact) < limit * np.linalg.norm(
        exact - wide(start)
    )


@STORAGE
def test_the_second_moment_reaches_its_level(state_dtype):
    options, ones = dict(state_dtype=state_dtype), jnp.ones(SHAPE, "bfloat16")
    params, state = repeat(optax_ext.adam(1e-3, **options), ones, ones, 3000)
    assert moments(state, options, params).nu.mean() == pytest.approx(0.9503, abs=1e-3)


def test_tiny_gradients_take_the_float32_step(backend):
    zeros = jnp.zeros(SHAPE)
    coded, exact = (
        train(optax_ext.adam(1e-3, **options), zeros, [zeros + 5e-7, zeros])[0]
        for options in (dict(state_dtype="int8", **backend), {})
    )
    np.testing.assert_allclose(coded, exact, rtol=0.02)


@pytest.mark.parametrize("small", [0.0018, 1e-7, 1e-15])
def test_a_small_second_moment_never_becomes_zero(small, backend):
    zeros, tx = jnp.zeros(SHAPE), optax_ext.adam(1e-3, eps=1e-30, state_dtype="int8", **backend)
    params, state = train(tx, zeros, [zeros.at[:, 0].set(1).at[:, 1].set(small), zeros])
    assert moments(state, dict(state_dtype="int8"), params).nu[:, 1].min() > 0
    assert jnp.abs(params).max() < 2e-3


@STORAGE
def test_decay_goes_on_beside_a_steady_neighbour(state_dtype):
    options, steady = dict(state_dtype=state_dtype), jnp.zeros(SHAPE).at[:, ::32].set(1)
    plain, tx = optax_ext.adam(0.0), optax_ext.adam(0.0, **options)
    state = convert(plain.init(steady)._replace(nu=jnp.maximum(steady, 0.25)), plain, tx, steady)
    _, state = repeat(tx, steady, steady, 1000, state=state)
    assert moments(state, options, steady).nu[steady == 0].mean() == pytest.approx(0.0919, abs=1e-3)


@STORAGE
def test_the_maximum_does_not_creep(state_dtype):
    options, first = dict(amsgrad=True, state_dtype=state_dtype), random_tree({"w": SHAPE})["w"]
    tx = optax_ext.adam(0.0, b2=0.5, **options)
    _, early = train(tx, first, [first])
    _, late = repeat(tx, first, first / 4, 2000, state=early)
    assert_identical(*(moments(state, options, first).nu_max for state in (late, early)))


def test_noise_repeats_and_differs_by_seed_step_leaf_and_slot():
    def rounded_up(seed, count=0):
        ones = [jnp.ones(8192)] * 2
        # Both moments become the same value, halfway between two bfloat16s.
        beta = 1 - 0.5 * (1 + 2**-8)
        tx = optax_ext.adam(0.0, beta, beta, state_dtype="bfloat16", seed=seed)
        _, state = train(tx, ones, [ones], state=tx.init(ones)._replace(count=jnp.int32(count)))
        return [wide(x) > 0.5 for x in (state.mu[0], state.mu[1], state.nu[0])]

    assert_identical(rounded_up(0), rounded_up(0))
    draws = np.stack(
        [*rounded_up(0), rounded_up(1)[0], rounded_up(0, 1)[0], np.roll(rounded_up(0)[0], 1)]
    )
    assert np.abs(draws.mean(axis=1) - 0.5).max() < 0.03
    assert np.abs(np.corrcoef(draws) - np.eye(6)).max() < 0.05


def uniform(index, stream=0):
    """The noise that rounds the weight, or the slot of this number, from -1/2 to 1/2."""
    return np.asarray(bits.stream(bits.noise_at(index), stream)) / 2.0**32


def chi_square(a, b):
    """Over its degrees of freedom, on a grid of 16 by 16. Independent uniform noise gives 1."""
    counts = np.histogram2d(a, b, bins=16, range=[(-0.5, 0.5)] * 2)[0]
    return np.sum((counts - counts.mean()) ** 2 / counts.mean()) / 255


@pytest.mark.parametrize("stream", range(4))
def test_noise_is_independent_between_elements_steps_and_slots(stream):
    keys = bits.scramble(jnp.arange(2**16, dtype=jnp.int32))
    over_steps, in_one_step = keys, keys[7] + jnp.arange(2**16, dtype=jnp.int32)
    pairs = {"steps": (uniform(keys, stream), np.roll(uniform(keys, stream), 1))}
    for name, index in {"over steps": over_steps, "in one step": in_one_step}.items():
        own = uniform(index, stream)
        for lag in (1, 2, 3, 32, 768, 4096, 11008, 2**16, 2**20, 2**24):
            pairs[name, lag] = own, uniform(index + lag, stream)
        for other in range(stream):
            pairs[name, "slot", other] = own, uniform(index, other)
    assert {k: x for k, pair in pairs.items() if (x := chi_square(*pair)) > 1.4} == {}


@pytest.mark.parametrize("stream", range(3))
def test_rounding_errors_add_up_to_no_pattern_in_a_matrix(stream):
    rng, shape = np.random.default_rng(0), (256, 1024)
    index = jnp.arange(np.prod(shape), dtype=jnp.int32).reshape(shape)
    fractions, keys = rng.uniform(size=(16, *shape)), rng.integers(2**31, size=16)

    def largest_direction(noises):
        return np.linalg.norm((np.floor(fractions + noises) - fractions).sum(0), ord=2)

    ours = np.stack([uniform(index + int(key), stream) % 1 for key in keys])
    assert largest_direction(ours) < 1.05 * largest_direction(rng.uniform(size=fractions.shape))


@pytest.mark.parametrize("state_dtype", ["int8", "int4"])
def test_a_converted_negative_zero_is_zero(state_dtype):
    plain, tx, zeros = (
        optax_ext.adam(0.1),
        optax_ext.adam(0.1, state_dtype=state_dtype),
        jnp.zeros(SHAPE),
    )
    coded = convert(plain.init(zeros)._replace(nu=-zeros), plain, tx, zeros)
    assert not convert(coded, tx, plain, zeros).nu.any()


@pytest.mark.parametrize("nan", [0x7FC00000, 0x7FFFFFFF, -0x400000, -1])
@pytest.mark.parametrize("format", [LogCodes(), LogCodes(signed=True), RatioCodes()], ids=str)
def test_no_noise_rounds_a_nan_of_any_payload_away(format, nan):
    tile, x = whole_tile((32,)), jnp.ones(32).at[:16].set(np.int32(nan).view(np.float32))
    extremes = jnp.tile(jnp.array([0, -1], jnp.int32), 16)
    decoded = format.decode(*format.encode(x, extremes, tile, None)[:2], tile, None)
    assert_identical(jnp.where(jnp.isfinite(decoded), decoded, 0), jnp.nan_to_num(x))
    assert not np.isfinite(decoded[:16]).any()
