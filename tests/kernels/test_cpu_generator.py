"""The generated code fits XLA and other processors, and steps aside where it might not."""

import ctypes
import dataclasses
import functools
import importlib.metadata
import re
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_ext
from benchmarks import cpu_code
from benchmarks.storage import EIGHT_BYTES, FIVE_BYTES, TORCH_STORAGE
from pallas_kernels.backends.cpu import backend as cpu
from pallas_kernels.backends.cpu import ffi, handler, instructions, machine
from pallas_kernels.backends.cpu.trace import Signature, Tuning
from pallas_kernels.tasks.task import Task
from tests.helpers import assert_close, assert_same_up_to_ties, random_tree, train

HASWELL = machine.Processor("x86_64-unknown-linux-gnu", "haswell", "+avx2,+fma,+f16c")
MODES = {
    "float32": ("float32", {}),
    "float16": ("float16", {}),
    "PyTorch's storage": ("bfloat16", TORCH_STORAGE),
    "8 bytes": ("bfloat16", EIGHT_BYTES),
    "5 bytes": ("bfloat16", FIVE_BYTES),
}
IS_ARM = machine.host().is_arm


@pytest.fixture(autouse=True)
def _nothing_remembered(on_cpu):
    def forget():
        cpu._why_not_on_host.cache_clear()
        instructions.lacks.cache_clear()
        jax.clear_caches()

    forget()
    yield
    forget()


@pytest.mark.skipif(not shutil.which("cc"), reason="reading the header needs a C compiler")
@pytest.mark.every_version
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
        (importlib.metadata, "version", _missing, r"needs llvmlite\. Run pip install"),
        (
            importlib.metadata,
            "version",
            lambda _: "0.44.0rc1",
            "0.50 or newer, not 0.44.*pip install",
        ),
        (cpu.platform, "machine", lambda: "riscv64", f"not {sys.platform} on riscv64"),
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


@pytest.mark.parametrize("mode", ["float16", "8 bytes", "5 bytes"])
@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_every_vector_width_gives_xlas_values(mode, lanes, monkeypatch):
    if lanes == 8 and not IS_ARM:
        monkeypatch.setattr(machine, "host", lambda: HASWELL)
    monkeypatch.setattr(machine.Processor, "tuning", Tuning(lanes, prefetch_bytes=1024))
    dtype, storage = MODES[mode]
    params = random_tree({"w": (67, 77), "b": (33,)}, dtype)
    factory = functools.partial(optax_ext.adamw, 0.01, clip_norm=1.0, amsgrad=True, **storage)
    assert_same_up_to_ties(*(train(factory(backend=x), params, [params]) for x in ("cpu", "xla")))


@pytest.mark.parametrize(
    ("mode", "most"), [("PyTorch's storage", 6.5), ("8 bytes", 8.5), ("5 bytes", 20.5)]
)
def test_the_avx2_loop_stays_short(mode, most):
    dtype, storage = MODES[mode]
    (signature,) = cpu_code.signatures(optax_ext.adamw(0.01, **storage), dtype)
    assert 5 < cpu_code.instructions_per_element(signature, cpu_code.ZEN3) <= most


def _assert_is_neon(signature, processor):
    """A vector operation that LLVM has taken apart would move single lanes, or use scalar ones."""
    by_depth = cpu_code.loops(signature, processor)
    assert not [x for code in by_depth.values() for x in code if re.match(r"(bl|blr)\s", x)]
    innermost = by_depth[max(by_depth)]
    on_one_lane = r"(f(?!mov)\w+|[su]cvtf)\s+[hsd]\d|[su]?mov\S*\s+(w\d+, v|v\S+\[\d+\], w)"
    assert not [x for x in innermost if re.match(on_one_lane, x)]
    assert any(re.search(r"\bq\d|\bv\d", x) for x in innermost)


@pytest.mark.parametrize("mode", MODES)
def test_a_whole_step_is_neon_code_for_linux_and_for_macos(mode):
    dtype, storage = MODES[mode]
    tx = optax_ext.adamw(0.01, clip_norm=1.0, amsgrad=True, **storage)
    norm, update = sorted(cpu_code.signatures(tx, dtype), key=lambda x: not x.adds_up)
    _assert_is_neon(norm, cpu_code.GRAVITON)
    _assert_is_neon(update, cpu_code.GRAVITON)
    _assert_is_neon(update, cpu_code.APPLE)


def _signature_of(function, *dtypes):
    arrays = {f"x{i}": jnp.zeros(64, dtype) for i, dtype in enumerate(dtypes)}

    def body(operands, scalars, tile):
        result = function(*operands.values())
        return {"result": result.astype("int32") if result.dtype == bool else result}

    signature = Signature.of(Task(arrays, {}, body), {}, cpu_code.GRAVITON.tuning)
    assert instructions.lacks(signature) is None
    return signature


def _each_primitive():
    unary = {"neg", "abs", "sqrt", "not"}
    tables = {"float32": instructions._ON_FLOATS, "int32": instructions._ON_INTEGERS}
    for dtype, table in tables.items():
        for name in table:
            function = getattr(jax.lax, name, None) or getattr(jax.lax, f"bitwise_{name}")
            yield _signature_of(function, *[dtype] * (1 if name in unary else 2))
    yield _signature_of(jnp.rint, "float32")
    yield _signature_of(lambda a, b: jnp.where(a > 0, a, b), "float32", "float32")
    for wide, narrow in [("float32", "bfloat16"), ("float32", "float16"), ("int32", "int8")]:
        yield _signature_of(lambda x, dtype=narrow: x.astype(dtype), wide)
        yield _signature_of(lambda x, dtype=wide: x.astype(dtype), narrow)
    yield _signature_of(lambda x: x.astype("float32"), "int32")


def test_each_primitive_is_neon_code():
    for signature in _each_primitive():
        _assert_is_neon(signature, cpu_code.GRAVITON)


def test_on_arm_each_shared_counter_acquires_and_releases():
    (signature,) = cpu_code.signatures(optax_ext.fuse(optax.sgd(0.1, 0.9)), "float32")
    module, target = machine.optimise(str(handler.build(signature)), cpu_code.GRAVITON)
    atomics = re.findall(r"^\t(ldadd\w*|stadd\w*|ldset\w*)", target.emit_assembly(module), re.M)
    assert len(atomics) >= 6
    assert set(atomics) <= {"ldaddal", "ldsetal"}


@pytest.mark.parametrize("name", ["neoverse-v1", "neoverse-v2", "neoverse-n2"])
def test_a_processors_name_brings_no_sve_with_it(name, monkeypatch):
    (signature,) = cpu_code.signatures(optax_ext.adamw(0.1, **FIVE_BYTES), "bfloat16")
    monkeypatch.setattr(machine.llvm, "get_process_triple", lambda: "aarch64-unknown-linux-gnu")
    monkeypatch.setattr(machine.llvm, "get_host_cpu_name", lambda: name)

    def uses_sve(processor):
        source = handler.build(dataclasses.replace(signature, tuning=processor.tuning))
        module, target = machine.optimise(str(source), processor)
        return bool(re.search(r"\b[zp]\d+\.[bhsd]\b", target.emit_assembly(module)))

    processor = machine.host.__wrapped__()
    assert not uses_sve(processor)
    assert uses_sve(processor._replace(features=""))
