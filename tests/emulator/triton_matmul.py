"""Triton's matmuls, compiled with no GPU: outside PTX for the emulator, and the peer in bench/."""

from functools import cache

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource

TRITON_TYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "int8": "i8"}
RESULT_TYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "int8": "i32"}
TRITON_TYPES |= {"float8_e4m3fn": "fp8e4nv", "float8_e5m2": "fp8e5"}
RESULT_TYPES |= {"float8_e4m3fn": "fp32", "float8_e5m2": "fp32"}


@triton.jit
def matmul(
    a, b, c, m, n, k, lda, ldb, ldc,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, TA: tl.constexpr, TB: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    columns = tl.program_id(1) * BN + tl.arange(0, BN)
    depth = tl.arange(0, BK)
    if TA:
        a_tile = a + rows[:, None] + depth[None, :] * lda
    else:
        a_tile = a + rows[:, None] * lda + depth[None, :]
    if TB:
        b_tile = b + depth[:, None] + columns[None, :] * ldb
    else:
        b_tile = b + depth[:, None] * ldb + columns[None, :]
    total = tl.zeros((BM, BN), tl.int32 if a.dtype.element_ty == tl.int8 else tl.float32)
    for start in range(0, k, BK):
        inside = depth < k - start
        left = tl.load(a_tile, (rows[:, None] < m) & inside[None, :], other=0.0)
        right = tl.load(b_tile, inside[:, None] & (columns[None, :] < n), other=0.0)
        total = tl.dot(left, right, total, out_dtype=total.dtype)
        a_tile += BK * lda if TA else BK
        b_tile += BK if TB else BK * ldb
    inside = (rows[:, None] < m) & (columns[None, :] < n)
    tl.store(c + rows[:, None] * ldc + columns[None, :], total.to(c.dtype.element_ty), inside)


@triton.jit
def tma_matmul(
    a, b, c, k,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, TA: tl.constexpr, TB: tl.constexpr,
):  # fmt: skip
    row, column = tl.program_id(0) * BM, tl.program_id(1) * BN
    total = tl.zeros((BM, BN), tl.int32 if a.dtype == tl.int8 else tl.float32)
    for start in range(0, k, BK):
        left = a.load([start, row]).T if TA else a.load([row, start])
        right = b.load([column, start]).T if TB else b.load([start, column])
        total = tl.dot(left, right, total, out_dtype=total.dtype)
    c.store([row, column], total.to(c.dtype))


def compile_triton(function, signature, constants, target=80, aligned="*i", **options):
    """Compile with no GPU. Pointers ("*") and integers ("i") in `aligned` are multiples of 16."""
    hints = {
        (position,): [["tt.divisibility", 16]]
        for position, kind in enumerate(signature.values())
        if kind[0] in aligned
    }
    signature = signature | dict.fromkeys(constants, "constexpr")
    kind = GluonASTSource if function.is_gluon() else ASTSource
    source = kind(function, signature, constants, hints)
    return triton.compile(source, target=GPUTarget("cuda", target, 32), options=options)


def _constants(tile, ta, tb):
    return dict(zip(("BM", "BN", "BK"), tile, strict=True), TA=ta, TB=tb)


@cache
def compile_matmul(
    dtype="float16",
    tile=(128, 128, 32),
    ta=False,
    tb=False,
    stages=4,
    warps=4,
    target=80,
    b_dtype=None,
):
    """C = A @ B, with A stored K x M if `ta` and B stored N x K if `tb`.

    Sizes and strides must be multiples of 16. The result has `.asm["ptx"]`, `.asm["cubin"]` and
    `.metadata.shared`.
    """
    types = TRITON_TYPES[dtype], TRITON_TYPES[b_dtype or dtype], RESULT_TYPES[dtype]
    signature = {name: f"*{kind}" for name, kind in zip("abc", types, strict=True)}
    signature |= dict.fromkeys(("m", "n", "k", "lda", "ldb", "ldc"), "i32")
    constants = _constants(tile, ta, tb)
    return compile_triton(matmul, signature, constants, target, num_warps=warps, num_stages=stages)


@cache
def compile_tma_matmul(
    dtype="float16", tile=(128, 128, 32), ta=False, tb=False, stages=4, warps=4, b_dtype=None
):
    """The same product on sm_90, with all three matrices behind tensor maps."""
    bm, bn, bk = tile
    signature = {
        "a": f"tensordesc<{TRITON_TYPES[dtype]}{[bk, bm] if ta else [bm, bk]}>",
        "b": f"tensordesc<{TRITON_TYPES[b_dtype or dtype]}{[bn, bk] if tb else [bk, bn]}>",
        "c": f"tensordesc<{RESULT_TYPES[dtype]}{[bm, bn]}>",
        "k": "i32",
    }
    constants = _constants(tile, ta, tb)
    return compile_triton(tma_matmul, signature, constants, 90, num_warps=warps, num_stages=stages)
