"""The maths, against a float64 reference and against Optax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext
from tests import reference
from tests.helpers import assert_close, random_tree, repeat, train

SHAPES = {"scalar": (), "empty": (0, 3), "ragged": (3, 43)}
RULES = {
    "adamw": (dict(weight_decay=0.1), functools.partial(reference.adam, decay=0.1)),
    "adam": (
        dict(weight_decay=0.1, amsgrad=True, nesterov=True, maximize=True, b2=0.5),
        functools.partial(
            reference.adam, l2=0.1, amsgrad=True, nesterov=True, maximize=True, b2=0.5
        ),
    ),
    "adadelta": (dict(weight_decay=0.1), functools.partial(reference.adadelta, l2=0.1)),
}


def gradients(dtype="float32"):
    return [random_tree(SHAPES, dtype, seed, scale=2.0**-seed) for seed in range(1, 5)]


def expected(name, params, steps):
    return jax.tree.map(lambda p, *g: RULES[name][1](p, g, 0.05), params, *steps)


@pytest.mark.parametrize("name", RULES)
def test_matches_the_reference(name, backend, route):
    params, tx = random_tree(SHAPES), getattr(optax_ext, name)(0.05, **RULES[name][0], **backend)
    assert_close(train(tx, params, gradients(), route)[0], expected(name, params, gradients()))


@pytest.mark.parametrize("name", RULES)
def test_float64_leaves_keep_their_precision_beside_float32_ones(name, route):
    with jax.enable_x64():
        params = [random_tree(SHAPES, "float64"), random_tree(SHAPES)]
        steps = list(map(list, zip(gradients("float64"), gradients(), strict=True)))
        new, _ = train(getattr(optax_ext, name)(0.05, **RULES[name][0]), params, steps, route)
    assert [x["ragged"].dtype for x in new] == [np.float64, np.float32]
    assert_close(new[0], expected(name, params, steps)[0], rtol=0, atol=1e-14)
    assert_close(new[1], expected(name, params, steps)[1])


@pytest.mark.parametrize("name", RULES)
def test_complex_parts_are_separate_reals(name, route):
    params, steps = random_tree(SHAPES, "complex64"), gradients("complex64")
    new, _ = train(getattr(optax_ext, name)(0.05, **RULES[name][0]), params, steps, route)
    for part in (np.real, np.imag):
        parts = jax.tree.map(part, (params, steps))
        assert_close(jax.tree.map(part, new), expected(name, *parts))


def matrices(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


SCHEDULE = optax.linear_schedule(0.1, 0.01, 3)


@pytest.mark.parametrize(
    ("name", "args", "kwargs"),
    [
        ("adam", (0.1, 0.8, 0.9, 1e-3, 1e-4), dict(nesterov=True)),
        ("adam", (0.1, 0.0, 0.0), {}),
        # Optax rounds β to float32 before it takes 1 - β^t, which at 0.999 moves it by 1e-5.
        ("adamw", (SCHEDULE,), dict(b2=1 - 2**-5)),
        ("adamw", (0.1, 0.8, 0.9, 1e-3, 0.0, jnp.float32, SCHEDULE, matrices), {}),
        (
            "adamw",
            (0.1,),
            dict(b2=0.9, weight_decay=0.5, mask=dict(scalar=True, empty=True, ragged=False)),
        ),
        ("adadelta", (SCHEDULE, 0.8, 1e-4, 0.1, matrices), {}),
        ("scale_by_adam", (0.8, 0.9), {}),
        ("scale_by_adadelta", (), {}),
    ],
)
def test_a_call_that_optax_accepts_gives_its_result(name, args, kwargs, route):
    ours, theirs = (
        train(getattr(library, name)(*args, **kwargs), random_tree(SHAPES), gradients(), way)[0]
        for library, way in ((optax_ext, route), (optax, "update"))
    )
    assert_close(ours, theirs)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_the_optax_convention_gives_its_amsgrad(dtype):
    ours = optax_ext.adam(0.1, b2=0.9, amsgrad=True, convention="optax")
    params = random_tree(SHAPES, dtype)
    theirs = optax.amsgrad(0.1, b2=0.9)
    assert_close(
        train(ours, params, gradients(dtype))[0], train(theirs, params, gradients(dtype))[0]
    )


def test_lr_scale_multiplies_the_step_and_the_decay(backend):
    params, scales = random_tree(SHAPES), dict(scalar=3.0, empty=1.0, ragged=0.25)
    tx = optax_ext.adamw(0.05, weight_decay=0.1, lr_scale=lambda _: scales, **backend)
    wanted = jax.tree.map(
        lambda scale, p, *g: reference.adam(p, g, 0.05 * scale, decay=0.1),
        scales,
        params,
        *gradients(),
    )
    assert_close(train(tx, params, gradients())[0], wanted)


@pytest.mark.parametrize("convention", ["torch", "paddle", "mindspore"])
def test_per_leaf_count_gives_a_late_leaf_its_own_first_steps(convention):
    params, grads = dict(a=jnp.ones(2), b=jnp.ones(2)), dict(a=jnp.ones(2), b=jnp.ones(2))
    tx = optax_ext.adam(0.1, per_leaf_count=True, convention=convention)
    new, state = train(tx, params, [dict(grads, b=None)] * 3 + [grads] * 2)
    assert_close(new, dict(a=np.full(2, 0.5), b=np.full(2, 0.8)))
    assert (state.count, state.leaf_count) == (5, dict(a=5, b=2))


def test_the_counts_saturate():
    tx, params, limit = optax_ext.adam(0.1, skip_nonfinite=True), jnp.zeros(1), jnp.int32(2**31 - 1)
    state = tx.init(params)._replace(count=limit, skipped=limit)
    params, state = repeat(tx, params, lambda i: jnp.where(i, jnp.ones(1), jnp.inf), 2, state=state)
    assert state.count == state.skipped == limit
    assert_close(params, np.array([-0.01 / 0.001**0.5]))


def test_needs_no_implicit_promotion():
    params = dict(a=jnp.ones((64, 64), "bfloat16"), b=jnp.ones(3))
    tx = optax_ext.adamw(0.5, clip_norm=1.0, skip_nonfinite=True, state_dtype="int8", lr_scale=0.5)
    with jax.numpy_dtype_promotion("strict"):
        new, _ = train(tx, params, [params], grad_scale=2.0)
    assert_close(new, jax.tree.map(lambda p: np.full(p.shape, 0.75), params), rtol=1e-4)


def test_an_infinite_weight_outside_the_mask_stays_infinite(route):
    params = [jnp.array([-np.inf]), jnp.array([-np.inf], "bfloat16")]
    for factory in (optax_ext.adam, optax_ext.adamw):
        tx = factory(0.1, weight_decay=0.1, mask=False)
        assert_close(train(tx, params, [[jnp.zeros(1)] * 2], route)[0], params)
