"""The XLA fallback on CPU, whose loops are put in order, keeps its values and copies nothing."""

import functools

import jax
import pytest
from jax.sharding import PartitionSpec as P

import optax_ext
from benchmarks.compiled import abstract, lower, temporary_bytes_per_parameter
from benchmarks.storage import EIGHT_BYTES, TORCH_STORAGE
from pallas_kernels.backends.cpu import backend as cpu
from pallas_kernels.backends.xla import ordering
from tests.helpers import assert_same_up_to_ties, random_tree, repeat, train

pytestmark = pytest.mark.every_version
COPY_FREE = [
    (optax_ext.adamw, "bfloat16", TORCH_STORAGE),
    (optax_ext.adamw, "bfloat16", {}),
    (optax_ext.adamw, "float32", dict(skip_nonfinite=True)),
    (optax_ext.adadelta, "float32", {}),
]


@pytest.fixture(autouse=True)
def _without_the_kernel(on_cpu, monkeypatch):
    monkeypatch.setattr(cpu, "why_not_on_target", lambda target: "it is switched off")
    jax.clear_caches()


@pytest.mark.parametrize(("factory", "dtype", "options"), COPY_FREE)
def test_the_step_copies_nothing(factory, dtype, options):
    params = abstract([(4096, 4096)], dtype, "cpu")
    compiled = lower(optax_ext.step, factory(0.1, **options), params).compile()
    assert "pallas_kernels_" not in compiled.as_text()
    assert temporary_bytes_per_parameter(compiled, params) < 0.1


@pytest.mark.parametrize(
    ("factory", "dtype", "options"), [*COPY_FREE, (optax_ext.adamw, "bfloat16", EIGHT_BYTES)]
)
def test_the_order_changes_no_value(factory, dtype, options, route, monkeypatch):
    shapes = dict.fromkeys("ab", (ordering.FEWEST_TO_ORDER // 256, 256))
    params, grads = (random_tree(shapes, dtype, seed) for seed in (0, 1))
    tx = factory(0.01, **options)
    ordered = repeat(tx, params, grads, 2, route)
    monkeypatch.setattr(ordering, "FEWEST_TO_ORDER", 2**40)
    jax.clear_caches()
    assert_same_up_to_ties(ordered, repeat(tx, params, grads, 2, route))


@pytest.mark.parametrize("how", ["explicit", "shard_map"])
def test_large_shards_are_ordered_too(how):
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])
    whole = random_tree(dict.fromkeys("ab", (ordering.FEWEST_TO_ORDER // 128, 256)), "bfloat16")
    tx = optax_ext.adamw(0.01, **EIGHT_BYTES)

    def step(params, **extra):
        return optax_ext.step(tx, params, tx.init(params), params, **extra)[0]

    if how == "shard_map":
        step = jax.shard_map(functools.partial(step, shardings=P("x")), mesh=mesh, out_specs=P("x"))
    sharded = jax.device_put(whole, jax.NamedSharding(mesh, P("x")))
    assert_same_up_to_ties(jax.jit(step)(sharded), train(tx, whole, [whole])[0])


def test_a_clipped_step_grows_linearly_with_the_leaves():
    tx = optax_ext.adamw(0.1, clip_norm=1.0, skip_nonfinite=True)
    few, many = (
        lower(optax_ext.step, tx, abstract([(64,)] * leaves, "float32", "cpu")).compile().as_text()
        for leaves in (10, 40)
    )
    assert many.count("\n") < 4 * few.count("\n")
