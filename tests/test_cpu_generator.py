"""The generated code fits XLA and other processors, and steps aside where it might not."""

import ctypes
import functools
import importlib.metadata
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import optax_ext
from benchmarks.storage import EIGHT_BYTES, FIVE_BYTES
from pallas_kernels.backends import cpu
from pallas_kernels.backends.cpu import ffi, instructions, machine
from tests.helpers import assert_close, assert_same_up_to_ties, random_tree, train

HASWELL = machine.Processor("x86_64-unknown-linux-gnu", "haswell")
GRAVITON = machine.Processor("aarch64-unknown-linux-gnu", "neoverse-n1")


@pytest.fixture(autouse=True)
def _nothing_remembered(on_cpu):
    def forget():
        cpu._host_obstacle.cache_clear()
        instructions.lacks.cache_clear()
        jax.clear_caches()

    forget()
    yield
    forget()


@pytest.mark.skipif(not shutil.which("cc"), reason="reading the header needs a C compiler")
def test_the_structs_match_the_header_that_jaxlib_ships():
    structs = [x for x in vars(ffi).values() if isinstance(x, type) and "FFI" in x.__name__]
    claims = [
        f"offsetof({struct.__name__}, {name}) == {getattr(struct, name).offset} && "
        f"sizeof((({struct.__name__}*) 0)->{name}) == {ctypes.sizeof(kind)}"
        for struct in structs
        for name, kind in struct._fields_
        if not name.startswith("_")
    ]
    sent = (ffi.CreateError, ffi.DestroyError, ffi.Schedule, ffi.CountThreads)
    claims += [f"{x.__name__}_STRUCT_SIZE <= {ctypes.sizeof(x)}" for x in sent]
    claims += [
        f"XLA_FFI_Extension_Metadata == {ffi.METADATA_EXTENSION}",
        f"XLA_FFI_Error_Code_RESOURCE_EXHAUSTED == {ffi.RESOURCE_EXHAUSTED}",
        "offsetof(__typeof__(((XLA_FFI_Metadata_Extension*) 0)->extension_base), type) == 8",
    ]
    assert len(claims) > 60
    source = '#include "xla/ffi/api/c_api.h"\n' + "".join(
        f'static_assert({c}, "{c}");\n' for c in claims
    )
    command = ["cc", "-fsyntax-only", "-xc++", f"-I{jax.ffi.include_dir()}", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    assert ffi.is_known(ffi.installed_version())


def _missing(name):
    raise importlib.metadata.PackageNotFoundError(name)


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        (importlib.metadata, "version", _missing, r"needs llvmlite\. Install optax-ext\[cpu\]"),
        (importlib.metadata, "version", lambda _: "0.44.0rc1", "0.50 or newer, not 0.44.*Install"),
        (cpu.platform, "machine", lambda: "arm64", f"not {sys.platform} on arm64"),
        (machine, "missing_features", lambda: ["f16c"], "processor with F16C"),
        (ffi, "installed_version", lambda: (1, 0), "calling interface.*older JAX"),
    ],
    ids=["missing", "old", "platform", "processor", "interface"],
)
def test_auto_steps_aside_and_says_why_and_a_forced_kernel_raises(
    owner, name, value, reason, monkeypatch
):
    monkeypatch.setattr(owner, name, value)
    monkeypatch.setattr(machine, "register", None)
    params, tx = jnp.ones(3), optax_ext.adam(0.1)
    (leaf,) = optax_ext.explain(tx, params).leaves
    assert leaf.backend == "xla"
    assert_close(train(tx, params, [params])[0], 0.9 * params)
    with pytest.raises(ValueError, match=f'backend="cpu" cannot run: .*{reason}') as raised:
        train(optax_ext.adam(0.1, backend="cpu"), params, [params])
    assert leaf.reason in str(raised.value)


def test_a_primitive_that_the_generator_lacks_is_left_to_xla(monkeypatch):
    monkeypatch.delitem(instructions._ON_FLOATS, "sqrt")
    params, tx = jnp.ones(3), optax_ext.adam(0.1)
    assert "the CPU kernel lacks sqrt" in str(optax_ext.explain(tx, params))
    assert_close(train(tx, params, [params])[0], 0.9 * params)


@pytest.mark.parametrize(
    ("dtype", "storage"),
    [("float32", {}), ("float16", {}), ("bfloat16", EIGHT_BYTES), ("bfloat16", FIVE_BYTES)],
    ids=str,
)
def test_runs_with_avx2_and_compiles_for_aarch64(dtype, storage, monkeypatch):
    sources, register = [], machine._register
    monkeypatch.setattr(machine, "host", lambda: HASWELL)
    monkeypatch.setattr(
        machine, "_register", lambda *args: sources.append(args[0]) or register(*args)
    )
    params = random_tree({"w": (67, 77)}, dtype)
    factory = functools.partial(optax_ext.adamw, 0.01, clip_norm=1.0, amsgrad=True, **storage)
    assert_same_up_to_ties(*(train(factory(backend=x), params, [params]) for x in ("cpu", "xla")))

    def assembly(processor):
        module, target = machine.optimise(sources[-1], processor)
        return target.emit_assembly(module)

    assert "vsqrtps\t%ymm" in assembly(HASWELL)
    assert "zmm" not in assembly(HASWELL)
    assert "fsqrt\tv" in assembly(GRAVITON)


@pytest.mark.parametrize("is_wide", [False, True])
def test_the_tile_of_either_vector_width_gives_xlas_values(is_wide, monkeypatch):
    monkeypatch.setattr(machine.Processor, "is_wide", is_wide)
    params = random_tree({"w": (67, 77), "b": (33,)}, "bfloat16")
    factory = functools.partial(optax_ext.adamw, 0.01, clip_norm=1.0, **EIGHT_BYTES)
    assert_same_up_to_ties(*(train(factory(backend=x), params, [params]) for x in ("cpu", "xla")))
