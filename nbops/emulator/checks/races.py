"""The data race detector: shadow memory that records who last wrote and read each cell."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from nbops.emulator.checks.clocks import OWNER, PENDING, SIGNALLED, STRONG, Clocks
from nbops.emulator.faults import Violation
from nbops.emulator.lanes import IN_BLOCK, THREAD_BITS, WARP, largest, spread
from nbops.emulator.ptx.types import Array

# Reads are kept whole, by access pattern, up to this many; older ones are folded into two stamps
# a cell. Folding can hide a race among three or more readers, but never invents one.
READ_LOG_LENGTH = 256
TWIN_LOG_LENGTH = 64
_WORTH_COMPRESSING = 2048
_OWNED = np.array(OWNER | SIGNALLED | PENDING)  # an asynchronous access is no thread's own


class Access:
    """A memory access: `threads[i]` touches the `size` bytes at offset `index[i] * size`.

    In shared memory, the blocks' offsets lie `stride` bytes apart.
    """

    def __init__(self, index: Array, size: int, threads: Array, stride: int = 0) -> None:
        self.stride = stride
        self.index = index
        self.size = size
        self.threads = threads

    @cached_property
    def span(self) -> tuple[int, int]:
        """The range of offsets touched within any one block."""
        offsets = self.index * self.size - (self.threads >> THREAD_BITS) * self.stride
        return int(offsets.min()), int(offsets.max()) + self.size

    def select(self, chosen: Array) -> "Access":
        return Access(self.index[chosen], self.size, self.threads[chosen], self.stride)

    def repeated(self, blocks: int) -> "Access":
        """This access of one block as made by each of several."""
        block = np.arange(blocks)[:, None]
        index = self.index + block * (self.stride // self.size)
        threads = self.threads + (block << THREAD_BITS)
        return Access(index.ravel(), self.size, threads.ravel(), self.stride)


class Shadow:
    """Shadow memory. Its cells start 16 bytes wide and shrink to the smallest access."""

    def __init__(self, size: int, describe: Callable[[int], str], is_shared: bool) -> None:
        self.describe = describe
        self.is_shared = self.checks_unwritten = is_shared
        self.cell = 16
        self.writes = np.zeros(size // self.cell, np.int64)
        self.reads: list[Array] = []  # the last reader, and one that was not ordered before it
        self.read_log: dict[Access, int] = {}
        self.pending_reads: dict[object, tuple[Access, int]] = {}
        self.twins: list[tuple[Access, Array]] = []  # writes displaced by one of the same value

    def read(self, clocks: Clocks, access: Access, stamp: int) -> None:
        self.check_read(clocks, access, stamp)
        self.remember_read(clocks, access, stamp)

    def check_read(
        self, clocks: Clocks, access: Access, stamp: int, by_proxy: bool = False
    ) -> None:
        written = self._cells(self._fit(access).writes, access)
        if self.checks_unwritten and np.count_nonzero(written) < written.size:
            self._report_unwritten(clocks, access, stamp, written)
        if self._may_race(clocks, written, access):
            racing = self._racing(clocks, written, access.threads[:, None], stamp)
            if racing.any() and self.twins:
                racing &= ~self._has_ordered_twin(clocks, access, written)
            if racing.any():
                self._report(clocks, access, stamp, racing, written, "read", "written")
        if by_proxy and (unfenced := clocks.unfenced(written, access.threads[:, None])).any():
            self._report(clocks, access, stamp, unfenced, written, "read", "written", by_proxy)

    def remember_read(self, clocks: Clocks, access: Access, stamp: int) -> None:
        if not self.is_shared:
            self._fold(clocks, access, stamp)
            return
        if len(self.read_log) >= READ_LOG_LENGTH:
            oldest = next(iter(self.read_log))
            self._fold(clocks, oldest, self.read_log.pop(oldest))
        self.read_log[access] = stamp

    def write(
        self, clocks: Clocks, access: Access, stamp: int, changed: Callable[[], Array]
    ) -> None:
        """Check and remember a write. `changed()` tells which threads change what is stored."""
        threads = access.threads[:, None]
        written = self._cells(self._fit(access).writes, access)
        if self._may_race(clocks, written, access):
            racing = self._racing(clocks, written, threads, stamp)
            if racing.any():
                harmful = racing & changed()[:, None]
                if harmful.any():
                    self._report(clocks, access, stamp, harmful, written, "write", "written")
                self._add_twins(access, np.where(racing, written, 0).max(axis=1))
        for reads in self.reads:
            read = self._cells(reads, access)
            if self._may_race(clocks, read, access):
                racing = self._racing(clocks, read, threads, stamp)
                if racing.any():
                    self._report(clocks, access, stamp, racing, read, "write", "read")
        self._check_logged_reads(clocks, access, stamp)
        self.restamp(access, stamp + self._origin(clocks) + access.threads)

    def restamp(self, access: Access, stamps: Array) -> None:
        self._table(self.writes, access)[access.index] = stamps[:, None]

    def signal(self, access: Access, stamp: int, actor: int) -> None:
        """Make a write visible only to those who wait on the mbarrier numbered `actor`."""
        self.restamp(access, SIGNALLED + stamp + (access.threads & ~IN_BLOCK) + actor * WARP)

    def last_write(self, access: Access) -> int:
        return int(self._cells(self.writes, access).max())

    def check_collisions(
        self, clocks: Clocks, access: Access, stamp: int, lost: Callable[[], Array]
    ) -> None:
        """After a write, check threads that hit one cell. `lost()` tells whose value is gone."""
        if stamp & STRONG or len(access.index) == 1:
            return
        stamps = stamp + self._origin(clocks) + access.threads
        winners = self._cells(self.writes, access)[:, 0]
        if not np.count_nonzero(winners != stamps):
            return
        if (overwritten := lost()).any():
            self._report(
                clocks, access, stamp, overwritten[:, None], winners[:, None], "write", "written"
            )
        self._add_twins(access, stamps)

    def repeat(self, blocks: int) -> None:
        """Turn the shadow of one block, which stood for all, into a shadow for each."""
        owners = np.arange(blocks)[:, None] << THREAD_BITS

        def each(stamps: Array) -> Array:
            return np.where(stamps != 0, stamps + owners, 0).ravel()

        self.writes = each(self.writes)
        self.reads = [each(reads) for reads in self.reads]
        self.read_log = {access.repeated(blocks): stamp for access, stamp in self.read_log.items()}
        self.pending_reads = {
            key: (access.repeated(blocks), stamp)
            for key, (access, stamp) in self.pending_reads.items()
        }
        self.twins = [(item.repeated(blocks), each(stamps)) for item, stamps in self.twins]

    def settle(self) -> None:
        """Drop the logged accesses, which a barrier of all threads has ordered."""
        self.read_log.clear()
        self.twins.clear()

    def _origin(self, clocks: Clocks) -> int:
        return 0 if self.is_shared else clocks.first_block << THREAD_BITS

    def _may_race(self, clocks: Clocks, earlier: Array, access: Access) -> bool:
        """A quick no, if the earlier accesses lie before a barrier or are each thread's own."""
        if largest(earlier) < (clocks.settled if self.is_shared else clocks.settled_in_grid):
            return False
        owners = access.threads + origin if (origin := self._origin(clocks)) else access.threads
        return bool(np.count_nonzero(((earlier & _OWNED) ^ owners[:, None]) * (earlier != 0)))

    def _fit(self, access: Access) -> "Shadow":
        if access.size < self.cell:
            factor, self.cell = self.cell // access.size, access.size
            self.writes = _split_cells(self.writes, factor)
            self.reads = [_split_cells(reads, factor) for reads in self.reads]
        return self

    def _table(self, stamps: Array, access: Access) -> Array:
        return stamps.reshape(-1, access.size // self.cell)

    def _cells(self, stamps: Array, access: Access) -> Array:
        return self._table(stamps, access).take(access.index, axis=0)

    def _racing(self, clocks: Clocks, earlier: Array, threads: Array, stamp: int) -> Array:
        racing = _by_runs(clocks.unordered, earlier, threads, self._origin(clocks))
        return racing & (earlier & STRONG == 0) if stamp & STRONG else racing

    def _fold(self, clocks: Clocks, access: Access, stamp: int) -> None:
        if not self.reads:
            self.reads = [np.zeros(len(self.writes), np.int64) for _ in range(2)]
        last, other = self._table(self.reads[0], access), self._table(self.reads[1], access)
        stamps = (stamp + self._origin(clocks) + access.threads)[:, None]
        before = last.take(access.index, axis=0)
        last[access.index] = stamps
        if np.count_nonzero(displaced := last.take(access.index, axis=0) != stamps):
            rows, columns = np.nonzero(displaced)
            other[access.index[rows], columns] = stamps[rows, 0]
        if self._may_race(clocks, before, access):
            rows, columns = np.nonzero(self._racing(clocks, before, access.threads[:, None], 0))
            other[access.index[rows], columns] = before[rows, columns]

    def _check_logged_reads(self, clocks: Clocks, access: Access, stamp: int) -> None:
        if not self.read_log and not self.pending_reads:
            return
        low, high = access.span
        writers = None
        for read, read_stamp in (*self.read_log.items(), *self.pending_reads.values()):
            if read.span[0] >= high or read.span[1] <= low or read_stamp & stamp & STRONG:
                continue
            if writers is None:
                writers = np.zeros(len(self.writes), np.int32)
                numbers = np.arange(len(access.index))[:, None] + 1
                self._table(writers, access)[access.index] = numbers
            hits = self._cells(writers, read)
            if hits.any():
                cells = np.flatnonzero(hits)
                overlap = access.select(hits.take(cells) - 1)
                earlier = (read_stamp + read.threads[cells // hits.shape[1]])[:, None]
                racing = self._racing(clocks, earlier, overlap.threads[:, None], stamp)
                if racing.any():
                    self._report(clocks, overlap, stamp, racing, earlier, "write", "read")

    def _add_twins(self, access: Access, stamps: Array) -> None:
        self.twins = [*self.twins[-TWIN_LOG_LENGTH:], (access, stamps)]

    def _has_ordered_twin(self, clocks: Clocks, access: Access, written: Array) -> Array:
        """Which cells the reading thread itself, or its warp, also wrote with the same value."""
        cells = self._cell_numbers(access)
        threads = spread(access.threads[:, None], cells.shape)
        found = np.zeros(cells.shape, bool)
        for twin, stamps in self.twins:
            # Pair each reader with its own write if there is one, else with its neighbour's.
            owners = (stamps & OWNER) - self._origin(clocks)
            keys = (self._cell_numbers(twin) << 33 | owners[:, None] & OWNER).ravel()
            order = np.argsort(keys)
            place = np.searchsorted(keys[order], cells << 33 | threads)
            for neighbour in (np.minimum(place, len(keys) - 1), np.maximum(place - 1, 0)):
                match = order[neighbour]
                earlier = stamps[match // (twin.size // self.cell)]
                same_cell = (keys[match] >> 33 == cells) & (earlier != 0)
                found |= same_cell & ~self._racing(clocks, earlier, threads, 0)
        return found & (written < PENDING)

    def _cell_numbers(self, access: Access) -> Array:
        count = access.size // self.cell
        return access.index[:, None] * count + np.arange(count)

    def _report_unwritten(self, clocks: Clocks, access: Access, stamp: int, written: Array) -> None:
        rows, columns = np.nonzero(written == 0)
        place = self.describe(int(access.index[rows[0]] * access.size + columns[0] * self.cell))
        message = f"a read of {place}, which no thread has written"
        violation = Violation("unwritten", message, access.threads[rows])
        clocks.reporter.report(violation, clocks.history.instruction_of(stamp))

    def _report(
        self,
        clocks: Clocks,
        access: Access,
        own_stamp: int,
        racing: Array,
        earlier: Array,
        now: str,
        before: str,
        lacks_fence: bool = False,
    ) -> None:
        rows, columns = np.nonzero(racing)
        stamp = int(earlier[rows[0], columns[0]])
        place = self.describe(int(access.index[rows[0]] * access.size + columns[0] * self.cell))
        owner = (stamp & OWNER) - self._origin(clocks)
        who = clocks.history.geometry.describe_thread(clocks.first_block, owner)
        kind, why = "race", "with no barrier between them"
        if lacks_fence:
            kind, why = "missing-fence", "with no fence.proxy.async between them"
        elif stamp >= SIGNALLED:
            kind, why = "missing-wait", "and has not been waited for"
            who = "an asynchronous operation" + (f" of {who}" if stamp >= PENDING else "")
        other = clocks.history.instruction_of(stamp)
        message = f"a {now} of {place}, which was {before} by {who} {why}\n  {before} at {other}"
        violation = Violation(kind, message, access.threads[rows])
        clocks.reporter.report(violation, clocks.history.instruction_of(own_stamp))


def _by_runs(unordered: Callable[..., Array], earlier: Array, threads: Array, origin: int) -> Array:
    """Ask once for each run of equal stamps and threads. A tile's copy is a few long runs."""
    stamps = earlier.ravel()
    if len(stamps) < _WORTH_COMPRESSING:
        return unordered(earlier, threads, origin)
    askers = spread(threads, earlier.shape).ravel()
    changes = np.flatnonzero((stamps[1:] != stamps[:-1]) | (askers[1:] != askers[:-1]))
    if 4 * len(changes) > len(stamps):
        return unordered(earlier, threads, origin)
    starts = np.concatenate([[0], changes + 1])
    racing = unordered(stamps[starts], askers[starts], origin)
    return np.repeat(racing, np.diff(starts, append=len(stamps))).reshape(earlier.shape)


def _split_cells(stamps: Array, factor: int) -> Array:
    if not stamps.any():
        return np.zeros(len(stamps) * factor, np.int64)  # untouched pages cost nothing
    return np.repeat(stamps, factor)
