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
from nbops.emulator.memory.arguments import ParameterSpace, variable_buffer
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
    listing, lines = kernel.listing, LineReports()
    geometry = Geometry(geometry.grid, geometry.block, geometry.shared_bytes, listing.ranks)
    params = ParameterSpace(listing, kernel.tables.addressed)
    patterns = kernel.shared_patterns.setdefault((geometry.width, geometry.shared_bytes), {})
    with np.errstate(all="ignore"):
        buffers = params.bind(args, names)
        for symbol, _ in kernel.tables.launch_values:
            if isinstance(symbol, Symbol) and symbol.space != "shared" and symbol not in buffers:
                buffers[symbol] = [variable_buffer(symbol.variable)]
        buffers[None] = [GlobalBuffer("an allocation", array) for array in elsewhere]
        with closing(GlobalMemory(buffers, kernel.global_writes, unwritten, lines)) as memory:
            launch = LaunchState(listing, geometry, params, memory, lines, patterns, max_steps)
            launch.checks_unwritten_shared = checks_unwritten_shared
            most = _blocks_per_batch(listing, geometry)
            for first in range(0, geometry.blocks, most):
                blocks = min(most, geometry.blocks - first)
                _run_batch(kernel, Batch(launch, first, blocks), buffers)
            return _report(kernel, launch)


def _blocks_per_batch(listing: Listing, geometry: Geometry) -> int:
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
    Scheduler(kernel, batch).run(registers)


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
