"""Global memory: the caller's arrays, at their real addresses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
from numpy.lib.array_utils import byte_bounds

from nbops.emulator.checks.clocks import STRONG, Clocks
from nbops.emulator.checks.races import Access, Shadow
from nbops.emulator.checks.site import Site, check_alignment, check_range, differs
from nbops.emulator.counters import SECTOR_BYTES, LineReports, count_sectors
from nbops.emulator.faults import Violation
from nbops.emulator.lanes import Lanes, largest, smallest
from nbops.emulator.ptx.linker import Symbol
from nbops.emulator.ptx.types import UNITS, Array

_WIDEST = 16
_WRITTEN = {size: np.ones(size, bool).view(unit) for size, unit in UNITS.items()}
_ALL = slice(None)
_SHIFTS = {size: np.array(size.bit_length() - 1) for size in UNITS}  # NumPy converts an int slowly
Update = Callable[[Array, Array, Callable[[Array], Array]], Array]


def extent(array: Array) -> tuple[int, int]:
    low, high = byte_bounds(array)
    return (low, high) if array.size else (low, low)


def bytes_at(address: int, size: int) -> Array:
    """A view of the host's memory, which someone else must keep alive."""
    if not size:
        return np.empty(0, np.uint8)
    interface = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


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

    def note(self, addresses: Array, size: int) -> None:
        flags, index = self._units(addresses, size)
        flags[index] = _WRITTEN[size]

    def _units(self, addresses: Array, size: int) -> tuple[Array, Array]:
        """The flags as units of an access's size, and the indices of the addresses in them."""
        index = (addresses.view(np.int64) - (self._low - self._low % _WIDEST)) >> _SHIFTS[size]
        return self._flags.view(UNITS[size]), index


class _Allocation:
    """The bytes of buffers that overlap, so that aliasing arguments share one shadow."""

    def __init__(self, buffers: list["GlobalBuffer"]) -> None:
        self.buffers = buffers
        self.base = buffers[0].low // _WIDEST * _WIDEST
        self.size = (max(buffer.high for buffer in buffers) - self.base) // _WIDEST * _WIDEST
        self.size += _WIDEST
        self.start, self.bytes = np.array(self.base), bytes_at(self.base, self.size)
        self.units = {size: self.bytes.view(unit) for size, unit in UNITS.items()}
        self.shadow: Shadow | None = None  # only where some instruction can write
        self.touched: tuple[dict[int, Array], dict[int, Array]] = ({}, {})  # read, written
        for buffer in buffers:
            buffer.allocation = self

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

    def watch(self) -> None:
        """Look for races here, as some instruction may write."""
        allocation = self.allocation
        if allocation.shadow is None and self.array.flags.writeable:
            allocation.shadow = Shadow(allocation.size, allocation.describe, False)

    def describe(self, address: int) -> str:
        index = _index_at(self.array, address - self.low) if self.is_argument else None
        if index is None:
            return f"byte {address - self.low} of {self.name}"
        return f"{self.name}[{', '.join(map(str, index))}]" if index else self.name


def _index_at(array: Array, offset: int) -> list[int] | None:
    """The element that holds the byte so far past the array's lowest, if one does."""
    index = [0] * array.ndim
    for axis in sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis])):
        size, stride = array.shape[axis], array.strides[axis]
        steps = min(offset // abs(stride), size - 1) if stride else 0
        offset -= steps * abs(stride)
        index[axis] = steps if stride >= 0 else size - 1 - steps
    return index if offset < array.itemsize else None


# What a kernel can reach through each parameter and variable. None is any loaded address.
Buffers = dict[Symbol | None, list[GlobalBuffer]]


# The allocation that holds an address which no argument or variable does, if there is one.
Elsewhere = Callable[[int], GlobalBuffer | None]


class GlobalMemory:
    """With no `lines`, nothing is counted."""

    def __init__(
        self,
        buffers: Buffers,
        writes: list[Site],
        fresh: Sequence[Unwritten],
        lines: LineReports | None,
        elsewhere: Elsewhere | None = None,
    ) -> None:
        self._by_symbol, self._lines, self._elsewhere = buffers, lines, elsewhere
        self.buffers = [buffer for group in buffers.values() for buffer in group]
        self._candidates: dict[frozenset[Symbol | None], list[GlobalBuffer]] = {}
        self._last_of: dict[Site, GlobalBuffer] = {}  # where each is likely to go next
        self._allocations = [_Allocation(group) for group in _overlapping(self.buffers)]
        for buffer in self.buffers:
            holders = (u for u in fresh if u._low <= buffer.low and buffer.high <= u._high)
            buffer.unwritten = next(holders, None)
        for origins in {site.origins for site in writes}:
            for buffer in self.reachable(origins):
                buffer.watch()

    def load(self, clocks: Clocks, site: Site, address: Array, size: int, lanes: Lanes) -> Array:
        addresses, ids = self._requests(site, address, size, lanes)
        values = self.read(clocks, site, addresses, size, ids)
        return lanes.place(values[:1] if address.size == 1 else values, lanes.blocks)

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
            if buffer.unwritten is not None:
                _check_written(clocks, site, buffer, addresses[part], access)
                buffer.unwritten.note(addresses[part], size)
            if allocation.shadow is not None:
                allocation.shadow.write(clocks, access, stamp, lambda: np.ones(1, bool))
            if self._lines is not None:
                allocation.touch(access, False)

            def pick(value: Array, part: Array | slice = part) -> Array:
                return lanes.pick(value, lanes.blocks)[part]

            old[part] = apply(allocation.units[size], access.index, pick)
        return lanes.place(old, lanes.blocks)

    def read(self, clocks: Clocks, site: Site, addresses: Array, size: int, ids: Array) -> Array:
        """Read a flat list of addresses for the threads `ids`."""
        if site.flags & STRONG:
            clocks.observe(ids, addresses)
        values = np.empty(len(addresses), UNITS[size])
        for buffer, part, access in self._resolve(site, addresses, size, ids):
            allocation = buffer.allocation
            if allocation.shadow is not None:
                allocation.shadow.read(clocks, access, clocks.stamp(site))
            if buffer.unwritten is not None:
                _check_written(clocks, site, buffer, addresses[part], access)
            if part is _ALL:
                return allocation.units[size].take(access.index)
            values[part] = allocation.units[size].take(access.index)
        return values

    def write(
        self, clocks: Clocks, site: Site, addresses: Array, values: Array, ids: Array
    ) -> None:
        size = values.itemsize
        for buffer, part, access in self._resolve(site, addresses, size, ids):
            _store(clocks, buffer.allocation, access, site, values[part])
            if buffer.unwritten is not None:
                buffer.unwritten.note(addresses[part], size)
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
        if self._lines is not None and site.space not in ("const", "param"):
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
    ) -> list[tuple[GlobalBuffer, Array | slice, Access]]:
        """Split addresses by the buffer that holds them, and check them."""
        low, high = smallest(addresses), largest(addresses) + size
        if (buffer := self._last_of.get(site)) and buffer.low <= low and high <= buffer.high:
            return [(buffer, _ALL, self._access(buffer, site, addresses, size, ids))]
        resolved = []
        for buffer, part in self._partition(site, addresses, size, ids):
            if site.writes and not buffer.array.flags.writeable:
                message = f"a write to {buffer.name}, which is read-only"
                raise Violation("read-only", message, ids[part])
            self._last_of[site] = buffer
            resolved.append(
                (buffer, part, self._access(buffer, site, addresses[part], size, ids[part]))
            )
        return resolved

    def _access(
        self, buffer: GlobalBuffer, site: Site, addresses: Array, size: int, ids: Array
    ) -> Access:
        check_alignment(site, addresses, size, buffer.name, ids)
        index = (addresses.view(np.int64) - buffer.allocation.start) >> _SHIFTS[size]
        access = Access(index, size, ids)
        if self._lines is not None:
            buffer.allocation.touch(access, site.writes)
        return access

    def _partition(
        self, site: Site, addresses: Array, size: int, ids: Array
    ) -> list[tuple[GlobalBuffer, Array | slice]]:
        buffers = reachable = self.reachable(site.origins)
        low, high = smallest(addresses), largest(addresses) + size
        if len(buffers) > 1:  # of aliases, prefer one that may be written
            buffers = sorted(buffers, key=lambda buffer: not buffer.array.flags.writeable)
        for buffer in buffers:
            if buffer.low <= low and high <= buffer.high:
                return [(buffer, _ALL)]
        parts: list[tuple[GlobalBuffer, Array | slice]] = []
        outside = np.ones(len(addresses), bool)
        for buffer in buffers:
            inside = outside & (addresses >= buffer.low) & (addresses <= buffer.high - size)
            if inside.any():
                parts.append((buffer, inside))
                outside &= ~inside
        if outside.any():
            if reachable is self.buffers and self._adopt(int(addresses[outside][0]), size):
                return self._partition(site, addresses, size, ids)
            _refuse(buffers, site, addresses[outside], size, ids[outside])
        return parts

    def holding(self, address: int) -> GlobalBuffer | None:
        """The array that an address lies in, whatever it was derived from."""
        found = (buffer for buffer in self.buffers if buffer.low <= address < buffer.high)
        return next(found, None) or self._adopt(address, 1)

    def forget(self, address: int) -> None:
        """The kernel has freed the allocation that starts here."""
        self.buffers[:] = [buffer for buffer in self.buffers if buffer.low != address]
        self._last_of.clear()

    def _adopt(self, address: int, size: int) -> GlobalBuffer | None:
        buffer = self._elsewhere and self._elsewhere(address)
        if not buffer or address + size > buffer.high:
            return None
        self._allocations.append(_Allocation([buffer]))
        self.buffers.append(buffer)
        buffer.watch()
        return buffer


def _refuse(
    buffers: list[GlobalBuffer], site: Site, addresses: Array, size: int, ids: Array
) -> None:
    address = int(addresses[0])
    nearest = min(buffers, key=lambda b: max(b.low - address, address - b.high), default=None)
    if nearest is None or address < 1 << 20:
        message = f"a {site.verb} at address {address:#x}, which is in no array (a null pointer?)"
        raise Violation("out-of-bounds", message, ids)
    check_range(site, addresses - nearest.low, size, nearest.high - nearest.low, nearest.name, ids)


def _store(clocks: Clocks, to: _Allocation, access: Access, site: Site, values: Array) -> None:
    memory = to.units[access.size]
    if to.shadow is None:
        memory[access.index] = values
        return

    def changed() -> Array:
        return differs(memory[access.index], values)

    stamp = clocks.stamp(site)
    to.shadow.write(clocks, access, stamp, changed)
    memory[access.index] = values
    to.shadow.check_collisions(clocks, access, stamp, changed)


def _check_written(
    clocks: Clocks, site: Site, buffer: GlobalBuffer, addresses: Array, access: Access
) -> None:
    assert buffer.unwritten is not None
    flags, index = buffer.unwritten._units(addresses, access.size)
    written = flags.take(index).view(bool)
    if np.count_nonzero(written) < written.size:
        rows, columns = np.nonzero(~written.reshape(-1, access.size))
        place = buffer.describe(int(addresses[rows[0]]) + int(columns[0]))
        message = f"a read of {place}, which no kernel has written"
        violation = Violation("unwritten", message, access.threads[rows])
        clocks.reporter.report(violation, site.instruction)


def _overlapping(buffers: list[GlobalBuffer]) -> list[list[GlobalBuffer]]:
    groups: list[list[GlobalBuffer]] = []
    end = 0
    for buffer in sorted(buffers, key=lambda buffer: buffer.low):
        if buffer.low >= end:
            groups.append([])
        groups[-1].append(buffer)
        end = max(end, buffer.high)
    return groups
