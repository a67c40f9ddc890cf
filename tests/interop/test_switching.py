"""Runs that go between AdamW and Muon, or from one set of marks to another."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import optax_ext
from benchmarks.storage import FIVE_BYTES
from optax_ext import adamw, by_path, muon
from optax_ext.interop import convert
from tests.helpers import assert_close, assert_identical, random_tree, train, types
from tests.state import stored_marks
from tests.state.stored_states import FOLDER

SHAPES = {"a": (64, 64), "b": (2, 32, 64), "bias": (512,)}
BOTH, ONLY_A = {"a": True, "b": True, "bias": False}, {"a": True, "b": False, "bias": False}
ONLY_B = {"a": False, "b": True, "bias": False}


def momenta(state):
    if not isinstance(state, optax_ext.states.MuonState):
        return optax.tree.get(state, "mu")
    parts = (optax.tree.get(part, "mu") for part in state)
    return {name: x for part in parts for name, x in part.items() if x is not None}


OPTIMIZERS = {
    "adamw": adamw(0.01),
    "amsgrad": adamw(0.01, amsgrad=True, per_leaf_count=True),
    "Optax's": optax.adamw(0.01),
    "muon": muon(0.01, matrices=BOTH),
    "muon for a": muon(0.01, matrices=ONLY_A),
    "muon for b, beside Optax's": muon(0.01, matrices=ONLY_B, others=optax.adamw(0.01)),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("old", "new"), [(a, b) for a in OPTIMIZERS for b in OPTIMIZERS if "muon" in a + b and a != b]
)
def test_the_momenta_and_the_count_carry_over(old, new):
    old, new, params = OPTIMIZERS[old], OPTIMIZERS[new], random_tree(SHAPES)
    params, before = train(old, params, [params] * 3)
    kept = jax.tree.map(np.array, before)
    state = convert(before, old, new, params)
    assert types(state) == types(new.init(params))
    assert_identical(momenta(state), momenta(before))
    assert {int(x) for _, x in optax.tree.get_all_with_path(state, "count")} == {3}
    assert_identical(before, kept)


def test_masters_and_codes_carry_over_inside_wrappers():
    def wrapped(tx):
        return optax_ext.accumulate(optax_ext.clip_in_one_pass(tx, 1.0), 2)

    old, new = wrapped(adamw(0.01, **FIVE_BYTES)), wrapped(muon(0.01, matrices=BOTH, **FIVE_BYTES))
    params = random_tree(SHAPES, "bfloat16")
    params, before = train(old, params, [params] * 3)
    state = convert(before, old, new, params)
    for tx, own in ((new, state), (old, convert(state, new, old, params))):
        assert types(own) == types(tx.init(params))
        assert_identical(
            optax_ext.get_masters(tx, own, params), optax_ext.get_masters(old, before, params)
        )
        assert_identical((own.total, own.micro_step), (before.total, before.micro_step))


def test_a_state_in_host_memory_stays_there(on_cpu):
    device = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:1], "x"), jax.P())
    old, new, params = adamw(0.01), OPTIMIZERS["muon"], jax.device_put(random_tree(SHAPES), device)
    fresh = old.init(jax.device_put(params, device.with_memory_kind("pinned_host")))
    params, before = train(old, params, [params], state=fresh)
    state = convert(before, old, new, params)
    for own in (state, convert(state, new, old, params)):
        assert {x.sharding.memory_kind for x in jax.tree.leaves(own) if x.ndim} == {"pinned_host"}
        assert_identical(*jax.device_get((momenta(own), momenta(before))))


def lengths(tx, state, *, steady, start, count):
    """The state after these steps, and the root mean square of each on the stack's two layers."""
    signal = random_tree(SHAPES)
    loudness = {"a": 1e-3, "b": jnp.array([1e-4, 1.0])[:, None, None], "bias": 10.0}

    def one(state, key):
        noise = optax.tree.random_like(key, signal)
        grads = jax.tree.map(
            lambda loud, a, b: loud * (steady**0.5 * a + (1 - steady) ** 0.5 * b),
            *(loudness, signal, noise),
        )
        updates, state = tx.update(grads, state, optax.tree.zeros_like(signal))
        return state, jnp.sqrt(jnp.mean(updates["b"] ** 2, (1, 2)))

    keys = jax.random.split(jax.random.key(start), count)
    return jax.jit(lambda state: jax.lax.scan(one, state, keys))(state)


@pytest.mark.parametrize("steps", [20, 2000])
@pytest.mark.parametrize("steady", [0.0, 0.2, 1.0])
def test_a_leaf_that_leaves_muon_takes_steps_of_the_usual_length(steady, steps):
    options = {"backend": "xla", "ns_steps": 1, "momentum": 0.9 if steps < 100 else 0.98}
    old = muon(1.0, matrices=BOTH, others=adamw(1.0, b1=0.8, backend="xla"), **options)
    new, params = adamw(1.0, b2=0.9995, backend="xla"), random_tree(SHAPES)
    late = {
        tx: lengths(tx, tx.init(params), steady=steady, start=0, count=steps)[0]
        for tx in (old, new)
    }
    _, usual = lengths(new, late[new], steady=steady, start=1, count=100)
    _, found = lengths(new, convert(late[old], old, new, params), steady=steady, start=1, count=100)
    assert 0.6 < (found / usual).min() <= (found / usual).max() < 1.4


def test_a_momentum_of_zero_gives_finite_steps():
    old, new, params = muon(0.1, matrices=BOTH), adamw(0.1), random_tree(SHAPES)
    _, before = train(old, params, [optax.tree.zeros_like(params)] * 2)
    params, _ = train(new, params, [params], state=convert(before, old, new, params))
    assert all(jnp.isfinite(x).all() for x in params.values())


def stored_run():
    old = stored_marks.optimizer(stored_marks.marks(given=by_path(stored_marks.OLD_MARKS)))
    params = stored_marks.start()
    like = {"params": params, "state": old.init(params), "later": params}
    data = (FOLDER / stored_marks.FILE).read_bytes()
    run = serialization.from_bytes(like, data)
    assert_identical(serialization.to_state_dict(run), serialization.msgpack_restore(data))
    return old, run


def test_a_stored_run_whose_marks_have_changed_continues_with_the_old_ones():
    old, run = stored_run()
    assert all(stored_marks.marks()[name] != x for name, x in stored_marks.OLD_MARKS.items())
    params, _ = stored_marks.trained(old, run["params"], run["state"])
    assert_close(params, run["later"], rtol=0, atol=1e-5)


@pytest.mark.filterwarnings("error")
def test_it_is_converted_to_the_new_marks():
    (old, run), new = stored_run(), stored_marks.optimizer(stored_marks.marks())
    with pytest.raises(ValueError, match=r"interop\.convert"):
        stored_marks.trained(new, run["params"], run["state"])
    state = convert(run["state"], old, new, run["params"])
    assert_identical(momenta(state), momenta(run["state"]))
    assert_identical(state.others.nu["scale"], run["state"].others.nu["scale"])
    params, _ = stored_marks.trained(new, run["params"], state)
    assert stored_marks.loss(params) < stored_marks.loss(run["params"])
    longest = jnp.abs(params["first"] - run["params"]["first"]).max()
    assert 0 < longest < 1.5 * stored_marks.STEPS * stored_marks.OTHERS_RATE
