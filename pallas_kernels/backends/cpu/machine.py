"""Compiles a handler to machine code, and registers it with XLA."""

import ctypes
import functools
import hashlib
import threading
from typing import NamedTuple

import jax
from llvmlite import binding as llvm

from pallas_kernels.backends.cpu import handler
from pallas_kernels.backends.cpu.trace import Signature, Tuning

# Without these, LLVM would call libraries that JAX lacks. Every AArch64 processor has their like.
_NEEDED_ON_X86 = ("avx2", "fma", "f16c")
_registering = threading.Lock()

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()


class Processor(NamedTuple):
    """In LLVM's terms."""

    triple: str
    name: str
    features: str = ""

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def tuning(self) -> Tuning:
        """2048 bytes was best on Zen 5, and 4096 on Intel with AVX-512. Arm is not measured."""
        lanes = 4 if self.is_arm else 16 if "+avx512f" in self.features else 8
        if self.name.startswith("znver"):
            return Tuning(lanes, prefetch_bytes=2048)
        return Tuning(lanes, prefetch_bytes=4096 if lanes == 16 else 1024)


@functools.cache
def host() -> Processor:
    processor = Processor(llvm.get_process_triple(), llvm.get_host_cpu_name())
    # On Arm the name implies the features, and not every system lets LLVM list them. But a virtual
    # machine may hide the SVE that the name promises, and the code needs only NEON.
    if processor.is_arm:
        return processor._replace(features="-sve")
    return processor._replace(features=llvm.get_host_cpu_features().flatten())


def missing_features() -> list[str]:
    if host().is_arm:
        return []
    return [name for name in _NEEDED_ON_X86 if f"+{name}" not in host().features.split(",")]


def optimise(source: str, processor: Processor) -> tuple[llvm.ModuleRef, llvm.TargetMachine]:
    machine = llvm.Target.from_triple(processor.triple).create_target_machine(
        processor.name, processor.features, opt=2, jit=True
    )
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = processor.triple, str(machine.target_data)
    module.verify()
    # The code is vectorised and unrolled already.
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_vectorization = options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module, machine


@functools.cache
def _register(source: str, processor: Processor) -> str:
    engine = llvm.create_mcjit_compiler(*optimise(source, processor))
    engine.finalize_object()
    address = engine.get_function_address(handler.NAME)
    engine.detach()  # XLA never forgets a handler, so its code must last as long as the process.
    # A name that depends only on the code lets another process run a cached executable.
    name = "pallas_kernels_" + hashlib.sha256(f"{processor}{source}".encode()).hexdigest()[:32]
    function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(address)
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(function), platform="cpu")
    return name


@functools.lru_cache(maxsize=256)
def _source(signature: Signature) -> str:
    return str(handler.build(signature))


def register(signature: Signature) -> str:
    """The name under which XLA can call the kernel of this signature."""
    source = _source(signature)
    with _registering:  # XLA refuses a second handler of the same name.
        return _register(source, host())
