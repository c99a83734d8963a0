"""cudaMalloc and cudaFree on the emulator: blocks of host memory, known by their addresses."""

import bisect

import numpy as np

from nbops.emulator.faults import KernelFault
from nbops.emulator.memory.arguments import aligned_bytes
from nbops.emulator.memory.global_memory import GlobalBuffer, Unwritten
from nbops.emulator.ptx.types import Array

ALIGNMENT = 256  # as cudaMalloc's
POISON = 0xFF  # a NaN in every float type


def poisoned_bytes(size: int) -> Array:
    block = aligned_bytes(size, ALIGNMENT)
    block.fill(POISON)
    return block


class Allocations:
    """The allocated blocks of one device. It is not thread-safe."""

    def __init__(self, tracks_writes: bool = False) -> None:
        self._starts: list[int] = []  # sorted
        self._blocks: dict[int, Array] = {}
        self._tracks_writes = tracks_writes
        self._unwritten: dict[int, Unwritten] = {}

    def allocate(self, size: int) -> int:
        """The address of a new block, full of NaNs."""
        block = poisoned_bytes(max(size, 1))
        address = self.register(block)
        if self._tracks_writes:
            self._unwritten[address] = Unwritten(block)
        return address

    def register(self, block: Array) -> int:
        """Count bytes that the host may write at any time as a block, and return their address."""
        address = block.ctypes.data
        if address not in self._blocks:
            bisect.insort(self._starts, address)
        self._blocks[address] = block
        return address

    def free(self, address: int) -> None:
        if self._blocks.pop(address, None) is None:
            raise KernelFault("out-of-bounds", f"a free of {address:#x}, where no block starts")
        del self._starts[bisect.bisect_left(self._starts, address)]
        self._unwritten.pop(address, None)

    def unwritten(self, address: int) -> Unwritten | None:
        """What has been written of the block that an address lies in. None if all has."""
        block = self.holding(address)
        if block is None or (tracked := self._unwritten.get(start := block.ctypes.data)) is None:
            return None
        if tracked.all_written():
            del self._unwritten[start]
        return self._unwritten.get(start)

    def note_write(self, address: int, size: int, source: int | None = None) -> None:
        """The host has filled these bytes, or copied them from ``source`` with their gaps."""
        flags = self._written_flags(address, size)
        if flags is not None:
            copied = None if source is None else self._written_flags(source, size)
            flags[:] = True if copied is None else copied

    def _written_flags(self, address: int, size: int) -> Array | None:
        if (tracked := self.unwritten(address)) is None:
            return None
        return tracked.written[address - tracked.array.ctypes.data :][:size]

    def blocks(self) -> list[Array]:
        return list(self._blocks.values())

    def holding(self, address: int) -> Array | None:
        """The block that this address lies in."""
        position = bisect.bisect_right(self._starts, address)
        if position == 0:
            return None
        start = self._starts[position - 1]
        block = self._blocks[start]
        return block if address < start + block.size else None

    def buffer_at(self, address: int) -> GlobalBuffer | None:
        """That block, as a kernel may use it."""
        if (block := self.holding(address)) is None:
            return None
        return GlobalBuffer("an allocation", block, False, self.unwritten(address))

    def view(self, address: int, size: int | None = None) -> Array:
        """``size`` bytes from an address, or all up to the end of its block."""
        block = self.holding(address)
        if block is None:
            raise KernelFault("out-of-bounds", f"the address {address:#x} is in no allocation")
        rest = block[address - block.ctypes.data :]
        if size is not None and size > rest.size:
            message = f"{size} bytes at {address:#x} pass their allocation by {size - rest.size}"
            raise KernelFault("out-of-bounds", message)
        return rest[:size]

    def pointed_to(self, data: bytes) -> list[Array]:
        """The blocks that any aligned word of ``data`` points into."""
        words = np.frombuffer(data, np.uint64, len(data) // 8).tolist()
        blocks = (self.holding(word) for word in words)
        return list({id(block): block for block in blocks if block is not None}.values())
