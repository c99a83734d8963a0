"""A kernel's register file, and what its instructions note as they are decoded."""

import numpy as np

from nbops.emulator.checks.site import Site
from nbops.emulator.ptx.flow import Flow
from nbops.emulator.ptx.linker import Instruction, Listing, Operand, Symbol, leaves
from nbops.emulator.ptx.types import Array, DType, storage


class KernelTables:
    def __init__(self, listing: Listing, flow: Flow) -> None:
        self.listing = listing
        self.origins = flow.origins()
        self.accumulators = flow.accumulators()
        types = [*flow.assign_slots(), "b32"]
        zeros = {name: np.zeros((1, 1), storage(name)) for name in set(types)}
        self.registers = [zeros[name] for name in types]
        self.sink = len(types) - 1
        self.launch_values: dict[tuple[Symbol | str, DType], int] = {}
        self.requirements: dict[int, Instruction] = {}
        self.addressed: set[Symbol] = set()
        self.sites: list[Site] = []
        self.polling: set[Instruction] = set()  # may see what other threads do without a barrier
        self.syncs_grid = False
        self._constants: dict[tuple[int, DType], int] = {}

    def origins_of(self, operand: Operand) -> frozenset[Symbol | None]:
        """The parameters and variables that an address may be derived from."""
        each = ({x} if isinstance(x, Symbol) else self.origins[x] for x in leaves([operand]))
        return frozenset().union(*each)

    def constant(self, bits: int, dtype: DType) -> int:
        """The slot that holds a literal."""
        if (bits, dtype) not in self._constants:
            self._constants[bits, dtype] = self.add_slot(np.array([[bits]], dtype))
        return self._constants[bits, dtype]

    def launch_value(self, name: Symbol | str, dtype: DType) -> int:
        """The slot that a launch fills with a special register or a variable's address."""
        if (name, dtype) not in self.launch_values:
            self.launch_values[name, dtype] = self.add_slot(np.zeros((1, 1), dtype))
        return self.launch_values[name, dtype]

    def add_slot(self, value: Array) -> int:
        self.registers.append(value)
        return len(self.registers) - 1
