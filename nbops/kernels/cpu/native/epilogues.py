"""Epilogues: bias, activation, ReLU mask and batch norm sums, on output rows still in the cache."""

from typing import Any, NamedTuple

from nbops.kernels.cpu.descriptors import (
    STAGED_ROWS,
    EpilogueKind,
    Formula,
    MatmulTask,
    OutputMatrix,
)
from nbops.kernels.cpu.native import simd
from nbops.kernels.cpu.native.loaders import before_relu
from nbops.kernels.cpu.native.panels import prefetch_tile
from nbops.kernels.cpu.native.simd import inlined, lanes, load, native, store, zeros

_SLAB = 528  # columns that are masked together: whole vectors, and an odd number of cache lines
_SLAB_SUMS = 3 * _SLAB
_NORMAL_TAIL = (1.0, 0.049867347, 0.0211410061, 0.0032776263, 3.80036e-5, 4.88906e-5, 5.383e-6)


class Sums(NamedTuple):
    """Rows of a product: row ``i`` is at ``data + offsets[i]``."""

    data: Any
    offsets: Any


@inlined
def staging(output: OutputMatrix, scratch: Any, pitch: int, table: Any) -> Sums:
    """Lay out the ring of rows where sums wait if they have no array."""
    for i in range(STAGED_ROWS):
        table[i] = i * pitch
    return Sums(simd.pointing_like(scratch, output.sums), table)


@inlined
def sums_from(output: OutputMatrix, staged: Sums, offsets: Any, first: int) -> Sums:
    """Where the sums of a block's rows lie, from its row ``first`` on."""
    if simd.is_null(output.sums):
        return Sums(staged.data, staged.offsets + first % STAGED_ROWS)
    return Sums(output.sums, offsets + first)


@inlined
def pixel_offset(output: OutputMatrix, task: MatmulTask, image: int, y: int, x: int) -> int:
    """Return where the task's first column of a pixel lies in the output."""
    pixel = image * output.image_pitch + y * output.line_pitch + x * output.pixel_pitch
    return output.start + task.shift + pixel + task.column


@inlined
def prefetch_inputs(output: OutputMatrix, offsets: Any, rows: int, column: int) -> None:
    """Prefetch one tile of the arrays that ``finish`` will read, or be the first to write."""
    if simd.is_narrow(output.result):
        prefetch_tile(output.result + column, offsets, rows)
    if output.epilogue == EpilogueKind.MASK:
        prefetch_tile(output.values.first + column, offsets, rows)
        if not simd.is_null(output.values.second):
            prefetch_tile(output.values.second + column, offsets, rows)
        if not simd.is_null(output.addend):
            prefetch_tile(output.addend + column, offsets, rows)


@inlined
def rows_to_finish(output: OutputMatrix, done: int, newest: int, rows: int) -> int:
    """How many of the last rows ``done`` to finish now. Moments wait, as each merge divides."""
    if output.epilogue != EpilogueKind.MOMENTS:
        return newest
    return (done - 1) % STAGED_ROWS + 1 if done % STAGED_ROWS == 0 or done == rows else 0


@native
def finish(
    output: OutputMatrix, task: MatmulTask, done: Sums, offsets: Any, row: int, rows: int, sums: Any
) -> None:
    """Run the epilogue on the task's columns of the rows at ``offsets``, numbered from ``row``."""
    simd.keep_out_of_line()
    if output.epilogue == EpilogueKind.MASK:
        for column in range(0, task.columns, _SLAB):
            source, count = (
                Sums(done.data + column, done.offsets),
                min(_SLAB, task.columns - column),
            )
            _mask(
                output, source, offsets, rows, column, task.column + column, count, sums + task.sums
            )
        return
    for column in range(0, task.columns, lanes(sums)):
        channel, live = task.column + column, task.columns - column
        source, totals = Sums(done.data + column, done.offsets), sums + task.sums + channel
        if output.epilogue != EpilogueKind.MOMENTS or simd.is_narrow(output.result):
            _activate(output, source, offsets, row, rows, column, channel, live)
        if output.epilogue == EpilogueKind.MOMENTS:
            _add_moments(output.result + column, offsets, rows, live, totals, output.values.pitch)


@inlined
def _mask(
    output: OutputMatrix,
    source: Sums,
    offsets: Any,
    rows: int,
    column: int,
    channel: int,
    count: int,
    sums: Any,
) -> None:
    """Along rows, which may all fall into the same sets of the cache.

    These few are summed on their own first, as a long chain of additions loses digits.
    """
    own, width = simd.pointing_like(simd.stack_table(_SLAB_SUMS), sums), lanes(sums)
    whole = count - count % width
    for first in range(0, count, width):
        for kind in range(3):
            store(own + kind * _SLAB + first, zeros(sums))
    for i in range(rows):
        row, at = source.data + source.offsets[i], offsets[i] + column
        for first in range(0, whole, width):
            _mask_vector(output, row + first, at + first, channel + first, width, own + first)
        if whole < count:
            _mask_vector(
                output, row + whole, at + whole, channel + whole, count - whole, own + whole
            )
    for first in range(0, count, width):
        for kind in range(3):
            total = sums + kind * output.values.pitch + channel + first
            store(total, load(total) + load(own + kind * _SLAB + first), count - first)


@inlined
def _mask_vector(
    output: OutputMatrix, source: Any, at: int, channel: int, live: int, sums: Any
) -> None:
    gradient = load(source, live)
    if not simd.is_null(output.addend):
        gradient = gradient + load(output.addend + at, live)
    z, centred1, centred2 = before_relu(output.values, at, channel, live)
    gradient = simd.if_positive(z, gradient, zeros(sums))
    if output.values.ceiling:
        gradient = simd.if_positive(output.values.ceiling - z, gradient, zeros(sums))
    store(output.result + at, gradient, live)
    store(sums, load(sums) + gradient)
    store(sums + _SLAB, load(sums + _SLAB) + gradient * centred1)
    if output.values.formula == Formula.DUAL:
        store(sums + 2 * _SLAB, load(sums + 2 * _SLAB) + gradient * centred2)


@inlined
def _add_moments(data: Any, offsets: Any, rows: int, live: int, totals: Any, pitch: int) -> None:
    """In one pass, on distances from the mean so far. That is kept as a distance from the first
    value, so that a large mean costs no digits."""
    before, mean = load(totals), load(totals + 2 * pitch)
    origin = simd.if_positive(before, load(totals + pitch), load(data + offsets[0], live))
    total = squares = zeros(totals)
    for i in range(rows):
        gap = load(data + offsets[i], live) - origin - mean
        total, squares = total + gap, squares + gap * gap
    count = before + rows
    shift = total / count
    mean, deviations = mean + shift, squares - shift * total
    store(totals, count, live)
    store(totals + pitch, origin, live)
    store(totals + 2 * pitch, mean, live)
    store(totals + 3 * pitch, load(totals + 3 * pitch) + deviations, live)


@inlined
def _activate(
    output: OutputMatrix,
    source: Sums,
    offsets: Any,
    row: int,
    rows: int,
    column: int,
    channel: int,
    live: int,
) -> None:
    row_scales, column_scales, biases = output.linear
    zero = zeros(biases)
    scale = zero + 1 if simd.is_null(column_scales) else load(column_scales + channel, live)
    bias = zero if simd.is_null(biases) else load(biases + channel, live)
    for i in range(rows):
        value = load(source.data + source.offsets[i], live)
        if not simd.is_null(row_scales):
            value = value * row_scales[row + i]
        value = value * scale + bias
        if output.epilogue == EpilogueKind.RELU:
            value = simd.if_positive(value, value, zero)
        elif output.epilogue == EpilogueKind.GELU:
            value = _gelu(value)
        store(output.result + offsets[i] + column, value, live)


@inlined
def _gelu(x: Any) -> Any:
    """For float32: the normal tail, within 1.5e-7, by Abramowitz and Stegun's 26.2.19."""
    base = simd.polynomial(abs(x), _NORMAL_TAIL)
    for _ in range(4):
        base = base * base
    tail = 0.5 / base
    return x * simd.if_positive(x, 1 - tail, tail)
