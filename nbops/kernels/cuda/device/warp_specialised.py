"""Hopper's warp-specialised main loop: one producer warpgroup, and two consumers using wgmma.

Blocks are persistent and the ring runs on from tile to tile, so the next tile's loads overlap this
one's epilogue. Each stage has a ``full`` barrier for consumers and an ``empty`` one for producers.
"""

from nbops.kernels.cuda.device.epilogues import ReluBackward
from nbops.kernels.cuda.device.loaders import Loader, TransformingLoader
from nbops.kernels.cuda.device.multistage import Feed, TiledKernel, push
from nbops.kernels.cuda.device.shared_tile import WIDEST_SWIZZLE, SharedTile
from nbops.kernels.isa import (
    MBARRIER_BYTES,
    Index,
    Registers,
    Struct,
    barrier,
    block_count,
    block_index,
    claim_registers,
    cp_async_commit,
    cp_async_wait,
    device_function,
    fence_async_proxy,
    give_up_registers,
    mbarrier_arrive,
    mbarrier_init,
    mbarrier_wait,
    pin,
    registers,
    shared_memory,
    static_range,
    thread_index,
    warpgroup_index,
    wgmma,
    wgmma_commit,
    wgmma_fence,
    wgmma_wait,
    zeros,
)

WARPGROUP = 128
CONSUMERS = 2
_ISSUED = 1 << 30  # above every chunk's bit
_LAUNCH_REGISTERS = 168  # the register file, shared evenly by three warpgroups


class Cursor(Struct):
    """A place in the ring. The parity flips with each lap."""

    stage: Index
    parity: Index


class WarpSpecialisedKernel(TiledKernel):
    blocks: Index
    patience: int  # nanoseconds after which a wait gives up; 0 for never

    threads = (CONSUMERS + 1) * WARPGROUP
    arch_suffix = "a"

    @property
    def launch_bounds(self) -> tuple[int, ...]:
        return self.threads, 1  # ptxas ignores setmaxnreg without the 1

    @property
    def barriers_start(self) -> int:
        return self.ring_bytes + self.writer.size

    @property
    def shared_bytes(self) -> int:
        return self.barriers_start + 2 * self.stages * MBARRIER_BYTES

    @property
    def copies(self) -> bool:
        """Whether the producers copy with cp.async, or one of them drives TMA for both operands."""
        return isinstance(self.a, Loader) or isinstance(self.b, Loader)

    @property
    def transforms(self) -> bool:
        return isinstance(self.a, TransformingLoader) or isinstance(self.b, TransformingLoader)

    @property
    def producer_arrivals(self) -> int:
        return WARPGROUP * self.copies + sum(not isinstance(x, Loader) for x in (self.a, self.b))

    @property
    def lag(self) -> int:
        """Steps from a cp.async to its hand-over. Any longer and consumers would stall on it."""
        return self.stages - 2

    @property
    def in_flight(self) -> int:
        return self.lag - 1

    @property
    def trades_registers(self) -> bool:
        return 4 * self.writer.warps.blocks > 64 or isinstance(self.writer.epilogue, ReluBackward)

    @property
    def consumer_registers(self) -> int:
        return 200 if self.copies else 232

    @property
    def producer_registers(self) -> int:
        return (CONSUMERS + 1) * _LAUNCH_REGISTERS - CONSUMERS * self.consumer_registers

    def rejection(self) -> str | None:
        warps = self.writer.warps
        if (warps.warps_m, warps.warps_n) not in ((8, 1), (4, 2)):
            return "wgmma needs two warpgroups: 8x1 or 4x2 warps"
        if self.a.tile.depth * self.a.tile.itemsize != WIDEST_SWIZZLE:
            return f"wgmma's tiles are {WIDEST_SWIZZLE} bytes deep"
        if not 64 <= warps.width <= 256 or warps.tile_m > 256:
            return "wgmma needs 64 to 256 columns per warpgroup, and at most 256 rows"
        if self.stages < 3:
            return "wgmma needs at least 3 stages"
        return super().rejection()

    @device_function
    def full(self, stage: Index) -> Index:
        return shared_memory() + self.barriers_start + stage * MBARRIER_BYTES

    @device_function
    def empty(self, stage: Index) -> Index:
        return self.full(self.stages + stage)

    @device_function
    def tiles(self, cursor: Cursor) -> Index:
        return shared_memory() + cursor.stage * self.stage_bytes

    @device_function
    def advance(self, cursor: Cursor) -> Cursor:
        if cursor.stage == self.stages - 1:
            return Cursor(0, cursor.parity ^ 1)
        return Cursor(cursor.stage + 1, cursor.parity)

    @device_function
    def run(self) -> None:
        if thread_index() == 0:
            for stage in static_range(self.stages):
                mbarrier_init(self.full(stage), self.producer_arrivals)
                mbarrier_init(self.empty(stage), self.consumer_warps)
            fence_async_proxy()
        barrier(0, self.threads)

        warpgroup = warpgroup_index()
        if warpgroup == CONSUMERS:
            if self.trades_registers:
                give_up_registers(self.producer_registers)
            if self.copies | (thread_index() % WARPGROUP == 0):
                self.produce()
        else:
            if self.trades_registers:
                claim_registers(self.consumer_registers)
            self.consume(warpgroup)

    @property
    def consumer_warps(self) -> int:
        return CONSUMERS * WARPGROUP // 32

    @device_function
    def produce(self) -> None:
        depth = self.a.tile.depth
        filling, landing = Cursor(0, 1), Cursor(0, 0)  # the first lap finds every stage empty
        pending = registers(self.lag, 0)
        for unit in range(block_index(), self.order.count, block_count()):
            feed = self.feed(self.order.work(unit))
            # Copies stay in flight into the next tile, unless they need this tile's transform.
            drains = self.copies & (self.transforms | (unit + block_count() >= self.order.count))
            for k in range(feed.start, feed.stop + (self.lag * depth if drains else 0), depth):
                if self.copies & (pending[0] != 0):
                    self.hand_over(feed, landing, k - self.lag * depth, pending[0])
                    landing = self.advance(landing)
                issued = 0
                if k < feed.stop:
                    mbarrier_wait(self.empty(filling.stage), filling.parity, self.patience)
                    issued = _ISSUED | feed.start_copies(
                        self.tiles(filling), k, self.full(filling.stage)
                    )
                    filling = self.advance(filling)
                if self.copies:
                    cp_async_commit()
                    push(pending, self.lag, issued)

    @device_function
    def hand_over(self, feed: Feed, cursor: Cursor, k: Index, real: Index) -> None:
        cp_async_wait(self.in_flight)
        feed.finish_copies(self.tiles(cursor), k, real)
        fence_async_proxy()
        mbarrier_arrive(self.full(cursor.stage))

    @device_function
    def consume(self, warpgroup: Index) -> None:
        warps = self.writer.warps
        row, column = warps.corner(4 * warpgroup)
        a = _descriptor(self.a.tile, shared_memory(), row)
        b = _descriptor(self.b.tile, shared_memory() + self.a.size, column)
        leader = thread_index() % 32 == 0
        cursor = Cursor(0, 0)
        for unit in range(block_index(), self.order.count, block_count()):
            work = self.order.work(unit)
            feed = self.feed(work)
            sums = registers(warps.blocks, zeros(warps.dtype, 4))
            pin(sums)
            previous, releases = 0, False
            for _ in range(feed.start, feed.stop, self.a.tile.depth):
                mbarrier_wait(self.full(cursor.stage), cursor.parity, self.patience)
                distance = cursor.stage * (self.stage_bytes >> 4)
                self.multiply(sums, a + distance, b + distance)
                # One step stays in flight, so the tensor cores never wait for this loop.
                wgmma_wait(1)
                mbarrier_arrive(self.empty(previous), releases)
                previous, releases = cursor.stage, leader
                cursor = self.advance(cursor)
            wgmma_wait(0)
            pin(sums)
            mbarrier_arrive(self.empty(previous), releases)
            self.writer.write(sums, work, shared_memory() + self.ring_bytes)

    @device_function
    def multiply(self, sums: Registers, a: Index, b: Index) -> None:
        warps, a_tile, b_tile = self.writer.warps, self.a.tile, self.b.tile
        k_major = a_tile.k_major, b_tile.k_major
        wgmma_fence()
        for k in static_range(0, a_tile.depth, 2 * a_tile.lanes):
            for strip in static_range(warps.strips):
                # The hardware swizzles the final address, so the descriptor's start is linear.
                left = a + (a_tile.at(strip * warps.strip_pitch, k) >> 4)
                right = b + (b_tile.at(0, k) >> 4)
                first = strip * warps.blocks_across
                wgmma(sums, first, warps.width, a_tile.dtype, (left, right), k_major)
        wgmma_commit()


@device_function
def _descriptor(tile: SharedTile, start: Index, outer: Index) -> Index:
    """A descriptor's lower word: the address, and the distance between panels, in chunks."""
    address = (start + tile.at(outer, 0)) & 0x3FFFF
    return (address >> 4) | (tile.panel_bytes >> 4 << 16)
