"""The instructions and types that the GPU kernels are written in. All PTX text is in here."""

# ruff: noqa: E402, F401
from typing import Any

from nbops.runtime.toolchain.compiler import require_toolchain

require_toolchain()

from nbops.kernels.isa.arithmetic import (
    as_integer,
    erf,
    fast_reciprocal,
    fma,
    from_bits,
    is_nan,
    join,
    length,
    like,
    multiply_high,
    opaque,
    portion,
    registers,
    relu,
    rsqrt,
    scalar,
    to_bits,
    to_float,
    unset_registers,
    where,
    within,
    zeros,
)
from nbops.kernels.isa.hopper import (
    MBARRIER_BYTES,
    claim_registers,
    cluster_sync,
    declare_hopper_features,
    fence_async_proxy,
    give_up_registers,
    is_elected,
    mbarrier_arrive,
    mbarrier_arrive_after_copies,
    mbarrier_arrive_in,
    mbarrier_expect,
    mbarrier_init,
    mbarrier_wait,
    pin,
    stmatrix,
    tma_load,
    tma_store,
    tma_store_wait,
    warp_index,
    wgmma,
    wgmma_commit,
    wgmma_fence,
    wgmma_wait,
)
from nbops.kernels.isa.loops import static_range, tabulate
from nbops.kernels.isa.memory import (
    CHUNK,
    cp_async,
    cp_async_commit,
    cp_async_wait,
    gather,
    load,
    load_bytes,
    load_constant,
    load_shared,
    load_words,
    prefetch,
    scatter,
    shared_memory,
    store,
    store_bytes,
    store_shared,
    store_words,
)
from nbops.kernels.isa.packing import pack, unpack
from nbops.kernels.isa.structs import Buffer, Index, Struct, device_function, with_field
from nbops.kernels.isa.tensor_cores import ldmatrix, mma, mma_as_float16, round_for_mma
from nbops.kernels.isa.threads import (
    barrier,
    block_count,
    block_index,
    shuffle_xor,
    shuffle_xor_among,
    since_sm80,
    sync_warp,
    thread_index,
)

# What device code's annotations mean; only Numba can check them.
Pointer = Any
Vector = Any
Registers = Any
