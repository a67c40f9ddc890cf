"""`step` reaches our transformations through Optax's wrappers, whatever ran before."""

import functools
import gc
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext
from tests.helpers import advance, assert_close, assert_identical, random_tree, repeat, train

pytestmark = pytest.mark.every_version
ONE = jnp.ones(2)
SHAPES = {"w": (4, 3), "b": (3,)}


def with_jitted_update(tx):
    return optax.GradientTransformationExtraArgs(tx.init, jax.jit(tx.update))


def test_extra_arguments_reach_the_optimizer_under_multi_steps(backend, route):
    tx = optax.MultiSteps(optax_ext.adam(0.1, eps=1.0, **backend), 2)
    assert_identical(train(tx, ONE, [ONE] * 2, route, skip_update=True)[0], ONE)
    assert_close(train(tx, ONE, [8 * ONE] * 2, route, grad_scale=8.0)[0], 0.95 * ONE)


@pytest.mark.parametrize("order", [("step", "update"), ("update", "step")], ids="-".join)
def test_a_jitted_update_gives_the_same_whatever_ran_before(order):
    tx = optax.chain(with_jitted_update(optax_ext.adam(1e-6)), optax.scale(1e4))
    for route in order * 2:
        new, _ = advance(tx, route, ONE, tx.init(100 * ONE), 100 * ONE)
        assert_close(new, 99.99 * ONE, rtol=1e-7)


@pytest.mark.parametrize(
    "wrap",
    [lambda tx: optax_ext.accumulate(tx, 2), lambda tx: optax_ext.dynamic_loss_scale(tx, 1)],
    ids=["accumulate", "dynamic_loss_scale"],
)
def test_our_wrappers_warn_of_an_optimizer_that_would_freeze_16_bit_weights(wrap, route):
    params, inner = ONE.astype("bfloat16"), optax.adafactor(1e-3)
    with pytest.warns(UserWarning, match=r"master weights.*optax_ext\.fuse") as caught:
        train(wrap(inner), params, [params], route)
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        tx = optax_ext.accumulate(optax_ext.fuse(inner), 2)
        assert_close(repeat(tx, params, params, 100, route)[0], 0.951 * ONE, rtol=2**-8)


def test_explain_says_the_same_twice():
    tx = with_jitted_update(optax_ext.adam(0.1))
    first, second = (optax_ext.explain(tx, ONE) for _ in range(2))
    assert first == second
    assert first.leaves[0].state_bytes == 16


def test_explain_counts_state_once_under_multi_steps():
    assert (
        optax_ext.explain(optax.MultiSteps(optax_ext.adam(0.1), 2), ONE).leaves[0].state_bytes == 16
    )


@pytest.mark.parametrize("dtypes", [("float32", "bfloat16"), ("float32", "float32")], ids=str)
def test_map_params_works_with_a_new_transformation(dtypes):
    params = [ONE.astype(dtype) for dtype in dtypes]
    state = optax_ext.adam(0.1).init(params)
    mapped = optax.tree.map_params(optax_ext.adam(0.1), lambda x: x + 1, state)
    assert_identical(mapped, jax.tree.map(lambda x: x + 1 if x.ndim else x, state))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "wrap",
    [lambda tx: tx, lambda tx: optax.apply_if_finite(tx, 3), with_jitted_update],
    ids=["alone", "apply_if_finite", "jitted"],
)
def test_a_wrapper_that_hands_updates_on_keeps_16_bit_weights_moving(wrap):
    params = ONE.astype("bfloat16")
    assert_close(repeat(wrap(optax_ext.adam(1e-3)), params, params, 100)[0], 0.9 * ONE, rtol=2**-8)


@pytest.mark.parametrize("name", ["lr_scale", "mask"])
def test_inject_hyperparams_leaves_a_function_of_the_parameters_alone(name, route):
    def function(params):
        return jax.tree.map(lambda x: 1.0 if x.ndim == 2 else 0.01, params)

    params = random_tree(SHAPES)
    plain, injected = (
        train(factory(0.1, weight_decay=0.5, **{name: function}), params, [params], route)[0]
        for factory in (optax_ext.adamw, optax.inject_hyperparams(optax_ext.adamw))
    )
    assert_close(injected, plain)


@pytest.mark.parametrize(
    ("given", "meant"), [("skip_updates", "skip_update"), ("gradscale", "grad_scale")]
)
def test_a_misspelt_argument_is_named(given, meant, route):
    tx = optax_ext.adam(0.1)
    with pytest.warns(UserWarning, match=f"{given}.*Did you mean {meant}"):
        advance(tx, route, ONE, tx.init(ONE), ONE, **{given: 2.0})
    with warnings.catch_warnings(action="error"):
        advance(tx, route, ONE, tx.init(ONE), ONE, value=1.0, grad=ONE, loss_scale=2.0)


WRAPPERS = [
    lambda tx: optax.chain(optax.clip_by_global_norm(2.0), tx),
    lambda tx: optax.chain(tx, optax.scale(0.5)),
    lambda tx: optax.chain(tx, optax.identity()),
    lambda tx: optax.chain(tx, optax_ext.adadelta()),
    lambda tx: optax.named_chain(("first", optax.zero_nans()), ("second", tx)),
    lambda tx: optax.masked(tx, lambda tree: {name: name == "w" for name in tree}),
    lambda tx: optax.partition({"w": tx, "b": optax.sgd(0.1)}, lambda tree: {k: k for k in tree}),
    lambda tx: optax.MultiSteps(tx, 2),
    lambda tx: optax.apply_if_finite(tx, 3),
    lambda tx: optax.conditionally_transform(tx, lambda step: step > 0),
    lambda tx: optax.inject_hyperparams(lambda rate: optax.chain(optax.scale(rate), tx))(2.0),
    optax.with_extra_args_support,
    with_jitted_update,
]


@pytest.mark.parametrize("seed", range(16))
def test_step_equals_update_in_random_nestings(seed):
    rng = np.random.default_rng(seed)
    tx = optax_ext.adamw(0.1, eps=0.1, clip_norm=3.0)
    for wrap in rng.choice(WRAPPERS, rng.integers(1, 4)):
        tx = wrap(tx)
    results = []
    for route in ("step", "update"):
        call = functools.partial(advance, tx, route)
        call, params = jax.jit(call) if seed % 2 else call, random_tree(SHAPES)
        state = tx.init(params)
        for number in range(4):
            grads, extra = random_tree(SHAPES, seed=number), {}
            if route == "step":  # Its arguments cover transformations that do not know them.
                grads = optax.tree.scale(jnp.inf if number == 1 else 2.0**number, grads)
                extra = dict(grad_scale=jnp.float32(2**number), found_inf=jnp.array(number == 1))
            if route == "step" or number != 1:
                params, state = call(grads, state, params, **extra)
        results.append(params)
    assert_close(*results)


def test_eager_steps_keep_only_the_latest_transformations_alive():
    references = []
    for _ in range(20):
        tx = optax_ext.adam(0.1, backend="xla")
        references.append(weakref.ref(tx.update.__self__))
        optax_ext.step(tx, ONE, tx.init(ONE), ONE)
    gc.collect()
    assert [reference() for reference in references[:4]] == [None] * 4


@pytest.mark.parametrize("step", [optax_ext.step, optax_ext.step_with_metrics])
def test_nested_wrappers_trace_their_optimizer_once(step):
    def traces(depth):
        seen = []
        tx = optax.stateless(lambda grads, _: seen.append(1) or grads)
        for _ in range(depth):
            tx = optax.chain(optax_ext.dynamic_loss_scale(optax.chain(optax_ext.accumulate(tx, 2))))
        tx = optax_ext.with_shardings(optax_ext.fuse(tx), None)
        jax.eval_shape(functools.partial(step, tx), ONE, tx.init(ONE), ONE)
        return len(seen)

    assert [traces(depth) for depth in (1, 5)] == [1, 1]


def test_map_params_works_where_it_cannot_be_seen(monkeypatch):
    monkeypatch.setattr("optax_ext._src.chains.parts.being_mapped", lambda: None)
    for dtype in "float32", "bfloat16":
        tx = optax_ext.adam(0.1)
        state = tx.init(ONE.astype(dtype))
        mapped = optax.tree.map_params(tx, lambda x: x + 1, state)
        assert_identical(mapped, jax.tree.map(lambda x: x + 1 if x.ndim else x, state))
