"""`value_and_step` takes a loss as people write it."""

import equinox
import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import optax_ext
from optax_ext import dynamic_loss_scale, value_and_step
from optax_ext.flax import TrainState
from tests.helpers import assert_close, random_tree
from tests.steps import scanned_models as models
from tests.steps.scanned_models import X

pytestmark = [pytest.mark.every_version, pytest.mark.filterwarnings("ignore:.*saves no memory")]
SGD = optax_ext.fuse(optax.sgd(0.1))


def once(loss, tx, params, *args, **extra):
    return jax.jit(value_and_step(loss, tx))(params, tx.init(params), *args, **extra)[:2]


def by_hand(loss, params, *args):
    value, grads = jax.value_and_grad(loss)(params, *args)
    return value, optax.tree.add_scale(params, -0.1, grads)


@pytest.mark.parametrize(
    "tx",
    [
        dynamic_loss_scale(SGD),
        dynamic_loss_scale(optax.sgd(0.1)),
        optax_ext.accumulate(dynamic_loss_scale(SGD), 1),
        optax.chain(dynamic_loss_scale(SGD)),
    ],
    ids=["ours", "Optax", "within a window", "within a chain"],
)
def test_it_applies_the_loss_scale_and_returns_the_plain_loss(tx):
    params = models.parameters()
    expected = by_hand(models.plain, params, X)
    assert_close(once(models.plain, tx, params, X), expected)
    assert_close(value_and_step(models.plain, tx)(params, tx.init(params), X)[:2], expected)


def test_the_scale_keeps_a_float16_gradient_from_underflowing():
    def loss(w):
        return 2.0**-30 * w.astype("float32").sum()

    tx = dynamic_loss_scale(optax_ext.fuse(optax.sgd(2.0**29)))
    assert_close(once(loss, tx, jnp.ones(2, "float16"))[1], jnp.full(2, 0.5))


@pytest.mark.parametrize("jit", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_a_loss_that_reads_the_scale_is_refused_unless_it_only_logs_it(jit):
    tx, params = dynamic_loss_scale(SGD), jnp.ones(2)

    def scaled(params, state):
        return value_and_step(lambda w: w.sum() * state.loss_scale, tx)(params, state)

    def logged(params, state):
        train_step = value_and_step(lambda w: (w.sum(), state.loss_scale), tx, has_aux=True)
        return train_step(params, state)

    with pytest.raises(ValueError, match=r"applies that scale itself.*plain loss"):
        jit(scaled)(params, tx.init(params))
    assert_close(jit(logged)(params, tx.init(params))[:2], ((2, 2**16), 0.9 * params))


def test_two_loss_scales_are_refused():
    with pytest.raises(ValueError, match="2 loss scales"):
        once(jnp.sum, dynamic_loss_scale(dynamic_loss_scale(SGD)), jnp.ones(2))


@pytest.mark.parametrize(
    "loss",
    [
        lambda w, gain=1.0: gain * w.sum(),
        lambda w, *, gain: gain * w.sum(),
        lambda w, **options: options.pop("gain") * w.sum() * (1 + len(options)),
        jax.jit(lambda w, gain=1.0: gain * w.sum()),
    ],
)
def test_the_loss_gets_the_keywords_that_it_names_and_the_step_the_rest(loss):
    params, expected = jnp.ones(2), (4, jnp.full(2, 0.95))
    assert_close(once(loss, SGD, params, gain=2.0, grad_scale=4.0), expected)
    state = TrainState.create(apply_fn=None, params=params, tx=SGD)
    value, state = state.value_and_apply(loss, gain=2.0, grad_scale=4.0)
    assert_close((value, state.params), expected)


def test_a_keyword_of_ours_that_the_loss_names_reaches_both():
    found = once(lambda w, grad_scale: grad_scale * w.sum(), SGD, jnp.ones(2), grad_scale=4.0)
    assert_close(found, (8, jnp.full(2, 0.9)))


def test_a_whole_equinox_model_trains_as_under_step():
    model = equinox.nn.MLP(48, 2, 16, 2, key=jax.random.key(0))
    tx = optax_ext.adam(0.1, eps=0.1)
    state = tx.init(equinox.filter(model, equinox.is_array))

    def loss(model, x):
        return jnp.mean(jax.vmap(model)(x) ** 2)

    found = equinox.filter_jit(value_and_step(loss, tx))(model, state, X)[1]
    expected, _ = optax_ext.step(tx, equinox.filter_grad(loss)(model, X), state, model)
    assert found.activation is model.activation
    assert_close(*(equinox.filter(x, equinox.is_array) for x in (found, expected)))


def test_an_integer_leaf_is_left_alone():
    params = {"ids": jnp.arange(2), "w": jnp.ones(3)}
    _, new = once(lambda p: p["w"][p["ids"]].sum(), SGD, params)
    assert_close(new, params | {"w": jnp.array([0.9, 0.9, 1])})


@pytest.mark.parametrize(
    ("loss", "has_aux", "message"),
    [(lambda w: (w.sum(), w), False, "pass has_aux=True"), (jnp.sum, True, "must return a pair")],
)
def test_has_aux_has_to_match_the_loss(loss, has_aux, message):
    with pytest.raises(TypeError, match=message):
        jax.jit(value_and_step(loss, SGD, has_aux=has_aux))(jnp.ones(2), SGD.init(jnp.ones(2)))


@pytest.mark.parametrize("second", [lambda w: w.swapaxes(0, 1), lambda w: w.swapaxes(1, 2)])
@pytest.mark.parametrize("is_swapped", [False, True])
def test_a_second_view_of_a_stack_reads_the_old_weights(second, is_swapped):
    @jax.checkpoint
    def layer(x, weights):
        w, other = weights[::-1] if is_swapped else weights
        return jnp.tanh(x @ w + x @ lax.stop_gradient(other)), None

    def loss(w):
        return lax.scan(layer, jnp.ones(4), (w, second(w)))[0].sum()

    params = random_tree({"w": (4, 4, 4)}, scale=0.3)["w"]
    assert optax_ext.explain(SGD, params, loss_of=loss).timings[0].is_early
    assert_close(once(loss, SGD, params), by_hand(loss, params))


def _scanned(layers, x, read=lambda w: w):
    return lax.scan(lambda x, w: (jnp.tanh(x @ read(w)), None), x, layers)[0].sum(-1).mean()


def test_a_mean_across_devices_in_the_chain_is_named_as_the_reason(on_cpu):
    tx = optax.chain(optax.stateless(lambda grads, _: lax.pmean(grads, "x")), SGD)
    params = jnp.ones((3, 48, 48))
    step = jax.pmap(value_and_step(_scanned, tx), "x", in_axes=(None, None, 0))
    with pytest.warns(UserWarning, match="across devices.*in the loss instead"):
        step(params, tx.init(params), X)


def test_a_gradient_that_the_backward_pass_reads_again_is_not_blamed_on_tx():
    def loss(params):
        return _scanned(params["base"] + params["gain"] * params["change"], X)

    params = {"base": jnp.ones((3, 48, 48)), "change": jnp.ones((3, 48, 48)), "gain": 1.0}
    base = optax_ext.explain(SGD, params, loss_of=loss).timings[0]
    assert base.reason == "the backward pass itself goes on to read its gradient"


@pytest.mark.filterwarnings("error")
def test_the_manuals_ways_to_average_across_devices_update_early(on_cpu):
    params = random_tree({"w": (3, 48, 48)}, scale=0.1)["w"]
    state, expected = SGD.init(params), by_hand(_scanned, params, X)[1]
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "x")
    step = value_and_step(lambda w, x: lax.pmean(_scanned(w, x), "x"), SGD)
    step = jax.shard_map(
        step, mesh=mesh, in_specs=(jax.P(), jax.P(), jax.P("x")), out_specs=jax.P()
    )
    assert_close(jax.jit(step)(params, state, X)[1], expected)

    step = value_and_step(lambda w, x: _scanned(w, x, lambda w: lax.pmean(w, "x")), SGD)
    copies = jax.tree.map(lambda x: jnp.stack([x, x]), (params, state))
    assert_close(jax.pmap(step, "x")(*copies, X.reshape(2, 2, -1))[1][0], expected)
