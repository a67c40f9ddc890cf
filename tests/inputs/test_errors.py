"""Bad input is refused while tracing, with the cause and the remedy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext
from optax_ext import RowGrad
from tests.helpers import advance

ONE = np.ones((3, 1), np.float32)
PARAMS = {"dense": {"kernel": ONE}}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("b1", 1.5),
        ("b2", 1),
        ("b1", -0.1),
        ("b2", np.float32("nan")),
        ("eps", -1),
        ("eps_root", -1e-9),
        ("learning_rate", -0.1),
        ("learning_rate", np.inf),
        ("learning_rate", np.ones(2)),
        ("weight_decay", -1.0),
        ("clip_norm", 0),
        ("convention", "keras"),
        ("rounding", "up"),
        ("backend", "cuda"),
        ("amsgrad", "yes"),
        ("state_dtype", "float16"),
        ("mu_dtype", np.int32),
        ("master_weights", "int4"),
        ("interpret", True),
        ("master_weights", True),
    ],
)
def test_a_nonsense_hyperparameter_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        optax_ext.adamw(**{"learning_rate": 0.1, name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [("learning_rate", "1e-3"), ("rho", None), ("seed", 0.5)],
)
def test_a_hyperparameter_of_the_wrong_type_is_named(name, value):
    with pytest.raises(TypeError, match=name):
        optax_ext.adadelta(**{name: value})


@pytest.mark.parametrize(
    ("grads", "message"),
    [
        ({"dense": {"kernel": ONE[:, 0]}}, r"\['dense'\]\['kernel'\] has shape \(3,\).*\(3, 1\)"),
        (
            {"dense": {"weight": ONE}},
            r"lacks \['dense'\]\['kernel'\] and it has the extra \['dense'\]\['weight'\]",
        ),
        ({"dense": {"kernel": ONE, "bias": ONE}}, r"extra \['dense'\]\['bias'\]"),
        ({"dense": ONE}, r"one leaf at \['dense'\]"),
        ({"dense": {"kernel": ONE * 1j}}, "real parameter .*kernel.* is complex"),
        (
            {"dense": {"kernel": RowGrad(np.zeros(2, int), ONE)}},
            r"RowGrad of .*kernel.* ids of shape \(2,\)",
        ),
        ({"dense": {"kernel": RowGrad(np.zeros(3), ONE)}}, "must be integers"),
    ],
)
def test_a_gradient_that_does_not_fit_is_named(grads, message, route):
    tx = optax_ext.adam(0.1)
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(lambda grads: advance(tx, route, grads, tx.init(PARAMS), PARAMS), grads)


@pytest.mark.parametrize(
    ("options", "extra", "message"),
    [
        (dict(mask={"other": True}), {}, "mask does not match.*other"),
        (dict(lr_scale={"dense": -1.0}), {}, "lr_scale at .*kernel"),
        ({}, dict(grad_scale=0.0), "grad_scale"),
        ({}, dict(skip_update=ONE), "skip_update must be a scalar"),
        ({}, dict(shardings={"other": None}), "shardings does not match"),
        ({}, dict(shardings=jax.P("x")), "shardings does not fit .*kernel.* needs a mesh"),
    ],
)
def test_a_bad_tree_option_or_step_argument_is_named(options, extra, message):
    tx = optax_ext.adamw(0.1, **options)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda p: optax_ext.step(tx, p, tx.init(p), p, **extra), PARAMS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(weight_decay=0.1), "weight_decay"),
        (dict(master_weights="int16"), "16-bit weight"),
        (dict(master_weights=None), "16-bit weight"),
    ],
)
def test_missing_params_are_asked_for(options, message):
    tx, params = optax_ext.adam(0.1, **options), jnp.ones(2, "bfloat16")
    with pytest.raises(ValueError, match=f"{message}.* needs the parameters"):
        tx.update(params, tx.init(params))


def test_compact_masters_refuse_float16():
    with pytest.raises(ValueError, match=r"\['w'\] is float16.*master_weights"):
        optax_ext.adam(0.1, master_weights="int16").init({"w": jnp.ones(2, "float16")})


@pytest.mark.parametrize("name", ["gpu", "tpu"])
def test_a_forced_kernel_without_its_hardware_raises(name):
    tx, params = optax_ext.adam(0.1, backend=name), jax.device_put(ONE, jax.devices("cpu")[0])
    with pytest.raises(ValueError, match=f'backend="{name}" cannot run'):
        optax_ext.step(tx, params, tx.init(params), params)


@pytest.mark.parametrize(
    ("option", "first", "second"),
    [
        ("amsgrad", False, True),
        ("per_leaf_count", False, True),
        ("mu_dtype", None, "bfloat16"),
        ("state_dtype", None, "bfloat16"),
        ("state_dtype", "bfloat16", "int8"),
        ("master_weights", "float32", None),
        ("master_weights", "float32", "int16"),
        ("master_weights", "int16", "int8"),
        ("convention", "torch", "optax"),
        ("convention", "torch", "paddle"),
        ("convention", "paddle", "mindspore"),
    ],
)
def test_a_state_made_with_other_options_is_refused(option, first, second):
    params = jnp.ones((64, 64), "bfloat16")
    pair = [optax_ext.adam(0.1, **{"amsgrad": True, option: value}) for value in (first, second)]
    for maker, user in (pair, pair[::-1]):
        with pytest.raises(ValueError, match=f"does not fit this optimizer's [a-z_ ]*{option}"):
            user.update(params, maker.init(params), params)


def test_a_state_of_other_parameters_or_another_library_is_refused():
    tx = optax_ext.adam(0.1)
    with pytest.raises(ValueError, match=r"mu of \['dense'\]\['kernel'\] has shape \(1, 3\)"):
        tx.update(PARAMS, tx.init({"dense": {"kernel": ONE.T}}), PARAMS)
    with pytest.raises(TypeError, match="from_optax"):
        tx.update(PARAMS, optax.adam(0.1).init(PARAMS), PARAMS)


def test_a_leaf_that_is_no_array_is_not_silently_left_untrained(route):
    tx, array, foreign = optax_ext.adam(0.1), {"w": ONE}, {"w": range(3)}
    for role, grads, params in (("parameter", array, foreign), ("gradient", foreign, array)):
        with pytest.raises(TypeError, match=rf"{role} at \['w'\] is a range"):
            advance(tx, route, grads, tx.init(params), params)
