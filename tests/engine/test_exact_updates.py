"""16-bit weights follow the float32 run, whatever scales or reads the update after us."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext
from benchmarks.compiled import update_and_apply
from benchmarks.storage import FIVE_BYTES, THREE_BYTES
from optax_ext import accumulate, adam, dynamic_loss_scale, fuse
from tests.helpers import assert_close, random_tree, repeat, wide

pytestmark = [pytest.mark.every_version, pytest.mark.filterwarnings("error:.*small steps")]
ONES = jnp.ones((64, 64), "bfloat16")
OPTIMIZERS = {
    "adam": adam(1e-3),
    "nearest": adam(1e-3, rounding="nearest"),
    "5 bytes": adam(1e-3, **FIVE_BYTES),
    "3 bytes": adam(1e-3, **THREE_BYTES),
    "fuse": fuse(optax.sgd(1e-3)),
    "muon": optax_ext.muon(1e-3, matrices=False),
    "accumulate": accumulate(adam(1e-3), 1),
    "gate": dynamic_loss_scale(optax.chain(adam(1e-3)), 1),
}
HALVED = {
    "scale": optax.scale(0.5),
    "schedule": optax.scale_by_schedule(lambda count: 0.5 + 0 * count),
    "by hand": optax.stateless(lambda u, _: (u.astype("float32") - u / 4 + -u / 4).astype(u.dtype)),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_later_factor_keeps_the_small_steps(name, route):
    follower = list(HALVED.values())[list(OPTIMIZERS).index(name) % len(HALVED)]
    new, _ = repeat(optax.chain(OPTIMIZERS[name], follower), ONES, ONES, 200, route)
    assert wide(new).mean() == pytest.approx(0.9, abs=0.005)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_backend_gives_the_exact_step(backend, dtype):
    if backend["backend"] == "tpu":
        dtype = "bfloat16"
    ones = ONES.astype(dtype)
    new, _ = repeat(optax.chain(adam(1e-4, **backend), optax.scale(0.5)), ones, ones, 4, "update")
    assert 1 - wide(new).mean() == pytest.approx(2e-4, rel=0.2)
    tx = optax.chain(adam(1e-4, **backend), optax.scale(0.5))
    new, state = repeat(tx, ones, ones, 4, "step")
    assert_close(optax_ext.get_masters(tx, state, new), jnp.full(ones.shape, 1 - 2e-4))


@pytest.mark.parametrize(
    ("tx", "apply", "expected"),
    [
        (adam(1e-3), lambda p, u: p + 0.5 * u, 0.9),
        (optax_ext.scale_by_adam(), lambda p, u: p - 1e-3 * u, 0.8),
    ],
)
def test_a_sum_that_is_written_by_hand_keeps_them_too(tx, apply, expected):
    def once(_, carry):
        params, state, _ = carry
        updates, state = tx.update(ONES, state, params)
        return apply(params, updates), state, jnp.max(jnp.abs(updates)).astype("float32")

    new, _, size = jax.lax.fori_loop(0, 200, once, (ONES, tx.init(ONES), 0.0))
    assert wide(new).mean() == pytest.approx(expected, abs=0.005)
    assert size <= 2**-8 if expected == 0.9 else size == pytest.approx(1, rel=0.01)


@pytest.mark.parametrize("rule", ["scale_by_adam", "scale_by_adadelta"])
@pytest.mark.parametrize("decay", [0.0, 0.5])
def test_a_bare_direction_keeps_them(rule, decay, route):
    def distance(library, ones):
        rate = optax.scale_by_learning_rate(1e-3 if rule == "scale_by_adam" else 0.1)
        tx = optax.chain(getattr(library, rule)(), optax.add_decayed_weights(decay / 100), rate)
        return 1 - wide(repeat(tx, ones, ones, 200, route)[0]).mean()

    expected = distance(optax, ONES.astype("float32"))
    assert distance(optax_ext, ONES) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("wrap", [lambda tx: optax.MultiSteps(tx, 1), optax.apply_if_finite])
def test_a_wrapper_with_a_cond_keeps_the_master(wrap, route):
    tx = wrap(adam(1e-3), 3) if wrap is optax.apply_if_finite else wrap(adam(1e-3))
    new, state = repeat(tx, ONES, ONES, 200, route)
    assert_close(optax_ext.get_masters(tx, state, new), jnp.full(ONES.shape, 0.8), atol=1e-4)


def test_where_jax_drops_nothing_an_update_that_leaves_its_jit_still_lands():
    tx = accumulate(adam(1e-3), 1)
    update, params, state = jax.jit(tx.update, keep_unused=True), ONES, tx.init(ONES)
    for _ in range(20):
        updates, state = update(ONES, state, params)
        params = optax.apply_updates(params, updates)
    assert wide(params).mean() == pytest.approx(0.98, abs=0.002)


@pytest.mark.parametrize(
    "build",
    [
        optax_ext.adamw,
        functools.partial(optax_ext.adamw, **THREE_BYTES),
        lambda rate: fuse(optax.adamw(rate)),
        lambda rate: accumulate(optax_ext.adamw(rate), 1),
        lambda rate: optax.chain(optax_ext.adamw(rate), optax.scale_by_schedule(lambda _: 1.0)),
    ],
)
def test_a_logged_update_is_the_change_of_the_stored_weight(build):
    tx, params = build(1e-3), random_tree({"w": ONES.shape}, "bfloat16")["w"] / 8 + 1

    @jax.jit
    def logged(state, params):
        updates, state = tx.update(ONES, state, params)
        return optax.apply_updates(params, updates), state, updates

    old, state = params, tx.init(params)
    for _ in range(2):
        old = params
        params, state, updates = logged(state, old)
    assert_close(updates, wide(params) - wide(old), atol=0)
    assert 0 < np.count_nonzero(updates) < updates.size


def test_an_optimizer_that_comes_last_computes_no_exact_step():
    tx = adam(1e-3, backend="xla", **FIVE_BYTES)
    step = jax.jit(functools.partial(update_and_apply, tx))
    assert "stochastic_sum" not in step.lower(ONES, tx.init(ONES), ONES).as_text()


@pytest.mark.parametrize(
    "tx",
    [
        *OPTIMIZERS.values(),
        adam(1e-3, master_weights=None, rounding="nearest"),
        optax_ext.scale_by_adam(),
        fuse(optax.sgd(1e-3), master_weights=None),
        accumulate(adam(1e-3, master_weights=None), 2),
    ],
)
def test_a_16_bit_weight_needs_params(tx):
    with pytest.raises(ValueError, match=r"16-bit weight.*needs the parameters"):
        tx.update(ONES, tx.init(ONES))


@pytest.mark.parametrize("name", ["adam", "fuse", "accumulate", "gate"])
def test_a_wide_weight_with_a_16_bit_gradient_does_not(name):
    tx = OPTIMIZERS[name]
    updates, _ = tx.update(ONES, tx.init(ONES.astype("float32")))
    assert_close(updates, jnp.full(ONES.shape, -1e-3), rtol=0.01)
