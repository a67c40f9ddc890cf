"""State that copies the weights follows them, and keeps all of its digits."""

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_ext
from optax_ext import accumulate, fuse, interop
from tests.helpers import assert_close, assert_identical, random_tree, repeat, train

SCHEDULE_FREE = optax.contrib.schedule_free_adamw(1e-5)


@pytest.mark.parametrize(
    ("tx", "dtype"),
    [
        (fuse(SCHEDULE_FREE), "bfloat16"),
        (accumulate(fuse(SCHEDULE_FREE, state_dtype="bfloat16"), 1), "bfloat16"),
        (SCHEDULE_FREE, "float32"),
    ],
    ids=["fuse", "accumulate", "plain"],
)
def test_set_masters_moves_the_copy_along(tx, dtype):
    ones = jnp.ones(4, dtype)
    params, state = optax_ext.set_masters(tx, tx.init(ones), ones, jnp.full(4, 1.003))
    params, state = train(tx, params, [ones] * 5, state=state)
    assert_close(optax_ext.get_masters(tx, state, params), jnp.full(4, 1.00297), rtol=5e-6, atol=0)


def test_setting_the_weights_that_a_run_has_changes_nothing():
    tx, params = fuse(optax.contrib.prodigy()), random_tree({"a": (9,), "b": (2,)}, "bfloat16")
    params, state = train(tx, params, [params] * 3)
    weights = optax_ext.get_masters(tx, state, params) | {"b": None}
    assert_identical(optax_ext.set_masters(tx, state, params, weights), (params, state))


@pytest.mark.parametrize(
    "inner",
    [optax.contrib.prodigy(1.0), optax.contrib.schedule_free_adamw(0.1)],
    ids=["prodigy", "schedule-free"],
)
@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_a_copy_is_never_narrowed(inner, state_dtype):
    start, goal = (random_tree({"w": (4096,)}, seed=seed)["w"] for seed in (0, 1))

    def final_loss(tx):
        def once(_, carry):
            params, state = carry
            return optax_ext.step(tx, params - goal, state, params)

        params, _ = jax.lax.fori_loop(0, 100, once, (start, tx.init(start)))
        return jnp.mean((params - goal) ** 2)

    assert final_loss(fuse(inner, state_dtype=state_dtype)) < 2 * final_loss(inner) < 0.05


def test_a_stored_copy_that_was_narrowed_opens_with_a_warning_and_can_be_widened():
    tx, params = fuse(SCHEDULE_FREE, state_dtype="bfloat16"), jnp.ones(4)
    state = tx.init(params)
    stored = state._replace(inner_state=state.inner_state._replace(z=params.astype("bfloat16")))
    with pytest.warns(UserWarning, match="z copies the weights.*interop.convert"):
        assert repeat(tx, params, params, 2, state=stored)[1].steps == 2
    assert_identical(interop.convert(stored, tx, tx, params), state)
