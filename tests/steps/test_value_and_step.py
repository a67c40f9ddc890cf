"""`value_and_step` gives the results of the ordinary step, and says which leaves were early."""

import functools
import gc
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax import lax

import optax_ext
from benchmarks.compiled import launches, peak_bytes
from benchmarks.storage import EIGHT_BYTES, FIVE_BYTES
from optax_ext import accumulate, fuse, value_and_step
from optax_ext._src.steps.value_and_step import plan
from tests.helpers import assert_close, assert_identical, assert_same_up_to_ties
from tests.steps import scanned_models as models
from tests.steps.scanned_models import LAYERS, X

pytestmark = pytest.mark.filterwarnings("error:value_and_step updates no leaf")

ALL = {"up", "down", "gain"}
# A large eps keeps the last bit of a tiny gradient from deciding a whole step.
ADAMW = functools.partial(optax_ext.adamw, 0.01, eps=1e-3)
MOMENTUM = optax.sgd(0.01, momentum=0.9)
GROUPS = {"layers": {"up": "a", "down": "b", "gain": "frozen"}, "head": "a"}
BY_LAYER = {
    "layers": {"up": np.arange(3.0).reshape(3, 1, 1), "down": 2, "gain": np.eye(3, 48)},
    "head": 1,
}
# The optimizer, the weights' dtype, and the leaves that are updated early.
CASES = {
    "float32": (ADAMW(), "float32", ALL),
    "master": (ADAMW(amsgrad=True, per_leaf_count=True), "bfloat16", ALL),
    "8 bytes": (ADAMW(**EIGHT_BYTES), "bfloat16", ALL),
    "5 bytes": (ADAMW(lr_scale=BY_LAYER, **FIVE_BYTES), "bfloat16", ALL),
    "guarded": (ADAMW(clip_norm=0.1, skip_nonfinite=True), "float32", ALL),
    "fuse": (fuse(MOMENTUM, state_dtype="int8", clip_norm=0.1), "bfloat16", ALL),
    "accumulate": (accumulate(ADAMW(clip_norm=0.1), 2, sum_dtype="bfloat16"), "float32", ALL),
    "around muon": (accumulate(optax.contrib.muon(0.01), 2), "float32", ALL),
    "loss scale": (optax_ext.dynamic_loss_scale(ADAMW(), 1), "float32", ALL),
    "scaled": (optax.chain(optax.scale(0.5), ADAMW()), "float32", ALL),
    "partition": (
        optax.partition(
            {"a": ADAMW(clip_norm=0.1), "b": fuse(MOMENTUM), "frozen": optax.set_to_zero()}, GROUPS
        ),
        "float32",
        {"up", "down"},
    ),
    "half ours": (
        optax.partition({"a": MOMENTUM, "b": ADAMW(), "frozen": fuse(optax.lamb(0.01))}, GROUPS),
        "float32",
        {"down"},
    ),
}


def ordinary(loss, tx, step=optax_ext.step, **options):
    def train_step(params, state, *args, **extra):
        value, grads = jax.value_and_grad(loss, **options)(params, *args)
        return value, *step(tx, grads, state, params, **extra)

    return train_step


def assert_same_steps(loss, tx, params, *, steps=2, x=X, **extra):
    """Both ways take each step from the same point, as a run that moves between them would."""
    early = jax.jit(functools.partial(value_and_step(loss, tx), **extra))
    usual = jax.jit(functools.partial(ordinary(loss, tx), **extra))
    state = tx.init(params)
    for _ in range(steps):
        found = early(params, state, x)
        _, params, state = expected = usual(params, state, x)
        assert_same_up_to_ties(found, expected)


def timings(loss, tx, params, **options):
    report = optax_ext.explain(tx, params, loss_of=lambda params: loss(params, X), **options)
    return {re.findall(r"\w+", x.path)[-1]: x for x in report.timings}


def early_leaves(loss, tx, params, **options):
    return {name for name, x in timings(loss, tx, params, **options).items() if x.is_early}


@pytest.mark.parametrize("name", CASES)
def test_it_gives_the_ordinary_results(name):
    tx, dtype, early = CASES[name]
    params = models.parameters(dtype)
    assert early_leaves(models.rematerialised, tx, params) == early
    assert_same_steps(models.rematerialised, tx, params)


@pytest.mark.parametrize("seed", range(0, 12, 2))
def test_a_random_model_gets_the_ordinary_results(seed):
    tx, dtype, _ = list(CASES.values())[seed * 5 % len(CASES)]
    with warnings.catch_warnings(action="ignore"):
        assert_same_steps(models.random_loss(seed), tx, models.parameters(dtype))


def test_most_random_models_have_early_leaves_and_some_have_none():
    params = models.parameters()
    counts = [len(early_leaves(models.random_loss(seed), ADAMW(), params)) for seed in range(12)]
    assert counts.count(3) >= 4
    assert min(counts) < 2


def test_every_backend_updates_a_layer_in_its_stack(kernel):
    params = models.parameters("bfloat16")
    gains = params["layers"].pop("gain")

    def loss(params, x):
        return models.plain(params | {"layers": params["layers"] | {"gain": gains}}, x)

    assert_same_steps(loss, ADAMW(**FIVE_BYTES, **kernel), params, steps=1)


def test_a_skip_leaves_every_layer_as_it_was():
    tx, params = ADAMW(skip_nonfinite=True, **FIVE_BYTES), models.parameters("bfloat16")
    train_step = jax.jit(value_and_step(models.plain, tx))
    _, params, state = train_step(params, tx.init(params), X, skip_update=False)
    for x, skip in ((X * jnp.nan, False), (X, True)):
        new = train_step(params, state, x, skip_update=skip)[1:]
        assert_identical(new, (params, state._replace(skipped=state.skipped + 1)))


@pytest.mark.parametrize("extra", [{}, {"per_leaf": True}], ids=str)
def test_auxiliary_results_metrics_and_extra_arguments_pass(extra):
    def loss(params, x, power):
        value = models.plain(params, x) ** (2 if power == "square" else 1)
        return value, {"twice": 2 * value}

    tx, params = accumulate(ADAMW(), 2, weighted=True), models.parameters()
    early = value_and_step(loss, tx, has_aux=True, with_metrics=True)
    usual = ordinary(loss, tx, optax_ext.step_with_metrics, has_aux=True)
    extra = extra | dict(batch_weight=3, close_window=True, grad_scale=2.0)
    found, expected = (
        jax.jit(lambda p, s, way=way: way(p, s, X, "square", **extra))(params, tx.init(params))
        for way in (early, usual)
    )
    assert_close(found, expected)


def test_the_norm_for_the_metrics_takes_no_second_pass():
    tx, params = ADAMW(), models.parameters()
    for guarded, scans in ((tx, 2), (ADAMW(clip_norm=1.0), 3)):
        early = jax.jit(value_and_step(models.plain, guarded, with_metrics=True))
        assert early.lower(params, tx.init(params), X).as_text().count("stablehlo.while") == scans
        norm = optax.tree.norm(jax.grad(models.plain)(params, X))
        assert_close(early(params, tx.init(params), X)[3]["grad_norm"], norm)


class LinenStack(linen.Module):
    @linen.compact
    def __call__(self, x):
        class Block(linen.Module):
            @linen.compact
            def __call__(self, x, _):
                return x + jnp.tanh(linen.Dense(x.shape[-1])(x)), None

        options = dict(variable_axes={"params": 0}, split_rngs={"params": True}, length=LAYERS)
        return linen.scan(linen.remat(Block), **options)()(x, None)[0]


def linen_model():
    model = LinenStack()
    return lambda params, x: jnp.mean(model.apply(params, x) ** 2), model.init(jax.random.key(0), X)


def nnx_model():
    build = nnx.vmap(lambda key: nnx.Linear(48, 48, rngs=nnx.Rngs(key)))
    graph, params = nnx.split(build(jax.random.split(jax.random.key(0), LAYERS)))

    @nnx.jit
    @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    @nnx.remat
    def forward(x, layer):
        return x + jnp.tanh(layer(x))

    return lambda params, x: jnp.mean(forward(x, nnx.merge(graph, params)) ** 2), params


@pytest.mark.parametrize("build", [linen_model, nnx_model])
@pytest.mark.every_version
def test_it_finds_the_scans_of_flax(build):
    loss, params = build()
    report = optax_ext.explain(ADAMW(), params, loss_of=lambda params: loss(params, X))
    assert [x.is_early for x in report.timings] == [True, True]
    assert_same_steps(loss, ADAMW(), params)


@pytest.mark.parametrize("kind", ["Explicit", "Auto"])
@pytest.mark.every_version
def test_sharded_weights_are_updated_early(kind, on_cpu):
    axis_types = (getattr(jax.sharding.AxisType, kind),)
    mesh = jax.make_mesh((2,), ("x",), axis_types, devices=jax.devices("cpu")[:2])
    specs = {"up": jax.P(None, None, "x"), "down": jax.P(None, "x"), "gain": jax.P()}
    shardings = jax.tree.map(
        lambda x: jax.NamedSharding(mesh, x), {"layers": specs, "head": jax.P()}
    )
    params = jax.device_put(models.parameters("bfloat16"), shardings)

    def loss(params, x):
        def block(x, layer):
            whole = jax.reshard(layer, jax.P()) if kind == "Explicit" else layer
            return models.block(x, whole)

        return models.head(params, lax.scan(jax.checkpoint(block), x, params["layers"])[0])

    tx, extra = (
        ADAMW(clip_norm=0.1, **FIVE_BYTES),
        {"shardings": shardings} if kind == "Auto" else {},
    )
    with jax.set_mesh(mesh):
        assert early_leaves(loss, tx, params, **extra) == ALL
        assert_same_steps(loss, tx, params, x=jax.device_put(X, jax.P()), **extra)


@pytest.mark.every_version
def test_data_parallel_gradients_are_summed_and_used_layer_by_layer(on_cpu):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "x")
    tx, params = ADAMW(clip_norm=0.1), models.parameters()

    def run(way):
        train_step = way(lambda params, x: lax.pmean(models.plain(params, x), "x"), tx)
        specs = dict(in_specs=(jax.P(), jax.P(), jax.P("x")), out_specs=jax.P())
        return jax.jit(jax.shard_map(train_step, mesh=mesh, **specs))(params, tx.init(params), X)

    assert_close(run(value_and_step), run(ordinary))


def _unscanned(params, x):
    for number in range(LAYERS):
        x, _ = models.block(x, jax.tree.map(lambda w, number=number: w[number], params["layers"]))
    return models.head(params, x)


def _printing(params, x):
    @jax.custom_vjp
    def watched(x):
        return x

    watched.defvjp(lambda x: (x, None), lambda _, g: (jax.debug.print("backward") or g,))
    block = lambda x, layer: models.block(watched(x), layer)  # noqa: E731
    return models.head(params, lax.scan(block, x, params["layers"])[0])


@pytest.mark.parametrize(
    ("loss", "tx", "reason"),
    [
        (_unscanned, ADAMW(), "no gradient comes straight from a scan"),
        (models.plain, MOMENTUM, "tx needs its whole gradient"),
        (models.plain, optax.chain(optax.clip_by_global_norm(0.1), ADAMW()), "pass them clip_norm"),
        (models.plain, optax.apply_if_finite(ADAMW(), 3), "whole gradient"),
        (models.plain, optax.chain(ADAMW(), optax.scale(0.5)), "another transformation"),
        (_printing, ADAMW(clip_norm=0.1), "repeat the side effects"),
    ],
    ids=["no scan", "optax", "optax's clipping", "cond", "not last", "side effect"],
)
def test_if_no_leaf_can_be_early_a_warning_says_why(loss, tx, reason):
    with pytest.warns(UserWarning, match=reason):
        assert_same_steps(loss, tx, models.parameters(), steps=1)


def test_a_side_effect_of_the_backward_pass_happens_once(capsys):
    tx, params = ADAMW(), models.parameters()
    jax.block_until_ready(jax.jit(value_and_step(_printing, tx))(params, tx.init(params), X))
    jax.effects_barrier()
    assert capsys.readouterr().out.count("backward") == LAYERS


def test_an_unknown_form_of_scan_and_a_call_outside_jit_take_the_ordinary_way(monkeypatch):
    tx, params = ADAMW(), models.parameters()
    with pytest.warns(UserWarning, match="under jax.jit"):
        found = value_and_step(models.plain, tx)(params, tx.init(params), X)
    assert_close(found, ordinary(models.plain, tx)(params, tx.init(params), X))
    monkeypatch.setattr("pallas_kernels.tracing.jaxprs._SCAN_PARAMS", {"jaxpr"})
    with pytest.warns(UserWarning, match="form of JAX.*is not known"):
        assert_same_steps(models.plain, tx, params, steps=1)
    assert timings(models.plain, tx, params)["up"].reason == plan.UNKNOWN_FORM


@pytest.mark.every_version
def test_it_runs_under_vmap_and_inside_a_loop():
    tx, params = ADAMW(clip_norm=0.1), models.parameters()

    def both(way):
        def body(carry, x):
            value, *carry = way(models.plain, tx)(*carry, x)
            return tuple(carry), value

        run = jax.vmap(lambda x: lax.scan(body, (params, tx.init(params)), jnp.stack([x, -x])))
        return jax.jit(run)(jnp.stack([X, 2 * X]))

    assert_close(both(value_and_step), both(ordinary), atol=1e-5)


def test_explain_counts_the_bytes_that_are_saved(on_cpu):
    params = models.parameters("bfloat16")
    report = optax_ext.explain(ADAMW(), params, loss_of=lambda params: models.plain(params, X))
    assert report.saved_bytes == 2 * (LAYERS - 1) * (2 * 48 * 64 + 48)
    assert {leaf.backend for leaf in report.leaves} == {"cpu"}
    assert re.search(r"\['head'\] +0 +ordinary +its gradient does not come", str(report))


@pytest.mark.parametrize("name", ["float32", "5 bytes", "guarded", "fuse"])
@pytest.mark.every_version
def test_no_stacked_array_is_copied_or_sliced_back(name, on_cpu):
    tx, dtype, _ = CASES[name]
    params = models.parameters(dtype)
    early = jax.jit(value_and_step(models.rematerialised, tx), donate_argnums=(0, 1))
    made = launches(early.lower(params, tx.init(params), X).compile())
    stacked = [x for x in made if re.search(r"= \(?\w+\[3,(48,64|64,48)\]", x)]
    assert stacked
    # For any scan over bfloat16 weights, XLA on CPU widens them ahead of the loop.
    assert [x for x in stacked if not re.search("pallas_kernels_|%wrapped_convert", x)] == []


def test_arguments_in_the_wrong_order_are_refused():
    with pytest.raises(TypeError, match="loss function first"):
        value_and_step(ADAMW(), models.plain)


@pytest.mark.every_version
def test_a_reshard_before_the_scan_still_sums_the_gradient(on_cpu):
    axis_types = (jax.sharding.AxisType.Explicit,)
    mesh = jax.make_mesh((2,), ("d",), axis_types, devices=jax.devices("cpu")[:2])

    def loss(layers, x):
        layers = jax.reshard(layers, jax.P(None, None, None, reduced={"d"}))
        return jnp.mean(lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, layers)[0] ** 2)

    with jax.set_mesh(mesh):
        layers = jax.device_put(models.parameters()["layers"]["up"][..., :48], jax.P())
        assert_same_steps(loss, ADAMW(), layers, x=jax.device_put(X, jax.P("d")))


def test_under_a_loss_scale_the_gradient_is_still_added_to_the_sum_early():
    tx, params = (
        optax_ext.dynamic_loss_scale(accumulate(ADAMW(), 2), 1),
        models.parameters("float16"),
    )
    assert early_leaves(models.plain, tx, params) == ALL
    assert_same_steps(models.plain, tx, params)
    state = tx.init(params)
    _, *new = jax.jit(value_and_step(models.plain, tx))(params, state, X * jnp.inf)
    assert_identical((new[0], new[1].inner_state), (params, state.inner_state))


@pytest.mark.parametrize("name", ["guarded", "fuse", "accumulate"])
@pytest.mark.every_version
def test_it_keeps_no_tracer(name, request):
    gc.freeze()  # The check collects garbage after each trace, and would visit the whole heap.
    request.addfinalizer(gc.unfreeze)
    tx, dtype, _ = CASES[name]
    params = models.parameters(dtype)
    with jax.checking_leaks():
        train_step = jax.jit(value_and_step(models.plain, tx, with_metrics=True))
        assert train_step.lower(params, tx.init(params), X).out_info[0].shape == ()


@pytest.mark.parametrize("how", ["xla", "5 bytes", "lr_scale", "automatic mesh"])
@pytest.mark.every_version
def test_where_xla_runs_the_leaf_it_takes_no_more_memory_than_the_ordinary_step(how, on_cpu):
    def loss(layers, x):
        layer = jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), None))
        return jnp.mean(lax.scan(layer, x, layers)[0].astype("float32") ** 2)

    tx = {
        "xla": ADAMW(backend="xla"),
        "5 bytes": ADAMW(backend="xla", **FIVE_BYTES),
        "lr_scale": ADAMW(lr_scale=np.ones((80, 1, 128))),
        "automatic mesh": ADAMW(),
    }[how]
    params, x = np.zeros((80, 128, 128), jnp.bfloat16), np.ones((4, 128), jnp.bfloat16)
    if how == "automatic mesh":
        mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "x")
        params = jax.device_put(params, jax.NamedSharding(mesh, jax.P(None, "x")))
    early, usual = (
        jax.jit(way(loss, tx), donate_argnums=(0, 1)).lower(params, tx.init(params), x).compile()
        for way in (value_and_step, ordinary)
    )
    assert peak_bytes(early) <= peak_bytes(usual) - params.nbytes / 4
    assert not re.search(r"\[80,(128|64),128\]\S* copy\(", early.as_text())
