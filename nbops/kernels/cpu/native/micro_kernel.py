"""The inner loop: six rows of A times panels of B, summed in registers."""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from nbops.kernels.cpu.native import simd
from nbops.kernels.cpu.native.simd import Pointer, Vector, instruction, lanes, native, prefetch
from nbops.kernels.cpu.registers import TILE_ROWS

TILE_VECTORS = simd.REGISTERS.tile_vectors
_TILE_SIZE = TILE_ROWS * TILE_VECTORS
_STEPS_AHEAD = 8  # some 50 cycles: enough for B to arrive from the second or third cache level
_UNROLL = 4  # 5% quicker than none on Zen 1, when another thread shares the core
_I64 = ir.IntType(64)


class Rows(NamedTuple):
    """Element ``(i, k)`` of A is at ``data + i * pitch + k * step``."""

    data: Any
    pitch: int
    step: int


class Panels(NamedTuple):
    """Row ``k`` of panel ``p`` of B, one tile wide, is at ``data + p * pitch + k * step``."""

    data: Any
    pitch: int
    step: int


class OutputTile(NamedTuple):
    """Row ``i`` of the product with panel ``p`` goes to ``data + offsets[i] + p * pitch``."""

    data: Any
    pitch: int
    offsets: Any
    rows: int
    columns: int
    accumulate: bool


@simd.inlined
def tile_columns(pointer: Any) -> int:
    return TILE_VECTORS * lanes(pointer)


@simd.inlined
def prefetch_tile(data: Any, offsets: Any, rows: int) -> None:
    for row in range(TILE_ROWS):  # a fixed count unrolls into the least code
        start = data + offsets[row if row < rows else 0]
        for column in range(0, tile_columns(data), simd.per_cache_line(data)):
            prefetch(start + column)


@native
def multiply_rows(a: Rows, b: Panels, depth: int, to: OutputTile) -> None:
    """Whole tiles of A and B are read, and what lies past their edges reaches no result."""
    simd.keep_out_of_line()
    starts, panel, out, live = _row_starts(a.data, a.pitch), b.data, to.data, to.columns
    while live > 0:
        prefetch_tile(out, to.offsets, to.rows)
        tile, done = _zero_tile(out), depth - depth % _UNROLL
        if b.step == tile_columns(out) and a.step == 1:  # constant steps fold into the addresses
            tile = _add_unrolled(tile, starts, 1, panel, done)
        elif b.step == tile_columns(out) and a.step == TILE_ROWS:
            tile = _add_unrolled(tile, starts, TILE_ROWS, panel, done)
        else:
            done = 0
        at, row = done * a.step, panel + done * b.step
        for _ in range(depth - done):
            tile = _add_step(tile, starts, at, row)
            at, row = simd.opaque(at + a.step), row + b.step
        _store_tile(tile, out, to.offsets, to.rows, live, to.accumulate)
        panel, out, live = panel + b.pitch, out + to.pitch, live - tile_columns(out)


@simd.inlined
def _add_unrolled(tile: Any, starts: Any, step: int, row: Any, depth: int) -> Any:
    at, width = 0, tile_columns(row)
    while at < depth * step:
        for i in range(_UNROLL):
            tile = _add_step(tile, starts, at + i * step, row + i * width)
        at, row = simd.opaque(at + _UNROLL * step), row + _UNROLL * width
    return tile


@simd.inlined
def _add_step(tile: Any, starts: Any, at: int, row: Any) -> Any:
    for part in range(0, tile_columns(row), simd.per_cache_line(row)):
        prefetch(row + _STEPS_AHEAD * tile_columns(row) + part)
    return _add_outer_product(tile, starts, at, row)


@instruction
def _row_starts(a: Pointer, pitch: Any) -> Any:
    """Opaque, so that A is read from six fixed bases and one index.

    Left alone, LLVM derives each address from the last, and that chain of additions takes as
    long as the multiplications.
    """

    def emit(builder: Any, first: Any, distance: Any) -> Any:
        rows = [builder.gep(first, [builder.mul(distance, _I64(i))]) for i in range(TILE_ROWS)]
        return cgutils.pack_array(builder, [simd.emit_opaque(builder, row) for row in rows])

    return types.UniTuple(a, TILE_ROWS), emit


@instruction
def _zero_tile(pointer: Pointer) -> Any:
    vector = Vector(pointer.dtype)
    registers = ir.ArrayType(vector.llvm, _TILE_SIZE)
    return types.UniTuple(vector, _TILE_SIZE), lambda builder, _: registers(None)


@instruction
def _add_outer_product(tile: Any, starts: Any, at: Any, b: Pointer) -> Any:
    """The tile, plus a column of A times a row of B."""
    vector = tile.dtype

    def emit(builder: Any, sums: Any, rows: Any, column: Any, row: Any) -> Any:
        places = [builder.gep(row, [_I64(part * vector.lanes)]) for part in range(TILE_VECTORS)]
        parts = [simd.emit_load(builder, vector, place) for place in places]
        for i, start in enumerate(cgutils.unpack_tuple(builder, rows)):
            element = builder.load(builder.gep(start, [column]))
            factor = simd.emit_splat(builder, element, vector.lanes)
            for place, part in enumerate(parts, i * TILE_VECTORS):
                before = builder.extract_value(sums, place)
                name = f"llvm.fmuladd.{vector.suffix}"
                after = simd.emit_call(builder, name, vector.llvm, factor, part, before)
                sums = builder.insert_value(sums, after, place)
        return sums

    return tile, emit


@instruction
def _store_tile(tile: Any, out: Pointer, offsets: Any, rows: Any, live: Any, add: Any) -> Any:
    """Write, or add, the tile's first ``rows`` rows and ``live`` columns."""
    vector = tile.dtype

    def emit_row(builder: Any, sums: list[Any], start: Any, columns: Any, adds: bool) -> None:
        for part, value in enumerate(sums):
            skipped = _I64(part * vector.lanes)
            address = builder.gep(start, [skipped])
            limit = None if columns is None else builder.sub(columns, skipped)
            if adds:
                value = builder.fadd(value, simd.emit_load(builder, vector, address, limit))
            simd.emit_store(builder, vector, address, value, limit)

    def emit(
        builder: Any, sums: Any, data: Any, table: Any, count: Any, columns: Any, adds: Any
    ) -> None:
        registers = cgutils.unpack_tuple(builder, sums)

        def emit_rows(limit: Any, adding: bool) -> None:
            for row in range(TILE_ROWS):
                with builder.if_then(builder.icmp_signed(">", count, _I64(row)), likely=True):
                    start = builder.gep(data, [builder.load(builder.gep(table, [_I64(row)]))])
                    own = registers[row * TILE_VECTORS : (row + 1) * TILE_VECTORS]
                    emit_row(builder, own, start, limit, adding)

        # Masked stores are slow on some processors, so only a ragged edge uses them.
        is_whole = builder.icmp_signed(">=", columns, _I64(TILE_VECTORS * vector.lanes))
        with builder.if_else(is_whole, likely=True) as widths:
            for width, limit in zip(widths, (None, columns), strict=True):
                with width, builder.if_else(adds) as modes:
                    for mode, adding in zip(modes, (True, False), strict=True):
                        with mode:
                            emit_rows(limit, adding)

    return types.none, emit
