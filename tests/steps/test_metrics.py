import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import optax_ext
import optax_ext.flax
from optax_ext import RowGrad, accumulate, adam, fuse, step_with_metrics
from tests.helpers import assert_close, assert_identical, train

PARAMS = {"a": jnp.ones(1), "b": jnp.ones(1)}
GRADS = {"a": jnp.array([3.0]), "b": jnp.array([4.0])}
SCHEDULE = optax.linear_schedule(0.1, 0.3, 2)
jitted = jax.jit(step_with_metrics, static_argnums=0)


def run(tx, gradients, params=PARAMS, **extra):
    state, logs = tx.init(params), []
    for grads in gradients:
        params, state, metrics = jitted(tx, grads, state, params, **extra)
        logs.append(metrics)
    return logs


def two(first, second):
    return optax.partition({"a": first, "b": second}, {"a": "a", "b": "b"})


CHAINS = {
    "plain": (adam(SCHEDULE), 0.2),
    "clipped": (adam(SCHEDULE, clip_norm=1.0), 0.2),
    "behind Optax's clip": (
        optax.chain(optax.clip_by_global_norm(1.0), adam(0.5, skip_nonfinite=True)),
        0.5,
    ),
    "injected": (optax.inject_hyperparams(optax_ext.adamw)(SCHEDULE), 0.2),
    "in a cond": (optax.apply_if_finite(adam(SCHEDULE, clip_norm=1.0), 3), 0.2),
    "injected in a cond": (optax.apply_if_finite(optax.inject_hyperparams(adam)(SCHEDULE), 3), 0.2),
    "MultiSteps": (optax.MultiSteps(adam(SCHEDULE), 1), 0.2),
    "two": (two(adam(0.5, clip_norm=1.0), adam(SCHEDULE)), (0.5, 0.2)),
    "beside Optax": (two(adam(0.5, clip_norm=1.0), optax.sgd(0.1)), 0.5),
    "Optax": (optax.sgd(0.1), None),
    "fused": (fuse(optax.lion(0.1), clip_norm=1.0), None),
    "fused and injected": (fuse(optax.inject_hyperparams(optax.lion)(SCHEDULE)), 0.2),
    "ours in fuse": (fuse(optax.chain(adam(SCHEDULE), optax.scale(0.5))), 0.2),
}


@pytest.mark.parametrize("name", CHAINS)
def test_the_metrics_are_unscaled_unclipped_and_change_nothing(name):
    tx, rate = CHAINS[name]
    expected = {"grad_norm": 2.5, "skipped": False} | ({"learning_rate": rate} if rate else {})
    assert_close(run(tx, [GRADS] * 2, grad_scale=2.0)[1], expected)
    params, state, _ = step_with_metrics(tx, GRADS, tx.init(PARAMS), PARAMS)
    assert_close((params, state), train(tx, PARAMS, [GRADS]))


@pytest.mark.parametrize("options", [{}, dict(clip_norm=1.0), dict(skip_above=9.0)], ids=str)
@pytest.mark.parametrize(
    "wrap", [adam, lambda rate, **how: fuse(optax.sgd(rate), **how)], ids=["adam", "fuse"]
)
def test_the_gradients_are_read_once_for_the_norm(options, wrap, on_cpu):
    tx = wrap(0.1, **options)
    program = jitted.lower(tx, jnp.ones(2), tx.init(jnp.ones(2)), jnp.ones(2)).compile().as_text()
    assert program.count('custom_call_target="pallas_kernels') == 2


def test_the_norm_covers_rows_and_huge_values_and_ignores_missing_gradients(backend):
    params = {"t": jnp.ones((4, 1)), "b": jnp.ones(1), "c": jnp.ones(1)}
    grads = {
        "t": RowGrad(jnp.array([2, 2, -1]), jnp.full((3, 1), 1.5e30)),
        "b": jnp.array([4e30]),
        "c": None,
    }
    for options in {}, dict(clip_norm=1.0):
        assert_close(run(adam(0.1, **options, **backend), [grads], params)[0]["grad_norm"], 5e30)


@pytest.mark.parametrize(
    "tx",
    [
        two(adam(0.1), adam(0.1, skip_nonfinite=True)),
        fuse(optax.sgd(0.1), skip_nonfinite=True),
        optax.apply_if_finite(adam(0.1), 3),
    ],
    ids=["one of two", "fused", "apply_if_finite"],
)
def test_a_skip_is_reported(tx):
    logs = run(tx, [GRADS | {"b": jnp.array([jnp.inf])}, GRADS])
    assert [bool(log["skipped"]) for log in logs] == [True, False]


@pytest.mark.parametrize("options", [{}, dict(skip_above=9.0)], ids=str)
def test_under_accumulate_they_describe_the_window_so_far(options):
    logs = run(
        accumulate(adam(SCHEDULE, **options), 2), [optax.tree.scale(x, GRADS) for x in (1, 3, 1, 0)]
    )
    columns = {name: [log[name] for log in logs] for name in logs[0]}
    assert_close(
        columns,
        {
            "grad_norm": [5, 10, 5, 2.5],
            "applied": [False, True, False, True],
            "skipped": [False, bool(options), False, False],
            "learning_rate": [0.1, 0.1] + [0.1 if options else 0.2] * 2,
        },
    )


def test_a_flagged_window_is_reported_as_skipped():
    logs = run(accumulate(optax.sgd(0.1), 2), [GRADS] * 2, skip_update=True)
    assert [(bool(log["skipped"]), bool(log["applied"])) for log in logs] == [
        (True, False),
        (True, True),
    ]


def test_skip_above_drops_a_spike_and_may_be_traced(backend, route):
    tx = optax.inject_hyperparams(adam, static_args=tuple(backend))(
        0.1, skip_above=2.6, clip_norm=1.0, **backend
    )
    params, state = train(tx, PARAMS, [GRADS], route, grad_scale=2.0)
    state.hyperparams["skip_above"] = jnp.float32(2.4)
    later, state = train(
        tx, params, [GRADS, optax.tree.scale(jnp.nan, GRADS)], route, state, grad_scale=2.0
    )
    assert_identical(later, params)
    assert_close((params["a"][0], state.inner_state.count, state.inner_state.skipped), (0.9, 1, 2))
    with pytest.raises(ValueError, match="skip_above"):
        adam(0.1, skip_above=-1)


def test_the_flax_classes_offer_them():
    expected = {"grad_norm": 2.5, "learning_rate": 0.1, "skipped": False}
    model = nnx.Dict({name: nnx.Param(x) for name, x in PARAMS.items()})
    optimizer = optax_ext.flax.Optimizer(model, adam(0.1), wrt=nnx.Param)
    grads = nnx.state(nnx.Dict({name: nnx.Param(x) for name, x in GRADS.items()}))
    update = nnx.jit(
        lambda model, optimizer: optimizer.update_with_metrics(model, grads, grad_scale=2.0)
    )
    assert_close((update(model, optimizer), model.a[0], optimizer.step[...]), (expected, 0.9, 1))
    state = optax_ext.flax.TrainState.create(apply_fn=None, params=PARAMS, tx=adam(0.1))
    state, metrics = state.apply_gradients_with_metrics(grads=GRADS, grad_scale=2.0)
    assert_close((metrics, state.params["a"][0], state.step), (expected, 0.9, 1))


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_an_injected_rate_of_optaxs_takes_its_place_beside_ours(order):
    optimizers = dict(a=optax.inject_hyperparams(optax.sgd)(0.5), b=adam(0.25))
    tx = optax.partition({k: optimizers[k] for k in order}, dict(a="a", b="b"))
    *_, metrics = step_with_metrics(tx, GRADS, tx.init(PARAMS), PARAMS)
    assert metrics["learning_rate"] == tuple(dict(a=0.5, b=0.25)[k] for k in order)
