"""What a Numba kernel with tiles needs of its launch: a block size, shared memory, tensor maps.

The compile leaves these in the PTX, so that they come out of the cache with it.
"""

import math
import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace

from nbops.runtime.devices.gpu import Address, Launch, TmaDescriptor
from nbops.runtime.devices.gpu_specs import CHUNK
from nbops.runtime.toolchain.assembler import TILES_NOTE
from nbops.runtime.toolchain.code import Code
from nbops.user_kernels.arguments import ArrayArgument, Description, arrays_among

_NOTE = re.compile(TILES_NOTE + r": (\d+) threads, (\d+) bytes\n")
_MAP = re.compile(r"\.b8 nbops_tensor_map_(load|store)_(\d+)_(\d+)_(\d+)\[")


@dataclass
class Target:
    """The launch that a kernel is being compiled for."""

    block: tuple[int, ...]
    arch: str
    has_tiles: bool = False


TARGET: ContextVar[Target | None] = ContextVar("tile target", default=None)


def map_name(direction: str, position: int, rows: int, swizzle: int) -> str:
    return f"{direction}_{position}_{rows}_{swizzle}"


def compiled_for(target: Target, generate: Callable[[], str]) -> str:
    token = TARGET.set(target)
    try:
        ptx = generate()
    finally:
        TARGET.reset(token)
    if not target.has_tiles:
        return ptx
    from nbops.kernels.isa.for_users import settled  # it loads Numba

    ptx, shared_bytes = settled(ptx, target.block[0])
    return f"{TILES_NOTE}: {target.block[0]} threads, {shared_bytes} bytes\n{ptx}"


def suits(code: Code, block: tuple[int, ...]) -> bool:
    """Whether the code serves this block. Code with no tiles serves any."""
    note = _NOTE.match(code.ptx)
    return note is None or int(note[1]) == block[0] == math.prod(block)


def completed(launch: Launch, described: Sequence[Description]) -> Launch:
    code = launch.code
    if (note := _NOTE.match(code.ptx)) is None:
        return launch
    if launch.shared_bytes and int(note[2]):
        raise ValueError(
            f"kernel {code.name} keeps its tiles in dynamic shared memory, so it cannot be "
            "launched with shared_bytes; give its shared arrays a size"
        )
    arrays = list(arrays_among(described))
    maps = [
        _descriptor(arrays[int(position)], direction, int(rows), int(swizzle))
        for direction, position, rows, swizzle in _MAP.findall(code.ptx)
    ]
    arch = "sm_90a" if ".target sm_90a" in code.ptx else code.arch
    return replace(
        launch,
        code=replace(code, arch=arch, may_be_slow=True),
        shared_bytes=launch.shared_bytes + int(note[2]),
        arguments=(*launch.arguments, *maps),
    )


def _descriptor(array: ArrayArgument, direction: str, rows: int, swizzle: int) -> TmaDescriptor:
    name, itemsize = array.name, array.dtype.itemsize
    if direction == "store" and not array.is_writable:
        raise ValueError(f"tma_store would write to {name}, which is read-only")
    # Along an axis of size 1, any stride serves.
    axes = list(zip(array.shape, array.strides, strict=True))[::-1]
    strides = tuple(stride if size > 1 else CHUNK for size, stride in axes[1:])
    is_chunked = all(stride > 0 and stride % CHUNK == 0 for stride in strides)
    if 0 in array.shape or not is_chunked or (axes[0][0] > 1 and axes[0][1] != itemsize):
        raise ValueError(
            f"for TMA, {name} must not be empty, and needs contiguous rows a multiple of {CHUNK} "
            f"bytes apart; got the shape {array.shape} and the strides {array.strides}"
        )
    box = swizzle // itemsize, rows, *[1] * (len(axes) - 2)
    return TmaDescriptor(Address(array.position, name), array.shape[::-1], strides, box, swizzle)
