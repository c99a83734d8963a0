"""The state that instructions act on: a launch, a batch of its blocks, a group of threads."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from nbops.emulator.checks.clocks import Clocks, History
from nbops.emulator.checks.reporter import Reporter
from nbops.emulator.checks.site import WINDOW_SHIFT, WINDOWS, Site
from nbops.emulator.counters import LineReports
from nbops.emulator.faults import FaultHandler
from nbops.emulator.geometry import Geometry
from nbops.emulator.lanes import Lanes, largest, smallest, spread
from nbops.emulator.memory.allocations import Allocations
from nbops.emulator.memory.arguments import ParameterSpace
from nbops.emulator.memory.global_memory import GlobalMemory, Unwritten
from nbops.emulator.memory.local_memory import LocalMemory
from nbops.emulator.memory.shared_memory import Patterns, SharedMemory
from nbops.emulator.memory.variables import Variables
from nbops.emulator.ptx.linker import Listing
from nbops.emulator.ptx.types import Array
from nbops.emulator.sync.barriers import Barriers
from nbops.emulator.sync.inflight import CommitQueue
from nbops.emulator.sync.mbarriers import Mbarriers

Memory = GlobalMemory | SharedMemory | LocalMemory
Unit = TypeVar("Unit")

_LOCAL_WINDOW = np.array(WINDOWS["local"] << WINDOW_SHIFT, np.uint64)


@dataclass(frozen=True)
class LaunchOptions:
    names: Sequence[str] | None = None
    unwritten: Sequence[Unwritten] = ()
    max_steps: float = math.inf
    counts: bool = True  # bytes, sectors and bank conflicts
    checks_unwritten_shared: bool = True
    tracks_undefined: bool = False  # a choice of how the kernel is decoded
    on_fault: FaultHandler | None = None  # with none, the first fault stops the launch
    variables: Variables | None = None  # with none, they start afresh
    heap: Allocations | None = None  # for malloc, and for addresses that are no argument's
    captured: Mapping[str, Array] = field(default_factory=dict)  # whose addresses are literals


@dataclass
class LaunchState:
    """What all blocks of a launch share."""

    listing: Listing
    geometry: Geometry
    options: LaunchOptions
    params: ParameterSpace
    memory: GlobalMemory
    lines: LineReports
    shared_patterns: Patterns

    def __post_init__(self) -> None:
        self.history = History(self.geometry)
        self.executions: Counter[int] = Counter()  # by warps, of the basic block at each pc


class Batch:
    """Consecutive blocks that run together, with their memories, barriers and clocks."""

    run_until: Callable[["Group", int], None]  # the scheduler's: runs a group up to an instruction

    def __init__(self, launch: LaunchState, first_block: int, blocks: int) -> None:
        self.launch = launch
        self.geometry = geometry = launch.geometry
        self.first_block, self.blocks, self.width = first_block, blocks, geometry.width
        self.everyone = Lanes(geometry.thread < geometry.threads, blocks)
        self.alive = spread(self.everyone.mask, (blocks, self.width)).copy()
        self.reporter = Reporter(geometry, first_block, launch.options.on_fault)
        self.clocks = Clocks(launch.history, self.reporter, first_block, blocks)
        lines = launch.lines if launch.options.counts else None
        self.shared = SharedMemory(launch.listing, geometry, blocks, lines, launch.shared_patterns)
        self.shared.shadow.checks_unwritten = launch.options.checks_unwritten_shared
        self.barriers = Barriers(geometry, self.alive, self.clocks, self.shared)
        self.mbarriers = Mbarriers(self.clocks, self.shared)
        self.queues: dict[str, CommitQueue] = defaultdict(CommitQueue)
        self.steps = 0
        self.idle_ticks = 0  # added to the clock registers by waits that time out
        self.timing_out = False
        self._units: dict[object, Any] = {}

    def unit(self, kind: Callable[["Batch"], Unit]) -> Unit:
        """The state that one family of instructions keeps, made on first use by `kind(batch)`."""
        if kind not in self._units:
            self._units[kind] = kind(self)
        return self._units[kind]

    @cached_property
    def local(self) -> LocalMemory:
        return LocalMemory(self.blocks, self.width, self.launch.listing.local_bytes)

    def memory(self, space: str) -> Memory:
        if space == "shared":
            return self.shared
        return self.local if space == "local" else self.launch.memory

    def route(self, site: Site, address: Array, lanes: Lanes) -> list[tuple[Memory, Array, Lanes]]:
        """The memories that an access goes to, with the addresses and threads for each."""
        if site.space == "param":
            address = address + self.launch.params.address
        if site.space != "generic":
            return [(self.memory(site.space), address, lanes)]
        if not (highest := largest(address) >> WINDOW_SHIFT):
            return [(self.launch.memory, address, lanes)]
        if highest == WINDOWS["local"] == smallest(address) >> WINDOW_SHIFT:
            return [(self.local, address - _LOCAL_WINDOW, lanes)]
        parts = []
        window = address >> WINDOW_SHIFT
        rest: Lanes | None = lanes
        for space, tag in WINDOWS.items():
            if rest is not None and (inside := rest.where(window == tag)) is not None:
                parts.append((self.memory(space), address - (tag << WINDOW_SHIFT), inside))
                rest = rest.where(window != tag)
        return parts if rest is None else [*parts, (self.launch.memory, address, rest)]

    def retire(self, lanes: Lanes) -> None:
        for queue in self.queues.values():
            queue.check_idle(lanes)
        self.alive &= ~lanes.mask
        self.shared.check_visits(self.clocks, self.alive)
        self.barriers.release_ready()


class Group:
    """Threads that are at the same instruction, with a register file of their own.

    Arrays in the file are never changed in place, so groups and registers share them freely. What
    a register holds for threads outside the group means nothing.
    """

    __slots__ = ("batch", "lanes", "pc", "polls", "registers")

    def __init__(self, batch: Batch, lanes: Lanes, pc: int, registers: list[Array]) -> None:
        self.batch = batch
        self.lanes = lanes
        self.pc = pc
        self.registers = registers
        self.polls = 0

    def fork(self, lanes: Lanes, pc: int) -> "Group":
        return Group(self.batch, lanes, pc, self.registers.copy())
