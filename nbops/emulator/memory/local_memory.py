"""Local memory: a private frame for each thread."""

import numpy as np

from nbops.emulator.checks.clocks import Clocks
from nbops.emulator.checks.site import Extent, Site, check_alignment, check_range
from nbops.emulator.lanes import Lanes
from nbops.emulator.ptx.linker import Symbol
from nbops.emulator.ptx.types import UNITS, Array


class LocalMemory:
    def __init__(self, threads: int, size: int) -> None:
        self.size = size
        self.stride = -(-size // 16) * 16
        # Compilers copy unwritten padding about, so such reads are no fault; they give NaN or -1.
        self.bytes = np.full(threads * self.stride, 0xFF, np.uint8)
        self.arrays: dict[int, Extent] = {}  # those that a checked build has declared

    def load(self, clocks: Clocks, site: Site, address: Array, size: int, lanes: Lanes) -> Array:
        index = self.locate(site, address, size, lanes)
        return lanes.place(self.bytes.view(UNITS[size]).take(index), lanes.blocks)

    def store(self, clocks: Clocks, site: Site, address: Array, value: Array, lanes: Lanes) -> None:
        index = self.locate(site, address, value.itemsize, lanes)
        self.bytes.view(value.dtype)[index] = lanes.pick(value, lanes.blocks)

    def column(self, symbol: Symbol) -> Array:
        """Each thread's value of a scalar variable."""
        size = symbol.variable.size
        return self.bytes.view(UNITS[size])[symbol.offset // size :: self.stride // size]

    def locate(self, site: Site, address: Array, size: int, lanes: Lanes) -> Array:
        """Check an access, and return its indices among units of its size."""
        addresses, ids = lanes.pick(address, lanes.blocks), lanes.ids(lanes.blocks)
        check_range(site, addresses, size, self.size, "local memory", ids)
        check_alignment(site, addresses, size, "local memory", ids)
        return (lanes.positions(lanes.blocks) * self.stride + addresses.astype(np.int64)) // size
