"""Each matrix is orthogonalised once, on one device, however its leaf is split."""

import functools
import math

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import optax_ext
from benchmarks.compiled import kernels, update_and_apply
from benchmarks.models import Model
from benchmarks.muon import exchanged_bytes, on_eight
from tests.helpers import random_tree

pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs 8 devices")

SHAPES = {"stack": (6, 16, 64), "first": (16, 64), "second": (16, 64), "bias": (64,)}
MATRICES = {name: name != "bias" for name in SHAPES}
MUON = optax_ext.muon(0.02, matrices=MATRICES, compute_dtype="float32", clip_norm=1.0)
PARAMS, GRADS = random_tree(SHAPES), random_tree(SHAPES, seed=1)
SPLITS = {
    "rows and columns": (P(None, "x", "y"), P("x", "y")),
    "both on one axis": (P(None, None, ("y", "x")), P(None, ("y", "x"))),
    "the stack, with copies": (P("x"), P()),
}


@functools.cache
def expected():
    return jax.jit(functools.partial(update_and_apply, MUON))(GRADS, MUON.init(PARAMS), PARAMS)[0]


def specs_of(split):
    stack, single = SPLITS[split]
    return {"stack": stack, "first": single, "second": single, "bias": P()}


def assert_as_on_one_device(actual):
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-6), actual, expected())


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("kind", ["explicit", "told", "automatic"])
def test_a_split_step_equals_the_whole_one(kind, split):
    axis_type = AxisType.Explicit if kind == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((2, 4), ("x", "y"), axis_types=(axis_type,) * 2)
    shardings = {name: jax.NamedSharding(mesh, spec) for name, spec in specs_of(split).items()}
    tx = optax_ext.with_shardings(MUON, shardings) if kind == "told" else MUON
    params, grads = (jax.device_put(x, shardings) for x in (PARAMS, GRADS))
    state = jax.jit(tx.init)(params)
    mu = state.matrices.inner_state.mu["stack"]
    assert mu.sharding.is_equivalent_to(shardings["stack"], 3)
    compiled = (
        jax.jit(functools.partial(update_and_apply, tx)).lower(grads, state, params).compile()
    )
    assert_as_on_one_device(compiled(grads, state, params)[0])
    if kind != "automatic" and "copies" not in split:
        assert "all-gather" not in compiled.as_text()
        # Each device gets one of the 8 matrices, and so does an eighth of the work.
        one_matrix = 2 * 16**3 * (4 * 4 + 14)
        assert one_matrix < compiled.cost_analysis()["flops"] < 1.6 * one_matrix


def test_within_shard_map_it_has_to_be_told_the_split():
    mesh = jax.make_mesh((2, 4), ("x", "y"), axis_types=(AxisType.Auto,) * 2)
    specs = specs_of("rows and columns")

    def run(tx):
        def step(grads, params):
            return update_and_apply(tx, grads, tx.init(params), params)[0]

        mapped = jax.shard_map(step, mesh=mesh, in_specs=(specs, specs), out_specs=specs)
        return jax.jit(mapped)(GRADS, PARAMS)

    assert_as_on_one_device(run(optax_ext.with_shardings(MUON, specs)))
    with pytest.raises(ValueError, match=r"cannot see that for \['first'\].*with_shardings"):
        run(MUON)


@pytest.mark.usefixtures("compiler")
def test_an_h100_multiplies_in_float16_and_exchanges_its_share_twice():
    model = Model({"up": (8, 512, 2048), "down": (8, 2048, 512)}, None, None)
    compiled = on_eight(lambda _: optax_ext.muon(0.02, matrices=True), model, AxisType.Explicit)
    exchanged = exchanged_bytes(compiled)
    share = sum(map(math.prod, model.shapes.values())) // 8
    assert exchanged.pop("all-to-all") == 2 * 2 * share
    assert sum(exchanged.values()) < 1000
    assert " f16[" in compiled.as_text()
    assert kernels(compiled)
