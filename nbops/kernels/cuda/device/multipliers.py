"""A warp's multiply-accumulate, a slice of K at a time, by mma.sync or plain FMAs."""

import numpy as np

from nbops.dtypes import accumulator
from nbops.kernels.cuda.device.shared_tile import SharedTile
from nbops.kernels.isa import (
    Index,
    Registers,
    Struct,
    Vector,
    device_function,
    fma,
    join,
    ldmatrix,
    load_shared,
    mma,
    mma_as_float16,
    portion,
    round_for_mma,
    static_range,
    tabulate,
    thread_index,
    zeros,
)

Fragments = tuple[tuple[Vector, ...], tuple[Vector, ...]]


class WarpTiling(Struct):
    """How warps share a tile's sums. All main loops use the tensor cores' arrangement.

    Warps take turns with strips of 16 rows, and own a run of columns. In each 16x8 block, lane
    ``4g + q`` holds rows ``g`` and ``g + 8`` at columns ``2q`` and ``2q + 1``.
    """

    tile_m: int
    tile_n: int
    warps_m: int
    warps_n: int
    operand_dtype: np.dtype

    @property
    def dtype(self) -> np.dtype:
        return accumulator(self.operand_dtype)

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_n

    @property
    def strip_pitch(self) -> int:
        return 16 * self.warps_m

    @property
    def strips(self) -> int:
        return self.tile_m // self.strip_pitch

    @property
    def width(self) -> int:
        return self.tile_n // self.warps_n

    @property
    def blocks_across(self) -> int:
        return self.width // 8

    @property
    def blocks(self) -> int:
        return self.strips * self.blocks_across

    @device_function
    def corner(self, warp: Index) -> tuple[Index, Index]:
        """A warp's first row and column in its tile."""
        return warp % self.warps_m * 16, warp // self.warps_m % self.warps_n * self.width


class Multiplier(Struct):
    a: SharedTile
    b: SharedTile
    warps: WarpTiling

    @property
    def depth(self) -> int:
        """Of one slice."""
        raise NotImplementedError

    @property
    def slices(self) -> int:
        return self.a.depth // self.depth

    @device_function
    def load(self, a_stage: Index, b_stage: Index, k: Index) -> Fragments:
        raise NotImplementedError

    @device_function
    def multiply(self, sums: Registers, fragments: Fragments) -> None:
        raise NotImplementedError


class TensorCores(Multiplier):
    """ldmatrix and mma.sync. A fragment is 16 rows of A, or 16 columns of B, by 32 bytes of K."""

    @property
    def depth(self) -> int:
        return 2 * self.a.lanes

    @property
    def column_pairs(self) -> int:
        return self.warps.blocks_across // 2

    @device_function
    def load(self, a_stage: Index, b_stage: Index, k: Index) -> Fragments:
        row, column = self.warps.corner(thread_index() // 32)
        lane = thread_index() % 32
        a_origin, b_origin = self.a.left_origin(row, lane), self.b.right_origin(column, lane)
        pitch = self.warps.strip_pitch
        return (
            tabulate(self.warps.strips, _load_matrices, self.a, a_stage, a_origin, pitch, k),
            tabulate(self.column_pairs, _load_matrices, self.b, b_stage, b_origin, 16, k),
        )

    @device_function
    def multiply(self, sums: Registers, fragments: Fragments) -> None:
        a, b = fragments
        across = self.warps.blocks_across
        for strip in static_range(self.warps.strips):
            for step in static_range(across):
                # Zigzag, so that consecutive instructions always share an operand's registers.
                j = step if strip % 2 == 0 else across - 1 - step
                block, columns = strip * across + j, portion(b[j // 2], j % 2 * 2, 2)
                sums[block] = self.add_product(a[strip], columns, sums[block])

    @device_function
    def add_product(self, a: Vector, b: Vector, sums: Vector) -> Vector:
        return mma(a, b, sums, (self.a.dtype, self.b.dtype))


class Float8Cores(TensorCores):
    """They keep fewer bits of a sum than float32 does, so each product is added outside them."""

    @device_function
    def add_product(self, a: Vector, b: Vector, sums: Vector) -> Vector:
        return sums + mma(a, b, zeros(self.warps.dtype, 4), (self.a.dtype, self.b.dtype))


class WideningCores(TensorCores):
    """Widens 8-bit floats in registers, where mma.sync cannot take them."""

    @device_function
    def add_product(self, a: Vector, b: Vector, sums: Vector) -> Vector:
        return mma_as_float16(a, b, sums, (self.a.dtype, self.b.dtype))


@device_function
def _load_matrices(
    i: Index, tile: SharedTile, stage: Index, origin: Index, pitch: Index, k: Index
) -> Vector:
    address = stage + tile.moved(origin, i * pitch, k)
    words = ldmatrix(address, False) if tile.k_major else ldmatrix(address, True)
    return round_for_mma(words, tile.dtype)


class ScalarCores(Multiplier):
    """Plain multiply-adds: exact float32, float64, and every dtype before sm_80.

    A fragment is one row of A, or two adjacent columns of B, by a few values of K.
    """

    @property
    def depth(self) -> int:
        return min(self.a.lanes, 4)

    @property
    def rows(self) -> int:
        return 2 * self.warps.strips

    @device_function
    def load(self, a_stage: Index, b_stage: Index, k: Index) -> Fragments:
        row, column = self.warps.corner(thread_index() // 32)
        lane = thread_index() % 32
        a_origin, b_origin = self.a.at(row + lane // 4, 0), self.b.at(column + lane % 4 * 2, 0)
        return (
            tabulate(self.rows, self.load_row, a_stage, a_origin, k),
            tabulate(self.warps.blocks_across, self.load_columns, b_stage, b_origin, k),
        )

    @device_function
    def load_row(self, i: Index, stage: Index, origin: Index, k: Index) -> Vector:
        row = i // 2 * self.warps.strip_pitch + i % 2 * 8
        if self.a.k_major:
            return load_shared(stage + self.a.moved(origin, row, k), self.a.dtype, self.depth)
        return join(tabulate(self.depth, self.load_one, stage, origin, row, k))

    @device_function
    def load_one(self, i: Index, stage: Index, origin: Index, row: Index, k: Index) -> Vector:
        return load_shared(stage + self.a.moved(origin, row, k + i), self.a.dtype, 1)

    @device_function
    def load_columns(self, j: Index, stage: Index, origin: Index, k: Index) -> Vector:
        """In the order stored: by column if K-major, else by K."""
        b = self.b
        if b.k_major:
            left = load_shared(stage + b.moved(origin, 8 * j, k), b.dtype, self.depth)
            right = load_shared(stage + b.moved(origin, 8 * j + 1, k), b.dtype, self.depth)
            return join((left, right))
        return join(tabulate(self.depth, self.load_two, stage, origin, 8 * j, k))

    @device_function
    def load_two(self, i: Index, stage: Index, origin: Index, column: Index, k: Index) -> Vector:
        return load_shared(stage + self.b.moved(origin, column, k + i), self.b.dtype, 2)

    @device_function
    def multiply(self, sums: Registers, fragments: Fragments) -> None:
        a, b = fragments
        across = self.warps.blocks_across
        for k in static_range(self.depth):
            left, right = (k, k + self.depth) if self.b.k_major else (2 * k, 2 * k + 1)
            for block in static_range(self.warps.blocks):
                strip, pair = block // across, b[block % across]
                upper, lower = a[2 * strip][k], a[2 * strip + 1][k]
                rows = join((upper, upper, lower, lower))
                columns = join((pair[left], pair[right], pair[left], pair[right]))
                sums[block] = fma(rows, columns, sums[block])
