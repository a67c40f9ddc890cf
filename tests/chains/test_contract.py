"""What Optax and JAX expect of any transformation. Every exported factory is picked up."""

import functools
import inspect
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext
from benchmarks.storage import EIGHT_BYTES, FIVE_BYTES, TORCH_STORAGE
from tests.helpers import (
    advance,
    assert_close,
    assert_identical,
    jitted_advance,
    random_tree,
    repeat,
    train,
    types,
    wide,
)
from tests.optimizers.lion import lion

FACTORIES = [
    factory
    for factory in (getattr(optax_ext, name) for name in optax_ext.__all__)
    if callable(factory) and "maximize" in inspect.signature(factory).parameters
] + [lion]
SHAPES = {"w": (4, 3), "b": (3,)}
PARAMS = functools.partial(random_tree, SHAPES)


@pytest.fixture(params=FACTORIES, ids=lambda factory: factory.__name__)
def tx(request):
    has_rate = "learning_rate" in inspect.signature(request.param).parameters
    return request.param(0.1) if has_rate else request.param()


RULES = {
    "adamw": (optax_ext.adamw, optax.adamw),
    "amsgrad": (functools.partial(optax_ext.adam, amsgrad=True, convention="optax"), optax.amsgrad),
    "adadelta": (
        lambda rate, **how: optax_ext.adadelta(99 * rate, **how),
        lambda rate: optax.adadelta(99 * rate),
    ),
    "lion": (lion, functools.partial(optax.lion, weight_decay=0.0)),
}
# The largest error, as a share of the distance travelled. Lion's is made of a few flipped signs.
FORMATS = {
    "master": ({}, 0.001),
    "8 bytes": (EIGHT_BYTES, 0.02),
    "5 bytes": (FIVE_BYTES, 0.1),
    "torch": (TORCH_STORAGE, 0.1),
    "no master": (dict(master_weights=None), 0.1),
}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.crosses_interpreters
def test_every_rule_in_every_format_follows_float32(rule, format, backend):
    (ours, theirs), (storage, most) = RULES[rule], FORMATS[format]
    start = random_tree({"w": (32, 128)}, "bfloat16", scale=0.1)
    grads = [random_tree({"w": (32, 128)}, "bfloat16", seed) for seed in (1, 2, 3)]
    tx = ours(0.01, **storage, **backend)
    params, state = train(tx, start, grads)
    expected, _ = train(theirs(0.01), *optax.tree.cast((start, grads), "float32"), "update")
    exact = wide(optax_ext.get_masters(tx, state, params)["w"])
    travelled = np.linalg.norm(wide(expected["w"]) - wide(start["w"]))
    assert np.linalg.norm(exact - wide(expected["w"])) < most * travelled


def test_takes_unknown_arguments_and_abstract_parameters(tx):
    assert isinstance(tx, optax.GradientTransformationExtraArgs)
    state = tx.init(jax.eval_shape(PARAMS))
    assert_identical(state, tx.init(PARAMS()))
    assert types(tx.update(PARAMS(), state, PARAMS(), value=1.0)[1]) == types(state)
    assert_identical(pickle.loads(pickle.dumps(state)), state)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.every_version
def test_map_params_reaches_every_parameter_shaped_field(tx, dtype):
    names = {name: name for name in SHAPES}
    state = tx.init(PARAMS(dtype))
    mapped = optax.tree.map_params(
        tx, lambda _, name: name, state, names, transform_non_params=lambda _: "scalar"
    )
    assert jax.tree.leaves(mapped) == [
        {0: "scalar", 1: "b", 2: "w"}[x.ndim] for x in jax.tree.leaves(state)
    ]


def test_a_second_call_does_not_trace_again_and_buffers_can_be_donated(tx, route):
    chex.clear_trace_counter()
    step = jax.jit(
        chex.assert_max_traces(lambda *args: advance(tx, route, *args), 1), donate_argnums=(1, 2)
    )
    params, state = PARAMS("bfloat16"), tx.init(PARAMS("bfloat16"))

    def addresses():
        return {x.unsafe_buffer_pointer() for x in jax.tree.leaves((params, state)) if x.ndim}

    # The first parameters may lie in NumPy's memory, which JAX cannot reuse.
    params, state = step(PARAMS(), state, params)
    before = addresses()
    for _ in range(2):
        params, state = step(PARAMS(), state, params)
        assert addresses() == before
    assert state.count == 3


def test_leaves_that_cannot_be_trained_are_left_alone(tx, route):
    params = dict(
        a=jnp.ones(2),
        frozen=jnp.array([-0.0, 1]),
        ids=jnp.arange(2),
        flag=jnp.array(True),
        absent=None,
    )
    params |= dict(
        float0=jnp.ones(2), integer_gradient=jnp.ones(2), subtree=[jnp.ones(1), jnp.ones(1)]
    )
    float0 = np.zeros(2, jax.dtypes.float0)
    grads = dict(a=jnp.ones(2), frozen=None, ids=float0, flag=None, absent=None, float0=float0)
    grads |= dict(integer_gradient=jnp.arange(2), subtree=None)
    for call in (advance, jitted_advance):
        new, state = call(tx, route, grads, tx.init(params), params)
        assert_identical(dict(new, a=None), dict(params, a=None))
        assert (new["a"] != 1).all()
        assert all(x.size for x in jax.tree.leaves(state))
        assert state[1]["ids"] is None


@pytest.mark.parametrize("params", [1.0, np.ones(2), {}], ids=str)
def test_takes_python_numbers_numpy_arrays_and_empty_trees(params, route):
    tx = optax_ext.adamw(0.1, weight_decay=0.0, clip_norm=1.0, per_leaf_count=True)
    new, state = advance(tx, route, params, tx.init(params), params)
    assert_close(new, jax.tree.map(lambda x: 0.9 * x, params))
    assert state.count == 1


def test_references_are_read_like_arrays():
    tx, refs = optax_ext.adamw(0.1), jax.tree.map(jax.new_ref, PARAMS())
    for step in (optax_ext.step, jax.jit(optax_ext.step, static_argnums=0)):
        assert_close(step(tx, PARAMS(), tx.init(refs), refs), train(tx, PARAMS(), [PARAMS()]))


def test_passes_jaxs_strict_checks(route):
    tx = optax_ext.adamw(0.1, clip_norm=1.0, skip_nonfinite=True, **FIVE_BYTES)
    params = random_tree({"w": (4, 1025)}, "bfloat16")
    with jax.checking_leaks(), jax.numpy_dtype_promotion("strict"):
        assert train(tx, params, [params], route)[1].count == 1


WRAPPERS = {
    "chain": (True, lambda adamw: optax.chain(optax.clip_by_global_norm(1.0), adamw(0.1))),
    "masked": (True, lambda adamw: optax.masked(adamw(0.1), dict(w=True, b=False))),
    "partition": (
        True,
        lambda adamw: optax.partition(
            {0: adamw(0.1), 1: adamw(0.2), 2: adamw(1.0)}, dict(w=0, b=1)
        ),
    ),
    "inject": (
        True,
        lambda adamw: optax.inject_hyperparams(adamw)(optax.linear_schedule(0.1, 0.2, 3)),
    ),
    "trailing": (False, lambda adamw: optax.chain(adamw(0.1), optax.scale(0.5))),
    "twice": (True, lambda adamw: optax.chain(adamw(0.1), adamw(0.2))),
    "MultiSteps": (False, lambda adamw: optax.MultiSteps(adamw(0.1), 2)),
    "apply_if_finite": (False, lambda adamw: optax.apply_if_finite(adamw(0.1), 3)),
}


@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.every_version
def test_works_inside_optax_wrappers(name, route):
    one_pass, wrap = WRAPPERS[name]
    steps, tx = [PARAMS(seed=seed) for seed in range(1, 5)], wrap(optax_ext.adamw)
    expected, _ = train(wrap(optax.adamw), PARAMS(), steps, "update")
    assert_close(train(tx, PARAMS(), steps, route)[0], expected, atol=2e-5)
    assert ("second pass" not in str(optax_ext.explain(tx, PARAMS()))) == one_pass


@pytest.mark.parametrize("name", ["chain", "MultiSteps", "apply_if_finite"])
def test_kernels_work_inside_optax_wrappers(name, kernel):
    params, wrap = jnp.linspace(-1, 1, 128), WRAPPERS[name][1]
    new, _ = train(wrap(functools.partial(optax_ext.adamw, b2=0.5, **kernel)), params, [params] * 2)
    assert_close(
        new, train(wrap(functools.partial(optax.adamw, b2=0.5)), params, [params] * 2, "update")[0]
    )


def test_step_takes_any_transformation():
    def loss(x):
        return jnp.sum(x**2)

    tx, params = optax.lbfgs(), jnp.arange(3.0)
    extra = dict(value=loss(params), grad=2 * params, value_fn=loss)
    ours, theirs = (
        advance(tx, route, 2 * params, tx.init(params), params, **extra)[0]
        for route in ("step", "update")
    )
    assert_close(ours, theirs)


def test_an_unjitted_call_is_one_program_and_a_new_rate_does_not_recompile(route, caplog):
    tx, params = (
        optax.inject_hyperparams(optax_ext.adamw)(0.1),
        random_tree({str(i): (i + 17,) for i in range(9)}),
    )
    state = tx.init(params)
    call = functools.partial(optax_ext.step, tx) if route == "step" else tx.update

    def compilations():
        caplog.clear()
        with jax.log_compiles():
            result, _ = call(params, state, params)
        return result, sum("Compiling" in record.message for record in caplog.records)

    first, count = compilations()
    assert count == 1 if route == "step" else 1 <= count < len(params)
    state.hyperparams["learning_rate"] = jnp.float32(0.2)
    second, count = compilations()
    assert count == 0
    assert not np.allclose(first["0"], second["0"])


def test_the_state_does_not_depend_on_the_backend_or_the_schedule(kernel):
    plain, other = optax_ext.adamw(0.1), optax_ext.adamw(optax.constant_schedule(0.1), **kernel)
    assert_identical(plain.init(PARAMS()), other.init(PARAMS()))
    assert plain.init(PARAMS()).nu_max is None


@pytest.mark.parametrize(
    "options", [{}, dict(clip_norm=1.0, skip_nonfinite=True, **FIVE_BYTES)], ids=str
)
def test_vmap_equals_separate_runs(options):
    def run(rate, params):
        return repeat(optax_ext.adamw(rate, **options), params, params, 2)[0]

    rates, params = jnp.array([0.1, 0.2]), random_tree({"w": (2, 64, 64)})["w"]
    assert_close(jax.vmap(run)(rates, params), jnp.stack(list(map(run, rates, params))), atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("options", [{}, dict(amsgrad=True, clip_norm=9.0), FIVE_BYTES], ids=str)
@pytest.mark.every_version
def test_a_step_can_be_differentiated_at_a_zero_gradient(dtype, options, route):
    def total(rate, grads, params):
        tx = optax_ext.adam(rate, eps=0.5, **options)
        return advance(tx, route, grads, tx.init(params), params)[0].astype("float32").sum()

    slopes = jax.grad(total, (0, 1, 2))(0.1, jnp.array([0.0, 1.0]), jnp.ones(2, dtype))
    # The step is -rate * g / (|g| + eps).
    assert_close(slopes, (-1 / 1.5, np.array([-0.1 / 0.5, -0.05 / 1.5**2]), np.ones(2)))


@pytest.mark.every_version
def test_export_survives_serialisation_and_symbolic_shapes():
    tx = optax_ext.adamw(0.1, clip_norm=1.0)
    params = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), "float32")
    export = jax.export.export(
        jax.jit(functools.partial(optax_ext.step, tx)), platforms=("cpu", "cuda", "rocm", "tpu")
    )
    exported = export(params, jax.eval_shape(tx.init, params), params)
    ones = jnp.ones((5, 3))
    assert_close(exported.call(ones, tx.init(ones), ones), train(tx, ones, [ones]))
    pytest.importorskip("flatbuffers")
    loaded = jax.export.deserialize(exported.serialize())
    assert_close(loaded.call(ones, tx.init(ones), ones), train(tx, ones, [ones]))


@pytest.mark.parametrize(
    ("options", "params", "steps", "expected"),
    [
        (dict(amsgrad=True), 0.0, [1.0, 0.1], -0.174081),
        (dict(weight_decay=0.1), 1.0, [0.0], 0.9),
        ({}, 0j, [3 + 4j], -0.1 - 0.1j),
        (dict(convention="optax"), 0j, [3 + 4j], -0.06 - 0.08j),
    ],
)
def test_values_from_public_reports(options, params, steps, expected, backend, route):
    new, _ = train(optax_ext.adam(0.1, **options, **backend), jnp.array(params), steps, route)
    assert_close(new, expected)


def test_a_symbolic_size_serves_as_a_number():
    tx, params = optax_ext.accumulate(optax.sgd(1.0), 2, weighted=True), jnp.zeros(1)

    @jax.jit
    def step(params, state, x):
        return optax_ext.step(
            tx, x.mean(0), state, params, batch_weight=x.shape[0], grad_scale=x.size // x.shape[0]
        )

    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 1"), "float32")
    exported, run = (
        jax.export.export(step)(params, tx.init(params), batch),
        (params, tx.init(params)),
    )
    for x in (np.full((1, 1), 4, "float32"), np.ones((3, 1), "float32")):
        run = exported.call(*run, x)
    assert run[0] == -1.75


@pytest.mark.every_version
def test_a_step_on_concrete_arrays_can_be_differentiated_by_its_rate():
    params = jax.device_put(jnp.ones(2), jax.NamedSharding(jax.make_mesh((1,), ("x",)), jax.P()))
    state = optax_ext.adam(0.1).init(params)

    def total(rate):
        return optax_ext.step(optax_ext.adam(rate), params, state, params)[0].sum()

    assert jax.grad(total)(0.1) == pytest.approx(-2)


@pytest.mark.parametrize(
    "factory", [optax_ext.scale_by_adam, optax_ext.scale_by_adadelta, optax_ext.fuse]
)
@pytest.mark.every_version
def test_injection_does_not_take_a_function_of_the_parameters_for_a_schedule(factory):
    given = {"tx": optax.adam(0.1)} if factory is optax_ext.fuse else {}
    tx = optax.inject_hyperparams(factory)(
        **given, state_dtype=lambda p: dict.fromkeys(p, "bfloat16")
    )
    _, state = train(tx, PARAMS(), [PARAMS()])
    assert {x.dtype.name for x in jax.tree.leaves(state) if x.ndim} == {"bfloat16"}


@pytest.mark.parametrize("flip", [True, 1, np.float32(2), jnp.array(True)], ids=repr)
@pytest.mark.parametrize("wrap", [optax_ext.fuse, lambda tx: optax_ext.accumulate(tx, 1)])
def test_outside_jit_a_transformation_may_branch_on_an_extra_argument(wrap, flip, route):
    def update(grads, state, params=None, *, flip, **_):
        return (-grads if flip else grads), state

    tx, ones = wrap(optax.GradientTransformationExtraArgs(lambda _: (), update)), jnp.ones(1)
    results = [advance(tx, route, ones, tx.init(ones), ones, flip=x)[0] for x in (flip, 0 * flip)]
    assert results == [0, 2]
