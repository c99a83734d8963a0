"""The state of the blocks that run together."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from nbops.emulator.barriers import Barriers
from nbops.emulator.clocks import IN_BLOCK, Clocks
from nbops.emulator.dtypes import Array, spread
from nbops.emulator.global_memory import GlobalMemory
from nbops.emulator.inflight import CommitQueue
from nbops.emulator.lanes import THREAD_BITS, WARP, Lanes
from nbops.emulator.local_memory import LocalMemory
from nbops.emulator.shared_memory import SharedMemory
from nbops.emulator.site import WINDOW_SHIFT, WINDOWS, Site

if TYPE_CHECKING:
    from nbops.emulator.launch import Launch

Memory = GlobalMemory | SharedMemory | LocalMemory


class Batch:
    def __init__(self, launch: "Launch", first_block: int, blocks: int) -> None:
        self.launch: Launch = launch
        self.first_block = first_block
        self.blocks = blocks
        self.width = launch.width
        self.everyone = Lanes(np.arange(self.width)[None] < launch.threads, blocks)
        self.alive = spread(self.everyone.mask, (blocks, self.width)).copy()
        self.clocks = Clocks(
            launch.history, launch.handoffs, first_block, blocks, self.width // WARP
        )
        self.shared = SharedMemory(launch, blocks)
        self.barriers = Barriers(self)
        self.queues: dict[str, CommitQueue] = defaultdict(CommitQueue)
        self.steps = 0
        self.idle_ticks = 0  # added to the clock registers by waits that time out
        self.timing_out = False
        self._units: dict[type, Any] = {}

    def unit(self, kind: type) -> Any:
        """The state that one family of instructions keeps, made on first use by `kind(batch)`."""
        if kind not in self._units:
            self._units[kind] = kind(self)
        return self._units[kind]

    @cached_property
    def local(self) -> LocalMemory:
        return LocalMemory(self.blocks * self.width, self.launch.kernel.listing.local_bytes)

    def memory(self, space: str) -> Memory:
        if space == "shared":
            return self.shared
        return self.local if space == "local" else self.launch.memory

    def route(
        self, site: Site, address: Array, lanes: Lanes
    ) -> Iterator[tuple[Memory, Array, Lanes]]:
        """The memories that an access goes to, with the addresses and threads for each."""
        if site.space == "param":
            address = address + self.launch.params_address
        if site.space != "generic":
            yield self.memory(site.space), address, lanes
            return
        window = address >> WINDOW_SHIFT
        rest: Lanes | None = lanes
        for space, tag in WINDOWS.items():
            if rest is not None and (inside := rest.where(window == tag)) is not None:
                yield self.memory(space), address - (tag << WINDOW_SHIFT), inside
                rest = rest.where(window != tag)
        if rest is not None:
            yield self.launch.memory, address, rest

    def stamp(self, site: Site) -> int:
        return self.launch.history.stamp(site.instruction) | site.flags

    def sync_all(self) -> None:
        self.clocks.sync_all()
        self.shared.shadow.settle()

    def retire(self, lanes: Lanes) -> None:
        for queue in self.queues.values():
            queue.check_idle(lanes)
        self.alive &= ~lanes.mask
        self.barriers.release_ready(self)

    def describe_thread(self, thread_id: int) -> str:
        thread = _coordinates(thread_id & IN_BLOCK, self.launch.block)
        block = _coordinates(self.first_block + (thread_id >> THREAD_BITS), self.launch.grid)
        return f"thread {thread} of block {block}"


def _coordinates(number: int, shape: tuple[int, int, int]) -> str:
    if shape[1:] == (1, 1):
        return str(number)
    x, y, z = number % shape[0], number // shape[0] % shape[1], number // (shape[0] * shape[1])
    return f"({x}, {y})" if shape[2] == 1 else f"({x}, {y}, {z})"
