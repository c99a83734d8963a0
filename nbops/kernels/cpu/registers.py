"""The micro-kernel's tile of accumulators, sized for the host's vector registers."""

import functools
import platform
from typing import NamedTuple

from nbops.runtime.cpu import cpu_jit

TILE_ROWS = 6


class Registers(NamedTuple):
    vector_bytes: int
    tile_vectors: int  # to a row: 6 x 2 accumulators suit 16 registers, and 6 x 4 suit 32

    def tile_columns(self, itemsize: int) -> int:
        return self.tile_vectors * self.vector_bytes // itemsize


AVX512 = Registers(64, 4)
AVX2 = Registers(32, 2)
NEON = Registers(16, 4)
SSE = Registers(16, 2)


@functools.cache
def host() -> Registers:
    if platform.machine().lower() in ("aarch64", "arm64"):
        return NEON
    features = cpu_jit.host_features()
    if "avx512f" in features:
        return AVX512
    return AVX2 if "avx" in features else SSE
