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
MAX_COOPERATING_THREADS = 132 * 2048  # that an H100 holds at once
MAX_RANKS = 8  # blocks in a portable cluster
MAX_CLUSTER_THREADS = 2048  # the emulator's own: a stamp numbers warps and mbarriers in 7 bits

_HINTS = {"maxntid", "reqntid", "minnctapersm", "maxnreg", "maxclusterrank", "noreturn"}
_CLUSTERS = {"explicitcluster", "reqnctapercluster"}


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
    _check_clusters(listing.entry.directives, geometry, capability)
    if kernel.tables.syncs_grid and geometry.blocks * geometry.width > MAX_COOPERATING_THREADS:
        raise _refusal(f"grid {geometry.grid} is too large for a barrier across blocks")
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
    for name in directives.keys() - _HINTS - _CLUSTERS:
        raise Unsupported(f"the directive .{name} is not modelled")
    if geometry.blocks > MAX_BLOCKS:
        raise Unsupported(f"grid {grid} is too large to emulate: the limit is {MAX_BLOCKS} blocks")


def _check_clusters(
    directives: dict[str, tuple[int, ...]], geometry: Geometry, capability: int
) -> None:
    ranks, *others = directives.get("reqnctapercluster", (1,))
    if "explicitcluster" in directives and "reqnctapercluster" not in directives:
        raise Unsupported("a cluster whose size is given at launch is not modelled")
    if math.prod(others) > 1 or ranks * geometry.threads > MAX_CLUSTER_THREADS:
        message = f"a cluster along y or z, or of over {MAX_CLUSTER_THREADS} threads"
        raise Unsupported(f"{message}, is not modelled")
    if ranks > (MAX_RANKS if capability >= 90 else 1):
        raise _refusal(f"sm_{capability} has no clusters of {ranks} blocks")
    if geometry.grid[0] % ranks:
        raise _refusal(f"grid {geometry.grid} is not a whole number of clusters of {ranks} blocks")


def _capability(arch: str) -> int:
    match = re.fullmatch(r"sm_(\d+)[af]?", arch)
    if match is None:
        raise ValueError(f"expected an architecture such as 'sm_80', got {arch!r}")
    return int(match[1])


def _refusal(reason: str) -> KernelFault:
    return KernelFault("launch", reason)
