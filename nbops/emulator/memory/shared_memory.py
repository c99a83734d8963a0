"""Shared memory of a batch of blocks.

While all blocks make the same accesses in the same order, one block's shadow stands for all, and
each access is checked once. The first difference gives every block a shadow of its own.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from nbops.emulator.checks.clocks import GENERIC, Clocks
from nbops.emulator.checks.races import Access, Shadow
from nbops.emulator.checks.site import Extent, Site, check_alignment, check_range, differs
from nbops.emulator.counters import LineReports, count_bank_conflicts
from nbops.emulator.faults import Violation
from nbops.emulator.geometry import RANK_SHIFT, Geometry
from nbops.emulator.lanes import IN_BLOCK, THREAD_BITS, Lanes, one_row_if_equal, spread
from nbops.emulator.memory.global_memory import Update
from nbops.emulator.ptx.linker import Listing, Symbol
from nbops.emulator.ptx.types import UNITS, Array

_REMEMBERED_PATTERNS = 2048
# Accesses that have been checked, with their bank conflicts.
Patterns = dict[object, tuple[Access, int]]


class SharedMemory:
    def __init__(
        self,
        listing: Listing,
        geometry: Geometry,
        blocks: int,
        lines: LineReports | None,
        patterns: Patterns,
    ) -> None:
        self._lines, self._patterns = lines, patterns
        self._geometry = geometry
        self._end = listing.dynamic_shared_offset + geometry.shared_bytes
        self.blocks = blocks
        self.rows = 1  # of the shadow
        self._rank_stride = (self._end // 16 + 1) * 16
        self.stride = geometry.ranks * self._rank_stride
        self.bytes = np.zeros((blocks, self.stride), np.uint8)
        # When each warp last reached into the memory of each other rank.
        self._visits = np.zeros((blocks, geometry.ranks, geometry.warps), np.int64)
        self._symbols = [symbol for symbol in listing.symbols if symbol.space == "shared"]
        describe = partial(_describe, self._symbols, self._rank_stride)
        self.shadow = Shadow(self.stride, describe, is_shared=True)
        self._repeated: dict[Access, Access] = {}

    def array_at(self, offset: int) -> Extent | None:
        for symbol in self._symbols:
            if (array := self._extent(symbol)).start <= offset < array.start + array.size:
                return array
        return None

    def _extent(self, symbol: Symbol) -> Extent:
        size = symbol.variable.size or self._geometry.shared_bytes
        return Extent(_name(symbol), symbol.offset, size)

    def separate(self) -> None:
        """Give each block its own shadow."""
        if self.rows != self.blocks:
            self.rows = self.blocks
            self.shadow.repeat(self.blocks)

    def note_sync(self, *masks: Array) -> None:
        """Give each block its own shadow if the blocks synchronise differently."""
        if self.rows == 1 and any(len(one_row_if_equal(mask)) > 1 for mask in masks):
            self.separate()

    def load(self, clocks: Clocks, site: Site, address: Array, size: int, lanes: Lanes) -> Array:
        access = self.locate(clocks, site, address, size, lanes)
        self.shadow.read(clocks, access, clocks.stamp(site))
        values = self.units(size).take(access.index, axis=1, mode="wrap")  # the quickest mode
        return lanes.place(values, self.rows)

    def store(
        self, clocks: Clocks, site: Site, address: Array, value: Array, lanes: Lanes
    ) -> Access:
        access = self.locate(clocks, site, address, value.itemsize, lanes)
        values = spread(value, (self.blocks, lanes.width)).reshape(self.blocks // self.rows, -1)
        if not lanes.full:
            values = values.take(lanes.positions(self.rows), axis=1)
        self.write(clocks, access, clocks.stamp(site), values)
        return access

    def write(self, clocks: Clocks, access: Access, stamp: int, values: Array) -> None:
        memory = self.units(access.size)

        def changed() -> Array:
            return differs(memory.take(access.index, axis=1), values)

        self.shadow.write(clocks, access, stamp, changed)
        memory[:, access.index] = values
        self.shadow.check_collisions(clocks, access, stamp, changed)

    def update(
        self, clocks: Clocks, site: Site, address: Array, size: int, lanes: Lanes, apply: Update
    ) -> Array:
        self.separate()
        access, stamp = self.locate(clocks, site, address, size, lanes), clocks.stamp(site)
        places = access.index * size + clocks.first_block * self.stride
        clocks.publish(access.threads, places)
        clocks.observe(access.threads, places)
        self.shadow.check_read(clocks, access, stamp)
        self.shadow.write(clocks, access, stamp, lambda: np.ones(1, bool))
        old = apply(self.units(size)[0], access.index, lambda x: lanes.pick(x, self.blocks))
        return lanes.place(old, self.blocks)

    def units(self, size: int) -> Array:
        """The memory, shaped so that an access's index applies along the second axis."""
        return self.bytes.view(UNITS[size]).reshape(self.blocks // self.rows, -1)

    def locate(self, clocks: Clocks, site: Site, address: Array, size: int, lanes: Lanes) -> Access:
        """Check an access's addresses, and count its bank conflicts."""
        if self._geometry.ranks > 1 and site.reaches_cluster:
            self._note_visits(clocks, address >> RANK_SHIFT, lanes)

        def check(address: Array, rows: int) -> tuple[Access, int]:
            access = self.checked_access(site, lanes.pick(address, rows), size, lanes.ids(rows))
            if self._lines is None and rows > 1:  # one block's count is kept for later launches
                return access, 0
            return access, count_bank_conflicts(address % (1 << RANK_SHIFT), size, lanes)

        return self.pattern(site, address, lanes, size, check)

    def _note_visits(self, clocks: Clocks, target: Array, lanes: Lanes) -> None:
        for rank in range(self._geometry.ranks):
            if visitors := lanes.where((target == rank) & (self._geometry.rank != rank)):
                np.copyto(self._visits[:, rank], clocks.history.now, where=visitors.warps)

    def check_visits(self, clocks: Clocks, alive: Array) -> None:
        """A block's memory goes when it exits, so it must first follow every visit to it."""
        if self._visits.any():
            by_rank = (self.blocks, self._geometry.ranks, -1)
            known = clocks.known[:, :, GENERIC, : clocks.warps].reshape(*by_rank, clocks.warps)
            unordered = (self._visits >= np.maximum(known.max(axis=2), 1)).any(axis=2)
            if (unordered & ~alive.reshape(by_rank).any(axis=2)).any():
                message = "an exit while another block of the cluster may still use this one's"
                raise Violation("race", f"{message} shared memory")

    def pattern(
        self,
        site: Site,
        address: Array,
        lanes: Lanes,
        form: object,
        check: Callable[[Array, int], tuple[Access, int]],
    ) -> Access:
        """Cache `check(address, rows)`, an access and its bank conflicts, by address pattern."""
        if len(address) > 1:
            address = one_row_if_equal(address if lanes.full else address * lanes.mask)
        if len(address) > 1 or len(lanes.mask) > 1:
            self.separate()
            access, conflicts = check(address, self.blocks)
        else:
            patterns = self._patterns
            key = (address.tobytes(), lanes.key, form, site.origins)
            if (known := patterns.get(key)) is None:
                if len(patterns) >= _REMEMBERED_PATTERNS:
                    patterns.clear()
                patterns[key] = known = check(address, 1)
            access, conflicts = self.for_all_blocks(known[0]), known[1] * self.blocks
        if conflicts and self._lines is not None:
            self._lines[site.instruction].bank_conflicts += conflicts
        return access

    def for_all_blocks(self, access: Access) -> Access:
        """One block's access, as it applies to the shadow in its present form."""
        if self.rows == 1:
            return access
        if access not in self._repeated:
            if len(self._repeated) >= _REMEMBERED_PATTERNS // 8:
                self._repeated.clear()
            self._repeated[access] = access.repeated(self.blocks)
        return self._repeated[access]

    def checked_access(self, site: Site, addresses: Array, size: int, ids: Array) -> Access:
        name, start, extent = "shared memory", 0, self._end
        if symbol := site.variable("shared"):
            name, start, extent = self._extent(symbol)
        ranks = self._ranks(site, addresses, ids) if self._geometry.ranks > 1 else 0
        addresses = addresses - (ranks << RANK_SHIFT)
        check_range(site, addresses - start, size, extent, name, ids)
        check_alignment(site, addresses, size, name, ids)
        offsets = addresses.astype(np.int64) + (ids >> THREAD_BITS) * self.stride
        offsets += np.asarray(ranks, np.int64) * self._rank_stride
        return Access(offsets // size, size, ids, self.stride)

    def _ranks(self, site: Site, addresses: Array, ids: Array) -> Array:
        ranks, own = addresses >> RANK_SHIFT, self._geometry.rank[0, ids & IN_BLOCK]
        astray = ranks >= self._geometry.ranks if site.reaches_cluster else ranks != own
        if astray.any():
            message = f"a {site.verb} of the shared memory of rank {ranks[astray][0]}"
            raise Violation("out-of-bounds", f"{message}, which it cannot reach", ids[astray])
        return ranks


def _describe(symbols: list[Symbol], stride: int, offset: int) -> str:
    offset %= stride
    before = [s for s in symbols if s.offset <= offset]
    if not before:
        return f"byte {offset} of shared memory"
    symbol = max(before, key=lambda symbol: symbol.offset)
    return f"byte {offset - symbol.offset} of {_name(symbol)}"


def _name(symbol: Symbol) -> str:
    if not symbol.variable.size:
        return "dynamic shared memory"
    return f"the shared array {symbol.variable.name}"
