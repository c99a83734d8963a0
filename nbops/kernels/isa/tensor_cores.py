"""The warp-level matrix instructions of sm_80."""

import numpy as np
from llvmlite import ir

from nbops.kernels.isa.lowering import Builder, asm, assemble, braces, primitive, split
from nbops.kernels.isa.types import WORD
from nbops.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8

_MMA_FORMS = {
    FLOAT16: "m16n8k16.row.col.f32.f16.f16.f32",
    BFLOAT16: "m16n8k16.row.col.f32.bf16.bf16.f32",
    FLOAT32: "m16n8k8.row.col.f32.tf32.tf32.f32",
    INT8: "m16n8k32.row.col.satfinite.s32.s8.s8.s32",
}


@primitive
def ldmatrix(builder: Builder, address: ir.Value, transposed: bool) -> ir.Value:
    """Four 8x8 matrices, one to a word. Lanes 8j to 8j+7 give the rows of matrix j."""
    form = "x4.trans" if transposed else "x4"
    text = f"ldmatrix.sync.aligned.m8n8.{form}.shared.b16 {braces(0, 4)}, [$4];"
    return assemble(builder, asm(builder, text, [address], [WORD] * 4))


@primitive
def mma(builder: Builder, a: ir.Value, b: ir.Value, sums: ir.Value, dtype: np.dtype) -> ir.Value:
    """``sums + a @ b`` for 16 rows, 8 columns and 32 bytes of depth. float32 means TF32."""
    operands = f"{braces(0, 4)}, {braces(4, 4)}, {braces(8, 2)}, {braces(0, 4)}"
    text = f"mma.sync.aligned.{_MMA_FORMS[dtype]} {operands};"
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
