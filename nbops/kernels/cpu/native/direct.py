"""One task of a grouped convolution, whose groups are too narrow to pay for an im2col matrix.

The input of a block of output pixels is copied once, with its prologue and its padding. Any term of
any window then lies at ``corners[pixel] + terms[term]`` in that patch. The convolution sums over
terms for a few pixels at a time, and the weight gradient over pixels for a few terms, by one loop.

A task is ``rows`` blocks of ``row_block`` x ``depth_block`` pixels, and some whole groups.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from nbops.kernels.cpu.descriptors import (
    DIRECT_TILE,
    STAGED_ROWS,
    EpilogueKind,
    Groups,
    InputMatrix,
    Matmul,
    MatmulTask,
    OutputMatrix,
    WindowAxis,
)
from nbops.kernels.cpu.native import epilogues, simd
from nbops.kernels.cpu.native.loaders import pixel_of, read_block, read_run
from nbops.kernels.cpu.native.panels import store_tile
from nbops.kernels.cpu.native.simd import inlined, lanes, load, native, store
from nbops.llvm import cpu
from nbops.llvm.cpu import per_cache_line, prefetch, primitive
from nbops.llvm.host import TILE_ROWS
from nbops.llvm.instructions import Builder, choose
from nbops.llvm.scalars import LONG
from nbops.llvm.vectors import Vector

_PIXELS_IN_CACHE = 96  # that a weight gradient reads again for each few terms


class _Patch(NamedTuple):
    """The copied input. If groups share vectors, a pixel has a copy for each of their channels."""

    data: Any
    channels: int
    copy_pitch: int
    pixel_pitch: int
    line_pitch: int
    terms: Any
    corners: Any


class _Block(NamedTuple):
    image: int
    top: int
    left: int
    height: int
    width: int


@native
def convolve(matmul: Matmul, task: MatmulTask, scratch: Any, sums: Any, progress: Any) -> None:
    """A is the windows. B's vectors are the filters, or if A is transposed B is the gradient."""
    a, most = matmul.a, task.row_block * task.depth_block
    terms = simd.table_at(scratch)
    corners = terms + task.depths + DIRECT_TILE
    places = corners + most + DIRECT_TILE
    gradient = scratch + _in_lines(2 * (task.depths + 2 * most + 2 * DIRECT_TILE), scratch)
    pitch = _in_lines(task.columns, scratch)
    staged = epilogues.staging(matmul.output, gradient, pitch, simd.stack_table(STAGED_ROWS))
    data = gradient + (most if a.transposed else STAGED_ROWS) * pitch
    patch = _lay_out(a, matmul.groups, task, data, terms, corners)
    down, across = -(-a.y.pixels // task.row_block), -(-a.x.pixels // task.depth_block)
    for number in range(task.row, task.row + task.rows):
        image, y, x = pixel_of(number, down, across)
        top, left = y * task.row_block, x * task.depth_block
        height = min(task.row_block, a.y.pixels - top)
        block = _Block(image, top, left, height, min(task.depth_block, a.x.pixels - left))
        if task.depths:
            _copy_input(a, matmul.groups, task, block, patch)
        _find_corners(a, block, patch)
        if a.transposed:
            _add_weight_gradient(matmul, task, block, patch, gradient)
        else:
            _convolve_block(matmul, task, block, patch, places, staged, sums)


@inlined
def _in_lines(count: int, pointer: Any) -> int:
    """Pad to an odd number of cache lines, so that pixels use every cache set."""
    return (-(-count // per_cache_line(pointer)) | 1) * per_cache_line(pointer)


@inlined
def _extent(axis: WindowAxis, windows: int) -> int:
    """From the first position that some neighbouring windows read, to the last."""
    return (windows - 1) * axis.step + (axis.taps - 1) * axis.tap_step


@inlined
def _lay_out(
    a: InputMatrix, groups: Groups, task: MatmulTask, data: Any, terms: Any, corners: Any
) -> _Patch:
    channels = task.columns // groups.outputs * groups.inputs
    copy_pitch = -(-channels // lanes(data)) * lanes(data) if groups.share_vectors else 1
    pixel_pitch = _in_lines(groups.inputs * copy_pitch if groups.share_vectors else channels, data)
    line_pitch = (_extent(a.x, task.depth_block) // a.run + 1) * pixel_pitch
    for term in range(task.depths + DIRECT_TILE):
        y, x, channel = pixel_of(term if term < task.depths else 0, a.x.taps, groups.inputs)
        tap = y * a.y.tap_step * line_pitch + x * a.x.tap_step // a.run * pixel_pitch
        terms[term] = tap + channel * copy_pitch
    return _Patch(data, channels, copy_pitch, pixel_pitch, line_pitch, terms, corners)


@native
def _copy_input(
    a: InputMatrix, groups: Groups, task: MatmulTask, block: _Block, patch: _Patch
) -> None:
    simd.keep_out_of_line()
    channel = task.column // groups.outputs * groups.inputs
    top, left = a.y.start + block.top * a.y.step, a.x.start + block.left * a.x.step + channel
    for line in range(_extent(a.y, block.height) + 1):
        for pixel in range(_extent(a.x, block.width) // a.run + 1):
            to = patch.data + line * patch.line_pitch + pixel * patch.pixel_pitch
            read_run(a, block.image, top + line, left + pixel * a.run, channel, patch.channels, to)
            below = (top + line + 1) * a.line_pitch + left + pixel * a.run
            for first in range(0, patch.channels, per_cache_line(to)):
                prefetch(a.values.first + block.image * a.image_pitch + below + first)
            if groups.share_vectors and groups.inputs > 1:
                _spread(to, groups.inputs, patch.copy_pitch)


@inlined
def _spread(pixel: Any, width: int, pitch: int) -> None:
    """Copy ``j`` gets channel ``j`` of each group, in all the lanes of that group."""
    for first in range(0, pitch, lanes(pixel)):
        values = load(pixel + first)
        for j in range(width):
            store(pixel + j * pitch + first, simd.member_of_groups(values, width, j))


@inlined
def _find_corners(a: InputMatrix, block: _Block, patch: _Patch) -> None:
    down, across = a.y.step * patch.line_pitch, a.x.step // a.run * patch.pixel_pitch
    for y in range(block.height):
        for x in range(block.width):
            patch.corners[y * block.width + x] = y * down + x * across
    for spare in range(DIRECT_TILE):
        patch.corners[block.height * block.width + spare] = 0


@inlined
def _vectors_before(groups: Groups, column: int) -> int:
    if groups.share_vectors:
        return -(-column // groups.vector)
    return column // groups.outputs * -(-groups.outputs // groups.vector)


@inlined
def _vector(groups: Groups, task: MatmulTask, number: int) -> tuple[int, int, int]:
    """A vector's first column, how many are left from there, and where its input is in a pixel."""
    if groups.share_vectors:
        column = number * groups.vector
        return column, task.columns - column, column
    each = -(-groups.outputs // groups.vector)
    group, first = number // each, number % each * groups.vector
    return group * groups.outputs + first, groups.outputs - first, group * groups.inputs


@inlined
def _tile_rows(groups: Groups, pointer: Any) -> int:
    return DIRECT_TILE if groups.vector == lanes(pointer) else TILE_ROWS


@native
def _convolve_block(
    matmul: Matmul,
    task: MatmulTask,
    block: _Block,
    patch: _Patch,
    places: Any,
    staged: Any,
    sums: Any,
) -> None:
    simd.keep_out_of_line()
    groups, output, size = matmul.groups, matmul.output, task.depths * matmul.groups.vector
    filters = matmul.b.values.vectors + _vectors_before(groups, task.column) * size
    for y in range(block.height):
        for x in range(block.width):
            pixel = block.image, block.top + y, block.left + x
            places[y * block.width + x] = epilogues.pixel_offset(output, task, *pixel)
    pixels, step = block.height * block.width, _tile_rows(groups, sums)
    for first in range(0, pixels, step):
        count, own = min(step, pixels - first), places + first
        target = epilogues.sums_from(output, staged, places, first)
        for number in range(_vectors_before(groups, task.columns)):
            column, live, shift = _vector(groups, task, number)
            if column % per_cache_line(sums) < groups.vector:
                _prefetch(output, own + step, min(step, pixels - first - step), column)
            terms = patch.data + shift, patch.corners + first, patch.terms, task.depths
            factors = filters + number * size, groups.vector
            _sum(groups, terms, factors, (target.data + column, target.offsets, count, live, False))
        ready = epilogues.rows_to_finish(output, first + count, count, pixels)
        if ready and output.epilogue != EpilogueKind.NONE:
            start = first + count - ready
            done = epilogues.sums_from(output, staged, places, start)
            epilogues.finish(output, task, done, places + start, 0, ready, sums)


@inlined
def _prefetch(output: OutputMatrix, offsets: Any, rows: int, column: int) -> None:
    """Strides and slabs leave gaps, which the processor's own prefetching does not follow."""
    for i in range(rows):
        prefetch(output.result + offsets[i] + column)
    if output.epilogue == EpilogueKind.MASK:
        for i in range(rows):
            prefetch(output.values.first + offsets[i] + column)


@native
def _add_weight_gradient(
    matmul: Matmul, task: MatmulTask, block: _Block, patch: _Patch, gradient: Any
) -> None:
    """The result is laid out as the filters are."""
    simd.keep_out_of_line()
    a, groups, width = matmul.a, matmul.groups, matmul.groups.vector
    pitch, size = _in_lines(task.columns, gradient), task.depths * width
    for y in range(block.height):
        row = (block.image * a.y.pixels + block.top + y) * a.x.pixels + block.left
        to = gradient + y * block.width * pitch
        read_block(matmul.b, row, block.width, task.column, task.columns, to, pitch)
    out = matmul.output.sums + task.shift + _vectors_before(groups, task.column) * size
    rows = simd.stack_table(DIRECT_TILE)
    for i in range(DIRECT_TILE):
        rows[i] = i * width
    pixels = block.height * block.width
    for first in range(0, pixels, _PIXELS_IN_CACHE):
        count, corners = min(_PIXELS_IN_CACHE, pixels - first), patch.corners + first
        for number in range(_vectors_before(groups, task.columns)):
            column, _, shift = _vector(groups, task, number)
            factors = gradient + first * pitch + column, pitch
            for term in range(0, task.depths, _tile_rows(groups, gradient)):
                terms = patch.data + shift, patch.terms + term, corners, count
                to = out + number * size + term * width
                _sum(groups, terms, factors, (to, rows, task.depths - term, width, True))


@primitive
def _sum(builder: Builder, groups: Any, terms: Any, factors: Any, to: Any) -> None:
    """Store, for each row ``i`` of a tile, the sum over ``t < count`` of

        data[rows[i] + offsets[t]] * vectors[t * step :]

    where ``data, rows, offsets, count = terms`` and ``vectors, step = factors``. What is read from
    ``data`` is a vector if groups share them, and else one number for all lanes.
    """
    (data, table, offsets, count), (vectors, step), (out, places, *how) = terms, factors, to
    *_, share_vectors, width = groups
    one_register = simd.zeros(builder, vectors).lanes

    def entry(table: ir.Value, position: ir.Value) -> ir.Value:
        return builder.load(builder.gep(table, [position]))

    def emit(rows: int, columns: int, read: Callable[[ir.Value], Any]) -> None:
        starts = [builder.gep(data, [entry(table, LONG(i))]) for i in range(rows)]
        starts = [cpu.opaque(builder, start) for start in starts]
        zeros = Vector(builder, ir.VectorType(data.type.pointee, columns)(None))
        totals = [cgutils.alloca_once_value(builder, zeros.value) for _ in starts]
        with cgutils.for_range(builder, count) as loop:
            offset, at = entry(offsets, loop.index), builder.mul(loop.index, step)
            factor = zeros.holding(cpu.load_vector(builder, builder.gep(vectors, [at]), columns))
            for start, total in zip(starts, totals, strict=True):
                x, before = read(builder.gep(start, [offset])), zeros.holding(builder.load(total))
                builder.store(factor.intrinsic("fmuladd", x, before).value, total)
        tile = [zeros.holding(builder.load(total)) for total in totals]
        store_tile(builder, tile, out, places, *how)

    shared = functools.partial(emit, DIRECT_TILE, one_register, functools.partial(load, builder))
    narrow = functools.partial(emit, DIRECT_TILE, one_register, builder.load)
    wide = functools.partial(emit, TILE_ROWS, 2 * one_register, builder.load)
    is_narrow = builder.icmp_signed("==", width, LONG(one_register))
    own = functools.partial(choose, builder, is_narrow, narrow, wide)
    choose(builder, builder.icmp_signed("!=", share_vectors, LONG(0)), shared, own)
