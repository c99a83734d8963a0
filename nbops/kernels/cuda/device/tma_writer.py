"""Writing a tile of 16-bit results by TMA, which needs no addresses and waits for no store."""

from nbops.kernels.cuda.device.layouts import MatrixStack
from nbops.kernels.cuda.device.shared_tile import SharedTile
from nbops.kernels.cuda.device.tile_order import Work
from nbops.kernels.cuda.device.writer import Writer
from nbops.kernels.isa import (
    Index,
    Registers,
    Vector,
    device_function,
    fence_async_proxy,
    join,
    pack,
    portion,
    static_range,
    stmatrix,
    sync_warp,
    tabulate,
    thread_index,
    tma_store,
    tma_store_wait,
)

_BUFFERS = 2


class TmaWriter(Writer):
    """Each warp finishes its sums where they lie, and fills one slab while TMA stores another."""

    slab: SharedTile  # 16 rows of one panel
    layout: MatrixStack
    slot: int  # among the kernel's tensor maps

    @property
    def size(self) -> int:
        return self.threads // 32 * _BUFFERS * self.slab.size

    @device_function
    def write(self, sums: Registers, work: Work, scratch: Index) -> None:
        warps, slab, lane = self.warps, self.slab, thread_index() % 32
        top, left = warps.corner(thread_index() // 32)
        slabs, layout = warps.width // slab.columns, self.layout.select(work.batch)
        own = slab.offset(lane % 16, lane // 16 * 8)  # the row of a matrix that this lane names
        for number in static_range(warps.strips * slabs):
            strip, across = number // slabs, number % slabs * slab.columns
            row, column = work.row + top + strip * warps.strip_pitch, work.column + left + across
            buffer = scratch + (thread_index() // 32 * _BUFFERS + number % _BUFFERS) * slab.size
            if number == 0:  # the last tile may have ended in either buffer
                tma_store_wait(0)
            else:
                tma_store_wait(1)
            sync_warp()
            for step in static_range(0, slab.columns, 16):
                block = strip * warps.blocks_across + (across + step) // 8
                blocks = sums[block], sums[block + 1]
                words = join(tabulate(4, self.finish_pair, blocks, row, column + step))
                stmatrix(buffer + slab.moved(own, 0, step), words)
            fence_async_proxy()
            sync_warp()
            if lane == 0:
                tma_store(self.slot, layout.box(row, column)[0], buffer)

    @device_function
    def finish_pair(
        self, i: Index, blocks: tuple[Vector, Vector], top: Index, left: Index
    ) -> Vector:
        """This thread's word of matrix ``i``: each block's upper half, then its lower."""
        lane = thread_index() % 32
        place = self.destination.place(
            top + i % 2 * 8 + lane // 4, left + i // 2 * 8 + lane % 4 * 2
        )
        values = self.epilogue.values(portion(blocks[i // 2], i % 2 * 2, 2), place)
        return pack(values, self.slab.dtype)

    @device_function
    def end(self, first: Work, scratch: Index) -> None:
        tma_store_wait(0)
