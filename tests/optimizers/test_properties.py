"""Seeded properties over shapes, dtypes and combinations of options."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

import optax_ext
from pallas_kernels.backends import tiling
from tests.helpers import (
    assert_identical,
    assert_same_up_to_ties,
    jitted_advance,
    random_tree,
    train,
    types,
    wide,
)

hypothesis = pytest.importorskip("hypothesis")
st = pytest.importorskip("hypothesis.strategies")
given, settings = hypothesis.given, hypothesis.settings
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@st.composite
def problems(draw):
    """A factory, parameters, and gradients for two steps."""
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
    return (
        factory,
        random_tree(shapes, dtype),
        [random_tree(shapes, grad_dtype, seed) for seed in (1, 2)],
    )


def test_the_backends_agree(kernel):
    @settings(max_examples=12)
    @given(problems())
    def check(problem):
        factory, params, (first, grads) = problem
        xla = factory(backend="xla")
        params, state = train(xla, params, [first])
        assert_same_up_to_ties(
            *(train(tx, params, [grads], state=state) for tx in (factory(**kernel), xla))
        )

    check()


@settings(max_examples=20)
@given(problems())
def test_the_routes_agree_a_skip_is_the_identity_and_types_are_stable(problem):
    factory, params, (first, grads) = problem
    tx, results = factory(), []
    params, state = train(tx, params, [first], skip_update=False)
    for route in ("step", "update"):
        step = functools.partial(jitted_advance, tx, route)
        skipped = step(grads, state, params, skip_update=True)
        assert_identical(skipped, (params, state._replace(skipped=jnp.int32(1))))
        results.append(step(grads, state, params, skip_update=False))
        assert types(results[-1]) == types((params, tx.init(params)))

    (fused, fused_state), (plain, plain_state) = results
    assert_same_up_to_ties(fused_state._replace(master=None), plain_state._replace(master=None))
    for name, old in params.items():
        size = np.maximum(np.abs(wide(old)), np.abs(wide(fused[name])))
        one_place = float(jnp.finfo(old.dtype).eps) * (size + 0.01)
        assert (np.abs(wide(fused[name]) - wide(plain[name])) <= one_place).all()


@given(st.lists(st.integers(0, 3000), min_size=1, max_size=5))
def test_tiles_cover_each_element_once(sizes):
    visits = [np.zeros(size, int) for size in sizes]
    for tiles in tiling.cover(sizes, (1024, 128, 1)):
        for program in range(tiles.start, tiles.stop):
            run = [run for run in tiles.runs if run.first_program <= program][-1]
            start = run.first_element + (program - run.first_program) * tiles.tile
            assert start + tiles.tile <= sizes[run.member]
            visits[run.member][start : start + tiles.tile] += 1
    assert all((count == 1).all() for count in visits)


@given(st.tuples(*[st.integers(1, 60000)] * 3), st.integers(4096, 2**18))
def test_blocks_are_aligned_and_within_budget(shape, budget):
    multiples = (1, 32, 128)
    block = tiling.block_shape(shape, multiples, budget)
    assert all(
        side == size or side % m == 0 for side, size, m in zip(block, shape, multiples, strict=True)
    )
    assert np.prod(list(map(tiling.round_up, block, multiples))) <= budget
