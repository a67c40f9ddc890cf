"""`value_and_update` and `value_and_apply` change all that Flax's own way does, and no more."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx

import optax_ext
from optax_ext.flax import Optimizer, TrainState
from tests.helpers import assert_close
from tests.steps.scanned_models import X

IS_EARLY = pytest.mark.filterwarnings("error:value_and_step updates no leaf")
TX = optax_ext.adamw(0.01, eps=1e-3, clip_norm=0.1)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(48, 48, rngs=rngs)
        self.norm = nnx.BatchNorm(48, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)

    def __call__(self, x):
        return x + self.dropout(self.norm(jnp.tanh(self.linear(x))))


def looped():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(*(Block(rngs) for _ in range(3))), lambda model, x: model(x)


def scanned():
    model = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 3))
    return model, nnx.scan(lambda block, x: block(x), in_axes=(0, nnx.Carry), out_axes=nnx.Carry)


def arrays(*objects):
    def plain(x):
        return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x

    return jax.tree.map(plain, jax.tree.leaves(nnx.state(objects)))


@pytest.mark.every_version
@pytest.mark.parametrize(("build", "has_aux"), [(looped, True), (scanned, False)])
@IS_EARLY
def test_nnx_streams_and_statistics_change_as_under_value_and_grad(build, has_aux):
    forward = build()[1]

    def loss(model, x, rngs):
        y = forward(model, x + rngs.normal(x.shape))
        return (jnp.mean(y**2), {"y": y}) if has_aux else jnp.mean(y**2)

    @nnx.jit
    def usual(model, optimizer, rngs):
        value, grads = nnx.value_and_grad(loss, has_aux=has_aux)(model, X, rngs)
        optimizer.update(model, grads, grad_scale=2.0)
        return value

    @nnx.jit(donate_argnums=(0, 1))
    def early(model, optimizer, rngs):
        return optimizer.value_and_update(model, loss, X, rngs, has_aux=has_aux, grad_scale=2.0)

    def run(train_step):
        model = build()[0]
        objects = model, Optimizer(model, TX, wrt=nnx.Param), nnx.Rngs(1)
        return [train_step(*objects) for _ in range(3)], arrays(*objects)

    assert_close(run(early), run(usual), atol=1e-5)


@IS_EARLY
def test_nnx_leaves_the_variables_that_it_does_not_train():
    model, _ = looped()
    before = nnx.clone(model)
    optimizer = Optimizer(model, TX, wrt=nnx.All(nnx.Param, nnx.PathContains("kernel")))
    nnx.jit(lambda m, o: o.value_and_update(m, lambda m: jnp.mean(m(X) ** 2)))(model, optimizer)
    old, new = before.layers[1], model.layers[1]
    assert (old.linear.bias[...] == new.linear.bias[...]).all()
    assert (old.linear.kernel[...] != new.linear.kernel[...]).any()
    assert optimizer.step[...] == 1


class Writer(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(48, 48, rngs=rngs)
        self.now = nnx.BatchStat(jnp.ones(()))
        self.before = nnx.BatchStat(jnp.zeros(()))
        self.old_bias = nnx.BatchStat(jnp.ones(48))

    def __call__(self, x, gain):
        self.before[...] = self.now[...]
        self.old_bias[...] = self.linear.bias[...]
        self.now[...] += gain
        y = self.linear(x)
        self.sow(nnx.Intermediate, "seen", y.mean())
        return y


WRITERS = {
    "SpectralNorm": lambda rngs: nnx.SpectralNorm(nnx.Linear(48, 48, rngs=rngs), rngs=rngs),
    "WeightNorm": lambda rngs: nnx.WeightNorm(nnx.Linear(48, 48, rngs=rngs), rngs=rngs),
    "copies and sow": Writer,
}


@pytest.mark.every_version
@pytest.mark.filterwarnings("ignore:value_and_step updates no leaf", "ignore:Using 'Module.sow")
@pytest.mark.parametrize("name", WRITERS)
def test_whatever_the_loss_writes_stays_written(name):
    def loss(model, x, gain=1.0):
        return gain * jnp.mean(model(x, *[gain] * isinstance(model, Writer)) ** 2)

    def usual(model, optimizer):
        optimizer.update(model, nnx.grad(loss)(model, X, 2.0))

    def early(model, optimizer):
        optimizer.value_and_update(model, loss, X, gain=2.0)

    def run(train_step):
        model = WRITERS[name](nnx.Rngs(0))
        objects = model, Optimizer(model, TX, wrt=nnx.Param)
        for _ in range(2):
            nnx.jit(train_step)(*objects)
        return arrays(*objects)

    assert_close(run(early), run(usual), atol=1e-5)


@pytest.mark.parametrize("name", ["grad_scale", "found_inf", "shardings"])
def test_a_field_of_a_subclass_is_replaced_whatever_its_name(name):
    kind = type("WithField", (TrainState,), {"__annotations__": {name: float}})
    params = {"w": jnp.ones(2)}
    tx = optax_ext.adam(0.2, eps=1.0)
    state = kind.create(apply_fn=None, params=params, tx=tx, **{name: 1.0})
    state = state.apply_gradients(grads=params, **{name: 8.0})
    assert_close((getattr(state, name), state.params["w"]), (8, jnp.full(2, 0.9)))


class Network(linen.Module):
    @linen.compact
    def __call__(self, x):
        for _ in range(3):
            y = linen.BatchNorm(use_running_average=False)(jnp.tanh(linen.Dense(48)(x)))
            x += linen.Dropout(0.25, deterministic=False)(y)
        return x


@pytest.mark.every_version
@IS_EARLY
def test_a_train_state_gets_the_value_and_the_step_of_apply_gradients():
    variables = Network().init(jax.random.key(0), X)
    state = TrainState.create(apply_fn=Network().apply, params=variables["params"], tx=TX)

    def loss(params, key):
        y, statistics = state.apply_fn(
            variables | {"params": params}, X, rngs={"dropout": key}, mutable="batch_stats"
        )
        return jnp.mean(y**2), statistics

    def usual(state, key):
        value, grads = jax.value_and_grad(loss, has_aux=True)(state.params, key)
        return value, state.apply_gradients(grads=grads)

    early = jax.jit(lambda state, key: state.value_and_apply(loss, key, has_aux=True))
    key = jax.random.key(1)
    assert_close(early(state, key), jax.jit(usual)(state, key), atol=1e-5)
