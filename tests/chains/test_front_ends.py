"""Every front end gives the same result, or the same error, for whatever a real model brings."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext
from optax_ext import RowGrad, accumulate, fuse
from tests.helpers import advance, assert_close, assert_identical, types

pytestmark = pytest.mark.every_version
# With eps=1, a first gradient of 1 moves a weight by 0.25, and any other gradient by another step.
FRONT_ENDS = {
    "adam": optax_ext.adam(0.5, eps=1.0),
    "fuse": fuse(optax.adam(0.5, b2=0.5, eps=1.0)),
    "accumulate": accumulate(optax_ext.adam(0.5, eps=1.0), 1),
    "accumulate Optax": accumulate(optax.adam(0.5, b2=0.5, eps=1.0), 1),
    "accumulate fuse": accumulate(fuse(optax.adam(0.5, b2=0.5, eps=1.0)), 1),
}
ONE = np.ones((2, 3), np.float32)
FLOAT0 = np.zeros((2, 3), jax.dtypes.float0)

each_front_end = pytest.mark.parametrize("tx", FRONT_ENDS.values(), ids=FRONT_ENDS)

TRAINED = {
    "numpy": (ONE, ONE),
    "numpy float64": (ONE.astype("float64"), ONE.astype("float64")),
    "python number": (1.0, 1.0),
    "scalar": (np.float32(1), np.float32(1)),
    "empty": (ONE[:0], ONE[:0]),
    "bfloat16": (ONE.astype(jnp.bfloat16), ONE.astype(jnp.bfloat16)),
    "float16, wide gradient": (ONE.astype("float16"), ONE),
    "narrow gradient": (ONE, ONE.astype(jnp.bfloat16)),
    "float8 gradient": (ONE, ONE.astype(jnp.float8_e5m2)),
    "complex, real gradient": (ONE.astype("complex64"), ONE),
    "rows": (ONE, RowGrad(np.array([1, 0, -1]), np.ones((3, 3), "float32"))),
}
LEFT_ALONE = {
    "no gradient": (ONE, None),
    "integer gradient": (ONE, ONE.astype("int32")),
    "float0 gradient": (ONE, FLOAT0),
    "subtree without gradients": ([ONE, ONE], None),
    "none": (None, None),
    "integers": (ONE.astype("int32"), FLOAT0),
    "integers with a gradient": (ONE.astype("int32"), ONE),
    "booleans": (ONE.astype(bool), None),
    "float8": (ONE.astype(jnp.float8_e4m3fn), None),
    "key": (jax.random.key(0), None),
}


def stepped(tx, route, params, grads):
    """The exact weights after one step, and whether the state has kept its types."""
    state = tx.init(params)
    new, new_state = advance(tx, route, grads, state, params)
    shapes = [jax.tree.map(lambda x: (x.shape, x.dtype), x) for x in (state, new_state)]
    return new, shapes[0] == shapes[1]


@each_front_end
def test_every_kind_of_leaf_and_gradient_trains_alike(tx, route):
    params, grads = ({name: pair[i] for name, pair in TRAINED.items()} for i in (0, 1))
    new, is_stable = stepped(tx, route, params, grads)
    assert_close(new, jax.tree.map(lambda x: np.full(np.shape(x), 0.75), params))
    assert jax.tree.map(jnp.result_type, new) == jax.tree.map(jnp.result_type, params)
    assert is_stable


@each_front_end
def test_every_kind_of_leaf_that_is_left_alone_stays_as_it_was(tx, route):
    # optax.apply_updates itself cannot take a key.
    kinds = {k: x for k, x in LEFT_ALONE.items() if route == "step" or k != "key"}
    params, grads = ({name: pair[i] for name, pair in kinds.items()} for i in (0, 1))
    new, is_stable = stepped(tx, route, params | {"w": ONE}, grads | {"w": ONE})
    assert_close(new.pop("w"), 0.75 * ONE)
    assert new.pop("key", None) == params.pop("key", None)
    assert_identical(new, params)
    assert is_stable


@each_front_end
def test_functions_and_settings_among_the_leaves_are_handed_back(tx):
    params = {"w": ONE, "activation": jax.nn.relu, "name": "dense"}
    new, _ = optax_ext.step(tx, dict.fromkeys(params) | {"w": ONE}, tx.init(params), params)
    assert_close(new.pop("w"), 0.75 * ONE)
    assert new == {"activation": jax.nn.relu, "name": "dense"}


MISTAKES = {
    "no array": (ONE, {"w": range(3)}, r"gradient at \['w'\] is a range\. Pass a JAX"),
    "a list of numbers": (ONE[0], {"w": [1.0, 1.0, 1.0]}, r"extra \['w'\]\[0\].*Pass one"),
    "misspelt key": (ONE, {"v": ONE}, r"lacks \['w'\] and it has the extra \['v'\]\. Pass one"),
    "missing key": (ONE, {}, r"lacks \['w'\]\. Pass one"),
    "extra key": (ONE, {"w": ONE, "v": ONE}, r"extra \['v'\]\. Pass one"),
    "extra axis": (ONE, {"w": ONE[None]}, r"\['w'\] has shape \(1, 2, 3\).*never broadcast"),
    "missing axis": (ONE, {"w": ONE[0]}, r"\['w'\] has shape \(3,\).*never broadcast"),
    "transposed": (ONE, {"w": ONE.T}, r"\['w'\] has shape \(3, 2\).*never broadcast"),
    "complex": (ONE, {"w": 1j * ONE}, r"real parameter \['w'\] is complex\. Pass its real part"),
    "float ids": (ONE, {"w": RowGrad(ONE[0, :2], ONE)}, r"\['w'\] has float32 ids"),
    "short rows": (ONE, {"w": RowGrad(np.arange(2), ONE[:, :2])}, r"\['w'\] has ids of shape"),
    "trained float8": (
        ONE.astype(jnp.float8_e4m3fn),
        {"w": ONE},
        r"\['w'\] is float8_e4m3fn, too narrow to train\. Use bfloat16",
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_gets_the_same_error_from_every_front_end(name, route):
    param, grads, message = MISTAKES[name]
    params, errors = {"w": param}, set()
    for tx in FRONT_ENDS.values():
        with pytest.raises((TypeError, ValueError), match=message) as raised:
            jax.eval_shape(lambda p, tx=tx: advance(tx, route, grads, tx.init(p), p), params)
        errors.add((raised.type, str(raised.value)))
    assert len(errors) == 1


@each_front_end
def test_the_state_of_other_parameters_is_refused(tx):
    params, other = ({"w": x.astype(jnp.bfloat16)} for x in (ONE, ONE.T))
    with pytest.raises(ValueError, match=r"of \['w'\] has shape \(3, 2\).*Call init"):
        optax_ext.step(tx, params, tx.init(other), params)


@each_front_end
def test_sharded_and_replicated_leaves_mix_under_shard_map(tx, route):
    mesh = jax.make_mesh(
        (2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )
    params, specs = {"a": ONE, "b": ONE}, {"a": jax.P("x"), "b": jax.P()}
    state = tx.init(params)
    state_specs = optax.tree.map_params(
        tx, lambda _, spec: spec, state, specs, transform_non_params=lambda _: jax.P()
    )
    step = jax.shard_map(
        lambda params, state: advance(tx, route, params, state, params),
        mesh=mesh,
        in_specs=(specs, state_specs),
        out_specs=(specs, state_specs),
    )
    assert_close(jax.jit(step)(params, state)[0], optax.tree.scale(0.75, params))


@each_front_end
def test_the_parameters_the_state_and_the_masters_can_all_be_donated(tx):
    params = {"a": jnp.ones(2), "b": jnp.ones(2, "bfloat16")}
    state = tx.init(params)
    masters = optax_ext.get_masters(tx, state, params)

    @jax.jit(donate_argnums=(0, 1, 2))
    def step(params, state, average):
        params, state = optax_ext.step(tx, params, state, params)
        return params, state, optax.incremental_update(params, average, 0.5)

    assert_close(step(params, state, masters)[2], dict.fromkeys(params, np.full(2, 0.875)))


@each_front_end
@pytest.mark.parametrize("switch", ["auto", "xla"])
def test_the_environment_decides_whether_a_kernel_runs(tx, switch, monkeypatch, on_cpu):
    monkeypatch.setenv("OPTAX_EXT_BACKEND", switch)
    step = jax.jit(lambda p, state: optax_ext.step_with_metrics(tx, p, state, p))
    text = step.lower(ONE, tx.init(ONE)).as_text()
    assert bool(re.search("custom_call @pallas_kernels", text)) == (switch == "auto")
    assert types(step(ONE, tx.init(ONE))[0]) == types(jnp.asarray(ONE))
