"""Vector clocks: the happens-before relation between the memory accesses of a batch of blocks.

Every access gets a stamp: one int64 with its time, its thread and some flags. Each warp has a
vector clock that says, for every warp of its block, before what time that warp's accesses are
ordered before its own. An mbarrier that copies complete on counts as one more warp.
"""

import numpy as np

from nbops.emulator.checks.handoffs import Handoffs
from nbops.emulator.checks.reporter import Reporter
from nbops.emulator.checks.site import Site
from nbops.emulator.faults import Unsupported
from nbops.emulator.geometry import Geometry
from nbops.emulator.lanes import IN_BLOCK, THREAD_BITS, WARP, Lanes, spread
from nbops.emulator.ptx.linker import Instruction
from nbops.emulator.ptx.types import Array

OWNER = (1 << 33) - 1  # the thread's id
STRONG = 1 << 33  # atomic or volatile: two such accesses do not race
ASYNC_PROXY = 1 << 34  # written by the tensor memory accelerator
TIME_SHIFT = 35
TIME = (1 << 26) - 1
SIGNALLED = 1 << 61  # ordered only by waiting on an mbarrier
PENDING = 1 << 62  # asynchronous, and not yet waited for

# The two planes of a vector clock: for ordinary accesses, and for those of the async proxy.
GENERIC, PROXY = 0, 1


class History:
    """A launch's logical time, the instruction run at each time, and the order between blocks."""

    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry
        self.handoffs = Handoffs(geometry.blocks, geometry.warps)
        self.instructions: list[Instruction] = [
            Instruction("", [], None, 0, "no instruction", None)
        ]

    @property
    def now(self) -> int:
        """The current time: later than every stamp so far, and no later than any to come."""
        return len(self.instructions)

    def stamp(self, instruction: Instruction) -> int:
        time = len(self.instructions)
        if time > TIME:
            raise Unsupported(f"the launch is too long: it makes over {TIME} memory steps")
        self.instructions.append(instruction)
        return time << TIME_SHIFT

    def instruction_of(self, stamp: int) -> Instruction:
        return self.instructions[stamp >> TIME_SHIFT & TIME]


class Clocks:
    """The vector clocks of a batch's warps, and where the checks that use them report to."""

    def __init__(self, history: History, reporter: Reporter, first_block: int, blocks: int) -> None:
        self.history, self.handoffs, self.reporter = history, history.handoffs, reporter
        self.first_block = first_block
        self.warps = warps = history.geometry.warps
        self.known = np.zeros((blocks, warps, 2, warps), np.int64)
        self.fenced = np.zeros((2, blocks, warps), np.int64)  # for the block, for the device
        self.lane_known: Array | None = None  # per pair of lanes, once part of a warp has met
        self.settled = 1  # stamps below this are ordered before every thread of their block
        self.settled_in_grid = 1  # and these before every thread of the launch
        self._diagonal = np.arange(warps)

    def stamp(self, site: Site) -> int:
        return self.history.stamp(site.instruction) | site.flags

    def add_actor(self) -> int:
        """Add an mbarrier to the vector clocks, and return its index, which follows the warps'."""
        if self.known.shape[-1] * WARP > IN_BLOCK:
            raise Unsupported(f"over {self.known.shape[-1]} warps and mbarriers are not modelled")
        self.known = np.pad(self.known, [(0, 0), (0, 0), (0, 0), (0, 1)])
        return self.known.shape[-1] - 1

    def sync_all(self) -> None:
        """A barrier of all threads in all blocks."""
        if self.known.shape[-1] > self.warps or self.known[:, :, PROXY].any():
            self.known[:] = self.known.max(axis=1, keepdims=True)
        self.known[:, :, GENERIC, : self.warps] = self.history.now
        self.settled = self.history.now << TIME_SHIFT

    def sync_grid(self) -> None:
        """A barrier across blocks. The batch must hold them all."""
        self.sync_all()
        self.settled_in_grid = self.settled

    def release(self, warps: Array) -> Array:
        """Per block, the clock of everything that the chosen warps have done or know of."""
        clock = (self.known * warps[:, :, None, None]).max(axis=1)
        own = clock[:, GENERIC, : self.warps]
        np.copyto(own, self.history.now, where=warps)
        return clock

    def acquire(self, warps: Array, clock: Array) -> None:
        known = self.known[..., : clock.shape[-1]]
        np.maximum(known, clock[:, None], out=known, where=warps[:, :, None, None])

    def sync_warps(self, lanes: Lanes, members: Array | None) -> None:
        """A warp barrier. `members` holds each lane's partners as bits; None is the whole warp."""
        if members is None:
            self._advance_own(lanes.warps, GENERIC)
            return
        if self.lane_known is None:
            self.lane_known = np.zeros((lanes.blocks, lanes.width, WARP), np.int32)
        partners = (members[..., None] >> np.arange(WARP) & 1 != 0) & lanes.mask[..., None]
        np.copyto(self.lane_known, self.history.now, where=partners)

    def fence_proxy(self, warps: Array) -> None:
        """fence.proxy.async: make these warps' accesses, and those they follow, visible to it."""
        np.copyto(self.known[:, :, PROXY], self.known[:, :, GENERIC], where=warps[:, :, None])
        self._advance_own(warps, PROXY)

    def _advance_own(self, warps: Array, plane: int) -> None:
        own = np.s_[:, self._diagonal, plane, self._diagonal]
        self.known[own] = np.where(warps, self.history.now, self.known[own])

    def fence(self, warps: Array, device_wide: bool = True) -> None:
        """A memory fence: an atomic may now publish these warps' accesses and those they follow."""
        fenced = self.fenced[: 1 + device_wide]
        np.maximum(fenced, self.release(warps)[:, GENERIC, : self.warps], out=fenced)

    def publish(self, threads: Array, addresses: Array) -> None:
        """Release: atomic or volatile writes publish the fenced accesses that they follow."""
        if not self.fenced.any():
            return
        for block, warp, address in _distinct_by_warp(threads, addresses):
            known = self.known[block, warp, GENERIC, : self.warps].copy()
            known[warp] = self.history.now
            times = np.minimum(known, self.fenced[:, block])
            self.handoffs.publish(address, self.first_block + block, times)

    def observe(self, threads: Array, addresses: Array) -> None:
        """Acquire: atomic or volatile reads follow what was published at their addresses."""
        if self.handoffs.published:
            for block, warp, address in _distinct_by_warp(threads, addresses):
                self.handoffs.observe(address, self.first_block + block, warp, self.history.now)

    def unordered(self, stamps: Array, threads: Array, origin: int, plane: int = GENERIC) -> Array:
        """Which stamped accesses are not ordered before what `threads` do now.

        Stamps hold thread ids plus `origin`. The two arrays broadcast.
        """
        owner = (stamps & OWNER) - origin
        time = stamps >> TIME_SHIFT & TIME
        block, warp = threads >> THREAD_BITS, (threads & IN_BLOCK) // WARP
        same_block = owner >> THREAD_BITS == block
        owner_warp = (owner & IN_BLOCK) // WARP
        ordered = same_block & (time < self.known[block, warp, plane, owner_warp])
        if plane == GENERIC:
            ordered |= (owner == threads) | (stamps < self.settled_in_grid)
        else:
            ordered |= stamps == 0
        racing = ~ordered | (stamps >= PENDING)
        if plane == GENERIC and racing.any():
            if self.lane_known is not None:
                met = self.lane_known[block, threads & IN_BLOCK, owner % WARP]
                ordered |= same_block & (owner_warp == warp) & (time < met)
            if self.handoffs.observed:
                ordered |= self._handed_over(~ordered, owner, time, threads)
            racing = ~ordered | (stamps >= PENDING)
        return racing

    def unfenced(self, stamps: Array, threads: Array) -> Array:
        """Which writes to shared memory the async proxy of `threads` cannot see yet."""
        generic = stamps & ASYNC_PROXY == 0
        return generic & self.unordered(stamps, threads, 0, PROXY) if generic.any() else generic

    def _handed_over(self, suspects: Array, owner: Array, time: Array, threads: Array) -> Array:
        owner, time, threads = (spread(x, suspects.shape) for x in (owner, time, threads))
        result = np.zeros(suspects.shape, bool)
        for first_lane in np.unique(threads[suspects] // WARP * WARP).tolist():
            block, warp = first_lane >> THREAD_BITS, (first_lane & IN_BLOCK) // WARP
            known = self.known[block, warp, GENERIC, : self.warps].copy()
            known[warp] = self.history.now
            table = self.handoffs.visible(self.first_block + block, known)
            chosen = suspects & (threads // WARP * WARP == first_lane)
            owner_block = (owner[chosen] >> THREAD_BITS) + self.first_block
            owner_warp = np.minimum((owner[chosen] & IN_BLOCK) // WARP, self.warps)
            result[chosen] = time[chosen] < table[owner_block, owner_warp]
        return result


def _distinct_by_warp(threads: Array, addresses: Array) -> list[tuple[int, int, int]]:
    blocks, warps = threads >> THREAD_BITS, (threads & IN_BLOCK) // WARP
    triples = zip(blocks.tolist(), warps.tolist(), addresses.tolist(), strict=True)
    return list(dict.fromkeys(triples))
