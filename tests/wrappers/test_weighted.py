"""`accumulate` with weights, with a window that closes early, and with a narrow sum."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext
import optax_ext.flax
from optax_ext import accumulate, fuse, interop
from tests.helpers import (
    assert_close,
    assert_identical,
    assert_same_up_to_ties,
    jitted_advance,
    random_tree,
    repeat,
    train,
)

SGD = optax.sgd(1.0)
ONE = jnp.ones(2)


def run(tx, calls, params=0 * ONE, route="step"):
    """Each call is a gradient and its extra arguments."""
    state = tx.init(params)
    for grad, extra in calls:
        grads = jax.tree.map(lambda x, grad=grad: jnp.full_like(x, grad), params)
        params, state = jitted_advance(tx, route, grads, state, params, **extra)
    return params, state


def weighted(*pairs):
    return [(grad, dict(batch_weight=weight)) for grad, weight in pairs]


def test_micro_batches_count_by_their_tokens(route):
    tx = accumulate(SGD, 2, weighted=True)
    assert_close(run(tx, weighted((4, 1), (1, 3)), route=route)[0], -1.75 * ONE)


@pytest.mark.parametrize(
    "inner",
    [optax_ext.adamw(0.1, clip_norm=0.1), fuse(optax.sgd(0.1, 0.9)), optax.sgd(0.1)],
    ids=["adamw", "fuse", "optax"],
)
def test_uneven_micro_batches_equal_one_step_on_the_whole_batch(inner):
    data = random_tree({"w": (5,), "x": (12, 5)})
    gradient = jax.grad(lambda w, x: jnp.mean(jnp.tanh(x @ w) ** 2))
    tx = accumulate(inner, 3, weighted=True)
    new, state = data["w"], tx.init(data["w"])
    for x in np.split(data["x"], [1, 8]):
        new, state = jitted_advance(tx, "step", gradient(new, x), state, new, batch_weight=len(x))
    assert_close(
        (new, state.inner_state), train(inner, data["w"], [gradient(data["w"], data["x"])])
    )


def test_a_call_of_weight_zero_adds_nothing_and_a_window_of_weight_zero_is_a_skip():
    tx = accumulate(optax_ext.fuse(SGD), 2, weighted=True)
    new, state = run(tx, weighted((np.nan, 0), (2, 5), (np.inf, 0), (1, 0), (3, 1), (np.nan, 0)))
    assert_close(new, -5 * ONE)
    assert (state.windows, state.skipped_windows, state.inner_state.skipped) == (2, 1, 1)


@pytest.mark.parametrize("bad", [-1.0, np.nan, np.inf])
def test_a_bad_weight_raises_and_if_it_is_traced_costs_its_window(bad):
    tx = accumulate(SGD, 2, weighted=True)
    for call in (functools.partial(optax_ext.step, tx), tx.update):
        with pytest.raises(ValueError, match=r"batch_weight=.* must be finite and at least 0"):
            call(ONE, tx.init(ONE), ONE, batch_weight=bad)
    new, state = run(tx, weighted((1, bad), (1, 2), (3, 1), (3, 1)))
    assert_close(new, -3 * ONE)
    assert state.skipped_windows == 1


@pytest.mark.parametrize(
    ("is_weighted", "extra", "message"),
    [
        (True, {}, "Pass batch_weight="),
        (False, dict(batch_weight=2), "Build it with weighted=True"),
        (True, dict(batch_weight=ONE), "batch_weight must be a scalar"),
        (False, dict(close_window=ONE), "close_window must be a scalar"),
    ],
)
def test_a_missing_or_unwanted_weight_is_refused(is_weighted, extra, message):
    with pytest.raises(ValueError, match=message):
        run(accumulate(SGD, 2, weighted=is_weighted), [(1, extra)])


def test_close_window_steps_on_the_mean_so_far_and_the_next_window_is_whole(route):
    calls = [(grad, dict(close_window=grad == 3)) for grad in (1, 3, 10, 20, 30, 7)]
    new, state = run(accumulate(SGD, 3), calls, route=route)
    assert_close(new, -22 * ONE)
    assert (state.windows, state.micro_step) == (2, 1)


def test_nested_windows_hand_on_their_weights_and_close_together():
    tx = accumulate(accumulate(SGD, 5, weighted=True), 2, weighted=True)
    calls = [(g, dict(batch_weight=w, close_window=g == 9)) for g, w in ((1, 1), (2, 3), (9, 4))]
    assert_close(run(tx, calls)[0], -43 / 8 * ONE)


def test_the_metrics_describe_the_weighted_mean_so_far():
    tx, params = accumulate(SGD, 3, weighted=True), jnp.zeros(1)
    state, norms = tx.init(params), []
    for grad, weight in ((4.0, 1), (1.0, 3), (0.0, 3)):
        params, state, metrics = optax_ext.step_with_metrics(
            tx, jnp.full(1, grad), state, params, batch_weight=weight, per_leaf=True
        )
        norms.append([metrics[name] for name in ("grad_norm", "grad_norms", "update_norms")])
    assert_close(np.array(norms), np.array([[4, 4, 0], [1.75, 1.75, 0], [1, 1, 1]]))


def test_a_narrow_weighted_sum_is_the_same_on_every_backend(kernel):
    params = random_tree({"w": (9, 133)})
    gradients = [random_tree({"w": (9, 133)}, seed=seed) for seed in (1, 2, 3)]
    ours, xla = (
        accumulate(optax_ext.adam(0.01, **x), 4, weighted=True, sum_dtype="bfloat16")
        for x in (kernel, {"backend": "xla"})
    )
    assert ours.init(params).total["w"].dtype == jnp.bfloat16
    assert_same_up_to_ties(*(train(x, params, gradients, batch_weight=3) for x in (ours, xla)))


def test_a_bfloat16_sum_loses_no_small_gradient():
    tx, params = accumulate(SGD, 1000, sum_dtype="bfloat16"), jnp.zeros(4096)
    new, _ = repeat(tx, params, params + 1.003, 1000)
    # Rounded to nearest, the sum would stop at 512.
    assert new.dtype == jnp.float32
    assert_close(new.mean(), -1.003, rtol=3e-3)


def test_converts_between_windows_and_keeps_an_open_one_whole():
    plain, tx = accumulate(SGD, 2), accumulate(SGD, 2, weighted=True)
    narrow = accumulate(SGD, 2, weighted=True, sum_dtype="bfloat16")
    params, state = run(tx, weighted((4, 1)))
    converted = interop.convert(state, tx, narrow, params)
    assert_close(train(narrow, params, [ONE], state=converted, batch_weight=3)[0], -1.75 * ONE)
    with pytest.raises(ValueError, match="Finish the window"):
        interop.convert(state, tx, plain, params)
    for other, option in ((plain, "weighted"), (narrow, "sum_dtype")):
        with pytest.raises(ValueError, match=f"does not fit this optimizer's {option}"):
            train(other, params, [ONE], state=state, batch_weight=1)
    assert_identical(interop.convert(plain.init(ONE), plain, tx, ONE), tx.init(ONE))


def test_flax_train_state_hands_the_arguments_on():
    tx = accumulate(SGD, 9, weighted=True)
    state = optax_ext.flax.TrainState.create(apply_fn=None, params={"w": 0 * ONE}, tx=tx)
    state = state.apply_gradients(grads={"w": 4 * ONE}, batch_weight=1)
    state, metrics = state.apply_gradients_with_metrics(
        grads={"w": ONE}, batch_weight=3, close_window=True, per_leaf=True
    )
    assert_close(state.params["w"], -1.75 * ONE)
    assert_close(metrics["update_norms"]["w"], 1.75 * 2**0.5)
