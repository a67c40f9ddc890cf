"""The generated function that XLA calls. It shares a call's chunks out to XLA's thread pool.

The calling thread takes chunks too, and then waits only for chunks that a helper has begun. So a
busy pool cannot make it hang. A helper may start after the call has returned: it finds no chunk
left, and touches only the job, which lives on the heap until its last user frees it.

The order of memory is stated, and not left to the processor, since Arm's is weak. The job is filled
before a helper is scheduled, which XLA's pool synchronises. After that, threads share only its
counters, and each access to one both releases and acquires. So a chunk's results are visible to
whoever sees it counted as finished, and all use of the job precedes its `free`.
"""

import ctypes
from ctypes import Structure, c_int64, c_void_p
from typing import Any

from llvmlite import ir

from pallas_kernels.backends.cpu import ffi, loop
from pallas_kernels.backends.cpu.builder import I32, I64, NULL, POINTER, VOID, Builder, Variable
from pallas_kernels.backends.cpu.geometry import Geometry, Header
from pallas_kernels.backends.cpu.instructions import F64, TYPES
from pallas_kernels.backends.cpu.trace import Signature

NAME = "handler"


class _Launch(Structure):
    """One call. For a sum, a float64 for each chunk and each result follows."""

    _fields_ = [
        *((name, c_void_p) for name in ("args", "rets")),
        *((name, c_int64) for name in ("chunks", "taken", "finished", "users")),
    ]


def _atomic_add(code: Builder, job: ir.Value, field: str, amount: int) -> ir.Value:
    """The value before the addition."""
    return code.atomic_rmw("add", code.field(job, _Launch, field), I64(amount), "acq_rel")


def _sums(code: Builder, job: ir.Value, chunk: ir.Value, signature: Signature) -> ir.Value:
    each = 8 * len(signature.results) * signature.adds_up
    return code.offset(code.offset(job, I64(ctypes.sizeof(_Launch))), chunk, each)


def _work_function(module: ir.Module, signature: Signature) -> ir.Function:
    """Takes chunks until none is left."""
    run_chunk = loop.chunk_function(module, signature)
    code = Builder(module, "work", VOID, [POINTER])
    code.function.linkage = "internal"
    code.function.attributes.add("noinline")
    (job,) = code.function.args
    args, rets, chunks = (code.read(job, _Launch, name) for name in ("args", "rets", "chunks"))
    chunk, member = Variable(code, _atomic_add(code, job, "taken", 1)), Variable(code, I64(0))
    with code.repeat(lambda: code.less(chunk.get(), chunks)):
        entries = code.offset(loop.buffer_data(code, args, I64(0)), I64(ctypes.sizeof(Header)))

        def entry() -> ir.Value:
            return code.offset(entries, member.get(), ctypes.sizeof(Geometry))

        def is_past_member() -> ir.Value:
            return code.icmp_signed(">=", chunk.get(), code.read(entry(), Geometry, "end_chunk"))

        with code.repeat(is_past_member):
            member.add(I64(1))
        number = code.sub(chunk.get(), code.read(entry(), Geometry, "first_chunk"))
        sums = _sums(code, job, chunk.get(), signature)
        code.call(run_chunk, [args, rets, member.get(), entry(), number, sums])
        _atomic_add(code, job, "finished", 1)
        chunk.set(_atomic_add(code, job, "taken", 1))
    code.ret_void()
    return code.function


def _release(code: Builder, job: ir.Value) -> None:
    with code.if_then(code.icmp_signed("==", _atomic_add(code, job, "users", -1), I64(1))):
        code.call_named("free", VOID, job)


def _helper_function(module: ir.Module, work: ir.Function) -> ir.Function:
    code = Builder(module, "helper", VOID, [POINTER])
    code.function.linkage = "internal"
    code.call(work, code.function.args)
    _release(code, code.function.args[0])
    code.ret_void()
    return code.function


def _call_xla(
    code: Builder, frame: ir.Value, name: str, struct: Any, result: ir.Type, **fields: ir.Value
) -> ir.Value:
    arguments, api = code.stack(ctypes.sizeof(struct)), code.read(frame, ffi.CallFrame, "api")
    code.write(arguments, struct, {"struct_size": I64(ctypes.sizeof(struct)), **fields})
    function = code.read(api, ffi.Api, f"XLA_FFI_{name}")
    function.type = ir.FunctionType(result, [POINTER]).as_pointer()
    return code.call(function, [arguments])


def _ask_pool(
    code: Builder, frame: ir.Value, name: str, struct: Any, **fields: ir.Value
) -> ir.Value:
    """Whether the pool refused, as it does where XLA runs without one."""
    context = code.read(frame, ffi.CallFrame, "ctx")
    error = _call_xla(code, frame, f"ThreadPool_{name}", struct, POINTER, ctx=context, **fields)
    refused = code.icmp_unsigned("!=", error, NULL)
    with code.if_then(refused):
        _call_xla(code, frame, "Error_Destroy", ffi.DestroyError, VOID, error=error)
    return refused


def _start_helpers(
    code: Builder, frame: ir.Value, job: ir.Value, helper: ir.Function, wanted: ir.Value
) -> None:
    threads = code.stack(8)
    _ask_pool(code, frame, "NumThreads", ffi.CountThreads, num_threads=threads)
    with code.count(I64(1), code.intrinsic("smin", code.load(threads, typ=I64), wanted)):
        _atomic_add(code, job, "users", 1)
        with code.if_then(_ask_pool(code, frame, "Schedule", ffi.Schedule, task=helper, data=job)):
            _atomic_add(code, job, "users", -1)


def _answer_version_query(code: Builder, frame: ir.Value) -> None:
    extension, query = code.read(frame, ffi.CallFrame, "extension_start"), ffi.MetadataExtension
    with code.if_then(code.icmp_unsigned("!=", extension, NULL)):
        kind = code.read(extension, query, "extension_base.type")
        with code.if_then(code.icmp_signed("==", kind, I32(ffi.METADATA_EXTENSION))):
            major, minor = ffi.installed_version() or ()
            answer = {
                "api_version.major_version": I32(major),
                "api_version.minor_version": I32(minor),
                "traits": I32(0),
            }
            code.write(code.read(extension, query, "metadata"), ffi.Metadata, answer)
            code.ret(NULL)


def _store_totals(code: Builder, job: ir.Value, signature: Signature) -> None:
    """Adds the chunks' sums in their own order, whichever threads computed them."""
    for position, array in enumerate(signature.results):
        total = Variable(code, F64(0))
        with code.count(I64(0), code.read(job, _Launch, "chunks")) as chunk:
            own = code.offset(_sums(code, job, chunk, signature), I64(position), 8)
            total.set(code.fadd(total.get(), code.load(own, typ=F64)))
        result = loop.buffer_data(code, code.read(job, _Launch, "rets"), I64(position))
        code.store(code.fptrunc(total.get(), TYPES[array.dtype.name]), result)


def build(signature: Signature) -> ir.Module:
    """A module whose function `NAME` is an XLA FFI handler for this signature."""
    module = ir.Module()
    work = _work_function(module, signature)
    helper = _helper_function(module, work)
    code = Builder(module, NAME, POINTER, [POINTER])
    (frame,) = code.function.args
    _answer_version_query(code, frame)

    args, rets = (code.read(frame, ffi.CallFrame, path) for path in ("args.args", "rets.rets"))
    table = loop.buffer_data(code, args, I64(0))
    chunks = code.read(table, Header, "chunks")
    size = code.ptrtoint(_sums(code, NULL, chunks, signature), I64)
    job = code.call_named("calloc", POINTER, I64(1), size)
    with code.if_then(code.icmp_unsigned("==", job, NULL)):
        failure = {
            "message": code.text("No memory for the CPU kernel."),
            "errc": I32(ffi.RESOURCE_EXHAUSTED),
        }
        code.ret(_call_xla(code, frame, "Error_Create", ffi.CreateError, POINTER, **failure))
    code.write(job, _Launch, {"args": args, "rets": rets, "chunks": chunks, "users": I64(1)})

    _start_helpers(code, frame, job, helper, code.read(table, Header, "threads_wanted"))
    code.call(work, [job])
    with code.repeat(lambda: code.less(_atomic_add(code, job, "finished", 0), chunks)):
        code.call_named("sched_yield", I32)
    if signature.adds_up:
        _store_totals(code, job, signature)
    _release(code, job)
    code.ret(NULL)
    return module
