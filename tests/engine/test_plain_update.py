"""`update` and then `apply_updates` get the kernel and the memory, as a trainer calls them."""

import functools
import re

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training import train_state
from jax import lax

import optax_ext
from benchmarks.compiled import (
    abstract,
    devices,
    kernels,
    launches,
    lower,
    temporary_bytes_per_parameter,
    update_and_apply,
    update_in_cond,
)
from benchmarks.optax_factories import clipped
from benchmarks.storage import EIGHT_BYTES, FIVE_BYTES
from optax_ext import accumulate, fuse, with_shardings
from tests.helpers import assert_close, assert_identical, assert_same_up_to_ties, random_tree, train

pytestmark = [pytest.mark.usefixtures("on_cpu"), pytest.mark.every_version]
ADAMW = optax_ext.adamw(0.01)
FIVE = optax_ext.adamw(0.01, **FIVE_BYTES)
SHAPES = {"w": (128, 128)}


def in_scan(tx, grads, state, params):
    def once(carry, _):
        return update_and_apply(tx, grads, *carry[::-1]), None

    return lax.scan(once, (params, state), length=1)[0]


def in_nnx(tx, grads, state, params):
    model = nnx.Dict(w=nnx.Param(params["w"]))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    structure = jax.tree.structure(optimizer.opt_state)
    optimizer.opt_state = nnx.data(structure.unflatten(jax.tree.leaves(state)))
    optimizer.update(model, nnx.state(nnx.Dict(w=nnx.Param(grads["w"]))))
    leaves = jax.tree.leaves(optimizer.opt_state)
    return {"w": model.w[...]}, jax.tree.structure(state).unflatten(leaves)


def in_linen(tx, grads, state, params):
    old = train_state.TrainState(step=0, apply_fn=None, params=params, tx=tx, opt_state=state)
    new = old.apply_gradients(grads=grads)
    return new.params, new.opt_state


def in_equinox(tx, grads, state, params):
    updates, state = tx.update(grads, state, params)
    return equinox.apply_updates(params, updates), state


def step_in_while_loop(tx, grads, state, params):
    def once(carry):
        return optax_ext.step(tx, grads, *carry[::-1])

    return lax.while_loop(lambda carry: carry[1].count < 1, once, (params, state))


def injected(rate):
    return optax.inject_hyperparams(optax_ext.adamw, hyperparam_dtype=jnp.float32)(rate)


IN_PLACE = {
    "bare": (update_and_apply, ADAMW, "float32"),
    "fuse": (update_and_apply, fuse(optax.lion(0.01)), "bfloat16"),
    "accumulate": (update_and_apply, accumulate(FIVE, 1), "bfloat16"),
    "Optax's clip": (update_and_apply, clipped(ADAMW), "float32"),
    "Optax's clip in 5 bytes": (update_and_apply, clipped(FIVE), "bfloat16"),
    "partition": (update_and_apply, optax.partition({0: ADAMW}, {"w": 0}), "float32"),
    "inject_hyperparams": (update_and_apply, injected(0.01), "bfloat16"),
    "cond": (update_in_cond, ADAMW, "float32"),
    "scan": (in_scan, ADAMW, "float32"),
    "nnx": (in_nnx, FIVE, "bfloat16"),
    "linen": (in_linen, ADAMW, "bfloat16"),
    "equinox": (in_equinox, ADAMW, "float32"),
    "step in a while_loop": (step_in_while_loop, ADAMW, "float32"),
}


@pytest.mark.parametrize("name", IN_PLACE)
def test_the_kernel_writes_the_weight_in_place_and_no_update(name):
    apply, tx, dtype = IN_PLACE[name]
    types = {"w": abstract([SHAPES["w"]], dtype, "cpu")[0]}
    compiled = lower(apply, tx, types).compile()
    *_, last = (x for x in kernels(compiled) if "output_to_operand_aliasing" in x)
    results = re.findall(r"\w+\[128,\d+\]", last.partition("custom-call(")[0])
    assert len(results) == len(re.findall(r"\(\d+, \{\}\)", last))
    assert temporary_bytes_per_parameter(compiled, types) < 0.3

    params, grads = random_tree(SHAPES, dtype), jax.tree.map(abs, random_tree(SHAPES, dtype, 1))
    expected = train(tx, params, [grads])
    assert_identical(compiled(params, tx.init(params), grads), expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("tx", [ADAMW, FIVE, fuse(optax.adam(0.01))], ids=["adamw", "5", "fuse"])
def test_reading_the_update_too_changes_no_weight(tx, dtype):
    # Steps as large as the weights, where a 16-bit update cannot land on the new weight.
    params, grads = random_tree(SHAPES, dtype, scale=0.01), random_tree(SHAPES, dtype, 1)

    @jax.jit
    def logged(grads, state, params):
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), updates

    new, updates = logged(grads, tx.init(params), params)
    assert_identical(new, train(tx, params, [grads], "update"))
    assert_same_up_to_ties(updates, tx.update(grads, tx.init(params), params)[0])


def test_an_update_is_an_ordinary_array_in_any_other_use():
    params, tx = jnp.full(3, 100.0), optax_ext.adam(1e-6)

    def uses(tx, params, other):
        update, _ = tx.update(params, tx.init(params), params)
        sums = update + params, params + update, other + update, 1.0 + update, params - update
        return sums, 1e6 * update, jax.jit(jnp.abs)(update) * 1e6, (params + update)[0] * update

    found, expected = (
        jax.jit(uses, static_argnums=0)(x, params, 0 * params) for x in (tx, optax.adam(1e-6))
    )
    assert_close(found, expected, atol=0, rtol=1e-4)


def test_the_sum_has_the_dtype_that_jax_gives_it():
    params = jnp.ones(2, "bfloat16")

    def added(params):
        return params + ADAMW.update(jnp.ones(2), ADAMW.init(params), params)[0]

    assert jax.eval_shape(added, params).dtype == jnp.float32


def test_where_jax_drops_nothing_the_update_is_still_exact():
    tx, params = optax.chain(optax_ext.adam(1e-6), optax.scale(1e4)), jnp.full(2, 100.0)
    step = jax.jit(functools.partial(update_and_apply, tx), keep_unused=True)
    assert_close(step(params, tx.init(params), params)[0], jnp.full(2, 99.99), rtol=1e-7)


@pytest.mark.parametrize("storage", [EIGHT_BYTES, FIVE_BYTES], ids=["8 bytes", "5 bytes"])
@pytest.mark.parametrize("chip", ["cpu", "h100"])
@pytest.mark.parametrize("how", ["xla", "automatic mesh"])
def test_xla_holds_no_float32_copy_of_a_compact_leaf(storage, chip, how, compiler):
    (leaf,) = abstract([(1024, 1024)], "bfloat16", chip)
    tx = optax_ext.adamw(0.1, backend="xla" if how == "xla" else "auto", **storage)
    tx = tx if chip == "cpu" else clipped(tx)  # On CPU, XLA widens the gradient for Optax's norm.
    if how != "xla":
        mesh = jax.sharding.Mesh(devices(chip, 2), "x")
        leaf = leaf.update(shape=(2048, 1024), sharding=jax.NamedSharding(mesh, jax.P("x")))
    compiled = lower(update_and_apply, tx, [leaf]).compile()
    results = [x.partition(" fusion(")[0] for x in launches(compiled)]
    assert not [x for x in results if re.search(r"[fs]32\[1024,(1024|32,32)\]", x)]
    assert chip == "cpu" or temporary_bytes_per_parameter(compiled, [leaf]) < 1


def automatic_mesh():
    return jax.sharding.Mesh(jax.devices("cpu")[:4], "x")


TOLD = {
    "tree": lambda told: told(clipped(FIVE)),
    "inside a chain": lambda told: clipped(told(FIVE)),
    "inside a partition": lambda told: optax.partition({0: told(FIVE)}, {"w": 0}),
    "around wrappers": lambda told: told(accumulate(fuse(optax.lion(0.01), clip_norm=1.0), 1)),
    "inside a loss scale": lambda told: optax_ext.dynamic_loss_scale(told(FIVE), 1),
}


@pytest.mark.parametrize("name", TOLD)
def test_with_shardings_gets_the_kernel_on_an_automatic_mesh(name):
    split = jax.NamedSharding(automatic_mesh(), jax.P("x"))
    shardings = {"w": split} if name == "tree" else functools.partial(jax.tree.map, lambda _: split)
    plain = TOLD[name](lambda tx: tx)
    told = TOLD[name](lambda tx: with_shardings(tx, shardings))
    whole = random_tree(SHAPES, "bfloat16")
    params = jax.device_put(whole, split)
    state = told.init(params)
    assert_identical(state, plain.init(params))

    compiled = (
        jax.jit(functools.partial(update_and_apply, told)).lower(params, state, params).compile()
    )
    assert any("[32,128]" in x for x in kernels(compiled))
    assert "all-gather" not in compiled.as_text()
    assert_close(compiled(params, state, params)[0], train(plain, whole, [whole])[0], rtol=2**-7)
    reports = [optax_ext.explain(tx, params, through="update").leaves[0] for tx in (told, plain)]
    assert [x.backend for x in reports] == ["cpu", "xla"]
    assert "with_shardings" in reports[1].reason


def test_a_jitted_update_is_traced_anew_for_other_shardings():
    split = jax.NamedSharding(automatic_mesh(), jax.P("x"))
    tx = optax.GradientTransformation(FIVE.init, jax.jit(FIVE.update))
    params = jax.device_put(random_tree(SHAPES, "bfloat16"), split)
    ways = tx, with_shardings(tx, split), tx
    assert [optax_ext.explain(x, params).leaves[0].backend for x in ways] == ["xla", "cpu", "xla"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: train(with_shardings(ADAMW, "x"), p, [p], "update"), "NamedSharding or a Part"),
        (
            lambda p: train(with_shardings(ADAMW, {"v": jax.P()}), p, [p], "update"),
            r"lacks \['w'\]",
        ),
        (lambda p: train(with_shardings(ADAMW, jax.P("x")), p, [p], "update"), "needs a mesh"),
        (
            lambda p: train(with_shardings(ADAMW, lambda p: p["w"].sharding), p, [p], "update"),
            "no sharding.*Pass the tree",
        ),
        (lambda p: with_shardings(jax.P(), ADAMW), "not an Optax transformation"),
        (lambda p: optax_ext.explain(ADAMW, p, through="apply"), "through='apply'"),
        (lambda p: optax_ext.explain(ADAMW, p, through="update", shardings=jax.P()), "with_shard"),
    ],
)
def test_bad_arguments_name_their_remedy(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call({"w": np.ones(4, "float32")})


def test_explain_through_update_tells_where_the_sum_is_not_seen():
    tx = optax.apply_if_finite(ADAMW, 3)
    reasons = [optax_ext.explain(x, jnp.ones(4), through="update").leaves[0] for x in (ADAMW, tx)]
    assert ["second pass" in x.reason for x in reasons] == [False, True]
