"""`RowGrad`, lazy and not."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext
from benchmarks.storage import EIGHT_BYTES, FIVE_BYTES
from optax_ext import RowGrad
from tests.helpers import (
    advance,
    assert_close,
    assert_identical,
    assert_same_up_to_ties,
    random_tree,
    train,
)

NOTHING = RowGrad(jnp.zeros(0, "int32"), jnp.zeros((0, 1)))
IDS = jnp.array([[5, 2, -1], [5, 32, 31]])
NAMED = np.array([2, 5, 31])
OPTIMIZERS = {
    "amsgrad": lambda **options: optax_ext.adamw(0.1, amsgrad=True, clip_norm=1.0, **options),
    "adadelta": lambda **options: optax_ext.adadelta(weight_decay=0.1, **options),
    "8 bytes": lambda **options: optax_ext.adamw(0.1, **EIGHT_BYTES, **options),
    "5 bytes": lambda **options: optax_ext.adamw(0.1, **FIVE_BYTES, **options),
}


def sparse_and_dense():
    tree = random_tree({"table": (32, 128), "rows": (2, 3, 128)})
    valid = np.array([0, 1, 3, 5])
    dense = jnp.zeros((32, 128)).at[IDS.ravel()[valid]].add(tree["rows"].reshape(6, 128)[valid])
    return tree["table"].astype("bfloat16"), RowGrad(IDS, tree["rows"]), dense


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_row_gradient_equals_its_dense_form(name, route):
    table, sparse, dense = sparse_and_dense()
    tx = OPTIMIZERS[name]()
    assert_same_up_to_ties(
        train(tx, table, [sparse] * 2, route), train(tx, table, [dense] * 2, route)
    )


@functools.cache
def before_and_after_a_dense_step(name, route):
    table, _, dense = sparse_and_dense()
    tx = OPTIMIZERS[name]()
    before = train(tx, table, [table.astype(dense.dtype)], route)
    return before, train(tx, before[0], [dense], route, before[1])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_lazy_gives_the_named_rows_the_dense_step_and_leaves_the_rest(name, backend, route):
    _, sparse, _ = sparse_and_dense()
    before, full = before_and_after_a_dense_step(name, route)
    lazy = train(OPTIMIZERS[name](lazy=True, **backend), before[0], [sparse], route, before[1])

    def rows(tree, ids):
        return jax.tree.map(lambda x: np.asarray(x)[ids] if x.ndim else None, tree)

    others = np.setdiff1d(np.arange(32), NAMED)
    assert_same_up_to_ties(rows(lazy, NAMED), rows(full, NAMED))
    assert_identical(rows(lazy, others), rows(before, others))


def test_idle_rows_stand_still(backend, route):
    steps = [RowGrad(jnp.array([row]), jnp.ones((1, 1))) for row in [0] + [1] * 10]
    table, _ = train(optax_ext.adam(0.1, lazy=True, **backend), jnp.ones((2, 1)), steps, route)
    assert_close(table[0, 0], 0.9)


@pytest.mark.parametrize("lazy", [False, True])
def test_repeated_ids_are_summed_and_no_ids_change_no_row(lazy, route):
    tx, table = optax_ext.adam(0.1, lazy=lazy), jnp.ones((2, 1))
    _, state = train(tx, table, [RowGrad(jnp.array([0, 0]), jnp.array([[1.0], [2.0]]))], route)
    assert_close(state.nu, np.array([[0.009], [0]]), atol=0)
    assert_identical(train(tx, table, [NOTHING], route)[0], table)
    assert_identical(
        advance(tx, route, RowGrad([], np.zeros((0, 1))), tx.init(table), table)[0], table
    )


def test_a_named_row_with_a_zero_gradient_still_moves():
    steps = [RowGrad(jnp.array([0]), jnp.full(1, value)) for value in (1.0, 0.0)]
    table, _ = train(optax_ext.adam(0.1, lazy=True), jnp.ones(2), steps)
    assert_close(table, np.array([0.832994, 1]))


def test_a_skipped_lazy_step_changes_nothing(route):
    table, sparse, _ = sparse_and_dense()
    tx = OPTIMIZERS["5 bytes"](lazy=True)
    new, state = train(tx, table, [sparse], route, skip_update=True)
    assert_identical((new, state), (table, tx.init(table)._replace(skipped=jnp.int32(1))))


def test_passes_through_partition():
    tx = optax.partition({0: optax_ext.adam(0.1, lazy=True), 1: optax.sgd(1.0)}, [0, 1])
    new, _ = train(
        tx, [jnp.ones(2), jnp.ones(1)], [[RowGrad(jnp.array([1]), jnp.ones(1)), jnp.ones(1)]]
    )
    assert_close(new, [np.array([1, 0.9]), np.zeros(1)])


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float32", {}),
        ("float32", dict(clip_norm=1.0, skip_nonfinite=True, amsgrad=True)),
        ("bfloat16", {}),
        ("bfloat16", FIVE_BYTES),
    ],
    ids=str,
)
def test_a_lazy_step_has_no_table_sized_temporary(dtype, options):
    tx, table = optax_ext.adamw(0.1, lazy=True, **options), jax.ShapeDtypeStruct((10**6, 64), dtype)
    grad = RowGrad(jax.ShapeDtypeStruct((1024,), "int32"), jax.ShapeDtypeStruct((1024, 64), dtype))
    step = jax.jit(lambda *args: optax_ext.step(tx, *args)[::-1], donate_argnums=(1, 2))
    compiled = step.lower(grad, jax.eval_shape(tx.init, table), table).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < table.size / 10


@pytest.mark.every_version
@pytest.mark.parametrize(
    "first",
    [
        optax.clip(1),
        optax.scale(2),
        optax.clip_by_global_norm(1.0),
        optax.stateless(lambda grads, _: jax.tree.map(lambda x: -x, grads)),
    ],
    ids=["clip", "scale", "global norm", "by hand"],
)
def test_a_transformation_that_would_change_the_ids_is_refused(first, route):
    tx, table = optax.chain(first, optax_ext.adam(0.1)), jnp.ones((16, 2))
    with pytest.raises(TypeError, match=r"RowGrad.*clip_norm"):
        train(tx, table, [RowGrad(jnp.array([3, 7]), jnp.ones((2, 2)))], route)


@pytest.mark.every_version
def test_the_caller_and_the_wrappers_that_hand_it_on_may_map_over_it():
    grad = jax.tree.map(jnp.asarray, RowGrad(np.array([3, 7]), np.ones((2, 2))))
    tx = optax.inject_hyperparams(optax_ext.adam, hyperparam_dtype=jnp.float32)(0.1)
    tx = optax.chain(optax.masked(tx, [True]))
    tx = optax.partition({0: tx}, [0])
    (new,), _ = train(tx, [jnp.ones((16, 2))], [[grad]], grad_scale=2.0)
    assert np.flatnonzero(new[:, 0] != 1).tolist() == [3, 7]
