"""Shared tiles, and copies between global memory, shared memory and registers.

Past an array's edges a load gives zeros, and a store does nothing.
"""

import functools
import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba.cuda import cgutils, types

from nbops.dtypes import INT32, wide
from nbops.errors import TileError
from nbops.isa.arithmetic import astype
from nbops.isa.binding import TILE_DTYPES, TILES, attribute, operation, overload
from nbops.isa.tiles import (
    SIDE,
    Held,
    RegisterType,
    Shared,
    SharedType,
    as_stored,
    constant_shape,
    described,
    one_shared,
    own_thread,
    warps_of_block,
)
from nbops.isa.words import Index, Word, as_word, raw
from nbops.kernels import isa
from nbops.kernels.cuda.device.shared_tile import TileChunks
from nbops.kernels.isa.for_users import checked, reserved_shared
from nbops.kernels.isa.lowering import Pointer
from nbops.kernels.isa.types import PointerType
from nbops.kernels.problems import INDEX_LIMIT
from nbops.llvm.instructions import Builder, assemble, split
from nbops.llvm.scalars import LONG, WORD
from nbops.user_kernels.languages.tiled_launch import TARGET

_NEEDS = {1: "a tile's array must span fewer than 2**31 elements"}
_NEEDS[2] = f"{_NEEDS[1]}, in contiguous rows that start and end on multiples of 16 bytes"


class _Window:
    """A global array, seen from the corner of a tile. A vector stands for a row or a column."""

    def __init__(self, builder: Builder, array: Any, corner: Any, shape: tuple[int, ...]) -> None:
        kind, ndim = getattr(array, "kind", None), 1 if 1 in shape else 2
        if not (isinstance(kind, types.Array) and kind.ndim == ndim):
            raise TileError(f"a tile of {shape} needs a {ndim}-D array, got {described(array)}")
        if kind.dtype not in TILE_DTYPES:
            raise TileError(f"tiles hold float16, bfloat16, float32 or int32, not {kind.dtype}")
        corner = (0,) * ndim if corner is None else corner if type(corner) is tuple else (corner,)
        if len(corner) != ndim:
            raise TileError(f"the corner in a {ndim}-D array has {ndim} indices")
        view = TILES.context.make_array(kind)(TILES.context, builder, array.value)
        self.builder, self.dtype = builder, TILE_DTYPES[kind.dtype]
        self.corner = [as_word(builder, index, "a corner's index") for index in corner]
        sizes, strides = (cgutils.unpack_tuple(builder, x) for x in (view.shape, view.strides))
        self.sizes = [builder.trunc(size, WORD) for size in sizes]
        self.pitch = builder.ashr(strides[0], LONG(self.dtype.itemsize.bit_length() - 1))
        self.data = Pointer(self._checked(view.data, sizes, strides), PointerType(self.dtype))

    def _checked(self, data: ir.Value, sizes: Any, strides: Any) -> ir.Value:
        builder, itemsize = self.builder, LONG(self.dtype.itemsize)
        data, span = builder.ptrtoint(data, LONG), builder.mul(sizes[0], self.pitch)
        faults = [builder.lshr(builder.add(span, LONG(INDEX_LIMIT)), LONG(32))]
        if len(sizes) == 2:
            ends = builder.or_(builder.or_(data, strides[0]), builder.mul(sizes[1], itemsize))
            faults += [builder.and_(ends, LONG(isa.CHUNK - 1)), builder.xor(strides[1], itemsize)]
        holds = builder.icmp_signed("==", functools.reduce(builder.or_, faults), LONG(0))
        return checked(builder, data, holds, _NEEDS[len(sizes)])

    def place(self, own: tuple[Index, ...], steps: tuple[int, ...]) -> tuple[Pointer, ir.Value]:
        """The element that is constant ``steps`` from this thread's first, and if it exists."""
        builder, firsts = self.builder, list(map(operator.add, self.corner, own))
        offset = (firsts[0] + steps[0]) * Word(builder, builder.trunc(self.pitch, WORD))
        pointer = self.data.moved(builder, sum(firsts[1:], offset).value)
        indices = [(first + step).value for first, step in zip(firsts, steps, strict=True)]
        inside = map(functools.partial(isa.within, builder), indices, self.sizes)
        # A step along a row becomes the instruction's immediate.
        return pointer.moved(builder, sum(steps[1:])), functools.reduce(builder.and_, inside)


@operation
def shared_tile(builder: Builder, shape: Any, dtype: Any) -> Shared:
    """A swizzled tile of ``(rows, columns)`` in shared memory, or a ring of ``(stages, ...)``."""
    *stages, rows, columns = constant_shape(shape, (2, 3))
    if not isinstance(dtype, np.dtype) or dtype.itemsize != 2:
        raise TileError("a shared tile holds float16 or bfloat16")
    if rows % SIDE or columns % SIDE:
        raise TileError(f"a shared tile's sides are multiples of {SIDE}, got {(rows, columns)}")
    kind = SharedType((rows, columns), dtype, warps_of_block(), sum(stages))
    return Shared(
        kind, Word(builder, reserved_shared(builder, math.prod(stages) * kind.layout.size))
    )


def _stage(builder: Builder, ring: Shared, step: Any) -> Shared:
    kind = ring.kind
    if not kind.stages:
        raise TileError(f"only a ring of tiles can be indexed, not {described(ring)}")
    offset = as_word(builder, step, "a ring's index") % kind.stages * kind.layout.size
    return Shared(SharedType(kind.stored, kind.element, kind.warps), ring.address + offset)


def _transposed(builder: Builder, tile: Shared) -> Shared:
    kind = one_shared(tile, "what .T transposes").kind
    return tile._replace(
        kind=SharedType(kind.stored, kind.element, kind.warps, 0, not kind.flipped)
    )


overload(operator.getitem, _stage, (SharedType, types.Any))
attribute(SharedType, "T", _transposed)


def _chunks(
    builder: Builder, tile: Shared, array: Any, corner: Any
) -> Iterator[tuple[ir.Value, Pointer, ir.Value]]:
    """For each of this thread's chunks: its shared address, its global one, and if that exists."""
    layout, threads = tile.kind.layout, 32 * warps_of_block()
    window = _Window(builder, array, corner, tile.kind.shape)
    if window.dtype != layout.dtype:
        raise TileError(f"a copy cannot convert between {window.dtype} and {layout.dtype}")
    share = TileChunks(layout, math.gcd(threads, layout.panel_bytes // isa.CHUNK), 0)
    thread = own_thread(builder, threads // 32)
    first, *own = share.position_for(thread, 0)
    with builder.if_then(isa.within(builder, thread.value, share.threads)):
        for chunk in range(share.count):
            _, *steps = share.position_for(0, chunk)
            address: Index = layout.moved(tile.address + first, *steps)
            yield address.value, *window.place(tuple(own), tuple(steps))


@operation
def copy(builder: Builder, target: Any, source: Any, corner: Any = None) -> None:
    """Start filling a shared tile from a 2-D array, by ``cp_async``: commit it and wait for it."""
    for chunk in _chunks(builder, as_stored(target, "copy's target"), source, corner):
        isa.cp_async(builder, *chunk)


def left_fragment(builder: Builder, tile: Shared, strip: int, k: int) -> ir.Value:
    """This warp's 16 rows of a strip, by 16 columns from ``k`` on."""
    layout, thread = tile.kind.layout, own_thread(builder, tile.kind.warps)
    tiling = RegisterType((tile.kind.shape[0], 1), layout.dtype, tile.kind.warps).tiling
    origin = layout.left_origin(tiling.corner(thread // 32)[0], thread % 32)
    address = tile.address + layout.moved(origin, strip * tiling.strip_pitch, k)
    return isa.ldmatrix(builder, address.value, not layout.k_major)


def _exchanged(builder: Builder, pieces: list[list[ir.Value]], lane: Word) -> list[list[ir.Value]]:
    """Transpose 2 or 4 pieces among as many neighbouring lanes. Doing it twice undoes it."""
    pieces = list(pieces)
    for distance in (1, 2)[: len(pieces) // 2]:
        is_upper = builder.icmp_unsigned("!=", (lane & distance).value, WORD(0))
        for low in (i for i in range(len(pieces)) if not i & distance):
            pair = [assemble(builder, pieces[i]) for i in (low, low + distance)]
            got = isa.shuffle_xor(builder, builder.select(is_upper, *pair), distance)
            pieces[low] = split(builder, builder.select(is_upper, got, pair[0]))
            pieces[low + distance] = split(builder, builder.select(is_upper, pair[1], got))
    return pieces


def _gathered_chunks(
    builder: Builder, kind: RegisterType, window: _Window
) -> Iterator[tuple[list[tuple[int, slice]], Pointer, ir.Value]]:
    """A thread has two elements of each block of 8 columns, but moves one chunk of a block.

    Yields the places in a thread's grid of the pieces that it exchanges for one chunk, the chunk's
    address, and whether that exists.
    """
    lane, (row, _) = own_thread(builder, kind.warps), kind.first(builder)
    count, words = (4, 1) if kind.is_packed else (2, 2)
    blocks = math.gcd(count, kind.tiling.blocks_across)
    piece, rows = lane % count, count // blocks
    own = row + piece // blocks * 8, piece % blocks * 8 + lane % 4 // count * 4
    for top in range(0, kind.height, rows):
        for left in range(0, kind.tiling.blocks_across, blocks):
            starts = [(top + i // blocks, (left + i % blocks) * words) for i in range(count)]
            places = [(slot, slice(start, start + words)) for slot, start in starts]
            yield places, *window.place(own, (kind.down(top), 8 * left))


def _vector_places(
    builder: Builder, kind: RegisterType, window: _Window
) -> list[tuple[Pointer, ir.Value]]:
    row, column = kind.first(builder)
    if kind.shape[0] > 1:
        return [window.place((row,), (kind.down(i),)) for i in range(kind.height)]
    own = column * (kind.shape[1] > 1)
    return [window.place((own,), (kind.across(j),)) for j in range(kind.width)]


def _load_vector(builder: Builder, window: _Window, shape: tuple[int, int]) -> Held:
    kind = RegisterType(shape, wide(window.dtype), warps_of_block())
    places = _vector_places(builder, kind, window)
    values = [split(builder, isa.load(builder, at, 1, exists))[0] for at, exists in places]
    return Held(kind, [[value] for value in values] if shape[0] > 1 else [values])


def _load_shared(builder: Builder, tile: Shared) -> Held:
    kind = RegisterType(tile.kind.shape, tile.kind.element, warps_of_block())
    grid: list[list[ir.Value]] = [[] for _ in range(kind.height)]
    for strip in range(kind.tiling.strips):
        for k in range(0, kind.shape[1], SIDE):
            for i, each in enumerate(split(builder, left_fragment(builder, tile, strip, k))):
                grid[2 * strip + i % 2].append(each)
    return Held(kind, grid)


@operation
def load(builder: Builder, source: Any, corner: Any = None, shape: Any = None) -> Held:
    """A register tile: a whole shared tile, or ``shape`` elements of an array from ``corner`` on.

    A shape of one row or one column reads a 1-D array, and widens 16-bit floats.
    """
    if isinstance(source, Shared):
        if corner is not None or shape is not None:
            raise TileError("a shared tile is loaded whole, with no corner or shape")
        return _load_shared(builder, one_shared(source, "load's source"))
    rows, columns = constant_shape(shape)
    window = _Window(builder, source, corner, shape)
    if 1 in shape:
        return _load_vector(builder, window, shape)
    kind = RegisterType((rows, columns), window.dtype, warps_of_block())
    lane = own_thread(builder, kind.warps)
    grid = [[WORD(0)] * kind.width for _ in range(kind.height)]
    for places, pointer, exists in _gathered_chunks(builder, kind, window):
        words = isa.load_words(builder, pointer, isa.CHUNK // window.dtype.itemsize, exists)
        lanes = [builder.bitcast(each, kind.llvm.elements[0]) for each in split(builder, words)]
        size = len(lanes) // len(places)
        pieces = _exchanged(builder, [lanes[i : i + size] for i in range(0, 4, size)], lane)
        for (slot, part), piece in zip(places, pieces, strict=True):
            grid[slot][part] = piece
    return Held(kind, grid)


def _store_shared(builder: Builder, target: Shared, tile: Held) -> None:
    kind, layout = tile.kind, target.kind.layout
    if kind.shape != target.kind.shape:
        raise TileError(f"{described(tile)} does not fit {described(target)}")
    origin = layout.at(*kind.first(builder))
    for slot, row in enumerate(astype(builder, tile, layout.dtype).grid):
        for block, each in enumerate(row):
            address = target.address + layout.moved(origin, kind.down(slot), 8 * block)
            isa.store_words(builder, address.value, assemble(builder, [each]))
    if getattr(TARGET.get(), "arch", None) == "sm_90":  # wgmma or TMA may read it next
        isa.fence_async_proxy(builder)


def _store_global(builder: Builder, window: _Window, tile: Held) -> None:
    tile = astype(builder, tile, window.dtype)
    kind, thread = tile.kind, own_thread(builder, tile.kind.warps)
    if 1 in kind.shape:  # of the threads that hold an element, the first stores it
        rank = thread % 4 if kind.shape[0] > 1 else thread // (4 if kind.shape[1] > 1 else 1)
        is_first, values = isa.within(builder, raw(rank), 1), [x for row in tile.grid for x in row]
        for (at, exists), value in zip(_vector_places(builder, kind, window), values, strict=True):
            isa.store(builder, at, assemble(builder, [value]), builder.and_(is_first, exists))
        return
    for places, pointer, exists in _gathered_chunks(builder, kind, window):
        pieces = _exchanged(builder, [tile.grid[slot][part] for slot, part in places], thread)
        words = [builder.bitcast(each, WORD) for piece in pieces for each in piece]
        isa.store_words(builder, pointer, assemble(builder, words), exists)


@operation
def store(builder: Builder, target: Any, source: Any, corner: Any = None) -> None:
    """Write a tile to an array from ``corner`` on, or a register tile to a whole shared tile.

    A register tile is rounded to the target's type.
    """
    if not isinstance(source, Held):
        tile = as_stored(source, "store's source, if it is no register tile,")
        for address, pointer, exists in _chunks(builder, tile, target, corner):
            chunk = isa.load_shared(builder, address, INT32, 4)
            isa.store_words(builder, pointer, chunk, exists)
    elif not isinstance(target, Shared):
        _store_global(builder, _Window(builder, target, corner, source.kind.shape), source)
    elif corner is None:
        _store_shared(builder, as_stored(target, "store's target"), source)
    else:
        raise TileError("a shared tile is stored whole, with no corner")
