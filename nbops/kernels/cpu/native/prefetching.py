"""Fetching what the tiled kernel will need next, from inside its inner loop.

A burst of prefetches fills the miss queue and stalls. So their addresses are first listed, and the
inner loop works through the list at an even pace. Each entry stands for two cache lines.
"""

from typing import Any, NamedTuple

from llvmlite import ir

from nbops.kernels.cpu.descriptors import EpilogueKind, InputMatrix, OutputMatrix, Values
from nbops.kernels.cpu.native import simd
from nbops.kernels.cpu.native.loaders import offset_of
from nbops.kernels.cpu.native.simd import inlined, native
from nbops.llvm import cpu
from nbops.llvm.cpu import primitive
from nbops.llvm.host import CACHE_LINE, TILE_ROWS
from nbops.llvm.instructions import Builder
from nbops.llvm.micro_kernel import UNROLL
from nbops.llvm.scalars import BYTE, LONG

MOST_ENTRIES = 1024
_FRACTION_BITS = 16


class Region(NamedTuple):
    """The runs of an operand that a block will read, taken to be evenly spaced."""

    offset: int
    pitch: int
    runs: int
    length: int


class Schedule(NamedTuple):
    """A list, and in fixed point how far a tile and a turn of its loop move on in it."""

    entries: Any
    per_tile: int
    per_turn: int


@inlined
def region_of(source: InputMatrix, row: int, rows: int, column: int, columns: int) -> Region:
    """Of a block of the product's operand."""
    if source.transposed:
        row, rows, column, columns = column, columns, row, rows
    pitch = source.x.step if source.x.pixels > 1 else source.image_pitch
    return Region(offset_of(source, row, column), pitch, rows, min(columns, source.run))


@primitive
def _address(builder: Builder, pointer: ir.Value) -> ir.Value:
    return builder.ptrtoint(pointer, LONG)


@inlined
def _list_run(entries: Any, count: int, start: Any, length: int) -> int:
    address, end = _address(start) & -CACHE_LINE, _address(start + length)
    while address < end and count < MOST_ENTRIES:
        entries[count] = address
        address, count = address + 2 * CACHE_LINE, count + 1
    return count


@native
def list_part(entries: Any, count: int, values: Values, of: Region, part: int, parts: int) -> int:
    """Add one of so many equal parts of a region, and return the list's new length."""
    simd.keep_out_of_line()
    for run in range(of.runs * part // parts, of.runs * (part + 1) // parts):
        at = of.offset + run * of.pitch
        count = _list_run(entries, count, values.first + at, of.length)
        if not simd.is_null(values.second):
            count = _list_run(entries, count, values.second + at, of.length)
    return count


@native
def list_rows(entries: Any, count: int, data: Any, offsets: Any, columns: int) -> int:
    simd.keep_out_of_line()
    for row in range(0 if simd.is_null(data) else TILE_ROWS):
        count = _list_run(entries, count, data + offsets[row], columns)
    return count


@inlined
def list_epilogue(entries: Any, output: OutputMatrix, offsets: Any, columns: int) -> int:
    """Start a list with what it will read for a tile's rows, or be the first to write."""
    count = 0
    if output.epilogue == EpilogueKind.MASK:
        for data in (output.values.first, output.values.second, output.addend):
            count = list_rows(entries, count, data, offsets, columns)
    if simd.is_narrow(output.result):
        count = list_rows(entries, count, output.result, offsets, columns)
    return count


@inlined
def schedule(entries: Any, count: int, tiles: int, depth: int) -> Schedule:
    """For the tiles that share a list."""
    turns = depth // UNROLL
    if count == 0:  # the loop still reads the first
        entries[0] = _address(entries)
    pace = (count << _FRACTION_BITS) // (tiles * turns + 1)
    return Schedule(entries, turns * pace, pace)


def one_turn(builder: Builder, entries: ir.Value, position: ir.Value, pace: ir.Value) -> None:
    """Prefetch the entry at ``position``, a variable, and move that on."""
    now = builder.load(position)
    builder.store(builder.add(now, pace), position)
    address = builder.load(builder.gep(entries, [builder.lshr(now, LONG(_FRACTION_BITS))]))
    for line in (0, CACHE_LINE):
        cpu.prefetch(builder, builder.inttoptr(builder.add(address, LONG(line)), BYTE.as_pointer()))
