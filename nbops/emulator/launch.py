"""One launch: its arguments, its batches of blocks and its report."""

import math
import operator
from collections import Counter
from collections.abc import Sequence
from contextlib import closing

import numpy as np

from nbops.emulator.arguments import RawArgument, aligned_bytes, initial_bytes, pack_argument
from nbops.emulator.batch import Batch
from nbops.emulator.clocks import History
from nbops.emulator.counters import LineReport, Report
from nbops.emulator.decoder import Registers
from nbops.emulator.dtypes import Array
from nbops.emulator.global_memory import Buffer, GlobalMemory, Unwritten
from nbops.emulator.handoffs import Handoffs
from nbops.emulator.kernel import Kernel, Segment, load_kernel
from nbops.emulator.lanes import WARP
from nbops.emulator.limits import Dim3, check_launch
from nbops.emulator.linker import Instruction, Symbol
from nbops.emulator.scheduler import Scheduler
from nbops.emulator.special import SPECIAL_REGISTERS
from nbops.emulator.tensor_map import TensorMap

# Blocks run together until their threads, or their shared and local memory, pass these.
BATCH_THREADS = 1 << 15
BATCH_BYTES = 1 << 23
MAX_STEPS = 2_000_000


def run(
    ptx: str,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    args: Sequence[object],
    entry: str | None = None,
    shared_bytes: int = 0,
    *,
    arch: str | None = None,
    names: Sequence[str] | None = None,
    unwritten: Sequence[Unwritten] = (),
    max_steps: int = MAX_STEPS,
) -> Report:
    """Run a PTX kernel on the CPU, checking every access, and return what it counted.

    Arrays in `args` are passed as pointers and updated in place; numbers are packed as their
    parameters' types. `arch` sets the launch limits and defaults to the PTX's target. `names` label
    the arguments in messages. A batch of blocks that runs more than `max_steps` instructions is
    taken for a runaway loop.

    Raises `KernelFault` for a kernel or launch that is wrong, and `Unsupported` for PTX that is
    not modelled. Arrays keep what was written before a fault.
    """
    kernel = load_kernel(ptx, entry)
    grid, block = _dim3(grid, "grid"), _dim3(block, "block")
    check_launch(kernel, arch, grid, block, shared_bytes)
    return Launch(kernel, grid, block, shared_bytes, max_steps).execute(args, names, unwritten)


class Launch:
    memory: GlobalMemory
    checks_unwritten_shared = True

    def __init__(
        self, kernel: Kernel, grid: Dim3, block: Dim3, shared_bytes: int, max_steps: int
    ) -> None:
        self.kernel = kernel
        self.grid, self.block = grid, block
        self.threads = math.prod(block)
        self.width = -(-self.threads // WARP) * WARP
        self.shared_bytes: int = shared_bytes
        self.shared_end = kernel.listing.dynamic_shared_offset + shared_bytes
        self.shared_patterns = kernel.shared_patterns.setdefault((self.width, shared_bytes), {})
        self.max_steps = max_steps
        self.history = History()
        self.handoffs = Handoffs(math.prod(grid), self.width // WARP)
        self.executions: Counter[Segment] = Counter()
        self.params = aligned_bytes(kernel.listing.param_bytes, TensorMap.ALIGNMENT)
        self.params_address = self.params.ctypes.data
        self.tensor_maps: dict[int, TensorMap] = {}  # by the address of their parameter
        self._addresses: dict[Symbol | str, int] = {}
        self._lines: dict[Instruction, LineReport] = {}

    def execute(
        self,
        args: Sequence[object],
        names: Sequence[str] | None = None,
        unwritten: Sequence[Unwritten] = (),
        elsewhere: Sequence[Array] = (),
    ) -> Report:
        """``elsewhere`` are arrays that only an address loaded from memory can lead to."""
        with np.errstate(all="ignore"):
            buffers = self._bind(args, names)
            buffers[None] = [Buffer("an allocation", array) for array in elsewhere]
            self.memory = GlobalMemory(buffers, self.kernel.global_writes, unwritten)
            with closing(self.memory):
                self.run()
                return self.report()

    def _bind(
        self, args: Sequence[object], names: Sequence[str] | None
    ) -> dict[Symbol | None, list[Buffer]]:
        listing = self.kernel.listing
        if len(args) != len(listing.params):
            count = len(listing.params)
            raise TypeError(f"{listing.entry.name} takes {count} arguments, got {len(args)}")
        if names is None:
            names = [f"args[{position}]" for position in range(len(args))]
        if len(names) != len(args):
            raise ValueError(f"got {len(names)} names for {len(args)} arguments")
        buffers: dict[Symbol | None, list[Buffer]] = {}
        for symbol, value, name in zip(listing.params, args, names, strict=True):
            buffers[symbol] = self._bind_parameter(symbol, value, name)
        for variable, _ in self.kernel.launch_values:
            if isinstance(variable, Symbol) and variable not in buffers:
                data = initial_bytes(variable.variable)
                self._addresses[variable] = data.ctypes.data
                buffers[variable] = [Buffer(variable.variable.name, data, is_argument=False)]
        return buffers

    def _bind_parameter(self, symbol: Symbol, value: object, name: str) -> list[Buffer]:
        """Store an argument, and return what a kernel can reach through it."""
        buffers = []
        if isinstance(value, TensorMap):
            self.tensor_maps[self.params_address + symbol.offset] = value
            buffers.append(Buffer(name, value.array))
        elif isinstance(value, np.ndarray):
            buffers.append(Buffer(name, value))
        elif isinstance(value, RawArgument):
            buffers += [Buffer(f"the allocation of {name}", array) for array in value.arrays]
        data = self.params[symbol.offset : symbol.offset + symbol.variable.size]
        data[:] = np.frombuffer(pack_argument(value, symbol.variable, name), np.uint8)
        if symbol in self.kernel.addressed:
            data.flags.writeable = False
            buffers.append(Buffer(symbol.variable.name, data, is_argument=False))
        return buffers

    def run(self) -> None:
        blocks = math.prod(self.grid)
        per_block = self.shared_end + self.width * self.kernel.listing.local_bytes + 1
        most = max(1, min(BATCH_THREADS // self.width, BATCH_BYTES // per_block))
        for first in range(0, blocks, most):
            Scheduler(Batch(self, first, min(most, blocks - first))).run()

    def initial_registers(self, batch: Batch) -> Registers:
        registers = self.kernel.registers.copy()
        for (name, dtype), slot in self.kernel.launch_values.items():
            read = None if isinstance(name, Symbol) else SPECIAL_REGISTERS[name]
            value = read(batch) if read else self._addresses[name]
            registers[slot] = np.atleast_2d(value).astype(dtype)
        return registers

    def line(self, instruction: Instruction) -> LineReport:
        if instruction not in self._lines:
            self._lines[instruction] = LineReport(
                instruction.line, instruction.opcode, instruction.source
            )
        return self._lines[instruction]

    def report(self) -> Report:
        counts: Counter[str] = Counter()
        for segment, executions in self.executions.items():
            for opcode, occurrences in segment.opcodes.items():
                counts[opcode] += occurrences * executions
            for instruction in self.kernel.memory_instructions.intersection(segment.instructions):
                self.line(instruction).executions += executions
        return Report(
            read_bytes=self.memory.footprint(writes=False),
            written_bytes=self.memory.footprint(writes=True),
            footprint_by_argument=self.memory.footprint_by_argument(),
            instructions=dict(counts),
            lines=sorted(self._lines.values(), key=lambda line: line.ptx_line),
        )


def _dim3(shape: int | Sequence[int], name: str) -> Dim3:
    extents = list(shape) if isinstance(shape, Sequence) else [shape]
    if not 1 <= len(extents) <= 3:
        raise ValueError(f"{name} must have one to three dimensions, got {shape}")
    try:
        x, y, z = (operator.index(extent) for extent in (*extents, 1, 1)[:3])
    except TypeError:
        raise TypeError(f"{name} must be an integer or a tuple of them, got {shape!r}") from None
    return x, y, z
