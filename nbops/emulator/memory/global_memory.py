"""Global memory: the caller's arrays, at their real addresses."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
from numpy.lib.array_utils import byte_bounds

from nbops.emulator.checks.clocks import STRONG, Clocks
from nbops.emulator.checks.races import Access, Shadow
from nbops.emulator.checks.site import Site, check_alignment, check_range, differs
from nbops.emulator.counters import SECTOR_BYTES, LineReports, count_sectors
from nbops.emulator.faults import Violation
from nbops.emulator.lanes import Lanes
from nbops.emulator.ptx.linker import Symbol
from nbops.emulator.ptx.types import UNITS, Array

_WIDEST = 16
Update = Callable[[Array, Array, Callable[[Array], Array]], Array]


def extent(array: Array) -> tuple[int, int]:
    low, high = byte_bounds(array)
    return (low, high) if array.size else (low, low)


class Unwritten:
    """Remembers, across launches, which bytes of a fresh contiguous array kernels have written.

    Pass it to `run` in `unwritten=`; reading any other byte of the array is then a fault.
    """

    def __init__(self, array: Array) -> None:
        self.array = array
        self._low, self._high = extent(array)
        if self._high - self._low != array.nbytes:
            raise ValueError("Unwritten needs a contiguous array")
        lead = self._low % _WIDEST
        self._flags = np.zeros(-(-(lead + array.nbytes) // _WIDEST) * _WIDEST, bool)
        self.written = self._flags[lead : lead + array.nbytes]

    def all_written(self) -> bool:
        return bool(self.written.all())

    def _units(self, addresses: Array, size: int) -> tuple[Array, Array]:
        """The flags as units of an access's size, and the indices of the addresses in them."""
        index = (addresses - (self._low - self._low % _WIDEST)) // size
        return self._flags.view(UNITS[size]), index.view(np.int64)


class _Allocation:
    """The bytes of buffers that overlap, so that aliasing arguments share one shadow."""

    def __init__(self, buffers: list["GlobalBuffer"]) -> None:
        self.buffers = buffers
        self.base = buffers[0].low // _WIDEST * _WIDEST
        self.size = (max(buffer.high for buffer in buffers) - self.base) // _WIDEST * _WIDEST
        self.size += _WIDEST
        interface = {"data": (self.base, False), "shape": (self.size,), "typestr": "|u1"}
        self.bytes = np.asarray(SimpleNamespace(__array_interface__=interface | {"version": 3}))
        self.shadow: Shadow | None = None  # only where some instruction can write
        self.touched: tuple[dict[int, Array], dict[int, Array]] = ({}, {})  # read, written

    def describe(self, offset: int) -> str:
        address = self.base + offset
        holders = [buffer for buffer in self.buffers if buffer.low <= address < buffer.high]
        return " = ".join(buffer.describe(address) for buffer in holders)

    def touch(self, access: Access, writes: bool) -> None:
        marks = self.touched[writes]
        if access.size not in marks:
            marks[access.size] = np.zeros(self.size // access.size, bool)
        marks[access.size][access.index] = True

    def count_touched(self, writes: bool, low: int, high: int) -> int:
        marks = self.touched[writes]
        if not marks:
            return 0
        cell = min(marks)
        union = marks[cell]
        for size in marks.keys() - {cell}:
            union |= np.repeat(marks.pop(size), size // cell)
        first, last = -(-(low - self.base) // cell), (high - self.base) // cell
        return int(np.count_nonzero(union[first:last])) * cell


@dataclass(eq=False)
class GlobalBuffer:
    """An array that a kernel may address. Variables are buffers too, but are not counted."""

    name: str
    array: Array
    is_argument: bool = True
    low: int = field(init=False)
    high: int = field(init=False)
    allocation: _Allocation = field(init=False)
    unwritten: Unwritten | None = None

    def __post_init__(self) -> None:
        self.low, self.high = extent(self.array)

    def describe(self, address: int) -> str:
        array = self.array
        if self.is_argument and array.flags.c_contiguous and array.ndim:
            index = np.unravel_index((address - self.low) // array.itemsize, array.shape)
            return f"{self.name}[{', '.join(map(str, index))}]"
        return f"byte {address - self.low} of {self.name}"


# What a kernel can reach through each parameter and variable. None is any loaded address.
Buffers = dict[Symbol | None, list[GlobalBuffer]]


class GlobalMemory:
    def __init__(
        self, buffers: Buffers, sites: list[Site], fresh: Sequence[Unwritten], lines: LineReports
    ) -> None:
        self._by_symbol, self._lines = buffers, lines
        self.buffers = [buffer for group in buffers.values() for buffer in group]
        self._candidates: dict[frozenset[Symbol | None], list[GlobalBuffer]] = {}
        self._allocations = [_Allocation(group) for group in _overlapping(self.buffers)]
        for allocation in self._allocations:
            for buffer in allocation.buffers:
                buffer.allocation = allocation
                holders = (u for u in fresh if u._low <= buffer.low and buffer.high <= u._high)
                buffer.unwritten = next(holders, None)
        for origins in {site.origins for site in sites}:
            for buffer in self.reachable(origins):
                allocation = buffer.allocation
                if allocation.shadow is None and buffer.array.flags.writeable:
                    allocation.shadow = Shadow(allocation.size, allocation.describe, False)

    def load(self, clocks: Clocks, site: Site, address: Array, size: int, lanes: Lanes) -> Array:
        addresses, ids = self._requests(site, address, size, lanes)
        return lanes.place(self.read(clocks, site, addresses, size, ids), lanes.blocks)

    def store(self, clocks: Clocks, site: Site, address: Array, value: Array, lanes: Lanes) -> None:
        addresses, ids = self._requests(site, address, value.itemsize, lanes)
        self.write(clocks, site, addresses, lanes.pick(value, lanes.blocks), ids)

    def update(
        self, clocks: Clocks, site: Site, address: Array, size: int, lanes: Lanes, apply: Update
    ) -> Array:
        """An atomic: `apply(memory, index, pick)` changes memory and returns the old values."""
        addresses, ids = self._requests(site, address, size, lanes)
        stamp = clocks.stamp(site)
        old = np.empty(len(addresses), UNITS[size])
        clocks.publish(ids, addresses)
        clocks.observe(ids, addresses)
        for buffer, part, access in self._resolve(site, addresses, size, ids):
            allocation = buffer.allocation
            assert allocation.shadow is not None
            _check_written(buffer, addresses[part], access)
            allocation.shadow.write(clocks, access, stamp, lambda: np.ones(1, bool))
            allocation.touch(access, False)

            def pick(value: Array, part: Array | slice = part) -> Array:
                return lanes.pick(value, lanes.blocks)[part]

            old[part] = apply(allocation.bytes.view(UNITS[size]), access.index, pick)
        return lanes.place(old, lanes.blocks)

    def read(self, clocks: Clocks, site: Site, addresses: Array, size: int, ids: Array) -> Array:
        """Read a flat list of addresses for the threads `ids`."""
        values = np.empty(len(addresses), UNITS[size])
        if site.flags & STRONG:
            clocks.observe(ids, addresses)
        for buffer, part, access in self._resolve(site, addresses, size, ids):
            allocation = buffer.allocation
            if allocation.shadow is not None:
                allocation.shadow.read(clocks, access, clocks.stamp(site))
            _check_written(buffer, addresses[part], access)
            values[part] = allocation.bytes.view(UNITS[size]).take(access.index)
        return values

    def write(
        self, clocks: Clocks, site: Site, addresses: Array, values: Array, ids: Array
    ) -> None:
        size = values.itemsize
        for buffer, part, access in self._resolve(site, addresses, size, ids):
            _store(clocks, buffer.allocation, access, clocks.stamp(site), values[part])
            if buffer.unwritten is not None:
                flags, index = buffer.unwritten._units(addresses[part], size)
                flags[index] = np.ones(size, bool).view(UNITS[size])
        if site.flags & STRONG:
            clocks.publish(ids, addresses)

    def close(self) -> None:
        """Break reference cycles, so that shadows and arguments are freed at once."""
        for allocation in self._allocations:
            allocation.shadow, allocation.buffers = None, []

    def footprint(self, writes: bool) -> int:
        return sum(
            allocation.count_touched(writes, allocation.base, allocation.base + allocation.size)
            for allocation in self._allocations
            if allocation.buffers[0].is_argument
        )

    def footprint_by_argument(self) -> dict[str, int]:
        return {
            buffer.name: buffer.allocation.count_touched(False, buffer.low, buffer.high)
            + buffer.allocation.count_touched(True, buffer.low, buffer.high)
            for buffer in self.buffers
            if buffer.is_argument
        }

    def _requests(self, site: Site, address: Array, size: int, lanes: Lanes) -> tuple[Array, Array]:
        addresses = lanes.pick(address, lanes.blocks)
        if site.space not in ("const", "param"):
            # A GPU's arrays start on a sector, while the host's may start halfway into one.
            first, buffers = int(addresses[0]), self.reachable(site.origins)
            start = next((b.allocation.base for b in buffers if b.low <= first < b.high), 0)
            line = self._lines[site.instruction]
            sectors, ideal = count_sectors(address - start % SECTOR_BYTES, size, lanes)
            line.sectors += sectors
            line.ideal_sectors += ideal
        return addresses, lanes.ids(lanes.blocks)

    def reachable(self, origins: frozenset[Symbol | None]) -> list[GlobalBuffer]:
        if origins not in self._candidates:
            found = [b for symbol in origins if symbol for b in self._by_symbol.get(symbol, ())]
            found.sort(key=self.buffers.index)
            self._candidates[origins] = self.buffers if None in origins or not found else found
        return self._candidates[origins]

    def _resolve(
        self, site: Site, addresses: Array, size: int, ids: Array
    ) -> Iterator[tuple[GlobalBuffer, Array | slice, Access]]:
        """Split addresses by the buffer that holds them, and check them."""
        for buffer, part in _partition(self.reachable(site.origins), site, addresses, size, ids):
            inside, threads = addresses[part], ids[part]
            check_alignment(site, inside, size, buffer.name, threads)
            if site.writes and not buffer.array.flags.writeable:
                message = f"a write to {buffer.name}, which is read-only"
                raise Violation("read-only", message, threads)
            index = (inside.view(np.int64) - buffer.allocation.base) >> (size.bit_length() - 1)
            access = Access(index, size, threads)
            buffer.allocation.touch(access, site.writes)
            yield buffer, part, access


def _partition(
    buffers: list[GlobalBuffer], site: Site, addresses: Array, size: int, ids: Array
) -> list[tuple[GlobalBuffer, Array | slice]]:
    low, high = int(addresses.min()), int(addresses.max()) + size
    if len(buffers) > 1:  # of aliases, prefer one that may be written
        buffers = sorted(buffers, key=lambda buffer: not buffer.array.flags.writeable)
    for buffer in buffers:
        if buffer.low <= low and high <= buffer.high:
            return [(buffer, slice(None))]
    parts: list[tuple[GlobalBuffer, Array | slice]] = []
    outside = np.ones(len(addresses), bool)
    for buffer in buffers:
        inside = outside & (addresses >= buffer.low) & (addresses <= buffer.high - size)
        if inside.any():
            parts.append((buffer, inside))
            outside &= ~inside
    if outside.any():
        address = int(addresses[outside][0])
        nearest = min(buffers, key=lambda b: max(b.low - address, address - b.high), default=None)
        if nearest is None or address < 1 << 20:
            message = (
                f"a {site.verb} at address {address:#x}, which is in no array (a null pointer?)"
            )
            raise Violation("out-of-bounds", message, ids[outside])
        offsets = addresses[outside] - nearest.low
        check_range(site, offsets, size, nearest.high - nearest.low, nearest.name, ids[outside])
    return parts


def _store(clocks: Clocks, to: _Allocation, access: Access, stamp: int, values: Array) -> None:
    assert to.shadow is not None
    memory = to.bytes.view(values.dtype)

    def changed() -> Array:
        return differs(memory[access.index], values)

    to.shadow.write(clocks, access, stamp, changed)
    memory[access.index] = values
    to.shadow.check_collisions(clocks, access, stamp, changed)


def _check_written(buffer: GlobalBuffer, addresses: Array, access: Access) -> None:
    if buffer.unwritten is not None:
        flags, index = buffer.unwritten._units(addresses, access.size)
        written = flags.take(index).view(bool)
        if not written.all():
            rows, columns = np.nonzero(~written.reshape(-1, access.size))
            place = buffer.describe(int(addresses[rows[0]]) + int(columns[0]))
            message = f"a read of {place}, which no kernel has written"
            raise Violation("unwritten", message, access.threads[rows])


def _overlapping(buffers: list[GlobalBuffer]) -> list[list[GlobalBuffer]]:
    groups: list[list[GlobalBuffer]] = []
    end = 0
    for buffer in sorted(buffers, key=lambda buffer: buffer.low):
        if buffer.low >= end:
            groups.append([])
        groups[-1].append(buffer)
        end = max(end, buffer.high)
    return groups
