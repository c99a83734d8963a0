"""Special registers, such as %tid and %ctaid, that are constant for a thread."""

from collections.abc import Callable

import numpy as np

from nbops.emulator.geometry import Dim3
from nbops.emulator.lanes import WARP
from nbops.emulator.ptx.types import Array
from nbops.emulator.state import Batch

Reader = Callable[[Batch], Array | int]


def _thread(batch: Batch) -> Array:
    return batch.geometry.thread


def _rank(batch: Batch) -> Array | int:
    return batch.geometry.rank if batch.geometry.ranks > 1 else 0


def _lane(batch: Batch) -> Array:
    return _thread(batch) % WARP


def _coordinate(numbers: Array, shape: Dim3, axis: int) -> Array | int:
    if shape[axis] == 1:
        return 0
    return numbers // (1, shape[0], shape[0] * shape[1])[axis] % shape[axis]


def _along(axis: int) -> dict[str, Reader]:
    def cluster_size(batch: Batch) -> int:
        return 1 if axis else batch.geometry.ranks

    def block_index(batch: Batch) -> Array | int:
        numbers = batch.first_block + np.arange(batch.blocks)[:, None]
        return _coordinate(numbers * batch.geometry.ranks + _rank(batch), batch.geometry.grid, axis)

    letter = "xyz"[axis]
    return {
        f"%tid.{letter}": lambda batch: _coordinate(_thread(batch), batch.geometry.block, axis),
        f"%ntid.{letter}": lambda batch: batch.geometry.block[axis],
        f"%ctaid.{letter}": block_index,
        f"%nctaid.{letter}": lambda batch: batch.geometry.grid[axis],
        f"%clusterid.{letter}": lambda batch: block_index(batch) // cluster_size(batch),
        f"%nclusterid.{letter}": lambda batch: batch.geometry.grid[axis] // cluster_size(batch),
        f"%cluster_ctaid.{letter}": lambda batch: 0 if axis else _rank(batch),
        f"%cluster_nctaid.{letter}": cluster_size,
    }


SPECIAL_REGISTERS: dict[str, Reader] = {
    **_along(0),
    **_along(1),
    **_along(2),
    "%laneid": _lane,
    "%warpid": lambda batch: _thread(batch) // WARP,
    "%lanemask_eq": lambda batch: 1 << _lane(batch),
    "%lanemask_lt": lambda batch: (1 << _lane(batch)) - 1,
    "%lanemask_le": lambda batch: (2 << _lane(batch)) - 1,
    "%lanemask_gt": lambda batch: -(2 << _lane(batch)),
    "%lanemask_ge": lambda batch: -(1 << _lane(batch)),
    "%dynamic_smem_size": lambda batch: batch.geometry.shared_bytes,
    "%cluster_ctarank": _rank,
    "%cluster_nctarank": lambda batch: batch.geometry.ranks,
    "WARP_SZ": lambda batch: WARP,
}
