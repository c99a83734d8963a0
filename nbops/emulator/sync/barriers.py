"""__syncthreads and named barriers: the sixteen barriers of each block, and the cluster's."""

import numpy as np

from nbops.emulator.checks.clocks import Clocks
from nbops.emulator.faults import Violation
from nbops.emulator.geometry import Geometry
from nbops.emulator.lanes import WARP, Lanes, Stall, spread, warps_of
from nbops.emulator.memory.shared_memory import SharedMemory
from nbops.emulator.ptx.linker import Instruction
from nbops.emulator.ptx.types import Array

BARRIERS = 16
_CLUSTER = -1  # the number of the cluster's barrier


class _Barrier:
    def __init__(self, shape: tuple[int, int], expected: int | None, members: Array) -> None:
        self.expected = expected  # None: every member that has not exited
        self.members = members  # warps
        self.arrived = np.zeros(shape, bool)
        self.waiting = np.zeros(shape, bool)
        self.votes = np.zeros(shape, bool)
        self.clock: Array | None = None


class Barriers:
    def __init__(
        self, geometry: Geometry, alive: Array, clocks: Clocks, shared: SharedMemory
    ) -> None:
        self._geometry = geometry
        self._alive, self._clocks, self._shared = alive, clocks, shared
        self.shape = self._blocks, self._width = alive.shape
        # By number and size, as two blocks may give one barrier different sizes.
        self._barriers: dict[tuple[int, int], _Barrier] = {}
        self._inside = np.zeros(self.shape, bool)  # arrived, and not yet past the instruction
        self._lines = np.zeros(self.shape, np.int32)
        self._cluster_clock: Array | None = None  # what a wait at the cluster's barrier acquires
        self._tally = np.zeros((2, *self.shape), np.uint32)

    @property
    def waiting(self) -> Array:
        """The threads that some barrier holds back."""
        held = np.zeros(self.shape, bool)
        for barrier in self._barriers.values():
            held |= barrier.waiting
        return held

    def sync(
        self,
        instruction: Instruction,
        lanes: Lanes,
        number: Array,
        expected: int | None,
        vote: Array | None = None,
    ) -> tuple[Array, Array] | None:
        """Arrive and wait. Given a vote, returns how many threads said yes, and of how many."""
        if expected is None:
            everyone = lanes.full or bool((lanes.mask == self._alive).all())
        else:
            everyone = lanes.full and expected == self._width
        # Threads that waited here, until an exit released them, are not arriving again.
        is_idle = not (self._barriers or self._inside.any() or self._geometry.ranks > 1)
        if everyone and is_idle and number.size == 1 and number.item() < BARRIERS:
            self._sync_all()
            return None if vote is None else (_count(vote & lanes.mask), _count(lanes.mask))
        if (newcomers := lanes.where(~self._inside)) is not None:
            self._inside |= newcomers.mask
            np.copyto(self._lines, instruction.line, where=newcomers.mask)
            if instruction.name == "bar" or ".aligned" in instruction.opcode:
                self._check_converged(newcomers, instruction.line)
            self.arrive(newcomers, number, expected, True, vote)
        self.wait(lanes, in_cluster=False)
        self._inside &= ~lanes.mask
        return None if vote is None else (self._tally[0].copy(), self._tally[1].copy())

    def wait(self, lanes: Lanes, in_cluster: bool) -> None:
        for (key, _), barrier in self._barriers.items():
            if (key == _CLUSTER) == in_cluster and (waiting := barrier.waiting & lanes.mask).any():
                count = barrier.arrived.sum(axis=1)[waiting.any(axis=1)][0]
                raise Stall(
                    self.waiting, f"at {_name(key)}, which only {count} threads have reached"
                )
        if in_cluster and self._cluster_clock is not None:
            self._clocks.acquire(lanes.warps, self._cluster_clock)

    def arrive(
        self,
        lanes: Lanes,
        number: Array,
        expected: int | None,
        waits: bool = False,
        vote: Array | None = None,
    ) -> None:
        width, rank = self._geometry.rank_width, self._geometry.rank
        if expected is not None and (expected % WARP or not 0 < expected <= width):
            raise Violation("illegal", f"a barrier of {expected} threads in a block of {width}")
        if (highest := lanes.pick(number, self._blocks).max()) >= BARRIERS:
            raise Violation("illegal", f"barrier {highest}: a block has barriers 0 to 15")
        keys = number + BARRIERS * rank
        for key in np.unique(lanes.pick(keys, self._blocks)).tolist():
            mask, size = lanes.mask & (keys == key), expected or width
            members = warps_of(rank == key // BARRIERS)
            barrier = self._barriers.setdefault(
                (key, size), _Barrier(self.shape, expected, members)
            )
            for (other_key, other_size), other in self._barriers.items():
                is_rival = other_key == key and other_size != size
                if is_rival and (other.arrived.any(axis=1) & mask.any(axis=1)).any():
                    raise Violation("illegal", f"threads disagree on the size of {_name(key)}")
            self._enter(key, barrier, mask, waits)
            if vote is not None:
                barrier.votes |= mask & vote
        self.release_ready()

    def arrive_in_cluster(self, lanes: Lanes) -> None:
        fresh = _Barrier(self.shape, None, np.ones((1, self._geometry.warps), bool))
        self._enter(_CLUSTER, self._barriers.setdefault((_CLUSTER, 0), fresh), lanes.mask, True)
        self.release_ready()

    def _enter(self, key: int, barrier: _Barrier, mask: Array, waits: bool) -> None:
        if (barrier.arrived & mask).any():
            raise Violation("race", f"a second arrival at {_name(key)} before it completed")
        barrier.arrived |= mask
        barrier.waiting |= mask & waits
        self._shared.note_sync(mask)
        clock = self._clocks.release(warps_of(spread(mask, self.shape)))
        barrier.clock = join(clock, barrier.clock)

    def release_ready(self) -> None:
        for (key, size), barrier in list(self._barriers.items()):
            arrived = warps_of(barrier.arrived) & ~warps_of(self._alive & ~barrier.arrived)
            exited = ~warps_of(self._alive)
            ready: Array
            if barrier.expected is None:
                accounted = arrived | exited | ~barrier.members
                ready = np.logical_and(accounted.all(axis=1), arrived.any(axis=1))
            else:
                counts = arrived.sum(axis=1) * WARP
                if counts.max() > barrier.expected:
                    message = f"{counts.max()} threads at {_name(key)}, of {barrier.expected}"
                    raise Violation("race", message)
                ready = counts == barrier.expected
            if ready.any():
                self._release(key, barrier, ready[:, None], exited)
            if not barrier.arrived.any():
                del self._barriers[key, size]

    def _release(self, key: int, barrier: _Barrier, ready: Array, exited: Array) -> None:
        assert barrier.clock is not None
        leaving = barrier.waiting & ready
        self._shared.note_sync(ready)
        if key == _CLUSTER:
            self._cluster_clock = join(barrier.clock * ready[:, :, None], self._cluster_clock)
        elif barrier.expected is None and barrier.members.all() and (ready | exited).all():
            self._sync_all()
        else:
            if barrier.expected is None:
                barrier.clock = join(self._clocks.release(exited & barrier.members), barrier.clock)
            self._clocks.acquire(warps_of(leaving), barrier.clock)
        np.copyto(self._tally[0], _count(barrier.votes), where=leaving)
        np.copyto(self._tally[1], _count(barrier.arrived), where=leaving)
        for state in (barrier.arrived, barrier.waiting, barrier.votes):
            state &= ~ready
        barrier.clock *= ~ready[:, :, None]

    def _sync_all(self) -> None:
        self._clocks.sync_all()
        self._shared.shadow.settle()

    def _check_converged(self, lanes: Lanes, line: int) -> None:
        if lanes.whole_warps:
            return
        for barrier in self._barriers.values():
            elsewhere = barrier.waiting & (self._lines != line) & np.repeat(lanes.warps, WARP, 1)
            if elsewhere.any():
                other = self._lines[elsewhere][0]
                message = f"threads of one warp wait at this barrier and at PTX line {other}"
                raise Violation("deadlock", message)


def join(clock: Array, other: Array | None) -> Array:
    """Merge into a fresh clock an older one, which may know of fewer mbarriers."""
    if other is not None:
        shared = clock[..., : other.shape[-1]]
        np.maximum(shared, other, out=shared)
    return clock


def _name(key: int) -> str:
    return "the cluster's barrier" if key == _CLUSTER else f"barrier {key % BARRIERS}"


def _count(mask: Array) -> Array:
    return mask.sum(axis=1, keepdims=True, dtype=np.uint32)
