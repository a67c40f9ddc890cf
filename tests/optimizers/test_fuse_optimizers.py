"""Every optimizer of Optax gives the same run when it is fused."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_ext
from benchmarks.compiled import abstract, kernels, lower, peak_bytes, update_and_apply
from benchmarks.optax_factories import FACTORIES, build, extra_arguments, fitted
from tests.helpers import EACH_CHIP, advance, assert_close, random_tree

SHAPES = {"w": (8, 136), "b": (136,)}
# No optimizer is left out. These take a kernel for every leaf; the others have a power, a root, a
# product, noise or a broadcast between their elementwise work and the update.
ON_A_KERNEL = """acprop adabelief adadelta adagrad adam adamax adamaxw adamw adan ademamix adopt
    amsgrad cocob dadapt_adamw dog dowg fromage lamb lars lion momo momo_adam nadam nadamw
    optimistic_adam_v2 polyak_sgd prodigy radam rmsprop rprop sam schedule_free_adamw
    schedule_free_sgd sgd sign_sgd signum simplified_ademamix yogi""".split()  # noqa: SIM905
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore:.*ha[sv]e? been deprecated"
)


def stepper(name, tx, route):
    return jax.jit(lambda g, *rest: advance(tx, route, g, *rest, **extra_arguments(name, g)))


def run(name, step, tx, dtype):
    """Three steps, from weights and on gradients that bfloat16 holds exactly."""
    params, *grads = (optax.tree.cast(random_tree(SHAPES, "bfloat16", i), dtype) for i in range(4))
    params, grads = fitted(name, params, grads)
    state = tx.init(params)
    for each in grads:
        params, state = step(each, state, params)
    return params, state


def plain_numbers(state):
    return [x for x in jax.tree.leaves(state) if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)]


def test_the_inspection_finds_the_optimizers():
    assert {*ON_A_KERNEL, "muon", "adafactor", "lbfgs", "lookahead", "dpsgd"} <= FACTORIES.keys()


@pytest.mark.parametrize("name", FACTORIES)
def test_the_fused_run_is_the_plain_float32_run(name):
    plain = optax.with_extra_args_support(build(name))
    fused = optax_ext.fuse(plain)
    expected, plain_state = run(name, stepper(name, plain, "update"), plain, "float32")
    for dtype in ("float32", "bfloat16") if name in VARIED else ("bfloat16",):
        params, state = run(name, stepper(name, fused, "step"), fused, dtype)
        assert_close(optax_ext.get_masters(fused, state, params), expected, atol=1e-5)
        assert jax.tree.structure(state.inner_state) == jax.tree.structure(plain_state)
        assert_close(*map(plain_numbers, (state.inner_state, plain_state)), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ON_A_KERNEL)
def test_these_take_a_kernel(name):
    tx, params = optax_ext.fuse(build(name)), random_tree(SHAPES)
    report = optax_ext.explain(tx, params, **extra_arguments(name, params))
    assert {leaf.backend for leaf in report.leaves} == {
        jax.default_backend()
    } or jax.default_backend() == "tpu"
    program = stepper(name, tx, "step").lower(params, tx.init(params), params).as_text()
    assert any(call in program for call in ("@pallas_kernels", "mosaic_gpu", "tpu_custom_call"))


def plain_and_fused_peaks(tx, params, grads, **extra):
    return (
        peak_bytes(lower(functools.partial(step, **extra), each, params, grads).compile())
        for step, each in ((update_and_apply, tx), (optax_ext.step, optax_ext.fuse(tx)))
    )


@pytest.mark.parametrize("name", ["dadapt_adamw", "lamb", "momo", "novograd", "prodigy"])
def test_state_that_xla_needs_for_itself_is_not_held_twice(name):
    params = abstract([(512, 512)] * 8, "float32", "cpu")
    plain, fused = plain_and_fused_peaks(build(name), params, params, value=9.0)
    assert fused <= 1.01 * plain


def test_parameters_that_read_each_other_are_not_copied():
    grads = abstract([(512, 512)] * 8, "float32", "cpu")
    params = optax.LookaheadParams(grads, grads)
    plain, fused = plain_and_fused_peaks(build("lookahead"), params, grads)
    assert fused <= 1.01 * plain


# Between them, these hold every operation of a program that Optax's optimizers use.
VARIED = ["adagrad", "adamax", "adan", "adopt", "cocob", "lion", "radam", "rprop", "yogi"]


@pytest.mark.parametrize("name", VARIED)
@pytest.mark.crosses_interpreters
def test_each_kernel_runs_these_programs(name, backend):
    plain, fused = build(name), optax_ext.fuse(build(name), **backend)
    expected, _ = run(name, stepper("sam", plain, "update"), plain, "float32")
    _, state = run(name, stepper("sam", fused, "step"), fused, "bfloat16")
    assert_close(state.master, expected, atol=1e-5)


@EACH_CHIP
@pytest.mark.parametrize("name", [*VARIED, "muon", "sam", "schedule_free_adamw"])
def test_the_real_compilers_take_these_programs(name, chip, compiler):
    options = dict(
        state_dtype="bfloat16", skip_nonfinite=True, backend="gpu" if chip == "h100" else "tpu"
    )
    params = abstract([(33, 257)], "bfloat16", chip)
    assert kernels(lower(optax_ext.step, optax_ext.fuse(build(name), **options), params).compile())


@pytest.mark.parametrize("dtype", ["int8", "bfloat16"])
@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (optax.rmsprop(1e-2, centered=True), "0/nu.*root of its gap to 0/mu"),
        (optax.lbfgs(0.3, memory_size=3, linesearch=None), "0/params.*copies the weights"),
    ],
    ids=["centered", "lbfgs"],
)
def test_state_whose_last_digits_decide_is_not_narrowed(tx, message, dtype):
    fused, params = optax_ext.fuse(tx, state_dtype=dtype), jnp.ones((64, 64))
    with pytest.raises(ValueError, match=f"{message}.*state_dtype=None"):
        fused.update(params, fused.init(params), params)


def test_no_other_optimizer_of_optax_is_refused():
    def is_refused(name):
        tx, params = optax_ext.fuse(build(name), state_dtype="bfloat16"), jnp.ones((4, 8))
        params, grads = fitted(name, params, params)
        try:
            jax.eval_shape(
                lambda: tx.update(grads, tx.init(params), params, **extra_arguments(name, grads))
            )
        except ValueError as error:
            return "cannot keep" in str(error) or error
        return False

    assert {name: x for name in FACTORIES if (x := is_refused(name))} == {"lbfgs": True}
