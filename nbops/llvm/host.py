"""This machine's processor: LLVM's name for it, its features and its vector registers."""

import functools
import platform
from typing import Any, NamedTuple

CACHE_LINE = 64  # bytes
TILE_ROWS = 6  # of the micro-kernel's accumulators


class VectorRegisters(NamedTuple):
    """The width of a SIMD register, and how many of them make a row of the micro-kernel's tile."""

    vector_bytes: int
    tile_vectors: int  # 6 x 2 accumulators suit 16 registers, and 6 x 4 suit 32

    def tile_columns(self, itemsize: int) -> int:
        return self.tile_vectors * self.vector_bytes // itemsize


AVX512 = VectorRegisters(64, 4)
AVX2 = VectorRegisters(32, 2)
NEON = VectorRegisters(16, 4)
SSE = VectorRegisters(16, 2)


@functools.cache
def binding() -> Any:
    """Load ``llvmlite.binding``, ready to generate code for this processor."""
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


@functools.cache
def target() -> tuple[str, str, str]:
    """Return LLVM's target triple, processor name and feature string."""
    llvm = binding()
    try:
        flags = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on some systems, and goes by the name
        flags = ""
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), flags


def has_feature(name: str) -> bool:
    """Whether the processor has a feature that LLVM names, such as ``"avx2"``."""
    return f"+{name}" in target()[2].split(",")


@functools.cache
def registers() -> VectorRegisters:
    if platform.machine().lower() in ("aarch64", "arm64"):
        return NEON
    return AVX512 if has_feature("avx512f") else AVX2 if has_feature("avx") else SSE


@functools.cache
def converts_float16() -> bool:
    return registers() == NEON or has_feature("f16c")
