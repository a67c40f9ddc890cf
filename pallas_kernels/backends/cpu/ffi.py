"""The structs of XLA's foreign function interface, as far as the handler reads them.

They mirror `xla/ffi/api/c_api.h`, which jaxlib ships. A test compares each field with it.
"""

import re
from ctypes import Structure, c_int, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any

import jax

OLDEST_VERSION = (0, 3)
"""The structs below fit this version, and every later one with the same major number. XLA raises
the minor number only for additions at the ends of structs."""

METADATA_EXTENSION = 1
"""The type of the extension with which XLA asks a handler for its version, rather than runs it."""

RESOURCE_EXHAUSTED = 8


def installed_version() -> tuple[int, ...] | None:
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    if not header.exists():
        return None
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M..OR (\d+)", header.read_text())))


def is_known(version: tuple[int, ...] | None) -> bool:
    return version is not None and version[:1] == OLDEST_VERSION[:1] and version >= OLDEST_VERSION


def _struct(name: str, /, **fields: Any) -> Any:
    return type(f"XLA_FFI_{name}", (Structure,), {"_fields_": list(fields.items())})


_HEAD: dict[str, Any] = {"struct_size": c_size_t, "extension_start": c_void_p}

Version = _struct("Api_Version", **_HEAD, major_version=c_int, minor_version=c_int)
Buffer = _struct("Buffer", **_HEAD, dtype=c_int, data=c_void_p)
Args = _struct("Args", **_HEAD, size=c_int64, types=c_void_p, args=c_void_p)
Rets = _struct("Rets", **_HEAD, size=c_int64, types=c_void_p, rets=c_void_p)
CallFrame = _struct(
    "CallFrame", **_HEAD, api=c_void_p, ctx=c_void_p, stage=c_int, args=Args, rets=Rets
)
Metadata = _struct("Metadata", struct_size=c_size_t, api_version=Version, traits=c_uint32)
MetadataExtension = _struct(
    "Metadata_Extension",
    extension_base=_struct("Extension", struct_size=c_size_t, type=c_int, next=c_void_p),
    metadata=c_void_p,
)
CreateError = _struct("Error_Create_Args", **_HEAD, message=c_void_p, errc=c_int)
DestroyError = _struct("Error_Destroy_Args", **_HEAD, error=c_void_p)
Schedule = _struct("ThreadPool_Schedule_Args", **_HEAD, ctx=c_void_p, task=c_void_p, data=c_void_p)
CountThreads = _struct("ThreadPool_NumThreads_Args", **_HEAD, ctx=c_void_p, num_threads=c_void_p)
Api = _struct(
    "Api",
    **_HEAD,
    api_version=Version,
    internal_api=c_void_p,
    XLA_FFI_Error_Create=c_void_p,
    _unused=c_void_p,
    XLA_FFI_Error_Destroy=c_void_p,
    _unused_too=c_void_p * 8,
    XLA_FFI_ThreadPool_Schedule=c_void_p,
    XLA_FFI_ThreadPool_NumThreads=c_void_p,
)


def locate(struct: Any, path: str) -> tuple[int, Any]:
    """The offset and the type of a field such as "args.size"."""
    offset = 0
    for name in path.split("."):
        offset += getattr(struct, name).offset
        struct = dict(struct._fields_)[name]
    return offset, struct
