"""Hopper's copy engine (TMA), and the mbarriers that it reports to."""

import operator
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba.cuda import types
from numba.cuda.extending import make_attribute_wrapper

from nbops.errors import TileError
from nbops.isa.binding import TILES, method, operation, overload
from nbops.isa.tiles import Shared, as_stored, described, own_thread, warps_of_block
from nbops.isa.words import Word, as_word
from nbops.kernels import isa
from nbops.kernels.isa.for_users import reserved_shared
from nbops.kernels.isa.structs import Record
from nbops.kernels.isa.types import TensorMapType
from nbops.llvm.instructions import Builder, call
from nbops.llvm.primitives import LlvmType, Typed
from nbops.llvm.scalars import WORD
from nbops.user_kernels.arguments import Mapped
from nbops.user_kernels.languages.tiled_launch import map_name

_TALLEST_BOX = 256
_MOST_ARRIVALS = 2**20 - 1
_HOLDERS_BARRIER = 15  # the last of a block's named barriers


@TILES.register
class _RingType(LlvmType):
    def __init__(self, count: int) -> None:
        super().__init__(f"ring of {count} mbarriers", WORD)
        self.count = count


@TILES.register
class _PhaseType(LlvmType):
    """One use of an mbarrier: its address, and the parity of the lap."""

    def __init__(self) -> None:
        super().__init__("phase of an mbarrier", Record([WORD, WORD]))


def tensor_map(array: Any) -> Mapped:
    """Mark a launch's argument, of 2 to 5 dimensions, for ``tma_load`` and ``tma_store``."""
    return Mapped(array)


@operation
def mbarriers(builder: Builder, count: Any, arrivals: Any) -> Typed:
    """A ring of mbarriers, each of which waits for so many arrivals. The whole block calls this.

    ``ring[step]`` is the phase of barrier ``step % count`` on lap ``step // count``.
    """
    warps_of_block(90)
    if not all(type(each) is int and 0 < each <= _MOST_ARRIVALS for each in (count, arrivals)):
        raise TileError("mbarriers takes a count and a number of arrivals, both positive constants")
    ring = Word(builder, reserved_shared(builder, count * isa.MBARRIER_BYTES))
    with builder.if_then(isa.within(builder, isa.thread_index(builder), 1)):
        for number in range(count):
            isa.mbarrier_init(builder, (ring + number * isa.MBARRIER_BYTES).value, arrivals)
        isa.fence_async_proxy(builder)
    call(builder, "llvm.nvvm.barrier0", ir.VoidType())
    return Typed(ring.value, _RingType(count))


def _phase(builder: Builder, ring: Typed, step: Any) -> Typed:
    step, count, kind = as_word(builder, step, "a ring's index"), ring.kind.count, _PhaseType()
    parts = step % count * isa.MBARRIER_BYTES + Word(builder, ring.value), step // count & 1
    return Typed(TILES.context.make_tuple(builder, kind, [part.value for part in parts]), kind)


def _arrive(builder: Builder, phase: Typed) -> None:
    isa.mbarrier_arrive(builder, builder.extract_value(phase.value, 0))


def _wait(builder: Builder, phase: Typed) -> None:
    isa.mbarrier_wait(builder, *(builder.extract_value(phase.value, i) for i in (0, 1)), 0)


make_attribute_wrapper(TensorMapType, "shape", "shape")
overload(operator.getitem, _phase, (_RingType, types.Any))
method(_PhaseType, "arrive", _arrive)
method(_PhaseType, "wait", _wait)


def _boxes(
    builder: Builder, direction: str, tile: Shared, array: Any, corner: Any
) -> Iterator[tuple[str, tuple[ir.Value, ...], ir.Value]]:
    """For each panel of a tile: its map, its corner innermost first, and its shared address."""
    kind, layout = getattr(array, "kind", None), tile.kind.layout
    if not isinstance(kind, TensorMapType):
        raise TileError(
            f"TMA needs an argument passed as isa.tensor_map(x), got {described(array)}"
        )
    if kind.element != layout.dtype or not 2 <= kind.ndim <= 5 or layout.rows > _TALLEST_BOX:
        raise TileError(
            f"TMA copies up to {_TALLEST_BOX} rows, of one type, and needs 2 to 5 dimensions; "
            f"got {described(tile)} and {described(array)}"
        )
    if type(corner) is not tuple or len(corner) != kind.ndim:
        raise TileError(f"the corner in a {kind.ndim}-D array has {kind.ndim} indices")
    column, *others = (as_word(builder, index, "a corner's index") for index in corner[::-1])
    name = map_name(direction, kind.position, layout.rows, layout.swizzle)
    for panel in range(layout.panels):
        place = tuple(x.value for x in (column + panel * layout.panel_columns, *others))
        yield name, place, (tile.address + panel * layout.panel_bytes).value


@operation
def tma_load(builder: Builder, target: Any, source: Any, corner: Any, phase: Any) -> None:
    """One thread starts filling a shared tile. That is one arrival at ``phase``, once it lands."""
    warps_of_block(90)
    if not isinstance(getattr(phase, "kind", None), _PhaseType):
        raise TileError(f"tma_load reports to one of isa.mbarriers, got {described(phase)}")
    tile, arrival = as_stored(target, "tma_load's target"), builder.extract_value(phase.value, 0)
    isa.mbarrier_expect(builder, arrival, tile.kind.layout.size)
    for name, place, address in _boxes(builder, "load", tile, source, corner):
        isa.tma_load(builder, address, (name,), 0, (place, ()), arrival, 1)


@operation
def tma_store(builder: Builder, target: Any, source: Any, corner: Any) -> None:
    """Write a shared tile. All the threads that hold tiles call it, and may then reuse the tile."""
    warps, tile = warps_of_block(90), as_stored(source, "tma_store's source")
    isa.fence_async_proxy(builder)
    isa.barrier(builder, _HOLDERS_BARRIER, 32 * warps)
    with builder.if_then(isa.within(builder, own_thread(builder, warps).value, 1)):
        for box in _boxes(builder, "store", tile, target, corner):
            isa.tma_store(builder, *box)
        isa.tma_store_wait(builder, 0)
    isa.barrier(builder, _HOLDERS_BARRIER, 32 * warps)
