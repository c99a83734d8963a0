"""One task of a Winograd convolution: 36 matrix products, one for each cell of a 6x6 tile.

Transforming a tile takes the place of packing, and transforming it back precedes the epilogue.
"""

import math
from typing import Any, NamedTuple

from nbops.kernels.cpu.descriptors import (
    PLANES,
    STAGED_ROWS,
    WINOGRAD_TILE,
    EpilogueKind,
    InputMatrix,
    Matmul,
    MatmulTask,
)
from nbops.kernels.cpu.native import epilogues, simd
from nbops.kernels.cpu.native.loaders import pixel_of, read_run
from nbops.kernels.cpu.native.panels import (
    OutputTile,
    Panels,
    Rows,
    multiply_rows,
    prefetch_tile,
    tile_columns,
)
from nbops.kernels.cpu.native.product import padded
from nbops.kernels.cpu.native.simd import inlined, lanes, load, native, store, zeros
from nbops.kernels.cpu.native.winograd_transforms import transform
from nbops.llvm.host import TILE_ROWS

_CELLS = PLANES * PLANES


class _Planes(NamedTuple):
    """A matrix for each cell. Its rows lie ``step`` apart, in panels that lie ``pitch`` apart."""

    data: Any
    size: int
    pitch: int
    step: int


@native
def multiply(matmul: Matmul, task: MatmulTask, scratch: Any, sums: Any, progress: Any) -> None:
    width, block = tile_columns(scratch), task.depth_block
    rows = (task.rows + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS
    a = (
        _row_major(scratch, block, rows)
        if matmul.a.transposed
        else _row_major(scratch, rows, block)
    )
    panel = padded(block * width, scratch)
    panels = padded((task.columns + width - 1) // width * panel, scratch)
    b = _Planes(a.data + _CELLS * a.size, panels, panel, width)
    products = _row_major(b.data + _CELLS * b.size, rows, task.columns)
    stage = products.data + _CELLS * products.size

    for done in range(0, task.depths, block):
        k, depth = task.depth + done, min(block, task.depths - done)
        _transform(matmul.b, matmul.transforms.b, k, depth, task.column, task.columns, b, stage)
        if matmul.a.transposed:
            _transform(matmul.a, matmul.transforms.a, k, depth, task.row, task.rows, a, stage)
        else:
            _transform(matmul.a, matmul.transforms.a, task.row, task.rows, k, depth, a, stage)
        _multiply_planes(a, matmul.a.transposed, b, depth, products, task, done > 0)
    total = zeros(stage)
    for i in range(task.rows):
        total = total + _transform_back(matmul, task, i, products, stage, sums)
    store(stage, total)
    for lane in range(lanes(stage)):
        if not math.isfinite(stage[lane]):
            matmul.transforms.spoilt[0] = 1


@inlined
def _row_major(data: Any, rows: int, columns: int) -> _Planes:
    step = padded(columns, data)
    return _Planes(data, padded(rows * step, data), tile_columns(data), step)


@native
def _transform(
    source: InputMatrix,
    kind: int,
    tile: int,
    tiles: int,
    channel: int,
    count: int,
    to: _Planes,
    stage: Any,
) -> None:
    """Transform ``count`` channels of each tile: down its columns, and then along its lines.

    The columns wait in a ring, as a tile shares some with the one before.
    """
    simd.keep_out_of_line()
    taps, width, pitch = source.y.taps, tile_columns(stage), padded(count, stage)
    halfway, first = stage + PLANES * pitch, 0
    for i in range(tiles):
        image, y, x = pixel_of(tile + i, source.y.pixels, source.x.pixels)
        top = source.y.start + y * source.y.step
        shared = taps - WINOGRAD_TILE if i > 0 and x > 0 else 0
        first = (first + WINOGRAD_TILE) % PLANES
        for column in range(shared, taps):
            left = source.x.start + x * source.x.step + column * source.x.tap_step + channel
            for line in range(taps):
                read_run(source, image, top + line, left, channel, count, stage + line * pitch)
            half = Panels(halfway + (first + column) % PLANES * pitch, width, PLANES * pitch)
            transform(kind, stage, pitch, 0, count, half, 0)
        for line in range(PLANES):
            cells = Panels(to.data + line * PLANES * to.size + i * to.step, to.pitch, to.size)
            transform(kind, halfway + line * PLANES * pitch, pitch, first, count, cells, to.step)


@inlined
def _multiply_planes(
    a: _Planes,
    transposed: int,
    b: _Planes,
    depth: int,
    to: _Planes,
    task: MatmulTask,
    accumulate: bool,
) -> None:
    width = tile_columns(a.data)
    whole = (task.columns + width - 1) // width * width
    pitch, step = (1, a.step) if transposed else (a.step, 1)
    offsets = simd.stack_table(TILE_ROWS)
    for i in range(TILE_ROWS):
        offsets[i] = i * to.step
    for cell in range(_CELLS):
        panels = Panels(b.data + cell * b.size, b.pitch, b.step)
        for row in range(0, task.rows, TILE_ROWS):
            tile = Rows(a.data + cell * a.size + row * pitch, pitch, step)
            corner = to.data + cell * to.size + row * to.step
            rows = OutputTile(corner, width, offsets, TILE_ROWS, whole, accumulate)
            multiply_rows(tile, panels, depth, rows)


@inlined
def _transform_back(
    matmul: Matmul, task: MatmulTask, i: int, products: _Planes, stage: Any, sums: Any
) -> Any:
    """From row ``i`` of the products to the pixels of its tile that lie in the output.

    Returns a vector of their sums, from before the epilogue.
    """
    output, size = matmul.output, matmul.transforms.output_size
    width, pitch = tile_columns(stage), products.step
    image, y, x = pixel_of(task.row + i, -(-output.height // size), -(-output.width // size))
    lines, pixels = min(size, output.height - y * size), min(size, output.width - x * size)
    offsets = simd.stack_table(_CELLS)
    for line in range(lines):
        for pixel in range(pixels):
            place = epilogues.pixel_offset(output, task, image, y * size + line, x * size + pixel)
            offsets[line * pixels + pixel] = place

    staged = epilogues.staging(output, stage + _CELLS * pitch, pitch, simd.stack_table(STAGED_ROWS))
    data, places = done = epilogues.sums_from(output, staged, offsets, 0)
    kind, apart = matmul.transforms.output, PLANES * products.size
    for column in range(PLANES):
        if column < lines:  # spread out, for the misses to overlap the arithmetic
            for first in range(0, task.columns, width):
                prefetch_tile(data + first, places + column * pixels, pixels)
                epilogues.prefetch_inputs(output, offsets + column * pixels, pixels, first)
        first_cell = products.data + column * products.size + i * pitch
        half = Panels(stage + column * pitch, width, PLANES * pitch)
        transform(kind, first_cell, apart, 0, task.columns, half, pitch)
    total, results = zeros(stage), Panels(stage + size * PLANES * pitch, width, pitch)
    for line in range(lines):
        transform(kind, stage + line * PLANES * pitch, pitch, 0, task.columns, results, 0)
        for pixel in range(pixels):
            place = data + places[line * pixels + pixel]
            total = total + _copy_and_sum(results.data + pixel * pitch, task.columns, place)
    if output.epilogue != EpilogueKind.NONE:
        epilogues.finish(output, task, done, offsets, task.row + i, lines * pixels, sums)
    return total


@inlined
def _copy_and_sum(row: Any, count: int, to: Any) -> Any:
    total = zeros(row)
    for first in range(0, count, lanes(row)):
        values = load(row + first, count - first)
        store(to + first, values, count - first)
        total = total + values
    return total
