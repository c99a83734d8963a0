"""Bounds and alignment checks, and `Site`, an instruction's memory operand."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nbops.emulator.faults import Violation
from nbops.emulator.lanes import largest
from nbops.emulator.ptx.linker import Instruction, Symbol
from nbops.emulator.ptx.types import Array

# Where generic addresses see shared and local memory. No host address has these top bytes.
WINDOW_SHIFT = 56
WINDOWS = {"shared": 0x51, "local": 0x52}


class Extent(NamedTuple):
    """The bytes of an array, by their addresses in its own space."""

    name: str
    start: int
    size: int


@dataclass(eq=False)
class Site:
    instruction: Instruction
    space: str  # "generic" where the instruction names none
    origins: frozenset[Symbol | None]
    writes: bool
    flags: int = 0  # for its stamps

    @property
    def verb(self) -> str:
        return "write" if self.writes else "read"

    @property
    def reaches_cluster(self) -> bool:
        """Whether it may address the shared memory of another block."""
        return self.space == "generic" or "shared::cluster" in self.instruction.opcode

    def variable(self, space: str) -> Symbol | None:
        """The one variable of a space that the address comes from, if that is certain."""
        symbols = [symbol for symbol in self.origins if symbol is None or symbol.space == space]
        return symbols[0] if len(symbols) == 1 else None


def check_range(site: Site, offsets: Array, size: int, extent: int, name: str, ids: Array) -> None:
    """Check unsigned offsets from the start of something that is `extent` bytes long."""
    if largest(offsets) + size > extent:
        outside = offsets > extent - size if extent >= size else np.ones(len(offsets), bool)
        offset = int(offsets[outside].view(f"i{offsets.itemsize}")[0])
        message = f"a {size}-byte {site.verb} at byte {offset} of {name}, which has {extent} bytes"
        raise Violation("out-of-bounds", message, ids[outside])


def check_alignment(site: Site, addresses: Array, size: int, name: str, ids: Array) -> None:
    if (addresses if len(addresses) == 1 else np.bitwise_or.reduce(addresses)).item() % size:
        excess = addresses % size
        message = (
            f"a {size}-byte {site.verb} of {name} at an address that is "
            f"{excess[excess != 0][0]} past a multiple of {size}"
        )
        raise Violation("misaligned", message, ids[excess != 0])


def differs(left: Array, right: Array) -> Array:
    """Which elements of the last axis differ in any row."""
    if left.itemsize == 16:
        halves = [np.ascontiguousarray(x)[..., None].view(np.uint64) for x in (left, right)]
        unequal = (halves[0] != halves[1]).any(axis=-1)
    else:
        unequal = left != right
    return unequal.any(axis=0) if unequal.ndim == 2 else unequal
