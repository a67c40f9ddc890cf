"""The machine code of the GPU kernels, as the H100's compiler writes it with no device."""

import importlib.metadata
import re
import subprocess

import jax
import pytest

import optax_ext
from benchmarks import trees
from benchmarks.compiled import abstract, lower
from benchmarks.storage import EIGHT_BYTES, FIVE_BYTES, THREE_BYTES

pytestmark = pytest.mark.usefixtures("compiler")
ALIGNED = [(4096, 1024), (2048, 4096), (12, 1024, 512)]


@pytest.fixture
def dump(tmp_path, monkeypatch):
    """Compiles a step, and returns the folder that holds its PTX and the assembler's reports."""

    def compile(shapes, dtype, **options):
        monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
        jax.clear_caches()
        step = lower(
            optax_ext.step, optax_ext.adamw(0.1, **options), abstract(shapes, dtype, "h100")
        )
        # An option that differs each time keeps the compilation cache from answering.
        step.compile({"xla_gpu_memory_limit_slop_factor": 100 + hash(tmp_path) % 2**20})
        return tmp_path

    return compile


def access_widths(ptx, verb):
    """The bytes of each load or store of global memory."""
    accesses = re.findall(
        rf"\b{verb}(?!\.param|\.local|\.shared)\S*?(?:\.v(\d))?\.[busf](\d+)\s", ptx
    )
    return [int(lanes or 1) * int(bits) // 8 for lanes, bits in accesses]


@pytest.mark.parametrize(
    ("dtype", "storage", "bytes_written", "share"),
    [("float32", {}, 12, 8), ("bfloat16", EIGHT_BYTES, 8, 16), ("bfloat16", FIVE_BYTES, 5, 16)],
    ids=["float32", "8 bytes", "5 bytes"],
)
def test_every_leaf_of_a_launch_moves_16_bytes_at_a_time(
    dtype, storage, bytes_written, share, dump
):
    (ptx,) = (path.read_text() for path in dump(ALIGNED, dtype, **storage).glob("*.ptx"))
    gradient = 4 if dtype == "float32" else 2
    scales = 2 * len(ALIGNED) * (storage == FIVE_BYTES)
    for verb, size, narrow in ("ld", bytes_written + gradient, 12), ("st", bytes_written, 0):
        widths = access_widths(ptx, verb)
        # The compiler may share an access between the leaves. Only scalars and scales are narrow.
        assert widths.count(16) * 16 >= share * size
        assert len(widths) - widths.count(16) <= narrow + scales


@pytest.mark.parametrize(
    ("dtype", "storage", "shapes"),
    [
        ("float32", {}, trees.GPT2[:16]),
        ("bfloat16", EIGHT_BYTES, [*ALIGNED, (1001, 777)]),
        ("bfloat16", FIVE_BYTES, [*ALIGNED, (1001, 777)]),
    ],
    ids=["float32", "8 bytes", "5 bytes"],
)
def test_nothing_spills(dtype, storage, shapes, dump):
    reports = list(dump(shapes, dtype, amsgrad=True, clip_norm=2.0, **storage).glob("*.ptxas"))
    assert len(reports) >= 2
    for report in reports:
        assert (
            "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in report.read_text()
        )


def tool(package, name):
    return next(x.locate() for x in importlib.metadata.files(package) if x.name == name)


@pytest.mark.parametrize(
    ("storage", "share", "most"),
    [(EIGHT_BYTES, 16, 65), (FIVE_BYTES, 16, 105), (THREE_BYTES, 16, 90)],
    ids=["8 bytes", "5 bytes", "3 bytes"],
)
def test_instructions_for_each_element(storage, share, most, dump):
    folder = dump([(8192, 4096)], "bfloat16", **storage)
    (ptx,), binary = folder.glob("*.ptx"), folder / "kernel.cubin"
    subprocess.run(
        [tool("nvidia-cuda-nvcc", "ptxas"), "-arch=sm_90a", ptx, "-o", binary], check=True
    )
    listing = subprocess.check_output(
        [tool("nvidia-cuda-nvdisasm", "nvdisasm"), "-c", binary], text=True
    )
    count = len(re.findall(r"/\*[0-9a-f]{4,}\*/ +(?!NOP)\S", listing))
    print(f"{count / share:.1f} instructions for each element")
    assert 20 < count / share <= most
