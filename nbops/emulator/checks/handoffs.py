"""Release and acquire by a fence and an atomic: the only ordering between blocks."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nbops.emulator.ptx.types import Array


@dataclass(frozen=True)
class _Release:
    block: int
    times: Array  # per warp of that block: as that block sees them, and as others do


@dataclass(frozen=True)
class _Observation:
    address: int
    releases: int  # how many had been made at the address
    time: int


class Handoffs:
    """A log of releases and acquires, consulted only when two accesses seem to race."""

    def __init__(self, blocks: int, warps: int) -> None:
        self._shape = (blocks, warps + 1)  # the last column, for mbarriers, stays zero
        self.published: dict[int, list[_Release]] = defaultdict(list)
        self.observed: dict[tuple[int, int], list[_Observation]] = defaultdict(list)
        self._repeats: set[tuple[object, ...]] = set()  # a spinning thread adds nothing new

    def publish(self, address: int, block: int, times: Array) -> None:
        if times.any() and self._is_new(address, block, times.tobytes()):
            self.published[address].append(_Release(block, times))

    def observe(self, address: int, block: int, warp: int, time: int) -> None:
        releases = len(self.published.get(address, ()))
        if releases and self._is_new(address, block, warp, releases):
            self.observed[block, warp].append(_Observation(address, releases, time))

    def _is_new(self, *event: object) -> bool:
        is_new = event not in self._repeats
        self._repeats.add(event)
        return is_new

    def visible(self, block: int, known: Array) -> Array:
        """Per block and warp, the time before which accesses are ordered before a warp.

        `known` is that warp's vector clock in `block`. What a releasing block had observed before
        its fence is handed on too.
        """
        table = np.zeros(self._shape, np.int64)
        followed: Counter[object] = Counter()  # how much of each log has been read
        pending = [(block, known)]
        while pending:
            for seen in self._observations(*pending.pop(), followed):
                for release in self.published[seen.address][followed[seen.address] : seen.releases]:
                    times = release.times[int(release.block != block)]
                    row = table[release.block, :-1]
                    np.maximum(row, times, out=row)
                    pending.append((release.block, times))
                followed[seen.address] = max(followed[seen.address], seen.releases)
        return table

    def _observations(
        self, block: int, times: Array, followed: Counter[object]
    ) -> Iterator[_Observation]:
        for warp, time in enumerate(times.tolist()):
            for seen in self.observed.get((block, warp), [])[followed[block, warp] :]:
                if seen.time > time:
                    break
                followed[block, warp] += 1
                yield seen
