"""Hopper's warp-specialised main loop, in which each warpgroup has one job.

One loads, a second runs the prologues if there are any, and two multiply with wgmma. Blocks are
persistent, and the ring of stages runs on from tile to tile. A stage goes round three mbarriers:

    empty -> loader -> landed -> transformer -> full -> consumers -> empty

The two consumers either share a tile, or play ping-pong: they take turns with whole tiles, so that
one's epilogue runs while the other multiplies.
"""

import numpy as np

from nbops.kernels.cuda.device.layouts import MatrixStack
from nbops.kernels.cuda.device.loaders import WARPGROUP, ChunkLoader, TmaLoader
from nbops.kernels.cuda.device.multistage import TiledKernel
from nbops.kernels.cuda.device.prologues import Rewrite
from nbops.kernels.cuda.device.shared_tile import WIDEST_SWIZZLE
from nbops.kernels.isa import (
    MBARRIER_BYTES,
    Index,
    Registers,
    Struct,
    barrier,
    block_count,
    block_index,
    claim_registers,
    cluster_sync,
    cp_async_commit,
    cp_async_wait,
    device_function,
    fence_async_proxy,
    give_up_registers,
    is_elected,
    mbarrier_arrive,
    mbarrier_arrive_after_copies,
    mbarrier_arrive_in,
    mbarrier_init,
    mbarrier_wait,
    pin,
    registers,
    shared_memory,
    static_range,
    sync_warp,
    thread_index,
    unset_registers,
    warp_index,
    wgmma,
    wgmma_commit,
    wgmma_fence,
    wgmma_wait,
    zeros,
)
from nbops.runtime.devices.gpu_specs import REGISTERS_PER_SM

CONSUMERS = 2
PING_PONG = (4, 1)  # the warps of a tile that one warpgroup has to itself
_LOADER = CONSUMERS  # its warpgroup's number


class Cursor(Struct):
    """A place in the ring. The parity flips with each lap."""

    stage: Index
    parity: Index


class WarpSpecialisedKernel(TiledKernel):
    blocks: Index
    patience: int  # nanoseconds after which a wait gives up; 0 for never

    arch_suffix = "a"

    @property
    def cluster(self) -> int:  # type: ignore[override]
        return self.order.cluster

    @property
    def teams(self) -> int:
        """How many tiles a block works on at once."""
        return self.writer.teams

    @property
    def copies(self) -> bool:
        """Whether the loader's threads all copy by cp.async, or one of them drives TMA."""
        return any(isinstance(loader, ChunkLoader) for loader in (self.a, self.b))

    @property
    def transforms(self) -> bool:
        return any(isinstance(loader.prologue, Rewrite) for loader in (self.a, self.b))

    @property
    def threads(self) -> int:
        return (CONSUMERS + 1 + self.transforms) * WARPGROUP

    @property
    def launch_bounds(self) -> tuple[int, ...]:
        return self.threads, 1  # ptxas ignores setmaxnreg without the 1

    @property
    def barriers_start(self) -> int:
        return self.ring_bytes + self.writer.size

    @property
    def shared_bytes(self) -> int:
        return self.barriers_start + (3 * self.stages + CONSUMERS) * MBARRIER_BYTES

    @property
    def loader_arrivals(self) -> int:
        return WARPGROUP * self.copies + sum(isinstance(x, TmaLoader) for x in (self.a, self.b))

    @property
    def consumer_arrivals(self) -> int:
        """A multicast refills a stage in every block of the cluster, so all must be done."""
        return self.writer.warps.threads // 32 * self.cluster

    @property
    def loader_registers(self) -> int:
        is_plain = all(isinstance(loader.layout, MatrixStack) for loader in (self.a, self.b))
        return 88 if self.copies else 24 if self.transforms and is_plain else 40

    @property
    def transformer_registers(self) -> int:
        return 88 if self.a.prologue.coefficients + self.b.prologue.coefficients <= 32 else 104

    @property
    def consumer_registers(self) -> int:
        at_launch = REGISTERS_PER_SM // self.threads // 8 * 8 * self.threads // WARPGROUP
        others = self.loader_registers + self.transforms * self.transformer_registers
        return (at_launch - others) // CONSUMERS // 8 * 8

    @property
    def width(self) -> int:
        """Of one wgmma. ptxas wants it to fit the 128 registers that four warpgroups start with."""
        return 128 if self.transforms and self.writer.warps.width > 192 else self.writer.warps.width

    @property
    def forms(self) -> tuple[tuple[np.dtype, bool, int], ...]:
        """What wgmma must know of each operand."""
        return tuple((x.tile.dtype, x.tile.k_major, x.tile.swizzle) for x in (self.a, self.b))

    def rejection(self) -> str | None:
        warps = self.writer.warps
        if (warps.warps_m, warps.warps_n) not in ((8, 1), (4, 2), PING_PONG):
            return "wgmma needs 8x1, 4x2 or 4x1 warps"
        if self.a.tile.depth * self.a.tile.itemsize != WIDEST_SWIZZLE:
            return f"wgmma's tiles are {WIDEST_SWIZZLE} bytes deep"
        if not 64 <= warps.width <= 256 or warps.tile_m > 256:
            return "wgmma needs 64 to 256 columns per warpgroup, and at most 256 rows"
        if warps.width % self.width:
            return f"beside a prologue, wgmma cannot be {warps.width} wide"
        if self.stages < 3:
            return "wgmma needs at least 3 stages"
        if self.cluster > 1 and not isinstance(self.b, TmaLoader):
            return "a cluster shares its tile of B by TMA, which cannot load this one"
        if any(getattr(loader.prologue, "is_padded", False) for loader in (self.a, self.b)):
            return "wgmma's prologues take plain matrices"
        return super().rejection()

    @device_function
    def mbarrier(self, number: Index) -> Index:
        return shared_memory() + self.barriers_start + number * MBARRIER_BYTES

    @device_function
    def empty(self, stage: Index) -> Index:
        return self.mbarrier(stage)

    @device_function
    def landed(self, stage: Index) -> Index:
        return self.mbarrier(self.stages + stage)

    @device_function
    def full(self, stage: Index) -> Index:
        return self.mbarrier(2 * self.stages + stage) if self.transforms else self.landed(stage)

    @device_function
    def turn(self, team: Index) -> Index:
        return self.mbarrier(3 * self.stages + team)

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
            self.initialise_barriers()
        if self.cluster > 1:
            cluster_sync()
        else:
            barrier(0, self.threads)

        warp = warp_index()
        warpgroup = warp // 4
        if warpgroup < CONSUMERS:
            claim_registers(self.consumer_registers)
            self.consume(warpgroup)
        elif (warpgroup == _LOADER) | (not self.transforms):
            give_up_registers(self.loader_registers)
            drives_tma = (warp % 4 == 0) & is_elected()
            if self.copies:
                self.load(drives_tma)
            elif drives_tma:
                self.load(True)
        else:
            give_up_registers(self.transformer_registers)
            self.transform()
        if self.cluster > 1:  # the other blocks may yet arrive at this one's barriers
            sync_warp()
            cluster_sync()

    @device_function
    def initialise_barriers(self) -> None:
        for stage in static_range(self.stages):
            mbarrier_init(self.empty(stage), self.consumer_arrivals)
            mbarrier_init(self.landed(stage), self.loader_arrivals)
            if self.transforms:
                mbarrier_init(self.full(stage), WARPGROUP)
        for team in static_range(self.teams):
            mbarrier_init(self.turn(team), 4)
        fence_async_proxy()

    @device_function
    def load(self, drives_tma: bool) -> None:
        """Never waits for a copy, so every free stage has one in flight."""
        cursor = Cursor(0, 1)  # the first lap finds every stage empty
        for unit in range(block_index(), self.order.count, block_count()):
            feed = self.feed(self.order.work(unit))
            for k in range(feed.start, feed.stop, self.a.tile.depth):
                mbarrier_wait(self.empty(cursor.stage), cursor.parity, self.patience)
                feed.start_copies(self.tiles(cursor), k, self.landed(cursor.stage), drives_tma)
                if self.copies:
                    mbarrier_arrive_after_copies(self.landed(cursor.stage))
                cursor = self.advance(cursor)
        if self.copies:
            cp_async_commit()
            cp_async_wait(0)

    @device_function
    def transform(self) -> None:
        cursor = Cursor(0, 0)
        for unit in range(block_index(), self.order.count, block_count()):
            feed = self.feed(self.order.work(unit))
            for k in range(feed.start, feed.stop, self.a.tile.depth):
                mbarrier_wait(self.landed(cursor.stage), cursor.parity, self.patience)
                feed.transform(self.tiles(cursor), k, 0)
                fence_async_proxy()
                mbarrier_arrive(self.full(cursor.stage))
                cursor = self.advance(cursor)

    @device_function
    def consume(self, warpgroup: Index) -> None:
        warps, scratch = self.writer.warps, shared_memory() + self.ring_bytes
        row, column = warps.corner(4 * warpgroup)
        a = self.a.tile.descriptor(shared_memory(), row)
        b = self.b.tile.descriptor(shared_memory() + self.a.size, column)
        team, stride = warpgroup % self.teams, block_count()
        cursor, turn_parity = Cursor(0, 0), team ^ 1  # the first team's first turn has come
        self.writer.begin(scratch)
        for unit in range(block_index() + team * stride, self.order.count, self.teams * stride):
            work = self.order.work(unit)
            feed = self.feed(work)
            self.writer.prefetch(work)
            sums = registers(warps.blocks, zeros(warps.dtype, 4))
            pin(sums)
            if self.teams > 1:
                cursor = self.skip(cursor, unit - stride) if unit >= stride else cursor
                mbarrier_wait(self.turn(team), turn_parity, self.patience)
                turn_parity ^= 1
            previous, is_held = 0, False
            for _ in range(feed.start, feed.stop, self.a.tile.depth):
                mbarrier_wait(self.full(cursor.stage), cursor.parity, self.patience)
                if self.copies & (not self.transforms):
                    fence_async_proxy()
                distance = cursor.stage * (self.stage_bytes >> 4)
                self.multiply(sums, a + distance, b + distance)
                # One step stays in flight, so the tensor cores never wait for this loop.
                wgmma_wait(1)
                self.release(previous, is_held)
                previous, is_held = cursor.stage, True
                cursor = self.advance(cursor)
            if self.teams > 1:
                mbarrier_arrive(self.turn(team ^ 1), thread_index() % 32 == 0)
            wgmma_wait(0)
            pin(sums)
            self.release(previous, is_held)
            self.writer.write(sums, work, scratch)
        self.writer.end(self.order.work(block_index()), scratch)

    @device_function
    def skip(self, cursor: Cursor, unit: Index) -> Cursor:
        """Past the stages of the other team's tile."""
        feed, depth = self.feed(self.order.work(unit)), self.a.tile.depth
        stage = cursor.stage + (feed.stop - feed.start + depth - 1) // depth
        return Cursor(stage % self.stages, cursor.parity ^ (stage // self.stages & 1))

    @device_function
    def release(self, stage: Index, is_held: bool) -> None:
        lane = thread_index() % 32
        if self.cluster > 1:
            rank = lane % self.cluster
            mbarrier_arrive_in(rank, self.empty(stage), is_held & (lane < self.cluster))
        else:
            mbarrier_arrive(self.empty(stage), is_held & (lane == 0))

    @device_function
    def multiply(self, sums: Registers, a: Index, b: Index) -> None:
        warps, a_tile, b_tile = self.writer.warps, self.a.tile, self.b.tile
        wgmma_fence()
        for k in static_range(0, a_tile.depth, 2 * a_tile.lanes):
            for strip in static_range(warps.strips):
                # The hardware swizzles the final address, so the descriptor's start is linear.
                left = a + (a_tile.at(strip * warps.strip_pitch, k) >> 4)
                for column in static_range(0, warps.width, self.width):
                    right = b + (b_tile.at(column, k) >> 4)
                    first = strip * warps.blocks_across + column // 8
                    wgmma(sums, first, self.width, (left, right), self.forms, True)
        wgmma_commit()


class Float8Kernel(WarpSpecialisedKernel):
    """wgmma keeps some 14 bits of a sum of 8-bit floats, so each stage's goes into float32 ones.

    One consumer does that adding while the other multiplies.
    """

    @property
    def width(self) -> int:
        return min(self.writer.warps.width, 128)  # a stage's own sums take registers too

    @property
    def piece_blocks(self) -> int:
        return self.width // 8

    def rejection(self) -> str | None:
        if self.teams > 1 or self.writer.warps.width % self.width:
            return "for 8-bit floats wgmma plays no ping-pong, and is 256 or at most 128 wide"
        return super().rejection()

    @device_function
    def multiply(self, sums: Registers, a: Index, b: Index) -> None:
        warps, a_tile, b_tile = self.writer.warps, self.a.tile, self.b.tile
        piece = unset_registers(self.piece_blocks, zeros(warps.dtype, 4))
        for strip in static_range(warps.strips):
            for column in static_range(0, warps.width, self.width):
                left = a + (a_tile.at(strip * warps.strip_pitch, 0) >> 4)
                right = b + (b_tile.at(column, 0) >> 4)
                pin(piece)
                wgmma_fence()
                wgmma(piece, 0, self.width, (left, right), self.forms, False)
                for chunk in static_range(2, a_tile.depth // a_tile.lanes, 2):
                    wgmma(piece, 0, self.width, (left + chunk, right + chunk), self.forms, True)
                wgmma_commit()
                wgmma_wait(0)
                pin(piece)
                first = strip * warps.blocks_across + column // 8
                for block in static_range(self.piece_blocks):
                    sums[first + block] = sums[first + block] + piece[block]
                pin(sums)  # or the adding sinks below the next piece, and needs more registers
