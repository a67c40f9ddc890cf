"""`muon`: its values beside Optax's and PyTorch's, its products, and what the factories have."""

import functools
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext
from benchmarks import trees
from benchmarks.muon import SPECTRA, direction, errors, operations, with_spectrum
from optax_ext import interop
from optax_ext._src.optimizers.muon.newton_schulz import USUAL, orthogonalised
from pallas_kernels.backends.gpu import config
from pallas_kernels.backends.gpu.config import Config
from tests.helpers import (
    OPTAX_VERSION,
    assert_close,
    assert_identical,
    assert_same_up_to_ties,
    jitted_advance,
    random_tree,
    train,
)

AGAINST_OPTAX = pytest.mark.skipif(
    OPTAX_VERSION < (0, 2, 7), reason="this Optax's Muon takes no dimension numbers"
)

SHAPES = {"stack": (3, 32, 96), "tall": (96, 32), "square": (16, 16), "norms": (3, 32)}
MATRICES = {"stack": True, "tall": True, "square": True, "norms": False}
PARAMS = random_tree(SHAPES, scale=0.1)
GRADS = [random_tree(SHAPES, seed=seed) for seed in range(1, 21)]
MUON = functools.partial(optax_ext.muon, 0.02, matrices=MATRICES)
EXACT = functools.partial(MUON, compute_dtype="float32")


def assert_near(actual, expected, start, share):
    """Within this share of the distance that each leaf has travelled."""
    for name, x in expected.items():
        gap = np.linalg.norm(np.float32(actual[name]) - x)
        assert gap <= share * np.linalg.norm(x - np.float32(start[name])), name


def optax_muon(**options):
    numbers = optax.contrib.MuonDimensionNumbers
    marks = {"stack": numbers(1, 2), "tall": numbers(), "square": numbers(), "norms": None}
    return optax.contrib.muon(0.02, nesterov=False, muon_weight_dimension_numbers=marks, **options)


def steps(tx, params, state, grads):
    for grad in grads:
        params, state = jitted_advance(tx, "update", grad, state, params)
    return params, state


@AGAINST_OPTAX
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"weight_decay": 0.1}, {"weight_decay": 0.1, "adam_weight_decay": 0.1}),
        ({"adjust_lr": "match_rms_adamw", "momentum": 0.8}, {"consistent_rms": 0.2, "beta": 0.8}),
    ],
)
def test_it_follows_optax(ours, theirs):
    expected, _ = train(optax_muon(**theirs), PARAMS, GRADS)
    actual, _ = train(EXACT(nesterov=False, **ours), PARAMS, GRADS)
    assert_near(actual, expected, PARAMS, 1e-3)


@AGAINST_OPTAX
def test_other_axes_give_what_the_plain_layout_does():
    numbers = optax.contrib.MuonDimensionNumbers(reduction_axis=-1, output_axis=(0, 2))
    plain, _ = train(EXACT(matrices=True), PARAMS["stack"], [GRADS[0]["stack"]])

    def moved(x):
        return x.reshape(3, 32, 8, 12).transpose(2, 0, 3, 1)

    other, _ = train(EXACT(matrices=numbers), moved(PARAMS["stack"]), [moved(GRADS[0]["stack"])])
    np.testing.assert_allclose(other, moved(plain), atol=1e-6)


RECORDED = dict(np.load(Path(__file__).parents[1] / "data" / "torch_muon.npz"))
TORCH_LEAVES = ("tall", "square", "norms")


def recorded(prefix):
    """PyTorch's matrices are the transposes of ours."""
    return {
        k: RECORDED[f"{prefix}/{k}"].T if MATRICES[k] else RECORDED[f"{prefix}/{k}"]
        for k in TORCH_LEAVES
    }


def as_in_torch(**options):
    tx = MUON(matrices=lambda x: {k: MATRICES[k] for k in x}, weight_decay=0.1, **options)
    params, *grads = ({k: tree[k] for k in TORCH_LEAVES} for tree in (PARAMS, *GRADS))
    return tx, params, grads


@pytest.mark.every_version
@pytest.mark.parametrize("dtype", [None, "float16", "bfloat16"])
def test_it_follows_a_recorded_run_of_pytorch_within_its_bfloat16_noise(dtype):
    tx, params, grads = as_in_torch(compute_dtype=dtype)
    assert_near(train(tx, params, grads)[0], recorded("after 20"), params, 0.02)


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_a_pytorch_run_continues(state_dtype):
    tx, _, grads = as_in_torch(state_dtype=state_dtype)
    middle = jax.tree.map(jnp.asarray, recorded("after 10"))
    of_muon = {
        "state": {i: {"momentum_buffer": RECORDED[f"momentum/{i}"]} for i in range(2)},
        "param_groups": [{"params": [0, 1], "ns_steps": 5}],
    }
    moments = {name: RECORDED[name] for name in ("exp_avg", "exp_avg_sq")}
    of_adamw = {"state": {0: moments | {"step": 10}}, "param_groups": [{"params": [0]}]}
    naming = {"names": {"tall": 0, "square": 1, "norms": 0}, "transposed": ["tall", "square"]}
    state = interop.from_torch([of_muon, of_adamw], tx, middle, **naming)
    assert state.matrices.inner_state.count == 10
    assert_near(steps(tx, middle, state, grads[10:])[0], recorded("after 20"), middle, 0.03)
    with pytest.warns(UserWarning, match="norms and the leaves like it start fresh"):
        interop.from_torch(of_muon, tx, middle, **naming)


@AGAINST_OPTAX
def test_an_optax_run_continues_here_and_back():
    theirs, ours = optax_muon(), EXACT(nesterov=False)
    middle, state = train(theirs, PARAMS, GRADS[:3])
    expected, _ = steps(theirs, middle, state, GRADS[3:7])
    params, state = steps(ours, middle, interop.from_optax(state, ours, middle), GRADS[3:5])
    params, _ = steps(theirs, params, interop.to_optax(state, ours, theirs, params), GRADS[5:7])
    assert_near(params, expected, middle, 1e-3)


@AGAINST_OPTAX
def test_a_run_of_optaxs_muon_under_fuse_continues_with_its_masters():
    old, new = optax_ext.fuse(optax_muon()), EXACT(nesterov=False)
    params, grads = optax.tree.cast((PARAMS, GRADS[:3]), jnp.bfloat16)
    middle, state = train(old, params, grads[:2])
    start = optax_ext.get_masters(old, state, middle)
    expected, actual = (
        optax_ext.get_masters(tx, *steps(tx, middle, own, grads[2:])[::-1])
        for tx, own in ((old, state), (new, interop.convert(state, old, new, middle)))
    )
    assert_near(actual, expected, start, 1e-3)


def test_convert_narrows_the_momentum():
    wide, narrow = EXACT(), EXACT(state_dtype="int8")
    middle, state = train(wide, PARAMS, GRADS[:3])
    coded = interop.convert(state, wide, narrow, middle)
    assert coded.matrices.inner_state.mu["stack"].dtype == jnp.int8
    expected, _ = steps(wide, middle, state, GRADS[3:4])
    assert_near(steps(narrow, middle, coded, GRADS[3:4])[0], expected, middle, 0.05)


@AGAINST_OPTAX
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_no_dtype_is_less_accurate_than_the_usual_iteration_in_bfloat16(spectrum):
    found = errors((256, 64), spectrum)
    assert max(found, key=found.get) == "the usual iteration in bfloat16"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("options", [{}, {"ns_steps": 9, "ns_coeffs": "polar_express"}])
def test_low_rank_and_zeros_stay_bounded(dtype, options):
    ranks = [with_spectrum((384, 64), np.float32([1, 0.3, 0.01][:rank])) for rank in (1, 2, 3)]
    stack = jnp.stack([*ranks, jnp.ones((384, 64)), 1e15 * ranks[0], jnp.zeros((384, 64))])
    result = direction(stack, compute_dtype=dtype, **options)
    largest = np.linalg.norm(result, 2, axis=(1, 2))
    assert ((largest[:-1] > 0.6) & (largest[:-1] < 1.3)).all(), largest
    assert not result[-1].any()


def test_strips_keep_the_accuracy_of_float16(on_cpu):
    matrix = with_spectrum((1280, 640), np.logspace(0, -6, 640))
    exact, found = (direction(matrix, compute_dtype=dtype) for dtype in ("float32", "float16"))
    assert np.linalg.norm(found - exact) < 0.0125 * np.linalg.norm(exact)


def test_polar_express_converges_and_a_table_gives_each_step_its_own_numbers():
    matrix = with_spectrum((96, 32), np.logspace(0, -2, 32))
    result = direction(matrix, compute_dtype="float32", ns_steps=9, ns_coeffs="polar_express")
    np.testing.assert_allclose(np.linalg.svdvals(result), 1, atol=1e-3)
    table = [(2, -1.5, 0.5), (1.5, -0.5, 0)]
    values = np.linalg.svdvals(matrix) / np.linalg.norm(matrix)
    for a, b, c in table:
        values = a * values + b * values**3 + c * values**5
    result = direction(matrix, compute_dtype="float32", ns_steps=2, ns_coeffs=table)
    np.testing.assert_allclose(np.linalg.svdvals(result), values, rtol=1e-4)


@AGAINST_OPTAX
def test_the_products_take_three_fifths_of_optaxs_operations(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    shapes = trees.GPT2_LAYER_MATRICES
    ours = operations(MUON(matrices=True, compute_dtype="float16"), shapes)
    assert 0.55 < ours / operations(optax.contrib.muon(0.02), shapes) <= 0.6


def test_a_kernel_takes_each_leaf_and_equals_xla(kernel):
    params, grads = optax.tree.cast((PARAMS, GRADS[:2]), jnp.bfloat16)
    tx, on_xla = (
        EXACT(master_weights="int16", weight_decay=0.1, **options)
        for options in (kernel, {"backend": "xla"})
    )
    assert {x.backend for x in optax_ext.explain(tx, params).leaves} == {kernel["backend"]}
    assert_same_up_to_ties(train(tx, params, grads)[0], train(on_xla, params, grads)[0])


def test_16_bit_weights_follow_float32_and_explain_counts_their_state():
    params, grads = optax.tree.cast((PARAMS, GRADS[:5]), jnp.bfloat16)
    expected, _ = train(EXACT(), *optax.tree.cast((params, grads), jnp.float32))
    tx = EXACT(master_weights="int8", state_dtype="int8")
    new, state = train(tx, params, grads)
    assert_near(optax_ext.get_masters(tx, state, new), expected, params, 0.05)
    leaves = {x.path: x for x in optax_ext.explain(tx, params, through="update").leaves}
    assert leaves["['stack']"].state_bytes == 3 * 32 * 96 * (2 + 2 / 32)
    assert leaves["['stack']"].backend != "xla"


@pytest.mark.parametrize("others", [None, optax.sgd(0.1), optax_ext.adam(0.1, eps=1.0)])
def test_one_guard_covers_all_leaves(others):
    guarded = EXACT(others=others, clip_norm=1.0, skip_nonfinite=True)
    spoiled = GRADS[0] | {"norms": GRADS[0]["norms"] * jnp.nan}
    grads = [GRADS[0], optax.tree.scale(100.0, GRADS[1])]
    actual, state = train(guarded, PARAMS, [spoiled, *grads])
    clipped = optax.chain(optax.clip_by_global_norm(1.0), EXACT(others=others))
    assert_near(actual, train(clipped, PARAMS, grads)[0], PARAMS, 1e-4)
    assert state.matrices.skipped == state.others.skipped == 1


def test_mask_and_lr_scale_see_all_parameters():
    by_layer = np.float32([0, 1, 2]).reshape(3, 1, 1)
    tx = EXACT(
        weight_decay=1.0,
        mask=lambda params: {k: x.ndim == 3 for k, x in params.items()},
        lr_scale={"stack": by_layer, "tall": 0.5, "square": 1.0, "norms": 3.0},
    )
    actual, plain = (own.update(GRADS[0], own.init(PARAMS), PARAMS)[0] for own in (tx, EXACT()))
    expected = plain | {"tall": plain["tall"] / 2, "norms": plain["norms"] * 3}
    expected["stack"] = by_layer * (plain["stack"] - 0.02 * PARAMS["stack"])
    assert_close(actual, expected)


def test_the_metrics_report_one_norm_and_each_rate():
    for others, rates in ((None, 0.02), (optax_ext.adamw(3e-4), (0.02, 3e-4))):
        tx = MUON(others=others, clip_norm=1.0)
        new, _, metrics = optax_ext.step_with_metrics(
            tx, GRADS[0], tx.init(PARAMS), PARAMS, per_leaf=True
        )
        np.testing.assert_allclose(metrics["learning_rate"], rates, rtol=1e-6)
        np.testing.assert_allclose(metrics["grad_norm"], optax.tree.norm(GRADS[0]), rtol=1e-5)
        moved = {k: jnp.linalg.norm((new[k] - x).ravel()) for k, x in PARAMS.items()}
        assert_close(metrics["update_norms"], moved)


def test_it_runs_under_accumulate_a_loss_scale_and_inject_hyperparams():
    mean = jax.tree.map(lambda a, b: (a + b) / 2, *GRADS[:2])
    expected, _ = train(EXACT(), PARAMS, [mean])
    accumulated, _ = train(optax_ext.accumulate(EXACT(), 2), PARAMS, GRADS[:2])
    scaled = optax_ext.dynamic_loss_scale(EXACT())
    factor = scaled.init(PARAMS).loss_scale
    injected = optax.inject_hyperparams(optax_ext.muon)(
        0.02, matrices=lambda _: MATRICES, compute_dtype="float32"
    )
    runs = (
        accumulated,
        train(
            scaled, PARAMS, [optax.tree.scale(jnp.inf, mean), optax.tree.scale(factor / 2, mean)]
        )[0],
        train(injected, PARAMS, [mean])[0],
    )
    for actual in runs:
        assert_near(actual, expected, PARAMS, 1e-4)


def test_a_leaf_without_a_gradient_stays_and_map_params_finds_the_moments():
    tx, params = MUON(weight_decay=0.1), optax.tree.cast(PARAMS, jnp.bfloat16)
    new, state = train(tx, params, [GRADS[0] | {"tall": None}])
    np.testing.assert_array_equal(new["tall"], params["tall"])
    marked = optax.tree.map_params(tx, lambda _: "found", state)
    assert jax.tree.leaves(marked).count("found") == 3 * 2 + 3


@AGAINST_OPTAX
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"matrices": None}, r"needs matrices=.*matrices_of.*others="),
        ({"matrices": True}, r"marks \['bias'\].*two axes"),
        ({"matrices": {"w": (0, 2), "bias": False}}, r"matrices.*\['w'\]"),
        ({"matrices": {"w": "numbers", "bias": False}}, r"for \['w'\], whose shape is \(4, 4\)"),
        ({"matrices": {"w": 1.0, "bias": False}}, r"has 1.0 for \['w'\]"),
        ({"state_dtype": "int4"}, 'Muon. Use "int8"'),
        ({"ns_coeffs": [(1, 2, 3)] * 2}, "three for each step"),
        ({"ns_steps": 0}, "ns_steps is 0"),
        ({"adjust_lr": "rms"}, "match_rms_adamw"),
        ({"compute_dtype": "int8"}, "compute_dtype"),
    ],
)
def test_bad_arguments_are_named(options, message):
    missing_axis = optax.contrib.MuonDimensionNumbers(0, 2)
    options = jax.tree.map(lambda x: missing_axis if x == "numbers" else x, options)
    with pytest.raises((TypeError, ValueError), match=message):
        MUON(**options).init({"w": jnp.ones((4, 4)), "bias": jnp.ones(4)})


@pytest.mark.parametrize("is_matrix", [True, False])
@pytest.mark.parametrize("others", [None, optax.adamw(0.1)], ids=["ours", "Optax's"])
def test_a_bare_array_trains_as_it_does_in_a_tree(is_matrix, others):
    tx = optax_ext.muon(0.1, matrices=is_matrix, others=others, weight_decay=0.1)
    params = random_tree({"w": (4, 6)}, "bfloat16")
    assert_close(train(tx, params["w"], [params["w"]])[0], train(tx, params, [params])[0]["w"])


def test_a_chain_that_holds_it_runs_under_fuse():
    params, grads = optax.tree.cast((PARAMS, GRADS[:2]), jnp.bfloat16)
    chain = optax.chain(EXACT(), optax.scale(0.5))
    expected, _ = train(chain, *optax.tree.cast((params, grads), jnp.float32))
    tx = optax_ext.fuse(chain)
    new, state = train(tx, params, grads)
    assert_near(optax_ext.get_masters(tx, state, new), expected, params, 1e-4)


@pytest.mark.parametrize(
    "state",
    [
        lambda: MUON(matrices=MATRICES | {"square": False}).init(PARAMS),
        lambda: MUON().init(PARAMS | {"square": jnp.ones((1, 16))}),
    ],
    ids=["other matrices", "another shape"],
)
def test_a_state_of_other_matrices_is_refused(state):
    with pytest.raises(ValueError, match=r"matrices.*\['square'\]"):
        MUON().update(GRADS[0], state(), PARAMS)


@pytest.mark.parametrize("clip_norm", [None, 0.01])
def test_the_step_does_not_depend_on_the_size_of_the_gradient(clip_norm):
    tx, grad = optax_ext.muon(1.0, matrices=True, clip_norm=clip_norm), random_tree({"w": (8, 16)})
    zeros = optax.tree.zeros_like(grad)
    expected, _ = train(tx, zeros, [grad])
    assert np.abs(expected["w"]).max() > 0.3
    for size in (1e-33, 1e-20, 1e25, 1e36, 5e37):
        assert_close(train(tx, zeros, [optax.tree.scale(size, grad)])[0], expected, atol=0.005)


TWO_LEAVES = {"w": jnp.eye(4), "b": jnp.ones(4)}


def guarded_muon(others):
    return optax_ext.muon(0.1, matrices={"w": True, "b": False}, others=others, skip_nonfinite=True)


@pytest.mark.parametrize("spoiled", TWO_LEAVES)
@pytest.mark.parametrize(
    "others",
    [
        optax_ext.with_shardings(optax.adam(0.1), jax.P()),
        optax_ext.dynamic_loss_scale(optax.adam(0.1), 1),
        optax_ext.accumulate(optax.adam(0.1), 1),
    ],
)
def test_the_guards_reach_any_other_optimizer(others, spoiled, route):
    tx, grads = guarded_muon(others), TWO_LEAVES | {spoiled: TWO_LEAVES[spoiled] * jnp.nan}
    new, state = train(tx, TWO_LEAVES, [grads], route)
    assert_identical(new, TWO_LEAVES)
    new, _ = train(tx, new, [TWO_LEAVES], route, state)
    assert_close(new["b"], np.full(4, 0.9), atol=1e-5)


def test_a_frozen_gradient_counts_in_no_guard(route):
    tx, grads = guarded_muon(optax.set_to_zero()), TWO_LEAVES | {"b": jnp.full(4, jnp.nan)}
    new, _ = train(tx, TWO_LEAVES, [grads], route)
    assert_identical(new, train(tx, TWO_LEAVES, [TWO_LEAVES], route)[0])
    assert new["w"][0, 0] < 0.95


def test_an_injected_rate_is_reported_from_within_a_cond():
    inject = optax.inject_hyperparams(optax_ext.muon)
    tx = optax.apply_if_finite(inject(optax.linear_schedule(0.1, 0, 9), matrices=True), 3)
    eye = jnp.eye(4)
    metrics = optax_ext.step_with_metrics(tx, eye, tx.init(eye), eye)[2]
    assert metrics["learning_rate"] == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(ns_coeffs=(np.nan, 1, 1)), "ns_coeffs.*three finite numbers"),
        (dict(ns_coeffs=(1, None, "x")), "ns_coeffs.*three finite numbers"),
        (dict(ns_steps=True), "ns_steps is True.*integer"),
        (dict(momentum=optax.constant_schedule(0.9)), "momentum.*inject_hyperparams"),
    ],
)
def test_bad_options_of_the_iteration_name_their_remedy(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        optax_ext.muon(0.1, matrices=True, **options)


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_an_idle_matrix_stops_and_one_with_a_tiny_gradient_does_not(state_dtype):
    tx = optax_ext.muon(1.0, matrices=optax_ext.Matrix(1, 2), state_dtype=state_dtype)
    zeros, grad = jnp.zeros((3, 64, 64)), random_tree({"g": (64, 64)})["g"]

    def once(state, number):
        grads = jnp.stack([grad, grad * (number == 0), grad * 1e-12])
        step, state = optax_ext.step(tx, grads, state, zeros)
        return state, jnp.linalg.norm(step, axis=(1, 2))

    busy, idle, faint = jax.lax.scan(once, tx.init(zeros), jnp.arange(600))[1].T
    assert 200 < idle.sum() / idle[0] <= 400
    assert_close(faint, busy, rtol=0.02)


@pytest.mark.parametrize("shape", [(41, 41), (41, 100), (100, 41)])
@pytest.mark.parametrize("strips", [2, 3])
def test_strips_give_the_same_result(shape, strips):
    x = random_tree({"x": shape})["x"]
    run = functools.partial(orthogonalised, x / jnp.linalg.norm(x), [USUAL] * 5, platform="cuda")
    with mock.patch.object(
        config, "current", lambda: Config(strips=strips, shortest_side_in_strips=1)
    ):
        found = jax.jit(run)()
    assert_close(found, jax.jit(lambda: run())(), atol=2e-5)


@pytest.mark.parametrize(
    ("platform", "side", "is_cut"),
    [("cpu", 256, False), ("cpu", 768, True), ("cuda", 768, False), ("cuda", 4096, True)],
)
def test_only_large_matrices_are_cut_into_strips(platform, side, is_cut):
    run = functools.partial(orthogonalised, steps=[USUAL], platform=platform)
    text = str(jax.make_jaxpr(run)(jax.ShapeDtypeStruct((side, side), "float32")))
    assert (f"f32[{side // 2},{side // 2}]" in text) == is_cut
