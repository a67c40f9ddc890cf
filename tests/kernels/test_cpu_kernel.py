"""The CPU kernel gives XLA's values, and cannot crash, hang or corrupt the process."""

import concurrent.futures
import functools
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_ext
from benchmarks import trees
from benchmarks.compiled import abstract, lower, temporary_bytes_per_parameter
from benchmarks.storage import EIGHT_BYTES, FIVE_BYTES, TORCH_STORAGE
from pallas_kernels.backends.cpu import geometry
from tests.helpers import (
    assert_close,
    assert_identical,
    assert_same_up_to_ties,
    random_tree,
    train,
    wide,
)
from tests.kernels import cpu_run

MODES = {
    "float32": ("float32", {}),
    "float16": ("float16", {}),
    "torch": ("bfloat16", TORCH_STORAGE),
    "8 bytes": ("bfloat16", EIGHT_BYTES),
    "5 bytes": ("bfloat16", FIVE_BYTES),
}
EACH_MODE = pytest.mark.parametrize(("dtype", "storage"), MODES.values(), ids=MODES)

pytestmark = pytest.mark.usefixtures("on_cpu")


def both(**options):
    return [optax_ext.adamw(0.01, backend=name, **options) for name in ("cpu", "xla")]


def in_new_process(*arguments, **environment):
    result = subprocess.run(
        [sys.executable, "-m", "tests.kernels.cpu_run", *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAX_PLATFORMS": "cpu"} | environment,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@EACH_MODE
def test_a_large_step_is_in_place_and_takes_few_calls(dtype, storage):
    params = abstract(trees.GPT2, dtype, "cpu")
    tx = optax_ext.adamw(0.1, clip_norm=1.0, skip_nonfinite=True, **storage)
    compiled = lower(optax_ext.step, tx, params).compile()
    assert 2 <= compiled.as_text().count('custom_call_target="pallas_kernels_') <= 10
    assert temporary_bytes_per_parameter(compiled, params) < 0.1


@pytest.mark.parametrize("mode", ["float32", "8 bytes", "5 bytes"])
def test_any_size_gives_xlas_values_and_leaves_its_inputs_alone(mode):
    (dtype, storage), rng = MODES[mode], np.random.default_rng(len(mode))
    edges = [1, 63, 64, 65, geometry.CHUNK - 1, geometry.CHUNK + 1, 2 * geometry.CHUNK + 33]
    shapes = [(n,) for n in edges] + [tuple(rng.integers(1, 200, 2)) for _ in range(7)]
    shapes = dict(enumerate([*shapes, (5000, 1), (3, 41, 65)]))
    params, grads = (random_tree(shapes, dtype, seed) for seed in (0, 1))
    kernel, xla = both(clip_norm=1.0, **storage)
    inputs = train(kernel, params, [params])
    copies = jax.tree.map(np.array, (inputs, grads))
    assert_same_up_to_ties(
        *(train(tx, inputs[0], [grads], state=inputs[1]) for tx in (kernel, xla))
    )
    assert_identical((inputs, grads), copies)


def test_float64_keeps_its_digits():
    with jax.enable_x64():
        params, grads = (random_tree({"w": (3, 77)}, "float64", seed) for seed in (0, 1))
        results = [train(tx, params, [grads] * 2) for tx in both(clip_norm=1.0, amsgrad=True)]
        assert_close(*results, rtol=1e-13, atol=0)


def test_one_donated_buffer_may_be_both_gradient_and_parameter():
    (kernel, xla), params = both(), random_tree({"w": (300, 300)})
    expected = train(xla, params, [params])
    step = jax.jit(lambda p, state: optax_ext.step(kernel, p, state, p), donate_argnums=(0, 1))
    assert_close(step(jax.tree.map(jnp.copy, params), kernel.init(params)), expected)


@EACH_MODE
def test_nan_infinity_and_subnormals_behave_as_in_xla(dtype, storage):
    special = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-40, -1e-44, 1e-22, 6e-8, 1e30, 1.0])
    with np.errstate(over="ignore"):
        # Large enough for helper threads, which must treat subnormals alike.
        params, grads = (
            jnp.asarray(np.resize(x, 3 * geometry.CHUNK).astype(jnp.dtype(dtype)))
            for x in np.meshgrid(special, special)
        )
    results = [train(tx, params, [grads] * 2) for tx in both(amsgrad=True, **storage)]
    for ours, theirs in zip(*map(jax.tree.leaves, results), strict=True):
        if jnp.issubdtype(ours.dtype, jnp.floating):
            np.testing.assert_array_equal(np.isnan(wide(ours)), np.isnan(wide(theirs)))
            np.testing.assert_allclose(
                wide(ours), wide(theirs), 2 * float(jnp.finfo(ours.dtype).eps)
            )


def test_the_number_of_threads_changes_no_bit():
    assert in_new_process("--one-core") == in_new_process("--inline") == [cpu_run.digest()]


def test_python_threads_may_compile_and_call_at_once():
    jax.clear_caches()
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        digests = list(pool.map(lambda _: cpu_run.digest(), range(12), timeout=240))
    assert set(digests) == {cpu_run.digest()}


def test_eight_devices_that_all_want_the_pool_give_the_one_device_result():
    mesh = jax.make_mesh((8,), ("x",), devices=jax.devices("cpu"))
    whole = random_tree({"w": (8 * 64, 4096)}, "bfloat16")
    sharded, tx = jax.device_put(whole, jax.NamedSharding(mesh, jax.P("x"))), both(**FIVE_BYTES)[0]
    assert_identical(*(train(tx, params, [params] * 20) for params in (sharded, whole)))


def test_a_cached_executable_runs_in_a_new_process(tmp_path):
    run = functools.partial(
        in_new_process,
        "--count-cache-hits",
        JAX_COMPILATION_CACHE_DIR=str(tmp_path),
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
    )
    assert run() == [cpu_run.digest(), "0"]
    assert run() == [cpu_run.digest(), "5"]  # Two self-checks of two programs, and the steps.
