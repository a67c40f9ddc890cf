import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext

HAS_GPU_KERNEL = jax.__version_info__ >= (0, 11, 2)
EACH_CHIP = pytest.mark.parametrize("chip", ["h100", "v5e:2x2"])


def backend_options(name):
    """A kernel runs on its hardware where that is present, and else in the interpreter."""
    if name == "gpu" and not HAS_GPU_KERNEL:
        pytest.skip("the GPU kernel needs JAX 0.11.2")
    if name == "cpu" and jax.default_backend() != "cpu":
        pytest.skip("the arrays are on an accelerator")
    return dict(backend=name, interpret=name not in ("xla", jax.default_backend()))


def random_tree(shapes, dtype="float32", seed=0, scale=1.0):
    rng = np.random.default_rng(seed)

    def leaf(shape):
        x = rng.normal(size=shape)
        x = x + 1j * rng.normal(size=shape) if "complex" in str(dtype) else x
        return jnp.asarray(scale * x, dtype)

    return {name: leaf(shape) for name, shape in shapes.items()}


def advance(tx, route, grads, state, params, **extra):
    if route == "step":
        return optax_ext.step(tx, grads, state, params, **extra)
    updates, state = tx.update(grads, state, params, **extra)
    return optax.apply_updates(params, updates), state


# One function, so that calls with the same `tx` share a compilation.
jitted_advance = jax.jit(advance, static_argnums=(0, 1))


def train(tx, params, gradients, route="step", state=None, **extra):
    """One jitted step for each gradient."""
    state = tx.init(params) if state is None else state
    for grads in gradients:
        params, state = jax.block_until_ready(
            jitted_advance(tx, route, grads, state, params, **extra)
        )
    return params, state


def repeat(tx, params, grads, steps, route="step", state=None, **extra):
    """Many steps in one loop. `grads` may be a function of the step's number."""

    def body(number, carry):
        return advance(
            tx, route, grads(number) if callable(grads) else grads, *carry[::-1], **extra
        )

    state = tx.init(params) if state is None else state
    return jax.block_until_ready(jax.lax.fori_loop(0, steps, body, (params, state)))


def wide(x):
    x = np.asarray(x)
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def _pairs(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (key, a), b in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        assert np.shape(a) == np.shape(b), jax.tree_util.keystr(key)
        yield jax.tree_util.keystr(key), np.asarray(a), np.asarray(b)


def assert_close(actual, expected, rtol=1e-5, atol=1e-6):
    for path, a, b in _pairs(actual, expected):
        np.testing.assert_allclose(wide(a), wide(b), rtol, atol, err_msg=path)


def assert_identical(actual, expected):
    for path, a, b in _pairs(actual, expected):
        assert a.dtype == b.dtype, path
        assert a.tobytes() == b.tobytes(), path


def _in_blocks_of_equal_scale(path, arrays, shape):
    """Where the codes at `path` mean the same in both trees."""
    scales = re.sub(r"\.(mu|nu|nu_max|e_g|e_x)\b", r".scales['\1']", path)
    if coded := re.fullmatch(r"(.*)\.inner_state\[(\d)\]\.(\w+)(.*)", path):
        scales = coded.expand(r"\1.scales['\2/\3']\4")
    if scales == path or scales not in arrays:
        return True
    return np.repeat(np.equal(*arrays[scales]), 32, -1)[..., : shape[-1]]


def assert_same_up_to_ties(actual, expected):
    """Equal up to rounding, but for a few elements in which a last bit tipped a narrow format."""
    arrays = {path: (a, b) for path, a, b in _pairs(actual, expected)}
    for path, (a, b) in arrays.items():
        assert a.dtype == b.dtype, path
        gap = np.abs(wide(a) - wide(b))
        assert np.isfinite(gap).all(), path
        if jnp.issubdtype(a.dtype, jnp.inexact):
            typical = np.sqrt(np.mean(np.abs(wide(b)) ** 2)) if b.size else 0
            assert (gap <= 2**-7 * (np.abs(wide(b)) + typical / 16) + 1e-6).all(), path
            if a.dtype.itemsize >= 4:
                assert np.sum(~np.isclose(a, b, 1e-5, 1e-6)) <= a.size // 200, path
            else:
                assert np.sum(gap > 0) <= 1 + a.size // 200, path
        elif a.dtype.itemsize >= 4:
            assert not gap.any(), path
        elif "master" in path:  # These bits span only the last place of the weight.
            assert np.sum(gap > (16 if a.dtype == np.int16 else 0)) <= 1 + a.size // 50, path
        else:
            assert np.sum(gap > 0) <= 1 + a.size // 200, path
            # A tie in nu can halve or double mu's unit, which is 32 codes.
            most = 9 if ".scales" in path else 33 if ".mu" in path else 1
            steps = np.minimum(gap, 256 - gap) if a.dtype == np.int8 else gap
            assert (steps * _in_blocks_of_equal_scale(path, arrays, a.shape) <= most).all(), path


def types(tree):
    return jax.tree.map(lambda x: (x.shape, x.dtype, x.weak_type), tree)


OPTAX_VERSION = tuple(map(int, optax.__version__.split(".")[:3]))


def on_host(tree):
    return jax.tree.map(
        lambda x: jax.device_put(x, x.sharding.with_memory_kind("pinned_host")), tree
    )


def memory(tree):
    return {x.sharding.memory_kind for x in jax.tree.leaves(tree) if x.ndim}
