"""``k.inspect``: registers, occupancy, and lines with float64, bank conflicts or bad coalescing."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from nbops.emulation.messages import reworded
from nbops.emulator import KernelFault, Report, Unsupported
from nbops.emulator.counters import LineReport
from nbops.emulator.faults import Source
from nbops.emulator.ptx.linker import link
from nbops.emulator.ptx.parser import parse
from nbops.errors import quoted
from nbops.runtime.devices import CPU, get_device
from nbops.runtime.devices.gpu import Launch
from nbops.runtime.devices.gpu_specs import GpuSpec
from nbops.runtime.toolchain.code import Code
from nbops.user_kernels.arguments import Arguments, ScalarArgument
from nbops.user_kernels.languages.source import LaunchShape
from nbops.user_kernels.mirror import Mirror

# Tried in turn for a kernel that was never launched, by the last thread index that it reads.
_USUAL_BLOCKS: dict[str, list[tuple[int, ...]]] = {
    "z": [(8, 8, 8), (8, 8, 4), (4, 4, 4)],
    "y": [(32, 32), (32, 8), (16, 16), (8, 8)],
    "x": [(256,), (128,), (64,), (32,), (512,), (1024,)],
}
_ONLY_MOVES_DATA = {"ld", "st", "mov", "cvt", "selp"}
_SINE_REDUCTION = "0d3BF921FB54442D19"  # pi / 2**65, by which float32 sines tame a huge angle
# A row that starts within a sector costs a warp up to two more. That is no access pattern.
_SPARE_SECTORS = 2
_UNCOALESCED_RATIO = 1.75


class LineFinding(NamedTuple):
    kind: str  # "float64", "bank conflict" or "uncoalesced"
    file: str
    line: int
    detail: str

    def __str__(self) -> str:
        return f"{self.kind} at {quoted((self.file, self.line))}\n    {self.detail}"


@dataclass(frozen=True, repr=False)
class Inspection:
    name: str
    arch: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    registers: int
    spill_bytes: int
    local_bytes: int  # of each thread, spills included
    shared_bytes: int  # of each block, static and dynamic
    blocks_per_sm: int
    occupancy: float  # the share of a multiprocessor's warps that can be resident
    findings: list[LineFinding]
    notes: list[str]
    ptx: str = field(compare=False)

    def __repr__(self) -> str:
        lines = [
            f"{self.name} on {self.arch}, grid {self.grid}, block {self.block}",
            f"  {self.registers} registers, {self.spill_bytes} bytes spilled, "
            f"{self.local_bytes} bytes of local and {self.shared_bytes} of shared memory",
            f"  occupancy {self.occupancy:.0%}, {self.blocks_per_sm} blocks to a multiprocessor",
        ]
        found = [*self.findings, *self.notes] or ["no float64, bank conflict or uncoalesced access"]
        return "\n  ".join(["\n".join(lines), *map(str, found)])


def inspect_launch(
    launch_with: Callable[[LaunchShape], Launch],
    spec: GpuSpec,
    shape: LaunchShape | None,
    arguments: Arguments,
) -> Inspection:
    notes = [] if shape else ["the block is a guess: use k[grid, block].inspect to name it"]
    shapes = [shape] if shape else _guesses(launch_with(LaunchShape((1,), (1,))).code)
    launch, outcome = _first_that_runs(list(map(launch_with, shapes)), arguments, spec)
    code = launch.code
    findings = list(_float64_lines(code, arguments))
    if isinstance(outcome, Report):
        findings += [*_conflict_lines(outcome), *_uncoalesced_lines(outcome)]
    else:
        notes.append(f"its accesses were not counted, as the emulator stopped at\n{outcome}")
    if code.is_serialised:
        notes.append(f"ptxas makes each wgmma wait for the last:\n{code.link_log}")
    resources, threads = code.resources, math.prod(launch.block)
    shared_bytes = resources.static_shared_bytes + launch.shared_bytes
    blocks = spec.blocks_per_sm(threads, resources.registers, shared_bytes)
    return Inspection(
        name=code.name,
        arch=spec.arch,
        grid=launch.grid,
        block=launch.block,
        registers=resources.registers,
        spill_bytes=resources.spill_bytes,
        local_bytes=resources.stack_bytes,
        shared_bytes=shared_bytes,
        blocks_per_sm=blocks,
        occupancy=blocks * math.ceil(threads / 32) * 32 / spec.threads_per_sm,
        findings=sorted(findings, key=lambda finding: (finding.file, finding.line)),
        notes=notes,
        ptx=code.ptx,
    )


def _guesses(code: Code) -> list[LaunchShape]:
    axis = next((axis for axis in "zy" if f"%tid.{axis}" in code.ptx), "x")
    return [LaunchShape((1,), block) for block in _USUAL_BLOCKS[axis]]


def _first_that_runs(
    launches: list[Launch], arguments: Arguments, spec: GpuSpec
) -> tuple[Launch, Report | Exception]:
    device: Any = get_device(f"emulator:{spec.arch}")
    failures: list[Exception] = []
    for launch in launches:
        try:
            return launch, device.run(launch, Mirror(arguments.arrays, CPU).arrays)
        except KernelFault as fault:
            failures.append(reworded(fault, launch.code.name, launch.code.ptx))
        except Unsupported as error:
            failures.append(error)
    return launches[0], failures[0]


def _float64_lines(code: Code, arguments: Arguments) -> Iterator[LineFinding]:
    """Arithmetic in float64 is taken for an accident unless an array holds that type."""
    if any(array.dtype in (np.float64, np.complex128) for array in arguments.arrays):
        return
    operations: dict[Source, set[str]] = defaultdict(set)
    for instruction in link(parse(code.ptx), code.name).instructions:
        computes = instruction.name not in _ONLY_MOVES_DATA and ".f64" in instruction.opcode
        if computes and instruction.source and _SINE_REDUCTION not in instruction.text:
            operations[instruction.source].add(instruction.name)
    scalars = [each for each in arguments.described if isinstance(each, ScalarArgument)]
    causes = [f"the argument {scalar.name}" for scalar in scalars if scalar.dtype == np.float64]
    causes.append("a literal or an integer among floats")
    for source, names in operations.items():
        detail = f"{', '.join(sorted(names))}: put float32() around {', or '.join(causes)}"
        yield LineFinding("float64", *source, detail)


def _by_line(
    report: Report, is_slow: Callable[[LineReport], Any]
) -> dict[Source, list[LineReport]]:
    lines = defaultdict(list)
    for access in filter(is_slow, report.lines):
        if access.source is not None:
            lines[access.source].append(access)
    return lines


def _conflict_lines(report: Report) -> Iterator[LineFinding]:
    for source, accesses in _by_line(report, lambda access: access.bank_conflicts).items():
        conflicts = sum(access.bank_conflicts for access in accesses)
        executions = sum(access.executions for access in accesses)
        detail = f"{conflicts} extra passes over shared memory in {executions} accesses by warps"
        yield LineFinding("bank conflict", *source, detail)


def _uncoalesced_lines(report: Report) -> Iterator[LineFinding]:
    def is_uncoalesced(access: LineReport) -> bool:
        spare = access.ideal_sectors + _SPARE_SECTORS * access.executions
        return access.sectors > max(spare, _UNCOALESCED_RATIO * access.ideal_sectors)

    for source, accesses in _by_line(report, is_uncoalesced).items():
        sectors = sum(access.sectors for access in accesses)
        ideal = sum(access.ideal_sectors for access in accesses)
        detail = f"{sectors} sectors of global memory for what {ideal} could hold"
        yield LineFinding("uncoalesced", *source, detail)
