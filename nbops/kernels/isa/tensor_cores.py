"""The tensor core instructions of sm_80: ldmatrix and mma."""

import numpy as np
from llvmlite import ir

from nbops.dtypes import FLOAT16, FLOAT32, INT8, TABLE, element_type
from nbops.kernels.isa.lowering import asm, braces, primitive
from nbops.kernels.isa.packing import as_float16
from nbops.llvm.instructions import Builder, assemble, split
from nbops.llvm.scalars import WORD


def product_types(a: np.dtype, b: np.dtype) -> tuple[int, str, str]:
    """The depth of one mma or wgmma, and PTX's names for its sums and its two operands."""
    left, right = element_type(a), element_type(b)
    if left.tensor_core is None:
        raise TypeError(f"tensor cores cannot multiply {a}")
    return 32 // left.size, TABLE[left.accumulator].ptx, f"{left.tensor_core}.{right.tensor_core}"


@primitive
def ldmatrix(builder: Builder, address: ir.Value, transposed: bool) -> ir.Value:
    """Load four 8x8 matrices, one to a word. Lanes 8j to 8j+7 give the rows of matrix j."""
    form = "x4.trans" if transposed else "x4"
    text = f"ldmatrix.sync.aligned.m8n8.{form}.shared.b16 {braces(0, 4)}, [$4];"
    return assemble(builder, asm(builder, text, [address], [WORD] * 4))


@primitive
def mma(
    builder: Builder, a: ir.Value, b: ir.Value, sums: ir.Value, dtypes: tuple[np.dtype, np.dtype]
) -> ir.Value:
    """``sums + a @ b`` for 16 rows, 8 columns and 32 bytes of depth. float32 means TF32."""
    operands = f"{braces(0, 4)}, {braces(4, 4)}, {braces(8, 2)}, {braces(0, 4)}"
    depth, total, types = product_types(*dtypes)
    saturation = ".satfinite" * (dtypes[0] == INT8)
    form = f"m16n8k{depth}.row.col{saturation}.{total}.{types}.{total}"
    text = f"mma.sync.aligned.{form} {operands};"
    fragments = [*split(builder, a), *split(builder, b)]
    return assemble(builder, asm(builder, text, fragments, updated=split(builder, sums)))


@primitive
def mma_as_float16(
    builder: Builder, a: ir.Value, b: ir.Value, sums: ir.Value, dtypes: tuple[np.dtype, np.dtype]
) -> ir.Value:
    """``mma`` of 8-bit floats, as two of float16. Both operands take K in the same new order."""
    left, right = (
        [as_float16(builder, word, dtype) for word in split(builder, words)]
        for words, dtype in zip((a, b), dtypes, strict=True)
    )
    for half in (0, 1):
        operands = (assemble(builder, [pair[half] for pair in side]) for side in (left, right))
        sums = mma(builder, *operands, sums, (FLOAT16, FLOAT16))
    return sums


@primitive
def round_for_mma(builder: Builder, words: ir.Value, dtype: np.dtype) -> ir.Value:
    """Round float32 words to TF32, which the tensor cores would truncate. Others are exact."""
    if dtype != FLOAT32:
        return words
    text = "cvt.rna.tf32.f32 $0, $1;"
    parts = split(builder, words)
    return assemble(builder, [asm(builder, text, [part], [WORD], pure=True)[0] for part in parts])
