"""One launch: its arguments, its batches of blocks and its report."""

import operator
from collections import Counter
from collections.abc import Sequence
from contextlib import closing

import numpy as np

from nbops.emulator.checks.clocks import History
from nbops.emulator.counters import LineReports, Report
from nbops.emulator.execution.kernel import CodeSegment, DecodedKernel, load_kernel
from nbops.emulator.execution.limits import check_launch
from nbops.emulator.execution.scheduler import Scheduler
from nbops.emulator.geometry import Dim3, Geometry
from nbops.emulator.instructions.decoder import Registers
from nbops.emulator.instructions.special import SPECIAL_REGISTERS
from nbops.emulator.memory.arguments import (
    ParameterSpace,
    initial_bytes,
)
from nbops.emulator.memory.global_memory import Buffers, GlobalBuffer, GlobalMemory, Unwritten
from nbops.emulator.ptx.linker import Listing, Symbol
from nbops.emulator.ptx.types import Array
from nbops.emulator.state import Batch, LaunchState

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
    geometry = Geometry(_dim3(grid, "grid"), _dim3(block, "block"), shared_bytes)
    check_launch(kernel, arch, geometry)
    return execute(kernel, geometry, args, names, unwritten, max_steps)


def execute(
    kernel: DecodedKernel,
    geometry: Geometry,
    args: Sequence[object],
    names: Sequence[str] | None = None,
    unwritten: Sequence[Unwritten] = (),
    max_steps: int = MAX_STEPS,
    elsewhere: Sequence[Array] = (),
    checks_unwritten_shared: bool = True,
) -> Report:
    """Run a checked launch. Only an address loaded from memory can lead to ``elsewhere``."""
    listing, lines, history = kernel.listing, LineReports(), History(geometry)
    params = ParameterSpace(listing.param_bytes)
    patterns = kernel.shared_patterns.setdefault((geometry.width, geometry.shared_bytes), {})
    executions: Counter[CodeSegment] = Counter()
    with np.errstate(all="ignore"):
        buffers = _bind(kernel, params, args, names)
        buffers[None] = [GlobalBuffer("an allocation", array) for array in elsewhere]
        with closing(GlobalMemory(buffers, kernel.global_writes, unwritten, lines)) as memory:
            launch = LaunchState(
                listing, geometry, params, memory, history, lines, patterns, checks_unwritten_shared
            )
            for first, blocks in _batches(listing, geometry):
                batch = Batch(launch, first, blocks)
                Scheduler(kernel, batch, executions, max_steps).run(
                    _registers(kernel, batch, buffers)
                )
                del batch  # or two batches' memories would be alive at once
            return _report(kernel, launch, executions)


def _bind(
    kernel: DecodedKernel,
    params: ParameterSpace,
    args: Sequence[object],
    names: Sequence[str] | None,
) -> Buffers:
    """Store the arguments and make the variables. Returns what each symbol leads to."""
    listing = kernel.listing
    if len(args) != len(listing.params):
        count = len(listing.params)
        raise TypeError(f"{listing.entry.name} takes {count} arguments, got {len(args)}")
    if names is None:
        names = [f"args[{position}]" for position in range(len(args))]
    if len(names) != len(args):
        raise ValueError(f"got {len(names)} names for {len(args)} arguments")
    buffers: Buffers = {}
    for symbol, value, name in zip(listing.params, args, names, strict=True):
        buffers[symbol] = params.bind(symbol, value, name, symbol in kernel.tables.addressed)
    for variable, _ in kernel.tables.launch_values:
        if isinstance(variable, Symbol) and variable not in buffers:
            data = initial_bytes(variable.variable)
            buffers[variable] = [GlobalBuffer(variable.variable.name, data, is_argument=False)]
    return buffers


def _batches(listing: Listing, geometry: Geometry) -> list[tuple[int, int]]:
    """The first block of each batch, and how many it has."""
    shared_bytes = listing.dynamic_shared_offset + geometry.shared_bytes
    per_block = shared_bytes + geometry.width * listing.local_bytes + 1
    most = max(1, min(BATCH_THREADS // geometry.width, BATCH_BYTES // per_block))
    return [
        (first, min(most, geometry.blocks - first)) for first in range(0, geometry.blocks, most)
    ]


def _registers(kernel: DecodedKernel, batch: Batch, buffers: Buffers) -> Registers:
    registers = kernel.tables.registers.copy()
    for (name, dtype), slot in kernel.tables.launch_values.items():
        value = buffers[name][0].low if isinstance(name, Symbol) else SPECIAL_REGISTERS[name](batch)
        registers[slot] = np.atleast_2d(value).astype(dtype)
    return registers


def _report(kernel: DecodedKernel, launch: LaunchState, executions: Counter[CodeSegment]) -> Report:
    counts: Counter[str] = Counter()
    for segment, warps in executions.items():
        for opcode, occurrences in segment.opcodes.items():
            counts[opcode] += occurrences * warps
        for instruction in kernel.memory_instructions.intersection(segment.instructions):
            launch.lines[instruction].executions += warps
    return Report(
        read_bytes=launch.memory.footprint(writes=False),
        written_bytes=launch.memory.footprint(writes=True),
        footprint_by_argument=launch.memory.footprint_by_argument(),
        instructions=dict(counts),
        lines=sorted(launch.lines.values(), key=lambda line: line.ptx_line),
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
