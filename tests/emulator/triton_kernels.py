"""Triton and Gluon kernels that make the compiler emit forms which its plain matmul does not."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

# Triton renamed these after 3.7.
cp_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


@triton.jit
def softmax(x, y, n, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * n + columns, columns < n, other=-float("inf"))
    exponentials = tl.exp(row - tl.max(row))
    tl.store(y + tl.program_id(0) * n + columns, exponentials / tl.sum(exponentials), columns < n)


@triton.jit
def product(a, b, c, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, TC: tl.constexpr):
    """One tile. With TC the result is stored transposed."""
    rows, columns, depth = tl.arange(0, M), tl.arange(0, N), tl.arange(0, K)
    left = tl.load(a + rows[:, None] * K + depth[None, :])
    right = tl.load(b + depth[:, None] * N + columns[None, :])
    offsets = rows[:, None] + columns[None, :] * M if TC else rows[:, None] * N + columns[None, :]
    tl.store(c + offsets, tl.dot(left, right).to(c.dtype.element_ty))


@gluon.jit
def copy_async(x, y, n, WIDTH: gl.constexpr):
    """Each thread copies WIDTH floats to shared memory, or zeros past n; others read them."""
    size: gl.constexpr = 128 * WIDTH
    tile = gl.allocate_shared_memory(gl.float32, [size], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    given = gl.arange(0, size, gl.BlockedLayout([WIDTH], [32], [4], [0]))
    cp_async(tile, x + given, given < n)
    async_copy.commit_group()
    async_copy.wait_group(0)
    spread: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    gl.store(y + gl.arange(0, size, spread), tile.load(spread))


@gluon.jit
def move_box(source, target, flat, x0, x1, x2, x3, x4):
    """Load a box at a corner. Copy it to `flat`, and by TMA to (1, ..., 1, 0) of `target`."""
    rank: gl.constexpr = len(source.block_shape)
    tile = gl.allocate_shared_memory(source.dtype, source.block_shape, source.layout)
    full = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(full, count=1)
    mbarrier.expect(full, source.block_type.nbytes)
    tma_load(source, (x0, x1, x2, x3, x4)[:rank], full, tile)
    mbarrier.wait(full, 0)
    mbarrier.invalidate(full)
    rows: gl.constexpr = source.block_type.nbytes // 64
    blocked: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])
    gl.store(_tile(flat, rows, 32, blocked), tile.reshape([rows, 32]).load(blocked))
    tma_store(target, (1, 1, 1, 1, 0)[5 - rank :], tile)
    tma.store_wait(0)


@gluon.jit
def _tile(pointer, rows: gl.constexpr, columns: gl.constexpr, layout: gl.constexpr):
    row = gl.arange(0, rows, gl.SliceLayout(1, layout))
    column = gl.arange(0, columns, gl.SliceLayout(0, layout))
    return pointer + row[:, None] * columns + column[None, :]


@gluon.jit
def warpgroup_product(
    a, b, c, keep,
    SWIZZLE: gl.constexpr, TA: gl.constexpr, TB: gl.constexpr, IN_REGISTERS: gl.constexpr,
):  # fmt: skip
    """c = a @ b + (c if keep else 0) on 64 x 64 matrices, in a chosen shared-memory layout."""
    dtype: gl.constexpr = a.dtype.element_ty
    bits: gl.constexpr = dtype.primitive_bitwidth
    blocked: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    sums: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 256 // bits])
    if IN_REGISTERS:
        left = gl.load(_tile(a, 64, 64, gl.DotOperandLayout(0, sums, 32 // bits)))
    else:
        a_layout: gl.constexpr = gl.NVMMASharedLayout(SWIZZLE, bits, 2, transposed=TA)
        left = gl.allocate_shared_memory(
            dtype, [64, 64], a_layout, gl.load(_tile(a, 64, 64, blocked))
        )
    b_layout: gl.constexpr = gl.NVMMASharedLayout(SWIZZLE, bits, 2, transposed=TB)
    right = gl.allocate_shared_memory(dtype, [64, 64], b_layout, gl.load(_tile(b, 64, 64, blocked)))
    hopper.fence_async_shared()
    total = gl.load(_tile(c, 64, 64, sums))
    total = hopper.warpgroup_mma(left, right, total, use_acc=keep != 0)
    gl.store(_tile(c, 64, 64, sums), total)


@gluon.jit
def _produce(a, b, a_tiles, b_tiles, full, empty, steps):
    """A comes by TMA and B by cp.async; both signal the stage's `full` barrier."""
    blocked: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    for step in range(steps):
        stage = step % 2
        mbarrier.wait(empty.index(stage), step // 2 & 1 ^ 1)
        mbarrier.expect(full.index(stage), a.block_type.nbytes)
        corner = [gl.program_id(0) * 128, step * 32]
        tma_load(a, corner, full.index(stage), a_tiles.index(stage))
        rows = _tile(b + step * 32 * 64, 32, 64, blocked)
        cp_async(b_tiles.index(stage), rows)
        async_copy.mbarrier_arrive(full.index(stage), increment_count=False)


@gluon.jit
def _consume(c, a_tiles, b_tiles, full, empty, steps, HALF: gl.constexpr):
    """A stage is handed back one step late, so that a product is always in flight."""
    sums: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    total = hopper.warpgroup_mma_init(gl.zeros([64, 64], gl.float32, sums))
    for step in range(steps):
        stage = step % 2
        mbarrier.wait(full.index(stage), step // 2 & 1)
        hopper.fence_async_shared()
        left = a_tiles.index(stage).slice(64 * HALF, 64)
        total = hopper.warpgroup_mma(left, b_tiles.index(stage), total, is_async=True)
        hopper.warpgroup_mma_wait(1, deps=(total,))
        mbarrier.arrive(empty.index(1 - stage), pred=step > 0)
    result = hopper.warpgroup_mma_wait(0, deps=(total,))
    gl.store(_tile(c + (2 * gl.program_id(0) + HALF) * 64 * 64, 64, 64, sums), result)


@gluon.jit
def specialized_matmul(a, b, c, longest):
    """A producer warpgroup and two consumers. Each block takes a step less than the one before."""
    steps = longest - gl.program_id(0)
    a_tiles = gl.allocate_shared_memory(gl.float16, [2, 128, 32], a.layout)
    b_tiles = gl.allocate_shared_memory(gl.float16, [2, 32, 64], gl.NVMMASharedLayout(128, 16, 2))
    full = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(2):
        mbarrier.init(full.index(stage), count=1 + 128)
        mbarrier.init(empty.index(stage), count=2)
    gl.warp_specialize(
        [
            (_consume, (c, a_tiles, b_tiles, full, empty, steps, 0)),
            (_consume, (c, a_tiles, b_tiles, full, empty, steps, 1)),
            (_produce, (a, b, a_tiles, b_tiles, full, empty, steps)),
        ],
        [4, 4],
        [232, 40],
    )


@gluon.jit
def multicast_rows(source, out, steps):
    """Each box goes to both blocks of a cluster, which store half each and then tell the first."""
    tile = gl.allocate_shared_memory(source.dtype, source.block_shape, source.layout)
    full, empty = mbarrier.allocate_mbarrier(), mbarrier.allocate_mbarrier()
    mbarrier.init(full, count=1)
    mbarrier.init(empty, count=2)
    halves: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0], cga_layout=[[1, 0]])
    for step in range(steps):
        top = (gl.program_id(0) * steps + step) * 32
        mbarrier.wait(empty, step & 1 ^ 1)
        mbarrier.expect(full, source.nbytes_per_cta)
        tma_load(source, [top, 0], full, tile, multicast=True)
        mbarrier.wait(full, step & 1)
        gl.store(_tile(out + top * 64, 32, 64, halves), tile.load(halves))
        mbarrier.arrive(empty)
        mbarrier.arrive(empty, from_cta=0)


@gluon.jit
def exchange_halves(x, y):
    """Two blocks load half the rows each, and store half the columns, by remote loads."""
    rows: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0], cga_layout=[[1, 0]])
    columns: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0], cga_layout=[[0, 1]])
    values = gl.load(_tile(x, 16, 64, rows))
    gl.store(_tile(y, 16, 64, columns), gl.convert_layout(values, columns))


@gluon.jit
def load_pixels(source, flat, n, h, w, c, down, right):
    tile = gl.allocate_shared_memory(source.dtype, source.block_shape, source.layout)
    full = mbarrier.allocate_mbarrier()
    mbarrier.init(full, count=1)
    mbarrier.expect(full, source.block_type.nbytes)
    tma.async_load_im2col(source, [n, h, w, c], [down.to(gl.int16), right.to(gl.int16)], full, tile)
    mbarrier.wait(full, 0)
    blocked: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    gl.store(_tile(flat, 16, 64, blocked), tile.load(blocked))
