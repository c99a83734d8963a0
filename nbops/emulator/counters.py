"""What a launch reports: bytes, sectors, bank conflicts and instruction counts."""

from dataclasses import dataclass

import numpy as np

from nbops.emulator.faults import Source
from nbops.emulator.lanes import WARP, Lanes, spread
from nbops.emulator.ptx.linker import Instruction
from nbops.emulator.ptx.types import Array

SECTOR_BYTES = 32
BANKS, BANK_BYTES = 32, 4


@dataclass
class LineReport:
    """The counts of one memory instruction. Executions are counted per warp."""

    ptx_line: int
    opcode: str
    source: Source | None
    executions: int = 0
    bank_conflicts: int = 0
    sectors: int = 0
    ideal_sectors: int = 0


class LineReports(dict[Instruction, LineReport]):
    def __missing__(self, item: Instruction) -> LineReport:
        return self.setdefault(item, LineReport(item.line, item.opcode, item.source))


@dataclass(frozen=True)
class Report:
    """Counts from one launch. Bytes are distinct bytes of the arguments in global memory."""

    read_bytes: int
    written_bytes: int
    footprint_by_argument: dict[str, int]
    instructions: dict[str, int]
    lines: list[LineReport]

    @property
    def footprint_bytes(self) -> int:
        return self.read_bytes + self.written_bytes

    @property
    def bank_conflicts(self) -> int:
        """Shared-memory wavefronts beyond the fewest that the access widths allow."""
        return sum(line.bank_conflicts for line in self.lines)

    @property
    def sectors(self) -> int:
        """32-byte sectors of global memory, summed over every access of every warp."""
        return sum(line.sectors for line in self.lines)


def count_sectors(addresses: Array, size: int, lanes: Lanes) -> tuple[int, int]:
    """Measure coalescing: the sectors that warps touch, and the fewest that would do."""
    ordered, distinct = _distinct_per_row(addresses, lanes, WARP)
    per_warp = np.bitwise_count(np.packbits(distinct).view(np.uint32)).astype(np.int32)
    ideal = (per_warp * size + SECTOR_BYTES - 1) // SECTOR_BYTES
    distinct &= _changes(ordered // SECTOR_BYTES)
    copies = lanes.blocks * lanes.width // ordered.size
    return int(np.count_nonzero(distinct)) * copies, int(ideal.sum()) * copies


def count_bank_conflicts(addresses: Array, size: int, lanes: Lanes) -> int:
    """Count extra shared-memory wavefronts. One serves 32, 16 or 8 lanes of 4, 8 or 16 bytes."""
    unit = max(size, BANK_BYTES)
    together = BANKS * BANK_BYTES // unit
    words, distinct = _distinct_per_row(addresses // unit, lanes, together)
    banks = np.arange(len(words))[:, None] * together + words % together
    load = np.bincount(banks[distinct], minlength=words.size).reshape(-1, together)
    return int(np.maximum(load.max(axis=1) - 1, 0).sum())


def _distinct_per_row(values: Array, lanes: Lanes, width: int) -> tuple[Array, Array]:
    """Sort each `width` lanes' values, and mark the first of each value among active lanes."""
    values = values.view(np.int64) if values.itemsize == 8 else values.astype(np.int64)
    if lanes.full:
        values = spread(values, (len(values), lanes.width))
    else:
        values = np.where(lanes.mask, values, -1)
    ordered = np.sort(values.reshape(-1, width), axis=1)
    return ordered, _changes(ordered) & (ordered >= 0)


def _changes(rows: Array) -> Array:
    """Which elements start a row, or differ from the one before."""
    flat, changes = rows.ravel(), np.empty(rows.shape, bool)
    np.not_equal(flat[1:], flat[:-1], out=changes.ravel()[1:])
    changes[:, 0] = True
    return changes
