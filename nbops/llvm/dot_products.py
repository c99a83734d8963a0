"""x86's dot products, which multiply the two or four narrow elements in each 32-bit lane."""

from typing import NamedTuple

from nbops.llvm import host


class DotProduct(NamedTuple):
    instruction: str
    members: int  # of a lane
    is_integer: bool = True
    offset: int = 0  # added to the left operand, which the instruction takes to be unsigned


BFLOAT16_PAIRS = DotProduct("vdpbf16ps", 2, is_integer=False)
INT16_PAIRS = DotProduct("vpmaddwd", 2)
INT8_QUADS = DotProduct("vpdpbusd", 4, offset=128)


def best_for(dtype_name: str) -> DotProduct | None:
    """This processor's, if it has one that is quicker than multiplying in float32."""
    is_wide, has = host.registers() == host.AVX512, host.has_feature
    if not has("avx512bw" if is_wide else "avx2") or host.registers().vector_bytes < 32:
        return None
    if dtype_name == "int8":
        return INT8_QUADS if has("avx512vnni" if is_wide else "avxvnni") else INT16_PAIRS
    # Those with AMX keep the instruction only as a slow sequence of others.
    has_pairs = is_wide and has("avx512bf16") and not has("amx-bf16")
    return BFLOAT16_PAIRS if dtype_name == "bfloat16" and has_pairs else None
