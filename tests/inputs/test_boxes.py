"""The state fits the boxes in which Flax keeps parameters, whatever a trainer does with them."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import optax_ext
from benchmarks.storage import FIVE_BYTES
from optax_ext import interop
from tests.helpers import assert_close, assert_same_up_to_ties, train
from tests.state.stored_states import tree

pytestmark = pytest.mark.every_version
STORED = Path(__file__).parents[1] / "data" / "states" / "nnx_5_bytes"
OPTIMIZERS = {
    "master": optax_ext.adamw(0.01),
    "5 bytes": optax_ext.adamw(0.01, per_leaf_count=True, convention="paddle", **FIVE_BYTES),
    "fuse": optax_ext.fuse(optax.adam(0.01), **FIVE_BYTES),
    "accumulate": optax_ext.accumulate(optax_ext.adamw(0.01, **FIVE_BYTES), 1),
    "int4": optax_ext.adamw(0.01, state_dtype="int4"),
}
PARAMS = {
    "w": np.ones((64, 96), jnp.bfloat16),
    "norm": np.ones(96, jnp.bfloat16),
    "wide": np.ones(96, np.float32),
}


def names_of(x):
    return (None, "x")[-x.ndim :]


@pytest.fixture
def mesh(on_cpu):
    with jax.set_mesh(mesh := jax.sharding.Mesh(jax.devices("cpu")[:4], "x")):
        yield mesh


def assert_can_be_split(state, specs, mesh):
    jax.tree.map(lambda spec, x: jax.device_put(x, jax.NamedSharding(mesh, spec)), specs, state)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_nnx_variable_holds_an_array_that_its_axis_names_fit(name, mesh):
    def build():
        arrays = jax.device_put(PARAMS, jax.NamedSharding(mesh, jax.P()))
        boxed = {k: nnx.Param(x, out_sharding=names_of(x)) for k, x in arrays.items()}
        model = nnx.Dict(boxed)
        return model, nnx.Optimizer(model, OPTIMIZERS[name], wrt=nnx.Param)

    assert nnx.eval_shape(build)[1].step.shape == ()
    model, optimizer = build()
    nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.state(model)))(model, optimizer)
    state = nnx.state(optimizer)
    assert all(x.get_value() is not None for _, x in nnx.to_flat_state(state))
    assert_can_be_split(nnx.as_pure(state), nnx.as_pure(nnx.get_partition_spec(state)), mesh)
    arguments = nnx.as_pure((optimizer.opt_state, nnx.state(model)))
    masters = optax_ext.get_masters(OPTIMIZERS[name], *arguments)
    assert_close(nnx.to_pure_dict(masters), optax.tree.full_like(PARAMS, 0.99, "float32"), 1e-4)
    converted = interop.convert(optimizer.opt_state, *[OPTIMIZERS[name]] * 2, nnx.state(model))
    assert len(jax.tree.leaves(converted)) == len(jax.tree.leaves(optimizer.opt_state))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_linens_axis_names_fit_too_and_stay_the_same_after_a_step(name, mesh):
    params = {k: linen.Partitioned(jnp.asarray(x), names_of(x)) for k, x in PARAMS.items()}
    state = OPTIMIZERS[name].init(params)
    assert_can_be_split(state, linen.get_partition_spec(state), mesh)
    new, later = train(OPTIMIZERS[name], params, [params], "update")
    assert jax.tree.structure(later) == jax.tree.structure(state)
    assert_close(new["wide"].value, np.full(96, 0.99), 1e-4)


def test_scales_keep_the_last_axis_name_where_they_can_be_split(mesh):
    params = linen.Partitioned(jnp.ones((64, 128)), (None, "x"))
    assert OPTIMIZERS["5 bytes"].init(params).scales["mu"].names == (None, "x")


def nnx_run(steps):
    model = nnx.Dict({name: nnx.Param(x) for name, x in tree(0).items()})
    tx = optax_ext.adamw(0.01, backend="xla", **FIVE_BYTES)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    for number in range(steps):
        optimizer.update(model, nnx.State({k: nnx.Param(x) for k, x in tree(1 + number).items()}))
    return model, optimizer


@pytest.mark.usefixtures("noise_of_the_releases")
def test_orbax_strictly_restores_what_nnx_stored_with_an_earlier_release():
    ocp = pytest.importorskip("orbax.checkpoint")
    run = nnx_run(steps=0)
    nnx.update(run, ocp.StandardCheckpointer().restore(STORED, nnx.state(run)))
    model, optimizer = run
    assert optimizer.opt_state.master["b"].get_value() is None
    optimizer.update(model, nnx.State({k: nnx.Param(x) for k, x in tree(3).items()}))
    assert_same_up_to_ties(nnx.state(model), nnx.state(nnx_run(steps=3)[0]))


def _only_kernels(params):
    return jax.tree.map(lambda x: x.ndim == 2, params)


def _frozen_but_for_kernels(tx):
    return optax.partition({True: tx, False: optax.set_to_zero()}, _only_kernels)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(
    "mask", [lambda tx: optax.masked(tx, _only_kernels), _frozen_but_for_kernels]
)
def test_nnx_trains_behind_a_mask(name, mask):
    model = nnx.Linear(64, 64, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, mask(OPTIMIZERS[name]), wrt=nnx.Param)
    grads = nnx.grad(lambda model: model.kernel[...].sum())(model)
    nnx.jit(lambda model, optimizer: optimizer.update(model, grads))(model, optimizer)
    assert_close(model.kernel[...], np.full((64, 64), -0.01), 1e-4)
    assert not model.bias[...].any()


def test_a_filler_drops_its_weights_axis_names(mesh):
    metadata = {"out_sharding": (None, "x")}
    model = nnx.Linear(8, 16, kernel_metadata=metadata, rngs=nnx.Rngs(0))
    tx = optax_ext.muon(0.1, matrices=_only_kernels)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.state(model)))(model, optimizer)
    state = nnx.state(optimizer)
    assert_can_be_split(nnx.as_pure(state), nnx.as_pure(nnx.get_partition_spec(state)), mesh)
    assert optimizer.opt_state.matrices.steps[...] == 1
