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
    for column in range(0, task.columns, lanes(sums)):
        channel, live = task.column + column, task.columns - column
        totals = sums + task.sums + channel
        source = Sums(done.data + column, done.offsets)
        if output.epilogue == EpilogueKind.MASK:
            _mask(output, source, offsets, rows, column, channel, live, totals)
            continue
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
    live: int,
    totals: Any,
) -> None:
    total = total1 = total2 = zeros(totals)
    for i in range(rows):
        at = offsets[i] + column
        gradient = load(source.data + source.offsets[i], live)
        if not simd.is_null(output.addend):
            gradient = gradient + load(output.addend + at, live)
        z, centred1, centred2 = before_relu(output.values, at, channel, live)
        gradient = simd.if_positive(z, gradient, zeros(totals))
        if output.values.ceiling:
            gradient = simd.if_positive(output.values.ceiling - z, gradient, zeros(totals))
        store(output.result + at, gradient, live)
        total, total1 = total + gradient, total1 + gradient * centred1
        if output.values.formula == Formula.DUAL:
            total2 = total2 + gradient * centred2
    pitch = output.values.pitch
    store(totals, load(totals) + total, live)
    store(totals + pitch, load(totals + pitch) + total1, live)
    store(totals + 2 * pitch, load(totals + 2 * pitch) + total2, live)


@inlined
def _add_moments(data: Any, offsets: Any, rows: int, live: int, totals: Any, pitch: int) -> None:
    """Chan's merge, on distances from the first value so that a large mean costs no digits."""
    before = load(totals)
    origin = simd.if_positive(before, load(totals + pitch), load(data + offsets[0], live))
    total = deviations = zeros(totals)
    for i in range(rows):
        total = total + (load(data + offsets[i], live) - origin)
    own_mean, count = total / rows, before + rows
    for i in range(rows):
        gap = load(data + offsets[i], live) - origin - own_mean
        deviations = deviations + gap * gap
    gap = own_mean - load(totals + 2 * pitch)
    shift = gap * (rows / count)
    mean, deviations = load(totals + 2 * pitch) + shift, deviations + shift * (gap * before)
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
