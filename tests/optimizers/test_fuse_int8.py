"""8-bit state for any optimizer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optax_ext
import optax_ext.flax
from benchmarks.compiled import abstract, kernels, lower, temporary_bytes_per_parameter
from optax_ext import fuse, interop
from optax_ext._src.formats.log_codes import LogCodes
from pallas_kernels.backends.xla.whole import whole_tile
from tests.helpers import (
    assert_close,
    assert_identical,
    assert_same_up_to_ties,
    random_tree,
    repeat,
    train,
)

SHAPES = {"whole": (33, 128), "ragged": (67, 77), "small": (5,)}
CODES = LogCodes(signed=True)


def as_the_manual_decodes(codes, scales):
    code, scale = codes.astype(np.int64), np.repeat(scales, 32, -1)[..., : codes.shape[-1]]
    size, scale = code & 127, scale.astype(np.int64)
    bits = ((scale >> 3) << 22) - ((126 - size) << (17 + (scale & 7)))
    return np.where(code < 0, -1, 1) * np.where(size, bits, 0).astype(np.int32).view(np.float32)


@pytest.mark.parametrize("scale", [1e-33, 1.0, 1e37])
def test_the_code_is_the_manuals_and_storing_again_changes_nothing(scale):
    rng, tile = np.random.default_rng(0), whole_tile((8, 77))
    x = (scale * 10 ** rng.uniform(-2, 0, (8, 77)) * rng.choice([-1, 0, 1], (8, 77))).astype(
        "float32"
    )
    noise = jnp.asarray(rng.integers(-(2**31), 2**31, x.shape), "int32")
    codes, scales, _ = CODES.encode(jnp.asarray(x), noise, tile, None)
    decoded = CODES.decode(codes, scales, tile, None)
    np.testing.assert_allclose(decoded, x, rtol=2**-4)
    np.testing.assert_array_equal(decoded, as_the_manual_decodes(*jax.device_get((codes, scales))))
    assert_identical(
        CODES.decode(*CODES.encode(decoded, ~noise, tile, None)[:2], tile, None), decoded
    )


def test_the_rounding_has_no_bias():
    x, tile = jnp.tile(jnp.linspace(-1.3, 0.9, 32), (20000, 1)), whole_tile((20000, 32))
    noise = jnp.asarray(np.random.default_rng(0).integers(-(2**31), 2**31, x.shape), "int32")
    decoded = CODES.decode(*CODES.encode(x, noise, tile, None)[:2], tile, None)
    np.testing.assert_allclose(np.mean(np.asarray(decoded, float), 0), x[0], rtol=1e-3)


def test_every_backend_gives_xlas_values(kernel, route):
    params = random_tree(SHAPES, "bfloat16")
    gradients = [random_tree(SHAPES, "bfloat16", seed) for seed in (1, 2)]
    # With this b1 the sum under the sign is exact, so no fused multiply-add can tip a tie.
    ours, xla = (
        fuse(optax.lion(0.01, b1=0.875), state_dtype="int8", **x)
        for x in (kernel, {"backend": "xla"})
    )
    assert_same_up_to_ties(
        train(ours, params, gradients, route), train(xla, params, gradients, route)
    )


@pytest.mark.parametrize(
    ("inner", "most"),
    [
        (optax.adam(0.01), 0.06),
        (optax.lion(0.001), 0.15),
        (optax.sgd(0.01, momentum=0.9), 0.06),
        (optax.adagrad(0.1), 0.03),
        (optax.lamb(0.01), 0.06),
        (optax.contrib.muon(0.01), 0.1),
        (
            optax.partition(
                {"a": optax.adam(0.01), "b": optax.set_to_zero()}, {"w": "a", "v": "b"}
            ),
            0.06,
        ),
    ],
    ids=["adam", "lion", "momentum", "adagrad", "lamb", "muon", "partition"],
)
def test_any_optimizer_stays_close_to_its_float32_run_in_about_a_byte(inner, most):
    params = random_tree({"w": (64, 128), "v": (3,)})

    def grads(number):
        return {"w": 0.3 + jax.random.normal(jax.random.key(number), (64, 128)), "v": jnp.ones(3)}

    tx = fuse(inner, state_dtype="int8")
    (new, state), (exact, _) = (repeat(x, params, grads, 60) for x in (tx, inner))
    assert np.linalg.norm(new["w"] - exact["w"]) < most * np.linalg.norm(exact["w"] - params["w"])
    codes = [x for x in jax.tree.leaves(state.inner_state) if x.shape == (64, 128)]
    assert {x.dtype.name for x in codes} == {"int8"}
    assert sum(x.nbytes for x in jax.tree.leaves(state.scales)) == len(codes) * 64 * 128 / 16


def test_a_skip_and_a_missing_gradient_leave_codes_and_scales_alone():
    params, tx = (
        random_tree(SHAPES),
        fuse(optax.adam(0.01), state_dtype="int8", skip_nonfinite=True),
    )
    params, state = train(tx, params, [params])
    _, skipped = train(tx, params, [optax.tree.scale(jnp.inf, params)], state=state)
    assert_identical(skipped._replace(skipped=state.skipped), state)
    _, later = train(tx, params, [optax.tree.scale(9, params) | {"whole": None}], state=state)
    assert_identical(later.scales["0/mu"]["whole"], state.scales["0/mu"]["whole"])
    assert not np.array_equal(later.scales["0/mu"]["ragged"], state.scales["0/mu"]["ragged"])
    assert optax.tree.get(later, "count") == 2


def test_converts_from_plain_optax_and_back_inside_accumulate():
    params, plain = random_tree(SHAPES), optax.adam(0.01)
    params, state = train(plain, params, [params] * 2)
    tx = optax_ext.accumulate(fuse(plain, state_dtype="int8"), 2)
    coded = interop.convert(state, plain, tx, params)
    assert jax.tree.structure(coded) == jax.tree.structure(tx.init(params))
    assert_close(interop.convert(coded, tx, plain, params), state, rtol=0.13, atol=0)
    with pytest.raises(ValueError, match=r"does not fit.*state_dtype"):
        train(fuse(plain), params, [params], state=coded.inner_state)


def test_shards_give_the_one_device_result(on_cpu):
    mesh = jax.make_mesh(
        (2,), ("x",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2]
    )
    params, tx = random_tree({"w": (64, 128)}), fuse(optax.lion(0.01), state_dtype="int8")
    split = jax.device_put(params, jax.NamedSharding(mesh, jax.P(None, "x")))
    new = train(tx, split, [split] * 2)
    assert new[1].scales["0/mu"]["w"].sharding.spec == jax.P(None, "x")
    assert_identical(new, train(tx, params, [params] * 2))


def test_trains_an_nnx_model():
    model, tx = nnx.Linear(64, 64, rngs=nnx.Rngs(0)), fuse(optax.lion(0.01), state_dtype="int8")
    params = nnx.as_pure(nnx.state(model))
    grads = nnx.clone(nnx.state(model))
    optimizer = optax_ext.flax.Optimizer(model, tx, wrt=nnx.Param)
    for _ in range(2):
        optimizer.update(model, grads)
    assert_close(model.kernel[...], train(tx, params, [params] * 2)[0]["kernel"])


def test_lion_is_in_place_on_an_h100(compiler):
    params = abstract([(4096, 4096), (1001, 777)], "bfloat16", "h100")
    compiled = lower(optax_ext.step, fuse(optax.lion(0.01), state_dtype="int8"), params).compile()
    assert len(kernels(compiled)) == 2
    assert temporary_bytes_per_parameter(compiled, params) < 0.1


def test_small_values_among_large_ones_of_both_signs_have_no_bias_either():
    x = np.tile(np.float32([1e20, -1.0] + [3.0, -5.0] * 15), (20000, 1))
    tile, noise = whole_tile(x.shape), np.random.default_rng(0).integers(-(2**31), 2**31, x.shape)
    decoded = CODES.decode(*CODES.encode(x, noise.astype("int32"), tile, None)[:2], tile, None)
    np.testing.assert_allclose(np.mean(np.asarray(decoded, float), 0), x[0], rtol=0.1)


@pytest.mark.parametrize(("factory", "most"), [(optax.adam, 0.06), (optax.lion, 0.04)])
def test_gradients_of_very_different_sizes_follow_the_float32_run(factory, most):
    rng = np.random.default_rng(1)
    start, goal = rng.normal(size=(2, 64, 256)).astype("float32")
    sizes = (100 ** rng.uniform(-1, 0, start.shape)).astype("float32")
    noise = rng.normal(size=(300, *start.shape)).astype("float32")

    def run(tx):
        def once(carry, noise):
            return optax_ext.step(tx, sizes * (carry[0] - goal + noise), *carry[::-1]), None

        return jax.lax.scan(once, (start, tx.init(start)), noise)[0][0]

    ours, exact = run(fuse(factory(1e-3), state_dtype="int8")), run(factory(1e-3))
    assert np.linalg.norm(ours - exact) <= most * np.linalg.norm(exact - start)


@pytest.mark.parametrize(
    "factory",
    [functools.partial(fuse, optax.adam(0.1)), functools.partial(optax_ext.adam, 0.1)],
    ids=["fuse", "adam"],
)
def test_a_gradient_whose_square_overflows_leaves_the_weights_finite(factory, backend):
    tx = factory(state_dtype="int8", **backend)
    ones = np.ones((32, 128), "float32")
    spike = np.where(np.arange(128) == 5, np.float32(1e21), ones)
    assert np.isfinite(train(tx, ones, [spike, ones, ones])[0]).all()
