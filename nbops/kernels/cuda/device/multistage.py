"""The multistage main loop: a pipeline of shared-memory stages, filled by cp.async."""

from nbops.kernels.cuda.device.kernel import Kernel
from nbops.kernels.cuda.device.loaders import ChunkLoader, Loader
from nbops.kernels.cuda.device.multipliers import Multiplier
from nbops.kernels.cuda.device.tile_order import Span, TileOrder, Work
from nbops.kernels.cuda.device.writer import Writer
from nbops.kernels.isa import (
    Index,
    Registers,
    Struct,
    barrier,
    block_index,
    cp_async_commit,
    cp_async_wait,
    device_function,
    registers,
    shared_memory,
    since_sm80,
    static_range,
    zeros,
)


class Feed(Struct):
    """Both operands of one unit of work. A stage holds A's tile, then B's."""

    a: Loader
    b: Loader
    a_span: Span
    b_span: Span
    start: Index
    stop: Index

    @device_function
    def start_copies(self, stage: Index, k: Index, arrival: Index, drives_tma: bool) -> Index:
        """Returns the bits that ``transform`` needs. TMA reports to the barrier ``arrival``."""
        a_real = self.a.start(stage, self.a_span, k, arrival, drives_tma)
        b_real = self.b.start(stage + self.a.size, self.b_span, k, arrival, drives_tma)
        return a_real | (b_real << self.a.chunks)

    @device_function
    def transform(self, stage: Index, k: Index, real: Index) -> None:
        self.a.prologue.apply(stage, self.a_span, k, real)
        self.b.prologue.apply(stage + self.a.size, self.b_span, k, real >> self.a.chunks)


class TiledKernel(Kernel):
    """The skeleton that GEMM and all three convolutions share."""

    order: TileOrder
    a: Loader
    b: Loader
    writer: Writer
    stages: int

    @property
    def stage_bytes(self) -> int:
        return self.a.size + self.b.size

    @property
    def ring_bytes(self) -> int:
        return self.stages * self.stage_bytes

    def rejection(self) -> str | None:
        for loader in (self.a, self.b):
            if isinstance(loader, ChunkLoader) and loader.tile.rows % loader.share.rows_per_pass:
                return "an operand's tile has fewer chunks than there are threads to copy them"
        if self.a.chunks + self.b.chunks > 30:
            return "a thread would copy more than 30 chunks a step"
        return None

    @device_function
    def feed(self, work: Work) -> Feed:
        a, b = self.a.select(work.batch), self.b.select(work.batch)
        stop = min(work.stop, a.layout.depth(work.stop))
        spans = Span(work.row, stop, work.column == 0), Span(work.column, stop, work.row == 0)
        return Feed(a, b, spans[0], spans[1], work.start, stop)


@device_function
def _push(queue: Registers, length: Index, value: Index) -> None:
    """Drop the oldest entry and append ``value``."""
    for position in static_range(length - 1):
        queue[position] = queue[position + 1]
    queue[length - 1] = value


class MultistageKernel(TiledKernel):
    """One block per unit of work, in which every warp both copies and multiplies."""

    multiplier: Multiplier

    @property
    def threads(self) -> int:
        return self.writer.warps.threads

    @property
    def shared_bytes(self) -> int:
        return max(self.ring_bytes, self.writer.size)

    @property
    def blocks(self) -> int:
        return self.order.count

    @property
    def ahead(self) -> int:
        return self.stages - 1

    @property
    def in_flight(self) -> int:
        """Stages that may still be arriving when the next one is needed."""
        return self.stages - 2

    @device_function
    def run(self) -> None:
        work = self.order.work(block_index())
        self.writer.prefetch(work)
        sums = registers(self.writer.warps.blocks, zeros(self.writer.warps.dtype, 4))
        self.accumulate(sums, self.feed(work))
        # The writer reuses the ring, which copies past the end may still be filling with zeros.
        if since_sm80():
            cp_async_wait(0)
        barrier(0, self.threads)
        self.writer.begin(shared_memory())
        self.writer.write(sums, work, shared_memory())
        self.writer.end(work, shared_memory())

    @device_function
    def accumulate(self, sums: Registers, feed: Feed) -> None:
        ring, depth, multiplier = shared_memory(), self.a.tile.depth, self.multiplier
        real = registers(self.ahead, 0)
        for step in static_range(self.ahead):
            real[step] = self.fetch(feed, ring + step * self.stage_bytes, feed.start + step * depth)
        self.publish(feed, ring, feed.start, real[0])

        last = self.ahead * self.stage_bytes
        reading, free = 0, last
        fragments = multiplier.load(ring, ring + self.a.size, 0)
        for k in range(feed.start, feed.stop, depth):
            for piece in static_range(multiplier.slices):
                # Fragments are loaded one slice early, so the last slice opens the next stage.
                following = (piece + 1) % multiplier.slices
                if following == 0:
                    reading, free = 0 if reading == last else reading + self.stage_bytes, reading
                    self.publish(feed, ring + reading, k + depth, real[0])
                stage = ring + reading
                upcoming = multiplier.load(stage, stage + self.a.size, following * multiplier.depth)
                if piece == 0:
                    _push(real, self.ahead, self.fetch(feed, ring + free, k + self.ahead * depth))
                multiplier.multiply(sums, fragments)
                fragments = upcoming

    @device_function
    def fetch(self, feed: Feed, stage: Index, k: Index) -> Index:
        real = feed.start_copies(stage, k, 0, False)
        if since_sm80():
            cp_async_commit()
        return real

    @device_function
    def publish(self, feed: Feed, stage: Index, k: Index, real: Index) -> None:
        """Make the oldest stage readable by all. The same barrier frees the one just read."""
        if since_sm80():
            cp_async_wait(self.in_flight)
        feed.transform(stage, k, real)
        barrier(0, self.threads)
