"""Local memory: a private frame for each thread."""

import numpy as np

from nbops.emulator.checks.clocks import Clocks
from nbops.emulator.checks.site import Extent, Site, check_alignment, check_range
from nbops.emulator.lanes import Lanes
from nbops.emulator.ptx.linker import Symbol
from nbops.emulator.ptx.types import UNITS, Array


class LocalMemory:
    """Compilers copy unwritten padding about, so such reads are no fault; they give NaN or -1."""

    def __init__(self, blocks: int, width: int, size: int, fill: int = 0xFF) -> None:
        self.size = size
        self.stride = -(-size // 16) * 16
        self.frames = np.full((blocks * width, self.stride), fill, np.uint8)
        self._units = {
            n: self.frames.view(UNITS[n]).reshape(blocks, width, -1) for n in UNITS if size
        }
        self.arrays: dict[int, Extent] = {}  # those that a checked build has declared

    def load(self, clocks: Clocks, site: Site, address: Array, size: int, lanes: Lanes) -> Array:
        if (column := self._column_at(address, size)) is not None:
            return column.copy()
        index = self._locate(site, address, size, lanes)
        return lanes.place(self._units[size].take(index), lanes.blocks)

    def store(self, clocks: Clocks, site: Site, address: Array, value: Array, lanes: Lanes) -> None:
        if (column := self._column_at(address, value.itemsize)) is not None:
            np.copyto(column, value, where=lanes.full or lanes.mask)
        else:
            index = self._locate(site, address, value.itemsize, lanes)
            self._units[value.itemsize].put(index, lanes.pick(value, lanes.blocks))

    def column(self, symbol: Symbol) -> Array:
        """Each thread's value of a scalar variable."""
        size = symbol.variable.size
        return self.frames.view(UNITS[size])[:, symbol.offset // size]

    def _column_at(self, address: Array, size: int) -> Array | None:
        """Each thread's unit at an address that they all have, if it is a valid one."""
        if address.size > 1 or (offset := address.item()) % size or offset + size > self.size:
            return None
        return self._units[size][:, :, offset // size]

    def _locate(self, site: Site, address: Array, size: int, lanes: Lanes) -> Array:
        addresses, ids = lanes.pick(address, lanes.blocks), lanes.ids(lanes.blocks)
        check_range(site, addresses, size, self.size, "local memory", ids)
        check_alignment(site, addresses, size, "local memory", ids)
        return (lanes.positions(lanes.blocks) * self.stride + addresses.view(np.int64)) // size
