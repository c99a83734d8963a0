"""Ordering by a fence and an atomic, the only kind there is between blocks."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from nbops.emulator.dtypes import Array


@dataclass(frozen=True)
class _Release:
    block: int
    times: Array  # per warp of that block: as that block sees them, and as others do
    observations: int  # how many the block had made; what they saw is handed on too


@dataclass(frozen=True)
class _Observation:
    address: int
    releases: int  # how many had been made at the address
    warp: int
    time: int


class Handoffs:
    """Logs releases and observations as they happen; they are read only to clear a suspect."""

    def __init__(self, blocks: int, warps: int) -> None:
        self._shape = (blocks, warps + 1)  # the last column, for mbarriers, stays zero
        self.published: dict[int, list[_Release]] = defaultdict(list)
        self.observed: dict[int, list[_Observation]] = defaultdict(list)

    def publish(self, address: int, block: int, times: Array) -> None:
        self.published[address].append(_Release(block, times, len(self.observed.get(block, ()))))

    def observe(self, address: int, block: int, warp: int, time: int) -> None:
        if address in self.published:
            self.observed[block].append(
                _Observation(address, len(self.published[address]), warp, time)
            )

    def visible(self, block: int, known: Array) -> Array:
        """Per block and warp, the time before which accesses are ordered before a warp.

        `known` is that warp's vector clock in `block`.
        """
        table = np.zeros(self._shape, np.int64)
        pending = [seen for seen in self.observed.get(block, ()) if seen.time <= known[seen.warp]]
        followed: dict[int, int] = defaultdict(int)
        while pending:
            seen = pending.pop()
            for release in self.published[seen.address][followed[seen.address] : seen.releases]:
                row = table[release.block, :-1]
                times = release.times[int(release.block != block)]
                np.maximum(row, times, out=row)
                earlier = self.observed.get(release.block, [])[: release.observations]
                pending += [item for item in earlier if item.time <= times[item.warp]]
            followed[seen.address] = max(followed[seen.address], seen.releases)
        return table
