"""Runs a function as it is compiled for a GPU: its kernels as PTX, and the rest on the CPU."""

import ctypes
import functools
import itertools
import os
import re
import secrets
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.backend import get_backend, get_compile_options
from jaxlib import xla_client
from jaxlib.mlir import ir

from tests.kernels.ptx.memory import Fault, Memory
from tests.kernels.ptx.threads import Threads

_DTYPES = {"i1": "bool", "i8": "int8", "i16": "int16", "i32": "int32"}
_DTYPES |= {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}
_ARGUMENTS, _RESULTS = 72, 112  # Their offsets in an XLA_FFI_CallFrame.
_GARBAGE = 0xFF

_handlers = []  # XLA never forgets a handler, so none may be freed.
_names = (f"ptx_{number}" for number in itertools.count())


class Kernel(NamedTuple):
    """Its buffers are its inputs, and then the outputs that overwrite none."""

    ptx: str
    blocks: int
    block_size: int
    parameters: list[int]
    """The buffer that each parameter points to."""
    buffers: list[jax.ShapeDtypeStruct]
    homes: list[int]
    """The buffer of each output."""

    def memory(self):
        return Memory([x.size * x.dtype.itemsize for x in self.buffers])

    def run(self, memory, blocks):
        pointers = [memory.address(number) for number in self.parameters]
        Threads(self.ptx, blocks, self.block_size, pointers, memory).run()

    def __call__(self, inputs, outputs):
        memory = self.memory()
        for number in range(len(self.buffers)):
            memory.buffer(number)[:] = inputs[number] if number < len(inputs) else _GARBAGE
        self.run(memory, range(self.blocks))
        for number in set(range(len(inputs))) - set(self.homes):
            if memory.offsets(number, written=True).size:
                raise Fault("an input was overwritten")
        for home, output in zip(self.homes, outputs, strict=True):
            output[:] = memory.buffer(home)


def _types(values):
    return [jax.ShapeDtypeStruct(x.type.shape, _DTYPES[str(x.type.element_type)]) for x in values]


def _dumps(call, sharding):
    """The PTX of one kernel, and the LLVM code that launches it."""
    attributes = {
        x.name: x.attr.value_bytes if isinstance(x.attr, ir.StringAttr) else x.attr.value
        for x in call.attributes["mhlo.backend_config"]
    }
    function = jax.ffi.ffi_call("mosaic_gpu_v2", _types(call.results))
    inputs = [x.update(sharding=sharding) for x in _types(call.operands)]
    lowered = jax.jit(functools.partial(function, **attributes)).lower(*inputs)
    with tempfile.TemporaryDirectory() as folder:
        wanted = dict(MOSAIC_GPU_DUMP_PTX="1", MOSAIC_GPU_DUMP_HOST_LLVM="1")
        with mock.patch.dict(os.environ, wanted, MOSAIC_GPU_DUMP_TO=folder):
            # An option that differs each time keeps the compilation cache from answering.
            lowered.compile({"xla_gpu_memory_limit_slop_factor": 100 + secrets.randbits(24)})
        return [next(Path(folder).glob(kind)).read_text() for kind in ("*.ptx", "*.ll")]


_known_dumps = {}  # Mosaic GPU compiles, and so dumps, a kernel only once in a process.


def _kernel(call, sharding):
    key = call.attributes["mhlo.backend_config"]["kernel_hash"].value_bytes
    if key not in _known_dumps:
        _known_dumps[key] = _dumps(call, sharding)
    ptx, host = _known_dumps[key]

    aliasing = r"output_tuple_indices = \[(\d*)\], operand_index = (\d+)"
    aliases = {int(i or 0): int(j) for i, j in re.findall(aliasing, str(call))}
    buffers, homes = _types(call.operands), []
    for number, kind in enumerate(_types(call.results)):
        homes.append(aliases.get(number, len(buffers)))
        buffers += [] if number in aliases else [kind]

    # The host code loads pointers from XLA's list, and stores them in the kernel's order.
    in_list = [*range(len(call.operands)), *homes]
    slots = {"%1": "0"} | dict(re.findall(r"(%\d+) = getelementptr ptr, ptr %1, i32 (\d+)", host))
    loads = re.findall(r"(%\d+) = load ptr, ptr (%\d+)", host)
    loaded = {value: in_list[int(slots[source])] for value, source in loads}
    parameters = [loaded[x] for x in re.findall(r"store ptr (%\d+),", host) if x in loaded]
    launch = re.search(r"call void @mosaic_gpu_build_kernel_spec.*", host)[0]
    sizes = [int(x) for x in re.findall(r"i32 (\d+)", launch)]
    assert sizes[1:3] == sizes[7:9] == [1, 1]
    assert sizes[11] == len(parameters)
    return Kernel(ptx, sizes[0], sizes[6], parameters, buffers, homes)


def _word(address):
    return ctypes.c_void_p.from_address(address).value


def _bytes_of(buffers, types):
    """The memory of a list of XLA_FFI_Buffers."""
    arrays = []
    for number, kind in enumerate(types):
        data = _word(_word(_word(buffers) + 8 * number) + 24)
        memory = (ctypes.c_uint8 * (kind.size * kind.dtype.itemsize)).from_address(data)
        arrays.append(np.frombuffer(memory, np.uint8))
    return arrays


def _redirect(call, action, faults):
    """Makes a custom call run `action(inputs, outputs)` on the CPU."""
    inputs, outputs = _types(call.operands), _types(call.results)

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
    def handler(frame):
        extension = _word(frame + 8)
        if extension and ctypes.c_int.from_address(extension + 8).value == 1:
            # XLA asks for the handler's version, and gets its own.
            ctypes.memmove(_word(extension + 24) + 24, _word(frame + 16) + 32, 8)
            return
        try:
            action(_bytes_of(frame + _ARGUMENTS, inputs), _bytes_of(frame + _RESULTS, outputs))
        except Exception as error:
            faults.append(error)

    _handlers.append(handler)
    name = next(_names)
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    with call.context:
        call.attributes["call_target_name"] = ir.StringAttr.get(name)
        call.attributes["backend_config"] = ir.StringAttr.get("")
        call.attributes["mhlo.backend_config"] = ir.DictAttr.get({})


class Program:
    """`function`, lowered for a GPU that is not there. `args` give the types alone."""

    def __init__(self, function, args, device, **jit_options):
        sharding = jax.sharding.make_single_device_sharding(device)
        types = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args
        )
        self._lowered = jax.jit(function, keep_unused=True, **jit_options).lower(*types)
        self._module = self._lowered.compiler_ir()
        self.kernels = [_kernel(call, sharding) for call in self._calls("mosaic_gpu_v2")]

    def _calls(self, target):
        found = []
        self._module.operation.walk(lambda op: found.append(op) or ir.WalkResult.ADVANCE)
        calls = (op for op in found if op.name == "stablehlo.custom_call")
        return [op for op in calls if op.attributes["call_target_name"].value == target]

    def compile(self):
        """A function that runs the program, with `kernels` as they are now."""
        faults = []
        for call, kernel in zip(self._calls("mosaic_gpu_v2"), self.kernels, strict=True):
            _redirect(call, kernel, faults)
        for call in self._calls("AllocateBuffer"):
            _redirect(call, lambda inputs, outputs: outputs[0].fill(_GARBAGE), faults)
        cpu = get_backend("cpu")
        device = xla_client.DeviceList((cpu.devices()[0],))
        executable = cpu.compile_and_load(self._module, device, get_compile_options(1, 1))

        def run(*args):
            with jax.default_device(cpu.devices()[0]):
                copies = [jnp.array(np.array(x)) for x in jax.tree.leaves(args)]
            results = executable.execute_sharded(copies).disassemble_into_single_device_arrays()
            arrays = [np.array(shards[0]) for shards in results]
            if faults:
                raise faults[0]
            return self._lowered.out_tree.unflatten(arrays)

        return run
