"""Choosing a kernel's vector width and tile size, for the CPU and for a GPU.

What decides the code depends only on sizes that are fixed, so symbolic ones never compile again.
Tiles do not depend on the number of threads either, so results are the same for any.
"""

import math
from typing import NamedTuple

from nbops.llvm import host

# Elements: few enough to add up in float32 lanes, and enough to hide a tile's set-up.
_CPU_TILE = 1 << 13
_CPU_SUMMED_ROWS = (64, 128)  # in a tile, so that partial sums are few and accurate
_FEWEST_TILES = 8
_CPU_SUMMED_WIDTH = 1 << 10
_CPU_TRANSPOSED_WIDTH = 64  # so the cache lines of a strided operand are used again
_CHEAP_KERNEL = 64  # the cost up to which two vectors at a time do not run out of registers
_LONGEST_FLOAT32_SUM = 512  # steps of one accumulator

_WARP, _LARGEST_TEAM = 32, 256
_GPU_TRIPS = 4  # for each thread, over which its set-up is spread
_GPU_THREADS = 1 << 17  # about what a large GPU runs at once
_GPU_SUMMED_ROWS = (16, 512)
_MANY_ROWS = 1024


class Needs(NamedTuple):
    """What is known of a kernel before it runs. A size that is symbolic is None."""

    width: int | None
    rows: int | None  # in all, with the batch
    itemsize: int  # of the elements that set the vectors' width
    cost: int
    folds_columns: bool
    folds_rows: bool
    sums_rows: bool  # into partial results
    sums_columns: bool
    strided: bool


class VectorShape(NamedTuple):
    lanes: int
    team: int  # 0 on the CPU
    single_trip: bool
    whole: bool

    @property
    def span(self) -> int:
        return self.lanes * max(self.team, 1)


def cpu_lanes(itemsize: int) -> int:
    return host.registers().vector_bytes // max(itemsize, 4)


def cpu_vectors(needs: Needs) -> VectorShape:
    lanes, width = cpu_lanes(needs.itemsize), needs.width
    if width and width <= lanes and needs.rows != 1:
        return VectorShape(width, 0, True, True)
    if needs.rows == 1 and not (needs.folds_columns or needs.sums_columns):
        width = None  # one tail in all costs nothing, and then every size shares the kernel
    suits_pairs = not width or width % (2 * lanes) == 0 or width > 16 * lanes
    if needs.cost <= _CHEAP_KERNEL and suits_pairs:
        lanes *= 2
    return VectorShape(lanes, 0, width == lanes, width is not None and width % lanes == 0)


def is_long_sum(length: int | None, per_step: int) -> bool:
    return length is None or length > _LONGEST_FLOAT32_SUM * per_step


def cpu_tile(needs: Needs, vectors: VectorShape, height: int, width: int) -> tuple[int, int]:
    """Choose the rows and columns of a tile. A folded axis is never cut, whatever this says."""
    if needs.folds_rows:
        return height, _rounded_up(_CPU_TILE // max(height, 1), 4 * vectors.lanes)
    if not needs.folds_columns:
        widest = _CPU_SUMMED_WIDTH if needs.sums_rows and not needs.sums_columns else _CPU_TILE
        if needs.strided and height > 1 and not needs.sums_columns:
            widest = _CPU_TRANSPOSED_WIDTH
        width = min(width, widest)
    rows = _CPU_TILE // max(width, 4)
    if needs.sums_rows:
        fewest, most = _CPU_SUMMED_ROWS
        adds_to_columns = needs.folds_columns or not needs.sums_columns
        rows = _within(rows, (min(fewest, height // _FEWEST_TILES) if adds_to_columns else 1, most))
    return max(rows, 1), max(width, 1)


def gpu_vectors(needs: Needs) -> VectorShape:
    lanes, width = 16 // max(needs.itemsize, 2), needs.width
    if needs.rows == 1 and not (needs.folds_columns or needs.sums_columns):
        return VectorShape(lanes, _LARGEST_TEAM, False, False)
    if width and needs.rows != 1:
        lanes = math.gcd(lanes, width)  # or most rows would start off a vector's boundary
    if width is not None:
        team = min(1 << (max(-(-width // lanes), 1) - 1).bit_length(), _LARGEST_TEAM)
    else:
        team = _WARP if needs.rows is None or needs.rows >= _MANY_ROWS else _LARGEST_TEAM
    fits = bool(width) and width is not None and width <= lanes * team
    single_trip = fits or needs.folds_rows or (_sums_only_rows(needs) and not needs.folds_columns)
    whole = width is not None and width % (lanes * team if single_trip else lanes) == 0
    return VectorShape(lanes, team, single_trip, whole)


def gpu_tile(needs: Needs, vectors: VectorShape, height: int, width: int) -> tuple[int, int]:
    trips = _GPU_TRIPS * (4 if needs.sums_columns else 1)
    columns = vectors.span * (1 if vectors.single_trip else trips)
    columns = max(width, 1) if needs.folds_columns else columns
    row_threads = vectors.team * -(-max(width, 1) // columns)
    rows = height * row_threads // _GPU_THREADS
    if needs.sums_rows:
        return _within(rows, _GPU_SUMMED_ROWS), columns
    return _within(rows, (1, _GPU_TRIPS if width <= vectors.span else 1)), columns


def _sums_only_rows(needs: Needs) -> bool:
    return needs.sums_rows and not needs.sums_columns


def _within(size: int, bounds: tuple[int, int]) -> int:
    return min(max(size, bounds[0]), bounds[1])


def _rounded_up(size: int, multiple: int) -> int:
    return max(-(-size // multiple), 1) * multiple
