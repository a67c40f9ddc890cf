"""The machine code of the GPU kernels, as the H100's compiler writes it with no device."""

import re

import pytest

import optax_ext
from benchmarks import gpu_code, trees
from benchmarks.storage import EIGHT_BYTES, FIVE_BYTES, THREE_BYTES

pytestmark = pytest.mark.usefixtures("compiler")
ALIGNED = [(4096, 1024), (2048, 4096), (12, 1024, 512)]


def kernels(shapes, dtype, **options):
    return gpu_code.kernels(optax_ext.adamw(0.1, **options), shapes, dtype)


def access_widths(ptx, verb):
    """The bytes of each load or store of global memory."""
    accesses = re.findall(
        rf"\b{verb}(?!\.param|\.local|\.shared)\S*?(?:\.v(\d))?\.[busf](\d+)\s", ptx
    )
    return [int(lanes or 1) * int(bits) // 8 for lanes, bits in accesses]


@pytest.mark.parametrize(
    ("dtype", "storage", "written", "gradient"),
    [
        ("float32", {}, {16: 6}, {16: 2}),
        ("bfloat16", EIGHT_BYTES, {16: 4}, {16: 1}),
        ("bfloat16", FIVE_BYTES, {16: 1, 8: 3}, {16: 1}),
    ],
    ids=["float32", "8 bytes", "5 bytes"],
)
def test_a_thread_moves_its_8_elements_in_the_widest_accesses(dtype, storage, written, gradient):
    (kernel,) = kernels(ALIGNED, dtype, **storage)
    assert kernel.registers <= 96
    scales = 2 * len(ALIGNED) * (storage == FIVE_BYTES)
    for verb, extra, scalars in ("ld", gradient, 12), ("st", {}, 0):
        widths = access_widths(kernel.ptx, verb)
        # The compiler may share an access between the leaves. Only scalars and scales are narrow.
        for width, count in written.items():
            assert widths.count(width) >= count + extra.get(width, 0)
        assert sum(width not in written for width in widths) <= scalars + scales


@pytest.mark.parametrize(
    ("dtype", "storage", "shapes"),
    [
        ("float32", {}, trees.GPT2[:16]),
        ("bfloat16", EIGHT_BYTES, [*ALIGNED, (1001, 777)]),
        ("bfloat16", FIVE_BYTES, [*ALIGNED, (1001, 777)]),
    ],
    ids=["float32", "8 bytes", "5 bytes"],
)
def test_nothing_spills(dtype, storage, shapes):
    found = kernels(shapes, dtype, amsgrad=True, clip_norm=2.0, **storage)
    assert len(found) >= 2
    assert not any(kernel.spilled_bytes for kernel in found)


@pytest.mark.parametrize(
    ("storage", "most", "most_on_integer_unit"),
    [(EIGHT_BYTES, 57, 30), (FIVE_BYTES, 100, 56), (THREE_BYTES, 88, 42)],
    ids=["8 bytes", "5 bytes", "3 bytes"],
)
def test_a_tile_is_lean_and_loads_before_it_computes(storage, most, most_on_integer_unit):
    (kernel,) = kernels([gpu_code.LEAF], "bfloat16", **storage)
    counts = gpu_code.for_each_element(kernel)
    assert 20 < counts["all"] <= most
    assert 10 < counts["integer"] <= most_on_integer_unit
    assert kernel.registers <= 96
    assert not kernel.spilled_bytes
    kinds = {"LD": "l", "LDG": "l", "BAR": "|", "FMUL": "a", "FFMA": "a", "ST": "s", "STG": "s"}
    order = "".join(kinds.get(name, "") for name in kernel.instructions)
    assert re.fullmatch(r"\|?l+\|[as]+", order), order


def test_no_thread_stores_an_element_before_all_have_read_it():
    """In a tile of one element, all threads read and write the same address."""
    (kernel,) = kernels([(3,)], "float32")
    accesses = re.findall(r"^\s*(?:@\S+ )?(ld(?!\.param)|st|bar)\b", kernel.ptx, re.M)
    assert re.fullmatch("(bar)?(ld)+bar(st){3}", "".join(accesses))
