"""The state of mbarrier objects. It is kept beside shared memory, not in it."""

from collections.abc import Iterator

import numpy as np

from nbops.emulator.checks.clocks import GENERIC, Clocks
from nbops.emulator.checks.site import Site
from nbops.emulator.faults import Violation
from nbops.emulator.lanes import Lanes
from nbops.emulator.memory.shared_memory import SharedMemory
from nbops.emulator.ptx.types import Array
from nbops.emulator.sync.barriers import join

MAX_COUNT = (1 << 20) - 1


class Mbarrier:
    """The mbarrier at one shared address, with a count and a phase for each block."""

    def __init__(self, address: int, clocks: Clocks, shared: SharedMemory) -> None:
        self.address, self._clocks, self._shared = address, clocks, shared
        self.actor = clocks.add_actor()
        self.expected, self.pending, self.bytes, self.phase = np.zeros((4, shared.blocks), np.int64)
        self.gathering = np.zeros_like(clocks.known[:, 0])  # clock of the current phase
        self.completed = self.gathering.copy()

    def initialize(self, lanes: Lanes, count: Array) -> None:
        counts = np.where(lanes.mask, count, 0).max(axis=1)
        chosen = np.asarray(lanes.mask.any(axis=1))
        if (chosen & ((counts < 1) | (counts > MAX_COUNT))).any():
            raise Violation("illegal", f"an mbarrier's count must be 1 to {MAX_COUNT}")
        for state in (self.expected, self.pending):
            np.copyto(state, counts, where=chosen)
        for state in (self.bytes, self.phase):
            np.copyto(state, 0, where=chosen)
        for clock in (self.gathering, self.completed):
            np.copyto(clock, 0, where=chosen[:, None, None])

    def release(self, lanes: Lanes) -> None:
        """Order these threads' accesses before whoever sees this phase end."""
        self.gathering = join(self._clocks.release(lanes.warps), self.gathering)

    def cover_copies(self, lanes: Lanes) -> None:
        """Order the copies that have signalled so far before whoever sees this phase end."""
        chosen = lanes.mask.any(axis=1)
        np.copyto(self.gathering[:, GENERIC, self.actor], self._clocks.history.now, where=chosen)

    def count(self, arrivals: Array | int, more_bytes: Array | int) -> None:
        self.bytes += more_bytes
        self.pending -= arrivals
        if self.pending.min() < 0:
            expected = self.expected[self.pending < 0][0]
            raise Violation("illegal", f"more arrivals in one phase than the mbarrier's {expected}")
        if np.abs(self.bytes).max() > MAX_COUNT:
            raise Violation("illegal", f"an mbarrier cannot count more than {MAX_COUNT} bytes")
        ended = (self.pending == 0) & (self.bytes == 0) & (self.expected > 0)
        if ended.any():
            self._shared.note_sync(ended)
            self.phase += ended
            np.copyto(self.pending, self.expected, where=ended)
            self.completed = join(self.gathering * ended[:, None, None], self.completed)

    def describe(self, block: int) -> str:
        return (
            f"on the mbarrier at byte {self.address}, whose phase {self.phase[block]} lacks "
            f"{self.pending[block]} arrivals and {self.bytes[block]} bytes"
        )


class Mbarriers:
    def __init__(self, clocks: Clocks, shared: SharedMemory) -> None:
        self._clocks, self._shared = clocks, shared
        self._by_address: dict[int, Mbarrier] = {}

    def find(self, site: Site, address: Array, lanes: Lanes) -> Iterator[tuple[Mbarrier, Lanes]]:
        """The mbarriers that threads address, each with its threads.

        Initialising and invalidating count as writes, and any other use as a read, so a use that
        is not ordered between the two is a race.
        """
        clocks, shared = self._clocks, self._shared
        if site.writes:
            shared.store(clocks, site, address, np.zeros((1, 1), np.uint64), lanes)
        else:
            access = shared.locate(clocks, site, address, 8, lanes)
            shared.shadow.read(clocks, access, clocks.stamp(site))
            writer = clocks.history.instruction_of(shared.shadow.last_write(access))
            if writer is None or not writer.opcode.startswith("mbarrier.init"):
                raise Violation("illegal", f"no mbarrier is here: it was overwritten at {writer}")
        places = address.flat if address.size == 1 else np.unique(lanes.pick(address, lanes.blocks))
        for place in map(int, places):
            if place not in self._by_address:
                self._by_address[place] = Mbarrier(place, clocks, shared)
            users = lanes.where(address == place)
            assert users is not None
            yield self._by_address[place], users


def block_total(lanes: Lanes, value: Array | int) -> Array:
    return (lanes.mask * value).sum(axis=1, dtype=np.int64)
