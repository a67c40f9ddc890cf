"""Conversions across a change of the leaves that train, and of the wrappers."""

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_ext
from optax_ext import accumulate, adam, fuse, get_masters
from optax_ext.interop import convert, from_optax, to_optax
from tests.helpers import assert_close, assert_identical, random_tree, repeat, train, types

ONES = {"head": jnp.ones(2), "body": jnp.ones(2)}
HEAD = {"head": ONES["head"]}
FREEZES = {
    "masked": lambda tx: (
        optax.chain(
            optax.masked(tx, dict(head=True, body=False)),
            optax.masked(optax.set_to_zero(), dict(head=False, body=True)),
        ),
        ONES,
    ),
    "partition": lambda tx: (
        optax.partition({1: tx, 0: optax.set_to_zero()}, dict(head=1, body=0)),
        ONES,
    ),
    "fewer parameters": lambda tx: (tx, HEAD),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("how", FREEZES)
def test_unfrozen_leaves_start_fresh_and_take_steps_of_the_usual_size(how):
    (old, params), new = FREEZES[how](adam(1e-3)), adam(1e-3, per_leaf_count=True)
    _, before = repeat(old, params, params, 2000)
    state = convert(before, old, new, ONES)
    assert_identical(state.nu, {"head": optax.tree.get(before, "nu")["head"], "body": jnp.zeros(2)})
    assert_close(repeat(new, ONES, ONES, 10, state=state)[0], optax.tree.scale(0.99, ONES))
    with pytest.raises(ValueError, match=r"body would start fresh.*per_leaf_count"):
        convert(before, old, adam(1e-3), ONES)


@pytest.mark.parametrize("how", FREEZES)
def test_freezing_warns_of_the_state_that_it_drops(how):
    (new, params), (_, before) = FREEZES[how](adam(0.1)), train(adam(0.1), ONES, [ONES])
    with pytest.warns(UserWarning, match="body, is dropped"):
        state = convert(before, adam(0.1), new, params)
    assert_identical(optax.tree.get(state, "mu")["head"], before.mu["head"])


@pytest.mark.parametrize(
    "old",
    [
        fuse(FREEZES["masked"](optax.lion(0.1))[0]),
        fuse(FREEZES["partition"](optax.lion(0.1))[0]),
        FREEZES["partition"](fuse(optax.lion(0.1)))[0],
    ],
)
def test_a_fused_optimizer_can_train_more_or_fewer_leaves(old):
    new = fuse(optax.lion(0.1))
    _, before = train(old, ONES, [ONES])
    state = convert(before, old, new, ONES)
    assert_close(optax.tree.get(state, "mu"), {"head": jnp.full(2, 0.01), "body": jnp.zeros(2)})
    with pytest.warns(UserWarning, match="body.*dropped"):
        assert_identical(convert(state, new, old, ONES), before)


@pytest.mark.filterwarnings("ignore:.*is dropped")
@pytest.mark.parametrize("container", [list, tuple])
@pytest.mark.parametrize(("old", "new"), [("12", "012"), ("012", "12"), ("0", "2")])
@pytest.mark.parametrize(
    ("tx", "field"),
    [
        (fuse(optax.lion(0.1)), "mu"),
        (fuse(optax.adam(0.1)), "mu"),
        (adam(0.1), "mu"),
        (optax.chain(optax.trace(0.5), adam(0.1)), "trace"),
        (accumulate(adam(0.1), 2), "total"),
    ],
)
def test_layers_in_a_sequence_keep_their_own_state(tx, field, old, new, container):
    params = {"layers": container({"w": jnp.full(2, i + 1.0)} for i in range(3))}

    def only(trained):
        return optax.masked(tx, {"layers": container(str(i) in trained for i in range(3))})

    _, before = train(only(old), params, [params])
    after = convert(before, only(old), only(new), params)
    before, after = (optax.tree.get(x, field)["layers"] for x in (before, after))
    for i in new:
        assert_identical(after[int(i)], before[int(i)] if i in old else {"w": jnp.zeros(2)})


def test_a_fused_optimizer_can_be_given_fewer_parameters():
    tx = fuse(optax.lion(0.1))
    _, before = train(tx, ONES, [ONES])
    with pytest.warns(UserWarning, match="body.*dropped"):
        assert_identical(convert(before, tx, tx, HEAD), train(tx, HEAD, [HEAD])[1])


def test_early_in_a_run_a_new_leaf_may_share_the_count():
    tx = adam(1.0)
    state, steps = convert(repeat(tx, HEAD, HEAD, 30)[1], tx, tx, ONES), []
    for _ in range(40):
        step, state = train(tx, optax.tree.zeros_like(ONES), [ONES], state=state)
        steps.append(-step["body"][0])
    assert 1 < max(steps) < 1.5


def test_two_sets_of_optaxs_moments_for_one_leaf_are_refused():
    tx = optax.chain(optax.scale_by_adam(), optax.adam(0.1, b1=0.5))
    _, before = train(tx, HEAD, [HEAD])
    assert_identical(convert(before, tx, fuse(tx), HEAD).inner_state, before)
    with pytest.raises(ValueError, match="Two of Optax's optimizers keep moments for head"):
        convert(before, tx, tx, ONES)


def test_an_unfinished_window_follows_its_accumulator_or_is_refused():
    tx = accumulate(adam(0.1), 2)
    (_, before), (moved, _) = train(tx, HEAD, [HEAD]), FREEZES["partition"](tx)
    assert optax.tree.get(convert(before, tx, moved, ONES), "micro_step") == 1
    with pytest.raises(ValueError, match="unfinished window"):
        convert(before, tx, optax.partition({0: tx, 1: tx}, dict(head=1, body=0)), ONES)


def test_parameters_that_share_no_leaf_with_the_run_are_refused():
    with pytest.raises(ValueError, match="lacks other"):
        convert(adam(0.1).init(ONES), adam(0.1), adam(0.1), {"other": jnp.ones(2)})


@pytest.mark.parametrize(
    "inner", [optax.chain(optax.trace(0.5), adam(0.1)), optax.adam(0.1), optax.lion(0.1)]
)
def test_into_and_out_of_accumulate(inner):
    wrapped, (params, before) = accumulate(inner, 2), train(inner, ONES, [ONES])
    params, state = train(wrapped, params, [ONES], state=convert(before, inner, wrapped, params))
    with pytest.raises(ValueError, match="unfinished window"):
        convert(state, wrapped, inner, params)
    assert_identical(convert(state, wrapped, accumulate(inner, 3), params), state)
    params, state = train(wrapped, params, [ONES], state=state)
    assert_close((params, convert(state, wrapped, inner, params)), train(inner, ONES, [ONES] * 2))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "plain",
    [optax.lion(optax.linear_schedule(0.1, 0, 9)), optax.adamw(0.1), optax.contrib.muon(0.1)],
)
def test_a_plain_optax_run_goes_into_fuse_and_back(plain, dtype):
    params, fused = random_tree({"w": (4, 3), "b": (3,)}, dtype), fuse(plain)
    params, before = train(plain, params, [params] * 2, "update")
    state = convert(before, plain, fused, params)
    assert types(state) == types(fused.init(params))
    assert_close(state.inner_state, before, rtol=0, atol=0)
    assert_close(
        convert(state, fused, plain, params), before, rtol=2**-8 * (dtype != "float32"), atol=0
    )


def test_masters_and_moments_pass_between_fuse_and_our_own_rule():
    params = optax.tree.cast(ONES, "bfloat16")
    fused, own = fuse(optax.adam(1e-3)), adam(1e-3, master_weights="int16")
    params, before = train(fused, params, [params] * 2)
    state = convert(before, fused, own, params)
    assert_identical(get_masters(own, state, params), before.master)
    assert_identical(convert(state, own, fused, params)[:2], before[:2])
    plain = to_optax(before, fused, optax.adam(1e-3), params)
    assert from_optax(plain, fused, params).inner_state[0].count == 2


def test_our_own_rule_inside_fuse_keeps_its_moments():
    params = optax.tree.cast(ONES, "bfloat16")
    old, new = (
        fuse(optax.chain(adam(0.1, amsgrad=flag), optax.scale(0.5))) for flag in (False, True)
    )
    params, before = train(old, params, [params])
    state = convert(before, old, new, params)
    assert_identical(
        (state.master, state.inner_state[0].nu_max), (before.master, before.inner_state[0].nu)
    )
    assert jax.tree.structure(state) == jax.tree.structure(new.init(params))


GROWING = {
    "adamw": optax_ext.adamw(0.01),
    "5 bytes": optax_ext.adamw(0.01, master_weights="int8", state_dtype="int8"),
    "fuse": optax_ext.fuse(optax.adamw(0.01), state_dtype="int8"),
    "lion in a window": optax_ext.accumulate(optax_ext.fuse(optax.lion(0.01)), 2),
}


@pytest.mark.parametrize("name", GROWING)
def test_the_old_rows_of_a_grown_leaf_keep_their_state_and_the_new_start_fresh(name):
    tx, params = GROWING[name], random_tree({"table": (100, 64)}, "bfloat16")
    params, state = train(tx, params, [params] * 3)
    larger = {"table": jnp.concatenate([params["table"], jnp.ones((4, 64), "bfloat16")])}
    new = convert(state, tx, tx, larger)

    def rows(state, part):
        return [x[part] for x in jax.tree.leaves(state) if x.ndim]

    assert_identical(rows(new, slice(100)), rows(convert(state, tx, tx, params), slice(100)))
    masters = optax_ext.get_masters(tx, new, larger)["table"]
    assert_identical(masters[:100], optax_ext.get_masters(tx, state, params)["table"])
    assert_identical(
        rows(new, slice(100, None)),
        rows(convert(tx.init(larger), tx, tx, larger), slice(100, None)),
    )
    with pytest.raises(ValueError, match=r"table.*has shape"):
        convert(state, tx, tx, {"table": params["table"][:96]})


@pytest.mark.parametrize("name", GROWING)
@pytest.mark.parametrize("kind", ["Explicit", "Auto"])
def test_a_state_that_is_split_over_replicated_weights_stays_where_it_was(name, kind, on_cpu):
    mesh = jax.make_mesh(
        (2,), ("x",), (getattr(jax.sharding.AxisType, kind),), devices=jax.devices("cpu")[:2]
    )
    whole, split = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("x")))
    tx, params = GROWING[name], jax.device_put(random_tree({"w": (64, 64)}, "bfloat16"), whole)
    state = jax.tree.map(lambda x: jax.device_put(x, split if x.ndim else whole), tx.init(params))
    new = convert(state, tx, GROWING["adamw"] if name == "5 bytes" else tx, params)
    assert {x.sharding.shard_shape(x.shape)[0] for x in jax.tree.leaves(new) if x.ndim} == {32}


@pytest.mark.parametrize(
    "tx",
    [
        optax_ext.adam(1.0),
        optax_ext.adam(1.0, amsgrad=True, per_leaf_count=True, state_dtype="int8"),
        optax_ext.fuse(optax.adam(1.0)),
        optax_ext.fuse(optax.adabelief(1.0, eps=1.0)),
    ],
)
def test_new_rows_take_no_long_steps_late_in_a_run(tx):
    ones = jnp.ones((64, 64))
    _, state = repeat(tx, ones, ones, 5000)
    ones = jnp.ones((96, 64))
    state, longest = convert(state, tx, tx, ones), 0
    for _ in range(30):
        step, state = train(tx, 0 * ones, [ones], state=state)
        longest = max(longest, -step[64:].min())
    assert 0.4 < longest < 1.5


@pytest.mark.parametrize("new", [optax_ext.adam(1.0), optax_ext.fuse(optax.adam(1.0))])
def test_a_leaf_cannot_start_fresh_under_the_runs_count(new):
    params = {"old": jnp.ones(2), "new": jnp.ones(2)}
    old = optax.masked(optax_ext.adam(1.0), {"old": True, "new": False})
    _, state = repeat(old, params, params, 5000)
    with pytest.raises(ValueError, match=r"new would start fresh.*per_leaf_count=True"):
        convert(state, old, new, params)
