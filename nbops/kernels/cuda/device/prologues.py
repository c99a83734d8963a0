"""Prologues: rewriting an operand's tile in shared memory, between its copy and its multiply."""

from nbops.kernels.cuda.device.layouts import Layout
from nbops.kernels.cuda.device.shared_tile import TileChunks
from nbops.kernels.cuda.device.tile_order import Span
from nbops.kernels.cuda.device.transforms import Sink, Transform
from nbops.kernels.isa import (
    Index,
    Struct,
    Vector,
    device_function,
    load_shared,
    static_range,
    store_shared,
    tabulate,
)


class Prologue(Struct):
    """Leaves the tile as it was copied."""

    inputs: int

    @property
    def coefficients(self) -> int:
        """That a thread holds in registers."""
        return 0

    @device_function
    def apply(self, stage: Index, span: Span, k: Index, real: Index) -> None:
        return


class Rewrite(Prologue):
    """Applies a transform in place. Padding is left alone: it is zero after the transform.

    A thread takes the chunks that a ``ChunkLoader`` gives it, so it needs no barrier after those.
    """

    transform: Transform
    share: TileChunks
    layout: Layout
    last_column: Index
    is_padded: bool  # so that only the loader's bits say which chunks are real
    sink: Sink  # also gets the result, if the operand is a K-major matrix

    @property
    def coefficients(self) -> int:
        return self.transform.vectors * self.share.tile.lanes * self.share.tile.panels

    @device_function
    def apply(self, stage: Index, span: Span, k: Index, real: Index) -> None:
        share = self.share
        upcoming = tabulate(self.inputs, self.read, stage, 0)
        for chunk in static_range(share.count):
            inputs = upcoming
            if chunk + 1 < share.count:
                upcoming = tabulate(self.inputs, self.read, stage, chunk + 1)
            target, _, column, reached = share.place(chunk, span, k)
            channel = self.layout.channel(min(column, self.last_column))
            values = self.transform.apply(0, inputs, channel)
            is_real = real & (1 << chunk) != 0 if self.is_padded else reached
            store_shared(stage + target, share.tile.dtype, values, is_real)
            row = span.outer + share.position(chunk)[1]
            is_kept = span.leads & reached & (row <= share.last)
            self.sink.put(row * (self.last_column + share.tile.lanes) + column, values, is_kept)

    @device_function
    def read(self, i: Index, stage: Index, chunk: Index) -> Vector:
        tile = self.share.tile
        address = stage + i * tile.size + self.share.position(chunk)[0]
        return load_shared(address, tile.dtype, tile.lanes)
