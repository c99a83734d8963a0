"""The tensor core instructions of sm_80: ldmatrix and mma."""

import numpy as np
from llvmlite import ir

from nbops.dtypes import FLOAT32, TABLE, element_type, is_float
from nbops.kernels.isa.lowering import asm, braces, primitive
from nbops.llvm.instructions import Builder, assemble, split
from nbops.llvm.scalars import WORD


def product_types(dtype: np.dtype) -> tuple[int, str, str]:
    """The depth of one mma or wgmma, and PTX's names for its sums and its operands."""
    row = element_type(dtype)
    if row.tensor_core is None:
        raise TypeError(f"tensor cores cannot multiply {dtype}")
    return 32 // row.size, TABLE[row.accumulator].ptx, row.tensor_core


@primitive
def ldmatrix(builder: Builder, address: ir.Value, transposed: bool) -> ir.Value:
    """Load four 8x8 matrices, one to a word. Lanes 8j to 8j+7 give the rows of matrix j."""
    form = "x4.trans" if transposed else "x4"
    text = f"ldmatrix.sync.aligned.m8n8.{form}.shared.b16 {braces(0, 4)}, [$4];"
    return assemble(builder, asm(builder, text, [address], [WORD] * 4))


@primitive
def mma(builder: Builder, a: ir.Value, b: ir.Value, sums: ir.Value, dtype: np.dtype) -> ir.Value:
    """``sums + a @ b`` for 16 rows, 8 columns and 32 bytes of depth. float32 means TF32."""
    operands = f"{braces(0, 4)}, {braces(4, 4)}, {braces(8, 2)}, {braces(0, 4)}"
    depth, total, operand = product_types(dtype)
    saturation = "" if is_float(dtype) else ".satfinite"
    form = f"m16n8k{depth}.row.col{saturation}.{total}.{operand}.{operand}.{total}"
    text = f"mma.sync.aligned.{form} {operands};"
    fragments = [*split(builder, a), *split(builder, b)]
    return assemble(builder, asm(builder, text, fragments, updated=split(builder, sums)))


@primitive
def round_for_mma(builder: Builder, words: ir.Value, dtype: np.dtype) -> ir.Value:
    """Round float32 words to TF32, which the tensor cores would truncate. Others are exact."""
    if dtype != FLOAT32:
        return words
    text = "cvt.rna.tf32.f32 $0, $1;"
    parts = split(builder, words)
    return assemble(builder, [asm(builder, text, [part], [WORD], pure=True)[0] for part in parts])
