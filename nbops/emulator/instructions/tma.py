"""The tensor memory accelerator (TMA): tiled copies between global and shared memory."""

import math
from collections.abc import Iterator

import numpy as np

from nbops.emulator.checks.clocks import ASYNC_PROXY
from nbops.emulator.checks.races import Access
from nbops.emulator.checks.site import check_alignment
from nbops.emulator.counters import SECTOR_BYTES
from nbops.emulator.faults import Unsupported, Violation
from nbops.emulator.instructions.async_proxy import CHUNK, start_reading, swizzled
from nbops.emulator.instructions.control import uniform
from nbops.emulator.instructions.decoder import Decoder, Registers, Step, instruction
from nbops.emulator.instructions.load_store import take_cache_hints
from nbops.emulator.instructions.mbarrier import finder
from nbops.emulator.lanes import Lanes
from nbops.emulator.memory.tensor_map import TensorMap
from nbops.emulator.ptx.linker import MemoryOperand, Operand
from nbops.emulator.ptx.types import UNITS, Array
from nbops.emulator.state import Batch, Group
from nbops.emulator.sync.mbarriers import block_total

QUEUE = "cp.async.bulk"
_SHARED_ALIGNMENT = 128


def box_rows(tensor: TensorMap, corners: list[Array]) -> tuple[Array, Array]:
    """For each box, the address of each of its rows, and whether the row is in the tensor."""
    addresses = np.full((len(corners[0]), 1), tensor.address, np.int64)
    inside = np.ones(addresses.shape, bool)
    for axis in reversed(range(1, len(tensor.shape))):
        steps = np.arange(0, tensor.box[axis], tensor.element_strides[axis])
        index = corners[axis][:, None, None] + steps
        offsets = index * tensor.strides[axis - 1]
        addresses = (addresses[..., None] + offsets).reshape(len(index), -1)
        inside = (inside[..., None] & in_range(index, tensor.shape[axis])).reshape(len(index), -1)
    return addresses, inside


def in_range(index: Array, extent: int) -> Array:
    return (index >= 0) & (index < extent)


def box_bytes(tensor: TensorMap) -> int:
    counts = (-(-n // step) for n, step in zip(tensor.box, tensor.element_strides, strict=True))
    return math.prod(counts) * tensor.array.itemsize


def _pieces(tensor: TensorMap, corners: list[Array]) -> Iterator[tuple[int, Array, Array]]:
    """Boxes as (size, addresses, which to move): whole chunks, then a ragged edge's elements."""
    rows, inside = box_rows(tensor, corners)
    item = tensor.array.itemsize
    start, length = corners[0] * item, tensor.shape[0] * item
    if (start % CHUNK).any():
        raise Violation("misaligned", "a box must start at a multiple of 16 bytes into its row")
    whole = length - length % CHUNK
    for size, low, high in ((CHUNK, 0, whole), (item, whole, length)):
        if low < high:
            column = start[:, None, None] + np.arange(0, tensor.box[0] * item, size)
            moved = inside[..., None] & in_range(column - low, high - low)
            if moved.any():
                yield size, (rows[..., None] + column)[moved].view(np.uint64), moved


class _Copy:
    def __init__(self, op: Decoder, place: Operand, tile: Operand, loads: bool) -> None:
        rank = int(op.require("1d", "2d", "3d", "4d", "5d")[0])
        if not isinstance(tile, MemoryOperand) or len(tile.coordinates) != rank:
            op.refuse()
        self.shared_address, self.map_address = op.address(place, "shared"), op.address(tile, "")
        self.coordinates = [op.source(item, "s32") for item in tile.coordinates]
        self.shared_site = op.site(place, "shared", loads, ASYNC_PROXY * loads)
        self.global_site = op.site(tile, "global", not loads)

    def tensor(self, registers: Registers, group: Group) -> TensorMap:
        address = uniform(self.map_address(registers), group, "a tensor map")
        tensor = group.batch.launch.params.tensor_maps.get(address)
        if tensor is None:
            raise Unsupported("a tensor map that is not a TensorMap argument is not modelled")
        if len(tensor.shape) != len(self.coordinates):
            counts = f"{len(self.coordinates)} coordinates for {len(tensor.shape)} dimensions"
            raise Violation("illegal", f"a tensor copy with {counts}")
        return tensor

    def in_shared(
        self, batch: Batch, registers: Registers, lanes: Lanes, tensor: TensorMap
    ) -> Access:
        """The boxes' chunks in shared memory: dense, then swizzled."""
        site, shared = self.shared_site, batch.shared
        start, size = self.shared_address(registers), box_bytes(tensor)

        def locate(start: Array, rows: int) -> tuple[Access, int]:
            starts, ids = lanes.pick(start, rows), lanes.ids(rows)
            check_alignment(site, starts, _SHARED_ALIGNMENT, "shared memory", ids)
            dense = (starts[:, None] + np.arange(0, size, CHUNK, dtype=np.uint32)).ravel()
            chunks = swizzled(dense, tensor.swizzle or CHUNK)
            return shared.checked_access(site, chunks, CHUNK, np.repeat(ids, size // CHUNK)), 0

        return shared.pattern(site, start, lanes, ("box", size, tensor.swizzle), locate)

    def in_global(
        self, batch: Batch, registers: Registers, lanes: Lanes, tensor: TensorMap, data: Array
    ) -> None:
        """Fill `data`, which has a row of bytes for each thread, or store it."""
        site, memory = self.global_site, batch.launch.memory
        corners = [
            lanes.pick(registers[slot], batch.blocks).view(np.int32).astype(np.int64)
            for slot in self.coordinates
        ]
        if site.writes and min(corner.min() for corner in corners) < 0:
            raise Violation("illegal", "a tensor store cannot start at a negative coordinate")
        for size, addresses, moved in _pieces(tensor, corners):
            counts = np.count_nonzero(moved, axis=(1, 2))
            ids = np.repeat(lanes.ids(batch.blocks), counts)
            units = data.view(UNITS[size]).reshape(moved.shape)
            if site.writes:
                memory.write(batch.clocks, site, addresses, units[moved], ids)
            else:
                units[moved] = memory.read(batch.clocks, site, addresses, size, ids)
            line = batch.launch.lines[site.instruction]
            sectors = (addresses - tensor.address) // SECTOR_BYTES
            moves_on = (np.diff(sectors) != 0) | (np.diff(ids) != 0)
            line.sectors += 1 + int(np.count_nonzero(moves_on))
            line.ideal_sectors += int((-(-counts * size // SECTOR_BYTES)).sum())


@instruction("cp.async.bulk.tensor")
def copy_tensor(op: Decoder) -> Step:
    op.needs(90)
    take_cache_hints(op)
    op.take("tile")
    direction = (op.take_space(), op.take_space())
    if direction == ("shared", "global"):
        return _load(op)
    if direction != ("global", "shared"):
        op.refuse()
    return _store(op)


def _load(op: Decoder) -> Step:
    op.require("mbarrier::complete_tx::bytes")
    op.expect_operands(3)
    copy, find = _Copy(op, op.operands[0], op.operands[1], True), finder(op, op.operands[2])

    def step(registers: Registers, group: Group) -> None:
        batch, tensor = group.batch, copy.tensor(registers, group)
        shared, size = batch.shared, box_bytes(tensor)
        for barrier, lanes in find(registers, group):
            data = np.zeros((len(lanes.ids(batch.blocks)), size), np.uint8)
            copy.in_global(batch, registers, lanes, tensor, data)
            access = copy.in_shared(batch, registers, lanes, tensor)
            stamp = batch.clocks.stamp(copy.shared_site)
            chunks = data.view(UNITS[CHUNK]).reshape(batch.blocks // shared.rows, -1)
            shared.write(batch.clocks, access, stamp, chunks)
            shared.shadow.signal(access, stamp, barrier.actor)
            barrier.cover_copies(lanes)
            barrier.count(0, -block_total(lanes, size))

    return step


def _store(op: Decoder) -> Step:
    op.require("bulk_group")
    op.expect_operands(2)
    copy = _Copy(op, op.operands[1], op.operands[0], False)

    def step(registers: Registers, group: Group) -> None:
        batch, lanes, tensor = group.batch, group.lanes, copy.tensor(registers, group)
        access = copy.in_shared(batch, registers, lanes, tensor)
        finish = start_reading(batch, copy.shared_site, access, lanes)
        batch.queues[QUEUE].issue(copy.shared_site.instruction, lanes, finish)
        data = batch.shared.units(CHUNK).take(access.index, axis=1).view(np.uint8)
        copy.in_global(batch, registers, lanes, tensor, data.reshape(-1, box_bytes(tensor)))

    return step


@instruction("fence.proxy.async")
def fence_proxy(op: Decoder) -> Step:
    op.needs(90)
    covers_shared = op.take_space() != "global"

    def step(registers: Registers, group: Group) -> None:
        if covers_shared:
            group.batch.shared.note_sync(group.lanes.mask)
            group.batch.clocks.fence_proxy(group.lanes.warps)

    return step
