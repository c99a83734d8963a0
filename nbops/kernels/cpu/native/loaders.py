"""Reading operands: a convolution's addressing and every fused prologue happen here."""

from typing import Any

from nbops.kernels.cpu.descriptors import Formula, InputMatrix, Values
from nbops.kernels.cpu.native import simd
from nbops.kernels.cpu.native.simd import inlined, lanes, load, native, store, zeros


@inlined
def pixel_of(row: int, height: int, width: int) -> tuple[int, int, int]:
    line = row // width
    image = line // height
    return image, line - image * height, row - line * width


@inlined
def next_pixel(image: int, y: int, x: int, height: int, width: int) -> tuple[int, int, int]:
    if x + 1 < width:
        return image, y, x + 1
    if y + 1 < height:
        return image, y + 1, 0
    return image + 1, 0, 0


@inlined
def before_relu(values: Values, at: int, channel: int, live: int) -> tuple[Any, Any, Any]:
    """Load a vector of ReLU inputs, and the centred inputs of their one or two batch norms."""
    vectors, pitch = values.vectors + channel, values.pitch
    first = load(values.first + at, live) - load(vectors)
    z = first * load(vectors + pitch) + load(vectors + 2 * pitch)
    if values.formula == Formula.NORM:
        return z, first, zeros(vectors)
    second = load(values.second + at, live)
    if values.formula == Formula.SHORTCUT:
        return z + second, first, zeros(vectors)
    second = second - load(vectors + 3 * pitch)
    return z + (second * load(vectors + 4 * pitch) + load(vectors + 5 * pitch)), first, second


@inlined
def _formed(values: Values, at: int, channel: int, live: int) -> Any:
    if values.formula != Formula.PENDING:
        z = before_relu(values, at, channel, live)[0]
        if values.ceiling:
            z = simd.if_positive(values.ceiling - z, z, zeros(values.first) + values.ceiling)
        return simd.if_positive(z, z, zeros(values.first))
    vectors, pitch = values.vectors + channel, values.pitch
    centred = load(values.second + at, live) - load(vectors + 2 * pitch)
    gradient = load(values.first + at, live) - load(vectors + pitch)
    return load(vectors) * (gradient - centred * load(vectors + 3 * pitch))


@inlined
def _fill_with_zeros(to: Any, count: int) -> None:
    while count > 0:
        store(to, zeros(to), count)
        to, count = to + lanes(to), count - lanes(to)


@inlined
def read_run(
    source: InputMatrix, image: int, y: int, x: int, channel: int, count: int, to: Any
) -> None:
    """Copy ``count`` elements of a line from position ``x`` on, with zeros for padding."""
    begin, end = 0, count
    if y < 0 or y >= source.y.limit:
        end = 0
    elif x < 0 or x + count > source.x.limit:
        begin = min(max(-x, 0), count)
        end = max(min(source.x.limit - x, count), begin)
    if end - begin < count:
        _fill_with_zeros(to, count)
    at = image * source.image_pitch + y * source.line_pitch + x
    values, i = source.values, begin
    if values.formula == Formula.STORED:
        while i + 2 * lanes(to) <= end:
            for part in (i, i + lanes(to)):
                store(to + part, load(values.first + at + part))
            i += 2 * lanes(to)
        while i < end:
            store(to + i, load(values.first + at + i, end - i), end - i)
            i += lanes(to)
        return
    while i + lanes(to) <= end:
        store(to + i, _formed(values, at + i, channel + i, lanes(to)), lanes(to))
        i += lanes(to)
    if i < end:
        store(to + i, _formed(values, at + i, channel + i, end - i), end - i)


@native
def read_block(
    source: InputMatrix, row: int, rows: int, column: int, columns: int, to: Any, pitch: int
) -> None:
    """Copy a block of the source's matrix into rows that lie ``pitch`` apart."""
    simd.keep_out_of_line()
    corner = pixel_of(row, source.y.pixels, source.x.pixels)
    done = 0
    while done < columns:
        tap_y, tap_x, channel = pixel_of(column + done, source.x.taps, source.run)
        count = min(source.run - channel, columns - done)
        top = source.y.start + tap_y * source.y.tap_step
        left = source.x.start + tap_x * source.x.tap_step + channel
        image, y, x = corner
        for i in range(rows):
            line, position = top + y * source.y.step, left + x * source.x.step
            read_run(source, image, line, position, channel, count, to + i * pitch + done)
            image, y, x = next_pixel(image, y, x, source.y.pixels, source.x.pixels)
        done += count


@inlined
def offset_of(source: InputMatrix, row: int, column: int) -> int:
    """Return where an element is stored, or would be if it were not padding."""
    image, y, x = pixel_of(row, source.y.pixels, source.x.pixels)
    tap_y, tap_x, channel = pixel_of(column, source.x.taps, source.run)
    line = source.y.start + y * source.y.step + tap_y * source.y.tap_step
    position = source.x.start + x * source.x.step + tap_x * source.x.tap_step + channel
    return image * source.image_pitch + line * source.line_pitch + position
