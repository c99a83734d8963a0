"""`emulator.run`: bind the arguments, run the grid in batches of blocks, and report."""

import operator
from collections import Counter
from collections.abc import Sequence
from contextlib import closing

import numpy as np

from nbops.emulator.counters import LineReports, Report
from nbops.emulator.execution.kernel import DecodedKernel, load_kernel
from nbops.emulator.execution.limits import check_launch
from nbops.emulator.execution.scheduler import Scheduler
from nbops.emulator.geometry import RANK_SHIFT, Dim3, Geometry
from nbops.emulator.instructions.special import SPECIAL_REGISTERS
from nbops.emulator.memory.arguments import ParameterSpace
from nbops.emulator.memory.global_memory import Buffers, GlobalBuffer, GlobalMemory, Unwritten
from nbops.emulator.memory.variables import Variables
from nbops.emulator.ptx.linker import Symbol
from nbops.emulator.state import Batch, Group, LaunchOptions, LaunchState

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
    options = LaunchOptions(names, unwritten, max_steps)
    return run_with(options, ptx, entry, grid, block, shared_bytes, args, arch)


def run_with(
    options: LaunchOptions,
    ptx: str,
    entry: str | None,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    shared_bytes: int,
    args: Sequence[object],
    arch: str | None,
) -> Report:
    kernel = load_kernel(ptx, entry, options.tracks_undefined)
    geometry = Geometry(_dim3(grid, "grid"), _dim3(block, "block"), shared_bytes)
    check_launch(kernel, arch, geometry)
    return execute(kernel, geometry, args, options)


def execute(
    kernel: DecodedKernel, geometry: Geometry, args: Sequence[object], options: LaunchOptions
) -> Report:
    """Run a launch that has passed `check_launch`."""
    listing, lines = kernel.listing, LineReports()
    geometry = Geometry(geometry.grid, geometry.block, geometry.shared_bytes, listing.ranks)
    params = ParameterSpace(listing, kernel.tables.addressed)
    patterns = kernel.shared_patterns.setdefault((geometry.width, geometry.shared_bytes), {})
    can_race = geometry.blocks * geometry.ranks * geometry.threads > 1
    with np.errstate(all="ignore"):
        buffers = params.bind(args, options.names) | _other_buffers(kernel, options)
        memory = GlobalMemory(
            buffers,
            kernel.global_writes if can_race else [],
            options.unwritten,
            lines if options.counts else None,
            None if options.heap is None else options.heap.buffer_at,
        )
        with closing(memory):
            launch = LaunchState(listing, geometry, options, params, memory, lines, patterns)
            most = _blocks_per_batch(kernel, geometry)
            for first in range(0, geometry.blocks, most):
                blocks = min(most, geometry.blocks - first)
                _run_batch(kernel, Batch(launch, first, blocks), buffers)
            return _report(kernel, launch)


def _other_buffers(kernel: DecodedKernel, options: LaunchOptions) -> Buffers:
    """The module's variables, and the arrays that the kernel has captured."""
    variables = options.variables
    if variables is None:
        variables = Variables(kernel.listing.variables)
    symbols = [s for s in kernel.listing.symbols if s.space != "shared"]
    buffers: Buffers = {symbol: [variables.buffer(symbol.variable.name)] for symbol in symbols}
    pointed_to = variables.keys() - {symbol.variable.name for symbol in symbols}
    buffers[None] = [GlobalBuffer(name, array) for name, array in options.captured.items()]
    buffers[None] += map(variables.buffer, pointed_to)
    return buffers


def _blocks_per_batch(kernel: DecodedKernel, geometry: Geometry) -> int:
    if kernel.tables.syncs_grid:
        return geometry.blocks
    listing = kernel.listing
    shared_bytes = listing.dynamic_shared_offset + geometry.shared_bytes
    per_block = geometry.ranks * shared_bytes + geometry.width * listing.local_bytes + 1
    return max(1, min(BATCH_THREADS // geometry.width, BATCH_BYTES // per_block))


def _run_batch(kernel: DecodedKernel, batch: Batch, buffers: Buffers) -> None:
    registers = kernel.tables.registers.copy()
    for (name, dtype), slot in kernel.tables.launch_values.items():
        if not isinstance(name, Symbol):
            value = SPECIAL_REGISTERS[name](batch)
        elif name.space == "shared":
            value = name.offset + (batch.geometry.rank << RANK_SHIFT)
        else:
            value = buffers[name][0].low
        registers[slot] = np.atleast_2d(value).astype(dtype)
    batch.run_until = lambda group, pc: Scheduler(kernel, group.batch, pc).run(group)
    Scheduler(kernel, batch).run(Group(batch, batch.everyone, 0, registers))


def _report(kernel: DecodedKernel, launch: LaunchState) -> Report:
    counts: Counter[str] = Counter()
    for pc, warps in launch.executions.items():
        segment = kernel.segment_at[pc]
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
