"""Cutting a matmul into tasks for the threads, and sizing their scratch memory."""

import array
import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from nbops.kernels.cpu.config import CpuConfig
from nbops.kernels.cpu.descriptors import BLOCK_ROWS, PLANES, STAGED_ROWS, MatmulTask
from nbops.llvm import host
from nbops.llvm.host import TILE_ROWS

ELEMENTS_PER_TASK = 1 << 19  # whole huge pages, so that two threads seldom fault on the same one
_DEPTH_UNIT = 16  # blocks of the depth start on whole vectors
# Rough costs, in multiply-adds, for choosing how to cut a product into tasks.
_PACKING_COST = {"tiled": 12, "winograd": 20}  # of an element
_SUMMING_COST = 24  # of an element of a split output
_TASK_COST = 200_000
_STEP_COST = 750_000  # enough to hide the start of a step, and the latency of its prefetches


class TaskPlan(NamedTuple):
    """The tasks of an M x N x K product."""

    tasks: list[array.array]  # the words of each
    row_blocks: int  # each has its own sums
    splits: int  # of the depth; each has its own output
    scratch: int  # elements for each thread


def vector_pitch(channels: int) -> int:
    """Pad a channel count, so that a whole register can be read at any channel."""
    return _round_up(channels, 16) + 16


@functools.lru_cache(maxsize=1024)
def plan_rows(m: int, n: int) -> TaskPlan:
    """Cut an elementwise kernel into tasks of whole rows."""
    rows = max(ELEMENTS_PER_TASK // n, 1)
    tasks = [MatmulTask(*cut, 0, n) for cut in even_cuts(m, -(-m // rows), 1)]
    return TaskPlan(records(tasks), len(tasks), 1, 0)


def records(tasks: list[MatmulTask]) -> list[array.array]:
    return [array.array("q", task) for task in tasks]


@functools.lru_cache(maxsize=1024)
def plan(
    config: CpuConfig, dtype: np.dtype, m: int, n: int, k: int, workers: int, split_size: int = 0
) -> TaskPlan:
    """Cut a matmul into tasks. Given ``split_size``, the output's size, it may use split-K."""
    width = host.registers().tile_columns(dtype.itemsize)
    row_parts, column_parts, splits = _parts(config, width, m, n, k, split_size > 0, workers)
    row_cuts, column_cuts = even_cuts(m, row_parts, TILE_ROWS), even_cuts(n, column_parts, width)
    depth_cuts = even_cuts(k, splits, _DEPTH_UNIT)
    depth = max(max(size for _, size in depth_cuts), 1)
    block = _round_up(-(-depth // -(-depth // config.depth)), _DEPTH_UNIT)
    row_cost = max(size for _, size in column_cuts) * block
    blocks = min(_round_up(-(-_STEP_COST // row_cost), TILE_ROWS), BLOCK_ROWS), block
    tasks = [
        MatmulTask(
            *rows, *columns, *depths, *blocks, split * split_size, slot * 4 * vector_pitch(n)
        )
        for split, depths in enumerate(depth_cuts)
        for slot, rows in enumerate(row_cuts)
        for columns in column_cuts
    ]
    rows, columns = max(task.rows for task in tasks), max(task.columns for task in tasks)
    scratch = _scratch_size(config.algorithm, width, rows, columns, block)
    return TaskPlan(records(tasks), len(row_cuts), len(depth_cuts), scratch)


def _parts(
    config: CpuConfig, width: int, m: int, n: int, k: int, may_split: bool, workers: int
) -> tuple[int, ...]:
    """Into how many parts to cut the rows, the columns and the depth, to finish soonest."""

    def counts(size: int, block: int, unit: int) -> range:
        most = -(-size // unit)
        least = min(-(-size // block), most)
        return range(least, min(least + workers, most + 1))

    def duration(parts: tuple[int, ...]) -> float:
        rows, columns = _round_up(-(-m // parts[0]), TILE_ROWS), _round_up(-(-n // parts[1]), width)
        packing = _PACKING_COST[config.algorithm] * (rows + columns)
        task = (rows * columns + packing) * (k + 1) / parts[2] + _TASK_COST
        summing = _SUMMING_COST * parts[2] * m * n if parts[2] > 1 else 0
        return -(-math.prod(parts) // workers) * task + summing

    choices = []
    most_splits = max(k // config.depth, 1) if may_split else 1
    for cuts in itertools.product(
        counts(m, config.rows, TILE_ROWS), counts(n, config.columns, width)
    ):
        evenly = workers // math.gcd(math.prod(cuts), workers)
        choices += [(*cuts, 1), (*cuts, min(evenly, most_splits))]
    return min(choices, key=duration)


def even_cuts(size: int, parts: int, unit: int) -> list[tuple[int, int]]:
    """The starts and lengths of nearly equal parts, made of whole units but for the last."""
    units = max(-(-size // unit), 1)
    parts = min(parts, units)
    edges = [min(-(-units * part // parts) * unit, size) for part in range(parts + 1)]
    return [(start, end - start) for start, end in itertools.pairwise(edges)]


def _scratch_size(algorithm: str, width: int, rows: int, columns: int, depth: int) -> int:
    """A bound on what a task lays out, with ``slack`` for each time that it pads a length."""
    slack = width + 32
    columns = _round_up(columns, width)
    packed_b = columns * depth + (columns // width + 1) * slack
    staged_row = max(rows if algorithm == "winograd" else BLOCK_ROWS, columns, depth) + 2 * slack
    if algorithm == "tiled":
        return packed_b + BLOCK_ROWS * (depth + 2 * slack) + STAGED_ROWS * staged_row
    rows = _round_up(rows, TILE_ROWS)
    packed_a = rows * depth + (max(rows, depth) + 1) * slack
    products = rows * (columns + slack) + slack
    return PLANES**2 * (packed_a + packed_b + products) + (STAGED_ROWS + PLANES**2) * staged_row


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
