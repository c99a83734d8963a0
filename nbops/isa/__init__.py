"""Building blocks for a numba.cuda kernel of your own: tiles, and bare instructions.

All but ``static_range`` need sm_80 or later. See docs/tiles.md.
"""

# ruff: noqa: E402
from nbops.runtime.toolchain.compiler import require_toolchain

require_toolchain()

from nbops.isa.arithmetic import full, indices, where
from nbops.isa.copies import copy, load, shared_tile, store
from nbops.isa.hopper import mbarriers, tensor_map, tma_load, tma_store
from nbops.isa.instructions import (
    cp_async,
    cp_async_commit,
    cp_async_wait,
    ldmatrix,
    mma,
    static_range,
)
from nbops.isa.products import dot, wgmma, wgmma_wait

__all__ = [
    "copy",
    "cp_async",
    "cp_async_commit",
    "cp_async_wait",
    "dot",
    "full",
    "indices",
    "ldmatrix",
    "load",
    "mbarriers",
    "mma",
    "shared_tile",
    "static_range",
    "store",
    "tensor_map",
    "tma_load",
    "tma_store",
    "wgmma",
    "wgmma_wait",
    "where",
]
