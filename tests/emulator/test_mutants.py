"""The corpus would notice a wrong model: each mutant changes one rule and must fail a kernel."""

import inspect
import textwrap

import pytest

from nbops.dtypes import FLOAT8S
from nbops.emulator import KernelFault
from nbops.emulator.execution.kernel import load_kernel
from nbops.emulator.instructions import (
    async_copy,
    async_proxy,
    cluster,
    matrix,
    mbarrier,
    tma,
    warp,
    warpgroup,
)
from nbops.emulator.instructions.scalar import convert
from nbops.emulator.sync import barriers, inflight, mbarriers
from tests.emulator.corpus import case

MMA = ["mma-f16", "mma-bf16-transposed", "mma-s8", "mma-tf32"]
K_MAJOR = [f"wgmma-k-major-{width}" for width in (32, 64, 128)]
MN_MAJOR = [f"wgmma-mn-major-{width}" for width in (32, 64, 128)]
IN_REGISTERS = [f"wgmma-registers-{dtype}" for dtype in ("float16", "bfloat16", "int8")]
WGMMA = [f"wgmma-tma-{kind}" for kind in ("f16", "bf16", "s8", "tf32")]
FLOAT8 = [f"{loop}-{a}-{b}" for loop in ("mma", "wgmma") for a in FLOAT8S for b in FLOAT8S]
BOXES = [f"tma-{rank}d" for rank in (2, 3, 4, 5)]
COPIES = [f"cp.async-{size}" for size in (4, 8, 16)]
SPECIALIZED = ["warp-specialized"]
CLUSTERS = ["multicast", "cluster-exchange"]
IM2COL = [f"im2col-{name}" for name in ("convolution", "padded", "offset", "next-image")]

# The function, its text, the wrong text, and the kernels that must each notice.
MUTANTS = [
    (matrix.a_fragment, "parts[half::2]", "parts[2 * half : 2 * half + 2]", MMA + IN_REGISTERS),
    (matrix.elements, "TYPES[type_name]", "TYPES['e4m3']", FLOAT8[1:4] + FLOAT8[5:]),
    (matrix.multiply, "in b], b_type", "in b], a_type", FLOAT8[1:3]),
    (warpgroup.multiply, "right, b_type", "right, a_type", FLOAT8[5:7]),
    (matrix.b_fragment, "tiles(parts,", "tiles(parts[::-1],", MMA),
    (
        matrix.accumulator_parts,
        "[0, ..., 1], pairs[1, ..., 0]",
        "[1, ..., 0], pairs[0, ..., 1]",
        MMA,
    ),
    (matrix.elements, "TYPES[type_name]", "f'u{ELEMENT_BYTES[type_name]}'", MMA[1:3] + WGMMA[1:3]),
    (
        matrix.transposed,
        ".transpose(0, 2, 1)",
        "",
        ["mma-f16", "mma-narrow", "stmatrix-transposed"],
    ),
    (
        matrix.load_matrix,
        "zip(transfer.slots,",
        "zip(transfer.slots[::-1],",
        [*MMA, "mma-narrow", "mma-narrow-transposed", "cp.async-8"],
    ),
    (matrix._RowTransfer.rows, "< 8 * self.count", ">= WARP - 8 * self.count", COPIES[:2]),
    (
        matrix.store_matrix,
        "words[:, matrix]",
        "words[:, matrix ^ 1]",
        [WGMMA[0], "stmatrix-transposed"],
    ),
    (convert._to_pair, "high: Array, low: Array", "low: Array, high: Array", WGMMA[:2]),
    (async_copy._fetch, "lanes.where(length == size)", "lanes", COPIES),
    (async_copy._fetch, "return value", "return np.where(length, value, value[:, :1])", COPIES),
    (inflight.CommitQueue.wait, "- newest", "- newest - 1", ["mma-f16", WGMMA[0], BOXES[0]]),
    (async_proxy.swizzled, "address >> 3", "address >> 4", K_MAJOR + MN_MAJOR),
    (warpgroup.chunk_addresses, "(0, 16, 32)", "(0, 32, 16)", K_MAJOR + MN_MAJOR),
    (
        warpgroup.chunk_addresses,
        "SWIZZLE_WIDTHS[",
        "np.array([0, 32, 128, 64])[",
        K_MAJOR + MN_MAJOR,
    ),
    (
        warpgroup.chunk_addresses,
        "swizzled(start + offsets(extent, leading, stride, width), width)",
        "start + swizzled(offsets(extent, leading, stride, width), width)",
        K_MAJOR[1:],
    ),
    (warpgroup.k_major_offsets, "half * CHUNK", "(1 - half) * CHUNK", ["wgmma-mixed-major"]),
    (warpgroup.k_major_offsets, "row % 8 * width", "row % 8 * CHUNK", K_MAJOR),
    (warpgroup.mn_major_offsets, "panel * leading", "panel * stride", [*MN_MAJOR[:2], WGMMA[0]]),
    (warpgroup.mn_major_offsets, "k // 8 * stride", "k // 8 * 0", MN_MAJOR),
    (warpgroup.multiply, "numbers[2] == 1", "False", MN_MAJOR),
    (warpgroup.multiply, "numbers[-1] == 1", "False", MN_MAJOR),
    (warpgroup.accumulator_registers, "(4, 2, 0, 1, 3)", "(2, 4, 0, 1, 3)", WGMMA),
    (warpgroup._kept, "keep.all()", "True", ["wgmma-discard"]),
    (warpgroup.set_register_count, '== "inc"', '== "dec"', SPECIALIZED),
    (
        tma.box_rows,
        "reversed(range(1, len(tensor.shape)))",
        "range(1, len(tensor.shape))",
        BOXES[1:],
    ),
    (tma.in_range, "(index >= 0) & ", "", BOXES),
    (tma.in_range, "index < extent", "index <= extent", BOXES),
    (tma._pieces, "length - length % CHUNK", "length", BOXES),
    (tma._Copy.in_shared, "tensor.swizzle or CHUNK", "CHUNK", WGMMA + SPECIALIZED),
    (tma._Copy.in_global, "in self.coordinates", "in self.coordinates[::-1]", WGMMA + BOXES),
    (tma._load, "block_total(lanes, size)", "np.count_nonzero(data)", BOXES),
    (tma._load, "if mask >> rank & 1", "if mask >> rank == 1", CLUSTERS[:1]),
    (tma._load, "in_rank(start, rank)", "start", CLUSTERS[:1]),
    (tma._load, "in_rank(barrier, rank)", "barrier", CLUSTERS[:1]),
    (cluster.in_rank, "| rank <<", "| (rank ^ 1) <<", CLUSTERS[1:]),
    (barriers.Barriers.wait, "if in_cluster and", "if False and", CLUSTERS),
    (tma.pixel_rows, "image, right, down =", "image, down, right =", IM2COL[:1]),
    (tma.pixel_rows, "step + offset)", "step)", IM2COL[::2]),
    (tma.pixel_rows, "step + offset)", "step + offset * step)", IM2COL[:1]),
    (tma.pixel_rows, "+ tensor.upper[axis]", "- tensor.upper[axis]", IM2COL[:3]),
    (tma.pixel_rows, "tensor.upper[axis]", "tensor.upper[1 - axis]", IM2COL[:1]),
    (tma.pixel_rows, "-(-extent // step)", "extent // step", IM2COL[:1]),
    (tma.pixel_rows, "image + carry", "image + 0 * carry", IM2COL[::3]),
    (mbarrier.phase_has_ended, "!=", "==", [WGMMA[0], BOXES[0], *SPECIALIZED]),
    (mbarrier.arrive, "block_total(lanes, 1), total", "0, total", [WGMMA[0], *SPECIALIZED]),
    (mbarrier.arrive, "count(total, 0)", "count(0, 0)", SPECIALIZED),
    (mbarrier.arrive_after_copies, '1 if op.take("noinc")', '0 if op.take("noinc")', SPECIALIZED),
    (mbarriers.Mbarrier.count, " & (self.bytes == 0)", "", [WGMMA[0], BOXES[0]]),
    (mbarriers.Mbarrier.count, "self.pending, self.expected", "self.pending, 0", SPECIALIZED),
    (warp.elect, "lowest == _own_bit(group.lanes)", "lowest != 0", [WGMMA[0]]),
]


@pytest.fixture
def mutate(monkeypatch):
    def apply(function, right, wrong):
        source = textwrap.dedent(inspect.getsource(function))
        source = source[source.index("def ") :]
        assert right in source
        namespace = dict(function.__globals__)
        exec(source.replace(right, wrong), namespace)
        monkeypatch.setattr(function, "__code__", namespace[function.__name__].__code__)
        load_kernel.cache_clear()

    yield apply
    load_kernel.cache_clear()


@pytest.mark.parametrize(
    ("function", "right", "wrong", "name"),
    [
        pytest.param(function, right, wrong, name, id=f"{function.__name__}-{number}-{name}")
        for number, (function, right, wrong, names) in enumerate(MUTANTS)
        for name in names
    ],
)
def test_mutant_is_caught(mutate, function, right, wrong, name):
    mutate(function, right, wrong)
    try:
        _, results_are_right = case(name).run()
    except KernelFault:
        results_are_right = False
    assert not results_are_right


def test_a_harmless_change_is_not_caught(mutate):
    mutate(async_proxy.swizzled, "address >> 3", "address // 8")
    _, results_are_right = case("wgmma-k-major-128").run()
    assert results_are_right
