"""Seeded properties over shapes, dtypes and combinations of options."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import optax_ext
from tests.helpers import (
    advance,
    assert_identical,
    assert_same_up_to_ties,
    random_tree,
    train,
    types,
    wide,
)


@st.composite
def problems(draw):
    """A factory, and parameters and state after one step, and the next gradients."""
    dtype = draw(st.sampled_from(["float32", "bfloat16", "float16"]))
    shapes = draw(
        st.lists(
            st.sampled_from([(), (0, 2), (3,), (2, 1, 3), (129,), (32, 128), (4, 1030)]),
            min_size=1,
            max_size=2,
        )
    )
    masters = ["float32", None] + ["int16", "int8"] * (dtype != "float16")
    options = dict(
        weight_decay=st.sampled_from([0.0, 0.1]),
        maximize=st.booleans(),
        per_leaf_count=st.booleans(),
        skip_nonfinite=st.booleans(),
        clip_norm=st.sampled_from([None, 1.0]),
        lr_scale=st.sampled_from([None, 0.5]),
        master_weights=st.sampled_from(masters),
        state_dtype=st.sampled_from([None, "bfloat16", "int8"]),
        rounding=st.sampled_from(["stochastic", "nearest"]),
        seed=st.integers(0, 2**40),
    )
    factory = draw(st.sampled_from([optax_ext.adamw, optax_ext.adam, optax_ext.adadelta]))
    if factory is not optax_ext.adadelta:
        conventions = st.sampled_from(["torch", "paddle", "mindspore", "optax"])
        options |= dict(amsgrad=st.booleans(), nesterov=st.booleans(), convention=conventions)
    factory = functools.partial(factory, 0.01, **draw(st.fixed_dictionaries(options)))
    shapes = dict(enumerate(shapes))
    grad_dtype = draw(st.sampled_from([dtype, "float32"]))
    params, state = train(
        factory(), random_tree(shapes, dtype), [random_tree(shapes, grad_dtype, 1)]
    )
    return factory, params, state, random_tree(shapes, grad_dtype, 2)


def test_the_backends_agree(kernel):
    @settings(max_examples=12)
    @given(problems())
    def check(problem):
        factory, params, state, grads = problem
        assert_same_up_to_ties(
            *(
                train(factory(**backend), params, [grads], state=state)
                for backend in (kernel, dict(backend="xla"))
            )
        )

    check()


@settings(max_examples=30)
@given(problems())
def test_the_routes_agree_a_skip_is_the_identity_and_types_are_stable(problem):
    factory, params, state, grads = problem
    results = []
    for route in ("step", "update"):
        step = jax.jit(functools.partial(advance, factory(), route))
        skipped = step(grads, state, params, skip_update=True)
        assert_identical(skipped, (params, state._replace(skipped=jnp.int32(1))))
        results.append(step(grads, state, params, skip_update=False))
        assert types(results[-1]) == types((params, factory().init(params)))

    (fused, fused_state), (plain, plain_state) = results
    assert_same_up_to_ties(fused_state._replace(master=None), plain_state._replace(master=None))
    for name, old in params.items():
        size = np.maximum(np.abs(wide(old)), np.abs(wide(fused[name])))
        one_place = float(jnp.finfo(old.dtype).eps) * (size + 0.01)
        assert (np.abs(wide(fused[name]) - wide(plain[name])) <= one_place).all()
