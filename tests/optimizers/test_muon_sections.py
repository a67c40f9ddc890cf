"""A leaf in sections takes the step of its matrices as separate leaves."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import optax_ext
from benchmarks.compiled import update_and_apply
from optax_ext import Matrix
from tests.helpers import random_tree, train
from tests.steps import scanned_models as models
from tests.steps.test_value_and_step import assert_same_steps, early_leaves

SIZES = (192, 64, 64, 192)
MUON = functools.partial(optax_ext.muon, 0.02, compute_dtype="float32", weight_decay=0.1)
PARAM, GRAD, LATER = random_tree(dict.fromkeys("abc", (2, 96, 512))).values()
GRAD = (
    GRAD * np.repeat(np.float32([1, 1e-4, 0, 1e4]), SIZES)[None, None]
)  # Each has a norm of its own.


def cut(x, sizes=SIZES):
    return jnp.split(x, np.cumsum(sizes)[:-1], axis=-1)


@functools.cache
def expected(sizes=SIZES, steps=1, **options):
    grads = [cut(x, sizes) for x in (GRAD, LATER)[:steps]]
    return np.concatenate(train(MUON(matrices=True, **options), cut(PARAM, sizes), grads)[0], -1)


@pytest.mark.parametrize(("sections", "sizes"), [(SIZES, SIZES), (4, (128,) * 4)])
def test_sections_are_separate_matrices(sections, sizes):
    found, _ = train(MUON(matrices=Matrix(sections=sections)), PARAM, [GRAD, LATER])
    np.testing.assert_allclose(found, expected(sizes, steps=2), atol=2e-6)


def test_in_8_bits_too():
    options = {"state_dtype": "int8", "rounding": "nearest"}
    found, _ = train(MUON(matrices=Matrix(sections=SIZES), **options), PARAM, [GRAD, LATER])
    np.testing.assert_allclose(found, expected(steps=2, **options), atol=2e-6)


@pytest.mark.skipif(jax.device_count() < 8, reason="needs 8 devices")
@pytest.mark.parametrize(
    ("kind", "spec"),
    [
        ("explicit", P(None, "x", "y", None)),
        ("explicit", P(None, None, "x", "y")),
        ("automatic", P(None, None, ("y", "x"), None)),
        ("shard_map", P(None, "y", None, "x")),
    ],
    ids=str,
)
def test_on_a_mesh_the_cuts_may_fall_within_shards(kind, spec):
    axis_type = AxisType.Explicit if kind == "explicit" else AxisType.Auto
    sharding = jax.NamedSharding(jax.make_mesh((2, 4), ("x", "y"), (axis_type,) * 2), spec)
    tx = MUON(matrices=Matrix(inputs=1, outputs=(2, 3), sections=SIZES))
    tx = optax_ext.with_shardings(tx, spec) if kind == "shard_map" else tx

    def step(grad, param):
        return update_and_apply(tx, grad, tx.init(param), param)[0]

    if kind == "shard_map":
        step = jax.shard_map(step, mesh=sharding.mesh, in_specs=spec, out_specs=spec)
    found = jax.jit(step)(
        *(jax.device_put(x.reshape(2, 96, 8, 64), sharding) for x in (GRAD, PARAM))
    )
    np.testing.assert_allclose(np.reshape(np.asarray(found), PARAM.shape), expected(), atol=2e-6)


def test_under_value_and_step():
    marks = {"up": Matrix(sections=(16, 48)), "down": Matrix(sections=2), "gain": False}
    tx = MUON(matrices={"layers": marks, "head": False}, others=optax.sgd(0.01), clip_norm=0.1)
    assert early_leaves(models.plain, tx, models.parameters()) == marks.keys()
    assert_same_steps(models.plain, tx, models.parameters())


def test_explain_shows_each_leafs_matrices_and_their_gain():
    tx = MUON(matrices={"qkv": Matrix(sections=SIZES), "out": Matrix(inputs=(0, 1))})
    report = str(optax_ext.explain(tx, {"qkv": PARAM, "out": PARAM}))
    assert "4 matrices of 96 inputs by 192 outputs, with gain 1.41, and 4 matrices" in report
    assert "1 matrix of 192 inputs by 512 outputs, with gain 1.63" in report


@pytest.mark.parametrize("sections", [3, 0, -2, (), (500, 11), (513, -1), (512, 0)])
def test_sections_that_do_not_add_up_are_refused_by_name(sections):
    with pytest.raises(ValueError, match=r"for \['qkv'\], which has 512 outputs"):
        MUON(matrices=Matrix(sections=sections)).init({"qkv": PARAM})


def test_a_mark_is_a_leaf_that_prints_as_it_is_written():
    mark = Matrix(inputs=[0, 1], outputs=np.int64(2), sections=[4, 2])
    assert repr(mark) == "Matrix(inputs=(0, 1), outputs=2, sections=(4, 2))"
    assert jax.tree.leaves(mark) == [pickle.loads(pickle.dumps(mark))]
    with pytest.raises(TypeError, match=r"sections=1\.5.*integer"):
        Matrix(sections=1.5)
