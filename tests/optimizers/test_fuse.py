import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding

import optax_ext
import optax_ext.flax
from benchmarks import trees
from benchmarks.compiled import abstract, kernels, launches, lower, temporary_bytes_per_parameter
from optax_ext import RowGrad, fuse, get_masters
from optax_ext._src.optimizers.fuse.program import OPERATIONS
from tests.helpers import (
    EACH_CHIP,
    advance,
    assert_close,
    assert_identical,
    assert_same_up_to_ties,
    random_tree,
    repeat,
    train,
    types,
)

SHAPES = {"w": (8, 136), "b": (3,), "s": ()}
HALF = jnp.ones(256, "bfloat16")
LION = optax.lion(optax.linear_schedule(0.01, 0.02, 3), weight_decay=0.1)


def gradients(count, dtype="float32"):
    return [random_tree(SHAPES, dtype, seed) for seed in range(1, count + 1)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(optax_ext.adam(1e-3), optax.scale(0.5)),
        optax.chain(optax.adam(5e-4), optax.contrib.reduce_on_plateau(patience=999)),
        optax.chain(optax_ext.scale_by_adam(), optax.scale_by_learning_rate(5e-4)),
    ],
    ids=["scale", "plateau", "direction"],
)
@pytest.mark.parametrize("master", ["float32", "int16", "int8", None])
def test_16_bit_weights_move_whatever_comes_last(tx, master, route):
    params, _ = repeat(fuse(tx, master_weights=master), HALF, HALF, 200, route, value=1.0)
    assert_close(params.astype("float32").mean(), 0.9, rtol=2**-8)


def test_float16_weights_get_masters_too(route):
    tx, params = fuse(optax.sgd(1e-4)), jnp.ones(2, "float16")
    assert_close(repeat(tx, params, params, 100, route)[1].master, jnp.full(2, 0.99))


@pytest.mark.parametrize(
    ("rounding", "expected"), [("stochastic", 1 - 0.999**999), ("nearest", 0.25)]
)
def test_bfloat16_state_rounds_without_bias(rounding, expected):
    tx, params = fuse(optax.adam(0.0), state_dtype="bfloat16", rounding=rounding), jnp.ones(4096)
    nu = optax.tree.get(repeat(tx, params, params, 999)[1], "nu")
    assert nu.dtype == jnp.bfloat16
    assert_close(nu.astype("float32").mean(), expected, rtol=0.01)


@pytest.mark.parametrize(
    "inner", [LION, optax.adamw(0.01, mu_dtype="bfloat16"), optax_ext.adam(0.01)]
)
def test_compact_storage_is_the_same_on_every_backend(inner, kernel):
    factory = functools.partial(
        fuse, inner, master_weights="int16", state_dtype="bfloat16", clip_norm=1.0
    )
    params, grads = random_tree(SHAPES, "bfloat16"), gradients(1, "bfloat16")
    ours, xlas = (train(factory(**how), params, grads) for how in (kernel, dict(backend="xla")))
    assert_same_up_to_ties(ours, xlas)
    assert types(ours[1]) == types(factory().init(params))


def test_clipping_and_unscaling_come_first(backend, route):
    inner, params = optax.sgd(0.1, momentum=0.9), random_tree(SHAPES)
    fused = train(
        fuse(inner, clip_norm=2.0, **backend),
        params,
        optax.tree.scale(8, gradients(2)),
        route,
        grad_scale=8.0,
    )
    assert_close(
        fused[0], train(optax.chain(optax.clip_by_global_norm(2.0), inner), params, gradients(2))[0]
    )


@pytest.mark.parametrize(
    "inner",
    [
        LION,
        optax.contrib.muon(0.1),
        optax.noisy_sgd(0.1, key=jax.random.key(0)),
        optax.adafactor(0.1),
    ],
)
@pytest.mark.parametrize(
    ("factor", "extra"),
    [(jnp.nan, {}), (99.0, {}), (1.0, dict(skip_update=True))],
    ids=["NaN", "spike", "flag"],
)
def test_a_skip_leaves_everything_as_it_was(inner, factor, extra, route):
    tx, grads = fuse(inner, skip_nonfinite=True, skip_above=100.0), gradients(1, "bfloat16")
    before = train(tx, random_tree(SHAPES, "bfloat16"), grads, route)
    params, state = train(tx, before[0], optax.tree.scale(factor, grads), route, before[1], **extra)
    assert state.skipped == 1
    bits = functools.partial(
        jax.tree.map, lambda x: jax.random.key_data(x) if "key" in str(x.dtype) else x
    )
    assert_identical(bits((params, state._replace(skipped=before[1].skipped))), bits(before))


def elementwise(function):
    return optax.stateless_with_tree_map(lambda g, p: function(g, p))


EVERY_OPERATION = elementwise(
    lambda g, p: (
        jnp.where(
            ((g < p) | ~(g >= 0.5) & (g != p)) & jnp.isfinite(g) | (g == 2) | (p <= -1) & (p > -2),
            jax.lax.clamp(-0.5, jnp.sign(g) * jnp.square(p) - g**3, jnp.abs(p)) + (g > 0),
            jax.lax.rsqrt(jnp.maximum(p, 1))
            / jnp.sqrt(jnp.minimum(2 + g * g, 3))
            * -((1 + p * p) ** -2),
        )
        + jnp.copy(g)
        + jax.grad(lambda x: jnp.sum(x * x))(g)
    )
)


def test_every_operation_of_a_program_agrees_with_xla(backend):
    params, grads = random_tree({"w": (8, 136)}), random_tree({"w": (8, 136)}, seed=1)
    traced = str(jax.make_jaxpr(EVERY_OPERATION.update)(grads, (), params))
    assert [name for name in OPERATIONS if f"= {name}" not in traced] == []
    tx = fuse(EVERY_OPERATION, **backend)
    assert "XLA first" not in str(optax_ext.explain(tx, params))
    assert_close(train(tx, params, [grads])[0], train(EVERY_OPERATION, params, [grads])[0])


@EACH_CHIP
def test_every_operation_of_a_program_compiles(chip, compiler):
    assert kernels(
        lower(
            optax_ext.step, fuse(EVERY_OPERATION), abstract([(33, 257)], "float32", chip)
        ).compile()
    )


AWKWARD = {
    "an integer mask": elementwise(
        lambda g, p: jnp.where(jnp.arange(g.size).reshape(g.shape) % 2, g, 0)
    ),
    "a function that no kernel has": elementwise(lambda g, p: 2 * jnp.tanh(g) + p),
    "a constant update": elementwise(lambda g, p: jnp.full_like(g, 0.5)),
    "a scalar update": elementwise(lambda g, p: g.mean()),
    "the weight itself": elementwise(lambda g, p: p),
    "a long chain": elementwise(
        lambda g, p: functools.reduce(lambda x, _: 0.999 * x, range(1200), g)
    ),
    "bfloat16 arithmetic": elementwise(lambda g, p: (2 * g.astype("bfloat16")).astype(g.dtype)),
    "control flow": optax.MultiSteps(optax.apply_if_finite(optax.adam(0.1), 2), 2),
    "a jitted update": optax.GradientTransformation(LION.init, jax.jit(LION.update)),
    "frozen leaves": optax.partition({0: LION, 1: optax.set_to_zero()}, dict(w=0, b=1, s=1)),
    "accumulate": optax_ext.accumulate(optax_ext.adamw(0.1), 2),
    "fuse": fuse(LION),
    "an average": optax.chain(optax.sgd(0.1), optax.ema(0.5)),
}


ON_THE_KERNEL = {
    "the weight itself",
    "control flow",
    "a jitted update",
    "frozen leaves",
    "accumulate",
    "an average",
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_updates_give_optaxs_values_on_the_expected_backend(name, route, on_cpu):
    params, plain = random_tree(SHAPES), AWKWARD[name]
    backend = optax_ext.explain(fuse(plain), params).leaves[-1].backend
    assert backend == ("cpu" if name in ON_THE_KERNEL else "xla")
    new, state = train(fuse(plain), params, gradients(3), route)
    tolerance = 2**-7 if "bfloat16" in name else 1e-5
    assert_close(
        (new, state.inner_state),
        train(plain, params, gradients(3), "update"),
        tolerance,
        3 * tolerance,
    )


@pytest.mark.parametrize("dtype", ["int32", "bool"])
def test_an_update_that_is_no_float_is_added(dtype, route):
    tx = fuse(elementwise(lambda g, p: (g > 0).astype(dtype)))
    assert_close(train(tx, jnp.ones(2), [jnp.array([1.0, -1.0])], route)[0], jnp.array([2.0, 1.0]))


def test_an_effect_inside_tx_happens_once():
    seen = []
    tx = fuse(elementwise(lambda g, p: jax.debug.callback(seen.append, g.sum()) or g))
    train(tx, jnp.ones(2), [jnp.ones(2)])
    jax.effects_barrier()
    assert seen == [2]


@pytest.mark.parametrize("dtype", ["complex64", "float64"])
def test_other_dtypes_and_leaves_work_as_in_optax(dtype, route):
    with jax.enable_x64(dtype == "float64"):
        params = random_tree(SHAPES, dtype) | {
            "none": None,
            "single": jnp.ones(2, "float32"),
            "empty": jnp.ones(0),
        }
        assert_close(
            *(
                train(tx, params, [params] * 2, route)[0]
                for tx in (fuse(optax.adamw(0.1)), optax.adamw(0.1))
            )
        )


def test_rows_and_missing_gradients_and_no_parameters():
    params, tx = {"t": jnp.ones((3, 2)), "b": jnp.ones(2)}, fuse(optax.sgd(1.0))
    grads = {"t": RowGrad(jnp.array([1, 1, -1]), jnp.ones((3, 2))), "b": None}
    assert_close(train(tx, params, [grads])[0], params | {"t": params["t"].at[1].set(-1)})
    assert_close(tx.update(params, tx.init(params))[0], optax.tree.scale(-1, params))
    with pytest.raises(ValueError, match="lazy"):
        train(fuse(optax_ext.adam(0.1, lazy=True)), params, [grads])


@pytest.mark.parametrize("missing", [None, [None]], ids=["subtree", "leaf"])
def test_a_leaf_without_a_gradient_is_left_alone(missing, route):
    tx, params = (
        fuse(optax.adamw(0.1, weight_decay=0.5), state_dtype="bfloat16"),
        {"a": HALF, "b": [HALF]},
    )
    params, before = train(tx, params, [params], route)
    new, state = train(tx, params, [{"a": HALF, "b": missing}], route, before)
    assert (new["a"] != params["a"]).all()
    assert_identical(
        *(
            (p["b"], s.master["b"], s.inner_state[0].nu["b"])
            for p, s in [(new, state), (params, before)]
        )
    )


def test_keeps_optaxs_contract(route, caplog):
    tx, params = fuse(LION), random_tree(SHAPES, "bfloat16")
    state = tx.init(jax.eval_shape(lambda: params))
    assert types(state) == types(tx.init(params))
    assert_identical(pickle.loads(pickle.dumps(state)), state)
    mapped = optax.tree.map_params(
        fuse(LION), lambda _: "leaf", state, transform_non_params=lambda _: None
    )
    assert jax.tree.leaves(mapped) == ["leaf"] * 6
    advance(tx, route, params, state, params, unknown=1)
    with jax.log_compiles():
        assert types(advance(tx, route, params, state, params, unknown=1)[1]) == types(state)
    assert "Compiling" not in caplog.text


def test_works_under_vmap_scan_and_grad():
    def final(wrap, rate, params):
        return repeat(wrap(optax.adamw(rate, eps=0.1)), params, params, 3)[0]

    rates, params = jnp.array([0.1, 0.2]), random_tree({"w": (2, 64)})["w"]
    assert_close(
        *(jax.vmap(functools.partial(final, wrap))(rates, params) for wrap in (fuse, lambda tx: tx))
    )
    assert_close(
        *(
            jax.grad(lambda rate, wrap=wrap: final(wrap, rate, params).sum())(0.1)
            for wrap in (fuse, lambda tx: tx)
        ),
        atol=1e-4,
    )


@pytest.mark.parametrize("inner", [LION, optax.lamb(0.01)])
def test_runs_on_each_shard_of_an_explicit_mesh(inner, on_cpu):
    mesh = jax.make_mesh((8,), ("x",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    tx, sharding = (
        fuse(inner, state_dtype="bfloat16", clip_norm=1.0),
        NamedSharding(mesh, jax.P(None, "x")),
    )
    params = random_tree({"w": (8, 136)}, "bfloat16")
    with jax.set_mesh(mesh):
        sharded = jax.device_put(params, sharding)
        step = (
            jax.jit(functools.partial(optax_ext.step, tx))
            .lower(sharded, tx.init(sharded), sharded)
            .compile()
        )
        result = step(sharded, tx.init(sharded), sharded)
    assert kernels(step)
    assert "all-gather" not in step.as_text()
    assert all(x.sharding.spec == sharding.spec for x in jax.tree.leaves(result) if x.ndim)
    assert_same_up_to_ties(result, train(tx, params, [params]))


def test_works_in_the_flax_classes():
    model, tx = (
        nnx.Dict(w=nnx.Param(HALF)),
        fuse(optax.sgd(1e-3, momentum=0.5), state_dtype="bfloat16"),
    )
    optimizer = optax_ext.flax.Optimizer(model, tx, wrt=nnx.Param)
    nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.state(model)))(model, optimizer)
    state = optax_ext.flax.TrainState.create(
        apply_fn=None, params={"w": HALF}, tx=tx
    ).apply_gradients(grads={"w": HALF})
    assert_close(
        get_masters(tx, optimizer.opt_state, nnx.state(model))["w"][...], np.full(256, 0.999)
    )
    assert_close(get_masters(tx, state.opt_state, state.params)["w"], np.full(256, 0.999))


def test_explain_says_what_was_fused():
    matrix, vector = optax_ext.explain(
        fuse(optax.contrib.muon(0.1)), [jnp.ones((8, 8), "bfloat16"), HALF]
    ).leaves
    assert (matrix.state_bytes, "XLA first computes" in matrix.reason) == (64 * 8, True)
    assert (vector.state_bytes, vector.reason.endswith("whole update is fused")) == (256 * 12, True)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda: fuse(optax.lion), TypeError, "Call it first"),
        (lambda: train(fuse(LION), HALF, [HALF[:1]]), ValueError, "never broadcast"),
        (lambda: fuse(0.1), TypeError, "not an Optax transformation"),
        (lambda: fuse(LION, state_dtype="int2"), ValueError, "Pass one of.*int8"),
        (lambda: fuse(fuse(LION)).init(HALF), ValueError, "outer fuse alone"),
        (
            lambda: fuse(optax_ext.adam(0.1, master_weights="int16")).init(HALF),
            ValueError,
            "outer fuse alone",
        ),
        (
            lambda: train(optax.chain(optax_ext.adam(0.1), fuse(optax.scale(0.5))), HALF, [HALF]),
            ValueError,
            "Two layers",
        ),
        (
            lambda: fuse(LION).update(HALF, fuse(LION).init(HALF)),
            ValueError,
            "needs the parameters",
        ),
        (lambda: fuse(LION).update(HALF, LION.init(HALF), HALF), TypeError, "FuseState"),
        (
            lambda: fuse(LION).update(HALF, fuse(LION, state_dtype="bfloat16").init(HALF), HALF),
            ValueError,
            "state_dtype",
        ),
        (
            lambda: fuse(LION).update(HALF, fuse(LION, master_weights=None).init(HALF), HALF),
            ValueError,
            "master_weights",
        ),
    ],
)
def test_misuse_is_named(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse()


@pytest.mark.parametrize(
    ("tx", "most"),
    [
        (fuse(optax.lion(0.1)), 12),
        (
            fuse(
                optax.chain(
                    optax.scale_by_adam(),
                    optax.add_decayed_weights(0.1),
                    optax.scale_by_schedule(optax.cosine_decay_schedule(-0.1, 9)),
                ),
                clip_norm=1.0,
            ),
            24,
        ),
    ],
    ids=["lion", "clipped chain"],
)
def test_few_launches_and_no_temporaries_on_an_h100(tx, most, compiler):
    params = abstract(trees.GPT2, "float32", "h100")
    compiled = lower(optax_ext.step, tx, params).compile()
    print(len(launches(compiled)), "launches")
    assert len(launches(compiled)) <= most
    assert temporary_bytes_per_parameter(compiled, params) < 0.1
