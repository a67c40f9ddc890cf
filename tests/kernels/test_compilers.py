"""What the real GPU and TPU compilers make of a step. They need no device."""

import functools
import re
import subprocess
import sys
from pathlib import Path

import jax
import optax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_ext
from benchmarks import trees
from benchmarks.compiled import (
    TPUS,
    abstract,
    devices,
    kernels,
    launches,
    lower,
    temporary_bytes_per_parameter,
    update_and_apply,
)
from benchmarks.storage import EIGHT_BYTES, FIVE_BYTES, TORCH_STORAGE

CHIPS = ("h100", *TPUS)
ONE_OF_EACH = pytest.mark.parametrize("chip", ["h100", "v5e:2x2"])
pytestmark = pytest.mark.usefixtures("compiler")
AWKWARD = [(50257, 768), (768, 50257), (12, 1024, 2048), (1001, 777)]


def compile_in_place(tx, params, step=optax_ext.step):
    compiled = lower(step, tx, params).compile()
    assert kernels(compiled)
    assert temporary_bytes_per_parameter(compiled, params) < 0.1
    return compiled


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("shape", AWKWARD, ids=str)
def test_the_default_step_is_one_kernel_in_place(chip, shape):
    compiled = compile_in_place(optax_ext.adamw(0.1), abstract([shape], "float32", chip))
    assert len(kernels(compiled)) == 1
    assert not [
        line for line in launches(compiled) if re.search(r"= f32\[\d+,.* (copy|fusion)\(", line)
    ]


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    "storage", [{}, EIGHT_BYTES, FIVE_BYTES], ids=["master", "8 bytes", "5 bytes"]
)
def test_sixteen_bit_storage_is_in_place(chip, storage):
    params = abstract([(768, 50257), (12, 1024, 2048)], "bfloat16", chip)
    compile_in_place(optax_ext.adamw(0.1, amsgrad=True, **storage), params)
    assert {
        leaf.backend for leaf in optax_ext.explain(optax_ext.adamw(0.1, **storage), params).leaves
    } <= {"gpu", "tpu"}


@ONE_OF_EACH
@pytest.mark.parametrize("storage", [{}, FIVE_BYTES], ids=["master", "5 bytes"])
@pytest.mark.parametrize("steps", [1, 3], ids=["alone", "in a loop"])
def test_without_donation_only_a_loop_is_updated_in_place(chip, storage, steps):
    def step(tx, grads, state, params):
        def once(_, carry):
            return optax_ext.step(tx, grads, *carry[::-1], skip_update=state.skipped)

        carry = params, state
        return once(0, carry) if steps == 1 else jax.lax.fori_loop(0, steps, once, carry)

    params = abstract([(8192, 4096), (1001, 777)], "bfloat16", chip)
    compiled = lower(step, optax_ext.adamw(0.1, **storage), params, donate=False).compile()
    assert {"output_to_operand_aliasing" in line for line in kernels(compiled)} == {steps > 1}
    assert temporary_bytes_per_parameter(compiled, params) < 0.1
    assert steps > 1 or not re.search(r"\[(8192,4096|33554432)\]\S* copy", compiled.as_text())


OPTIONS = {
    "paddle": functools.partial(
        optax_ext.adam,
        convention="paddle",
        per_leaf_count=True,
        weight_decay=0.1,
        mask=[True, False],
    ),
    "mindspore": functools.partial(
        optax_ext.adam, convention="mindspore", nesterov=True, maximize=True, lr_scale=[1.0, 2.0]
    ),
    "optax": functools.partial(
        optax_ext.adamw,
        convention="optax",
        amsgrad=True,
        nesterov=True,
        eps_root=1e-9,
        mu_dtype="bfloat16",
    ),
    "guards": functools.partial(
        optax_ext.adamw, clip_norm=1.0, skip_nonfinite=True, master_weights=None
    ),
    "torch storage": functools.partial(optax_ext.adamw, **TORCH_STORAGE),
    "adadelta": functools.partial(optax_ext.adadelta, weight_decay=0.1),
    "coded adadelta": functools.partial(optax_ext.adadelta, rounding="nearest", **FIVE_BYTES),
}


@ONE_OF_EACH
@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_compiles(chip, name):
    def step(tx, grads, state, params):
        return optax_ext.step(
            tx, grads, state, params, grad_scale=state.count + 1.0, skip_update=state.skipped
        )

    params = abstract([(8192, 4096)], "bfloat16", chip) + abstract([(65, 67)], "float32", chip)
    compile_in_place(OPTIONS[name](optax.linear_schedule(0.1, 0, 9)), params, step)


@ONE_OF_EACH
@pytest.mark.parametrize("storage", [{}, FIVE_BYTES], ids=str)
def test_a_forced_kernel_compiles_behind_update_and_for_rows(chip, storage):
    tx = optax_ext.adamw(0.1, lazy=True, backend="gpu" if chip == "h100" else "tpu", **storage)
    params = abstract([(), (7,), (3, 5), (4224,), (2, 3, 4, 5), (9000, 64)], "bfloat16", chip)
    rows = optax_ext.RowGrad(
        *abstract([(128,)], "int32", chip), *abstract([(128, 64)], "bfloat16", chip)
    )
    assert kernels(lower(update_and_apply, tx, params, [*params[:-1], rows]).compile())


@ONE_OF_EACH
def test_a_step_compiles_with_64_bit_types_enabled(chip):
    with jax.enable_x64():
        params = abstract([(4096, 4096), (65, 67), (3, 43)], "bfloat16", chip) + abstract(
            [(3,)], "float64", chip
        ) * (chip == "h100")
        compile_in_place(
            optax_ext.adamw(0.1, clip_norm=1.0, skip_nonfinite=True, **FIVE_BYTES), params
        )


@pytest.mark.parametrize(
    ("chip", "shape", "dtype", "backend", "reason"),
    [
        ("h100", (1024, 1031), "float16", "gpu", "in place"),
        ("t4", (256, 256), "float32", "xla", "compute capability"),
        ("h100", (256, 256), "complex64", "xla", "complex64"),
        ("h100", (2**16 + 1, 2**15), "bfloat16", "gpu", "in place"),
        ("v5e:2x2", (256, 256), "float16", "xla", "float16"),
        ("v5e:2x2", (768,), "float32", "xla", "two dimensions"),
        ("v5e:2x2", (768, 12, 64), "float32", "tpu", "in place"),
    ],
)
def test_explain_says_what_is_compiled(chip, shape, dtype, backend, reason):
    tx, params = optax_ext.adamw(0.1), abstract([shape], dtype, chip)
    (leaf,) = optax_ext.explain(tx, params).leaves
    assert leaf.backend == backend
    assert reason in leaf.reason
    assert bool(kernels(lower(optax_ext.step, tx, params).compile())) == (backend != "xla")


@pytest.mark.parametrize("chip", ["a100", "l40", "b200", "5090"])
def test_the_kernels_compile_for_other_generations(chip):
    # Mosaic GPU serves one GPU generation in a process.
    code = """
import sys, optax_ext
from benchmarks.compiled import abstract, lower
for options in {}, dict(master_weights="int8", state_dtype="int8", clip_norm=1.0):
    params = abstract([(1024, 1024), (1001, 777)], "bfloat16", sys.argv[1])
    step = lower(optax_ext.step, optax_ext.adamw(0.1, **options), params)
    assert "mosaic_gpu" in step.compile().as_text()
"""
    subprocess.run([sys.executable, "-c", code, chip], cwd=Path(__file__).parents[2], check=True)


@pytest.mark.parametrize(
    ("shapes", "options", "most"),
    [
        (trees.GPT2, {}, 8),
        (trees.GPT2, dict(clip_norm=1.0, skip_nonfinite=True), 18),
        (trees.SMALL_LEAVES, {}, 34),
    ],
    ids=["GPT-2", "GPT-2 guarded", "1000 leaves"],
)
def test_few_launches(shapes, options, most):
    tx = optax.chain(
        optax.identity(), optax_ext.adamw(optax.cosine_decay_schedule(0.1, 99), **options)
    )
    params = abstract(shapes, "float32", "h100")
    assert len(launches(compile_in_place(tx, params, update_and_apply))) <= most


@pytest.mark.parametrize("chip", ["cpu", *CHIPS[:3]])
def test_the_long_way_costs_no_more_than_optax(chip):
    params = abstract(trees.GPT2[:6], "float32", chip)
    theirs, ours = (
        lower(update_and_apply, optax.chain(adamw(0.1), optax.scale(0.5)), params).compile()
        for adamw in (optax.adamw, optax_ext.adamw)
    )
    assert not kernels(ours)
    assert len(launches(ours)) <= len(launches(theirs))
    assert ours.memory_analysis().temp_size_in_bytes <= theirs.memory_analysis().temp_size_in_bytes


@ONE_OF_EACH
@pytest.mark.parametrize("how", ["explicit", "specs given", "shard_map", "automatic"])
def test_kernels_run_on_each_of_four_shards(chip, how):
    mesh = Mesh(
        devices(chip, 4),
        ("x",),
        axis_types=(AxisType.Explicit if how == "explicit" else AxisType.Auto,),
    )
    specs = [P(None, "x"), P("x", None, None)]
    shardings = [NamedSharding(mesh, spec) for spec in specs]
    params = [
        jax.ShapeDtypeStruct(shape, "bfloat16", sharding=s)
        for shape, s in zip([(4096, 8192), (8, 1024, 1024)], shardings, strict=True)
    ]
    tx = optax_ext.adamw(0.1, clip_norm=1.0, **EIGHT_BYTES)

    def step(tx, grads, state, params):
        if how != "shard_map":
            return optax_ext.step(
                tx, grads, state, params, shardings=shardings if how == "specs given" else None
            )
        state_specs = optax.tree.map_params(
            tx, lambda _, spec: spec, state, specs, transform_non_params=lambda _: P()
        )
        local = jax.shard_map(
            functools.partial(optax_ext.step, tx, shardings=specs),
            mesh=mesh,
            in_specs=(specs, state_specs, specs),
            out_specs=(specs, state_specs),
        )
        return local(grads, state, params)

    compiled = lower(step, tx, params).compile()
    assert bool(kernels(compiled)) == (how != "automatic")
    assert temporary_bytes_per_parameter(compiled, params) < 0.1
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())
    reduced = re.findall(r"= (.*?) all-reduce(?:-start)?\(", compiled.as_text())
    assert reduced
    # XLA may send the two sums as one vector.
    assert set(re.findall(r"\[(.*?)\]", "".join(reduced))) <= {"", "2"}


@ONE_OF_EACH
def test_transformations_of_a_step_compile(chip):
    tx, (params,) = optax_ext.adamw(0.1), abstract([(2, 256, 256)], "float32", chip)

    def once(p):
        return optax_ext.step(tx, p, tx.init(p), p)[0]

    def scanned(p):
        return jax.lax.scan(
            lambda carry, _: (optax_ext.step(tx, p, *carry[::-1]), None), (p, tx.init(p)), length=3
        )[0]

    assert (
        "mosaic_gpu" in (text := jax.jit(scanned).lower(params).compile().as_text())
        or "tpu_custom_call" in text
    )
    for function in (jax.vmap(once), jax.grad(lambda p: once(p).sum())):
        assert not kernels(jax.jit(function).lower(params).compile())
    exported = jax.export.export(jax.jit(once), platforms=["cuda" if chip == "h100" else "tpu"])(
        params
    )
    assert jax.jit(exported.call).lower(params).compile().out_info.shape == params.shape
