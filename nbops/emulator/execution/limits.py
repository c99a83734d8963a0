"""Launch limits on grid, block and shared memory, from the CUDA programming guide."""

import math
import re

from nbops.emulator.execution.kernel import DecodedKernel
from nbops.emulator.faults import KernelFault, Unsupported
from nbops.emulator.geometry import Geometry

# Shared memory that one block can opt in to, in KiB, by compute capability.
SHARED_KIB = {75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 120: 99}
STATIC_SHARED_BYTES = 48 * 1024
MAX_THREADS = 1024
MAX_BLOCK = (1024, 1024, 64)
MAX_GRID = (2**31 - 1, 65535, 65535)
# The emulator's own limit: a stamp has 21 bits for the block.
MAX_BLOCKS = 1 << 21

_HINTS = {"maxntid", "reqntid", "minnctapersm", "maxnreg", "maxclusterrank", "noreturn"}


def check_launch(kernel: DecodedKernel, arch: str | None, geometry: Geometry) -> None:
    listing, dynamic = kernel.listing, geometry.shared_bytes
    target = _capability(listing.target)
    capability = _capability(arch) if arch else max(target, min(SHARED_KIB))
    if capability not in SHARED_KIB:
        known = ", ".join(f"sm_{number}" for number in SHARED_KIB)
        raise ValueError(f"arch must be one of {known}, got {arch or listing.target!r}")
    if target > capability or (listing.target.endswith("a") and target != capability):
        raise _refusal(f"PTX for {listing.target} does not run on sm_{capability}")
    for needed, instruction in kernel.tables.requirements.items():
        if needed > capability:
            raise _refusal(f"sm_{capability} lacks an instruction of sm_{needed}, at {instruction}")
    _check_shape(listing.entry.directives, geometry)
    static, limit = listing.static_shared_bytes, SHARED_KIB[capability] * 1024
    if static > STATIC_SHARED_BYTES:
        message = f"{static} bytes of static shared memory; the limit is {STATIC_SHARED_BYTES}"
        raise _refusal(message)
    if dynamic < 0 or static + dynamic > limit:
        total = static + dynamic
        raise _refusal(f"{total} bytes of shared memory; sm_{capability} allows 0 to {limit}")


def _check_shape(directives: dict[str, tuple[int, ...]], geometry: Geometry) -> None:
    grid, block = geometry.grid, geometry.block
    for name, shape, limit in (("grid", grid, MAX_GRID), ("block", block, MAX_BLOCK)):
        if not all(1 <= extent <= most for extent, most in zip(shape, limit, strict=True)):
            raise _refusal(f"{name} {shape} must be between (1, 1, 1) and {limit}")
    most = min(MAX_THREADS, math.prod(directives.get("maxntid", (MAX_THREADS,))))
    if geometry.threads > most:
        raise _refusal(f"block {block} has {geometry.threads} threads; this kernel allows {most}")
    if "reqntid" in directives and block != (required := (*directives["reqntid"], 1, 1)[:3]):
        raise _refusal(f"block {block} is not the {required} that this kernel requires")
    for name, values in directives.items():
        if name not in _HINTS and not (name == "reqnctapercluster" and math.prod(values) == 1):
            raise Unsupported(f"the directive .{name} is not modelled")
    if geometry.blocks > MAX_BLOCKS:
        raise Unsupported(f"grid {grid} is too large to emulate: the limit is {MAX_BLOCKS} blocks")


def _capability(arch: str) -> int:
    match = re.fullmatch(r"sm_(\d+)[af]?", arch)
    if match is None:
        raise ValueError(f"expected an architecture such as 'sm_80', got {arch!r}")
    return int(match[1])


def _refusal(reason: str) -> KernelFault:
    return KernelFault("launch", reason)
