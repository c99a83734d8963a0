"""The tiled matmul kernel: one task of a GEMM, or of a convolution's implicit one.

For each block of the depth, B is packed into panels that stay in the cache. A step then takes a
few rows of A, where they lie or packed, and streams every panel past each tile of them. What comes
next is prefetched meanwhile.
"""

from typing import Any, NamedTuple

from nbops.kernels.cpu.descriptors import (
    BLOCK_ROWS,
    CLAIMED,
    FINISHED,
    STAGED_ROWS,
    EpilogueKind,
    Formula,
    InputMatrix,
    Matmul,
    MatmulTask,
    OutputMatrix,
)
from nbops.kernels.cpu.native import condensing, epilogues, prefetching, simd
from nbops.kernels.cpu.native.loaders import next_pixel, pixel_of, read_block
from nbops.kernels.cpu.native.panels import OutputTile, Panels, Rows, multiply_rows, tile_columns
from nbops.kernels.cpu.native.prefetching import MOST_ENTRIES
from nbops.kernels.cpu.native.simd import inlined, lanes, load, native, store
from nbops.llvm.cpu import per_cache_line, prefetch
from nbops.llvm.host import TILE_ROWS
from nbops.runtime.cpu.atomics import fetch_add, wait_for

_ROWS_AT_A_TIME = 8
_OFFSETS = BLOCK_ROWS + 2 * TILE_ROWS  # with the rows that are only prefetched


class _Upcoming(NamedTuple):
    """The next block of each operand."""

    a: prefetching.Region
    b: prefetching.Region


@inlined
def padded(count: int, pointer: Any) -> int:
    """Pad to whole tiles and an odd number of cache lines, so that rows use every cache set."""
    line, width = per_cache_line(pointer), tile_columns(pointer)
    whole_tiles = (count + width - 1) // width * width
    return ((whole_tiles + line - 1) // line | 1) * line


@native
def multiply(matmul: Matmul, task: MatmulTask, scratch: Any, sums: Any, progress: Any) -> None:
    """Run a task step by step. Several threads may claim its steps, each with its own packed B."""
    width = tile_columns(scratch)
    b = Panels(scratch, padded(task.depth_block * width, scratch), width)
    packed_a = scratch + (task.columns + width - 1) // width * b.pitch
    stage = packed_a + BLOCK_ROWS * padded(task.depth_block + 2 * TILE_ROWS, scratch)
    pitch, table = padded(task.columns, scratch), simd.stack_table(STAGED_ROWS)
    staged = epilogues.staging(matmul.output, stage, pitch, table)  # once packing has done with it
    row_block = BLOCK_ROWS if matmul.a.transposed else task.row_block
    end, steps = task.row + task.rows, -(-task.rows // row_block)
    step, first = fetch_add(progress, CLAIMED, 1), 0
    for done in range(0, max(task.depths, 1), task.depth_block):  # an empty sum still writes zeros
        k, depth = task.depth + done, min(task.depth_block, task.depths - done)
        if step < first + steps:
            _pack_b(matmul, k, depth, task.column, task.columns, b, stage)
            wait_for(progress, FINISHED, first)  # so each result is summed in one order
        further = min(task.depth_block, task.depths - done - depth)
        next_b = prefetching.region_of(matmul.b, k + depth, further, task.column, task.columns)
        while step < first + steps:
            row = task.row + (step - first) * row_block
            rows = min(row_block, end - row)
            a, tile_pitch = _pack_a(matmul, row, rows, k, depth, packed_a, stage)
            block = row + rows, min(row_block, end - row - rows), k, depth
            if row + rows == end:
                block = task.row, min(row_block, task.rows), k + depth, further
            upcoming = _Upcoming(prefetching.region_of(matmul.a, *block), next_b)
            _sweep(matmul, task, a, tile_pitch, b, row, rows, done, depth, upcoming, staged, sums)
            fetch_add(progress, FINISHED, 1)
            step = fetch_add(progress, CLAIMED, 1)
        first += steps


@inlined
def _is_stored(source: InputMatrix) -> bool:
    """Whether the source is a plain matrix, which can be read where it lies."""
    return source.values.formula == Formula.STORED and source.line_pitch == 0


@inlined
def _pack_a(
    matmul: Matmul, row: int, rows: int, k: int, depth: int, to: Any, stage: Any
) -> tuple[Rows, int]:
    """Pack rows of A if need be. Returns the first tile, and the distance between tiles."""
    source, condenses = matmul.a, condensing.members(matmul.dot) > 1
    if source.transposed:
        panels = Panels(to, padded(depth * TILE_ROWS + lanes(to), to), TILE_ROWS)
        _pack_along(source, k, depth, row, rows, panels, stage)
        for panel in range(-(-rows // TILE_ROWS) * condenses):
            condensing.condense_left_panel(matmul.dot, to + panel * panels.pitch, depth)
        return Rows(to, 1, TILE_ROWS), panels.pitch
    pitch, data = source.image_pitch, source.values.first
    if _is_stored(source) and rows % TILE_ROWS == 0 and not simd.is_narrow(data):
        return Rows(simd.pointing_like(data + row * pitch + k, to), pitch, 1), TILE_ROWS * pitch
    pitch = padded(depth, to)
    read_block(source, row, rows, k, depth, to, pitch)
    if condenses:
        condensing.condense_rows(matmul.dot, to, pitch, rows, depth)
    return Rows(to, pitch, 1), TILE_ROWS * pitch


@inlined
def _pack_b(
    matmul: Matmul, k: int, depth: int, column: int, columns: int, to: Panels, stage: Any
) -> None:
    if matmul.b.transposed:
        _pack_across(matmul.b, column, columns, k, depth, to, stage)
    else:
        _pack_along(matmul.b, k, depth, column, columns, to, stage)
    for panel in range(-(-columns // to.step) if condensing.members(matmul.dot) > 1 else 0):
        condensing.condense_right_panel(matmul.dot, to.data + panel * to.pitch, to.step, depth)


@native
def _pack_along(
    source: InputMatrix, k: int, depth: int, column: int, columns: int, to: Panels, stage: Any
) -> None:
    """Cut rows into panels. A vector that overshoots a panel's row is overwritten by the next."""
    simd.keep_out_of_line()
    for done in range(0, depth, _ROWS_AT_A_TIME):
        rows = min(_ROWS_AT_A_TIME, depth - done)
        panels, pitch = Panels(to.data + done * to.step, to.pitch, to.step), source.image_pitch
        if _is_stored(source):
            first = source.values.first + (k + done) * pitch + column
            _cut(first, pitch, rows, columns, panels, first + _ROWS_AT_A_TIME * pitch)
        else:
            pitch = padded(columns, stage)
            read_block(source, k + done, rows, column, columns, stage, pitch)
            _cut(stage, pitch, rows, columns, panels, stage)


@inlined
def _cut(staged: Any, pitch: int, rows: int, columns: int, to: Panels, next_rows: Any) -> None:
    panel, live, width = to.data, columns, tile_columns(to.data)
    reach = -(-TILE_ROWS // lanes(panel)) * lanes(panel)  # with no edge in it, nothing is tested
    while to.step == TILE_ROWS and rows == _ROWS_AT_A_TIME and live >= reach:
        _copy_rows(staged, pitch, _ROWS_AT_A_TIME, reach, panel, TILE_ROWS)
        staged, panel, live = staged + TILE_ROWS, panel + to.pitch, live - TILE_ROWS
    while live > 0:
        if to.step == TILE_ROWS:  # with a constant width, each call unrolls
            _copy_rows(staged, pitch, rows, live, panel, TILE_ROWS)
        else:
            for i in range(_ROWS_AT_A_TIME):  # nothing has listed the first block of B
                prefetch(next_rows + (i * pitch + columns - live))
            _copy_rows(staged, pitch, rows, live, panel, width)
        staged, panel, live = staged + to.step, panel + to.pitch, live - to.step


@inlined
def _copy_rows(staged: Any, pitch: int, rows: int, live: int, to: Any, width: int) -> None:
    for i in range(_ROWS_AT_A_TIME):
        if i < rows:
            for part in range(0, width, lanes(to)):
                store(to + i * width + part, load(staged + i * pitch + part, live - part))


@inlined
def _pack_across(
    source: InputMatrix, row: int, rows: int, k: int, depth: int, to: Panels, stage: Any
) -> None:
    """Turn rows into the columns of panels."""
    pitch, width = padded(depth, stage), tile_columns(stage)
    for done in range(0, rows, lanes(stage)):
        read_block(source, row + done, min(lanes(stage), rows - done), k, depth, stage, pitch)
        columns = to.data + done // width * to.pitch + done % width
        for i in range(0, depth, lanes(stage)):  # a block of the depth has room for whole vectors
            simd.transpose(stage + i, pitch, columns + i * width, width)


@inlined
def _sweep(
    matmul: Matmul,
    task: MatmulTask,
    a: Rows,
    tile_pitch: int,
    b: Panels,
    row: int,
    rows: int,
    done: int,
    depth: int,
    upcoming: _Upcoming,
    staged: epilogues.Sums,
    sums: Any,
) -> None:
    """Multiply a packed block of A by the packed block of B."""
    output, width = matmul.output, tile_columns(sums)
    offsets, entries = simd.stack_table(_OFFSETS), simd.stack_table(MOST_ENTRIES)
    _find_rows(output, task, row, rows + 2 * TILE_ROWS, offsets)
    finishes = done + depth == task.depths and output.epilogue != EpilogueKind.NONE
    steps = -(-depth // condensing.members(matmul.dot))
    for first in range(0, rows, TILE_ROWS):
        tile = Rows(a.data + first // TILE_ROWS * tile_pitch, a.pitch, a.step)
        count, own = min(TILE_ROWS, rows - first), offsets + first
        listed = prefetching.list_epilogue(entries, output, own, task.columns) if finishes else 0
        listed = prefetching.list_rows(entries, listed, output.sums, own + TILE_ROWS, task.columns)
        of_step = first // TILE_ROWS, -(-rows // TILE_ROWS)
        listed = prefetching.list_part(entries, listed, matmul.a.values, upcoming.a, *of_step)
        of_task = (row - task.row + first) // TILE_ROWS, -(-task.rows // TILE_ROWS)
        listed = prefetching.list_part(entries, listed, matmul.b.values, upcoming.b, *of_task)
        ahead = prefetching.schedule(entries, listed, -(-task.columns // width), steps)
        target = epilogues.sums_from(output, staged, offsets, first)
        to = OutputTile(target.data, width, target.offsets, count, task.columns, done > 0)
        multiply_rows(tile, b, steps, to, matmul.dot, ahead)
        ready = epilogues.rows_to_finish(output, first + count, count, rows)
        if finishes and ready > 0:
            start = first + count - ready
            finished = epilogues.sums_from(output, staged, offsets, start)
            epilogues.finish(output, task, finished, offsets + start, row + start, ready, sums)


@inlined
def _find_rows(output: OutputMatrix, task: MatmulTask, row: int, rows: int, offsets: Any) -> None:
    image, y, x = pixel_of(row, output.height, output.width)
    for i in range(rows):
        offsets[i] = epilogues.pixel_offset(output, task, image, y, x)
        image, y, x = next_pixel(image, y, x, output.height, output.width)
