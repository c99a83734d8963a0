"""The tensor memory accelerator (TMA): tiled, im2col and multicast copies."""

from collections.abc import Iterator

import numpy as np

from nbops.emulator.checks.clocks import ASYNC_PROXY, STRONG
from nbops.emulator.checks.races import Access
from nbops.emulator.checks.site import check_alignment
from nbops.emulator.counters import SECTOR_BYTES
from nbops.emulator.faults import Unsupported, Violation
from nbops.emulator.instructions.async_proxy import CHUNK, start_reading, swizzled
from nbops.emulator.instructions.cluster import in_rank
from nbops.emulator.instructions.control import uniform
from nbops.emulator.instructions.decoder import Decoder, Registers, Step, instruction
from nbops.emulator.instructions.load_store import take_cache_hints
from nbops.emulator.lanes import Lanes
from nbops.emulator.memory.tensor_map import Im2colMap, TensorMap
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


def pixel_rows(tensor: Im2colMap, corners: list[Array]) -> tuple[Array, Array]:
    """The same for im2col, whose rows are pixels. The tap's offsets follow the corner."""
    _, *start, image, right, down = (corner[:, None] for corner in corners)
    carry, places = np.arange(tensor.pixels), []
    for axis, (position, offset) in enumerate(zip(start, (right, down), strict=True)):
        first, step = tensor.lower[axis], tensor.element_strides[axis + 1]
        extent = tensor.shape[axis + 1] + tensor.upper[axis] - first
        if not (in_range(position - first, extent) & in_range(offset, 256)).all():
            message = "an im2col copy must start in its bounding box, with offsets of 0 to 255"
            raise Violation("illegal", message)
        if ((position - first) % step).any():
            raise Unsupported("an im2col copy that starts between two strides is not modelled")
        carry, index = np.divmod((position - first) // step + carry, -(-extent // step))
        places.append(first + index * step + offset)
    places.append(image + carry)
    offsets = np.tensordot(tensor.strides, places, 1)
    return tensor.address + offsets, np.all(list(map(in_range, places, tensor.shape[1:])), axis=0)


def _pieces(tensor: TensorMap, corners: list[Array]) -> Iterator[tuple[int, Array, Array]]:
    """Boxes as (size, addresses, which to move): whole chunks, then a ragged edge's elements."""
    is_im2col = isinstance(tensor, Im2colMap)
    rows, inside = (pixel_rows if is_im2col else box_rows)(tensor, corners)  # type: ignore[arg-type]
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
    def __init__(
        self,
        op: Decoder,
        place: Operand,
        tile: Operand,
        loads: bool,
        offsets: tuple[Operand, ...] = (),
    ) -> None:
        rank = int(op.require("1d", "2d", "3d", "4d", "5d")[0])
        if not isinstance(tile, MemoryOperand) or len(tile.coordinates) != rank:
            op.refuse()
        self.shared_address, self.map_address = op.address(place, "shared"), op.address(tile, "")
        self.coordinates = [op.source(item, "s32") for item in tile.coordinates]
        self.offsets = [op.source(item, "u16") for item in offsets]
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
        if isinstance(tensor, Im2colMap) != bool(self.offsets):
            raise Violation("illegal", "a tensor copy and its map must both be im2col, or neither")
        return tensor

    def in_shared(self, batch: Batch, start: Array, lanes: Lanes, tensor: TensorMap) -> Access:
        """The boxes' chunks in shared memory: dense, then swizzled."""
        site, shared, size = self.shared_site, batch.shared, tensor.box_bytes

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
        corners += [lanes.pick(registers[x], batch.blocks).astype(np.int64) for x in self.offsets]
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
    is_im2col, is_multicast = bool(op.take("im2col")), bool(op.take("multicast::cluster"))
    op.expect_operands(3 + is_im2col + is_multicast)
    place, tile, arrival, *rest = op.operands
    copy = _Copy(op, place, tile, True, op.vector(rest[0]) if is_im2col else ())
    barrier_address, barrier_site = (
        op.address(arrival, "shared"),
        op.site(arrival, "shared", False, STRONG),
    )
    receivers = op.source(rest[-1], "u16") if is_multicast else None

    def destinations(registers: Registers, group: Group) -> Iterator[tuple[Array, Array]]:
        """The box and the mbarrier, in each block that receives the copy."""
        start, barrier = copy.shared_address(registers), barrier_address(registers)
        if receivers is None:
            yield start, barrier
            return
        mask = uniform(registers[receivers], group, "a multicast mask")
        for rank in range(mask.bit_length()):
            if mask >> rank & 1:
                yield in_rank(start, rank), in_rank(barrier, rank)

    def step(registers: Registers, group: Group) -> None:
        batch, tensor, issuers = group.batch, copy.tensor(registers, group), group.lanes
        shared, size, ids = batch.shared, tensor.box_bytes, issuers.ids(batch.blocks)
        data = np.zeros((len(ids), size), np.uint8)
        copy.in_global(batch, registers, issuers, tensor, data)
        for start, address in destinations(registers, group):
            for barrier, lanes in batch.mbarriers.find(barrier_site, address, issuers):
                access = copy.in_shared(batch, start, lanes, tensor)
                stamp = batch.clocks.stamp(copy.shared_site)
                boxes = data if lanes is issuers else data[np.isin(ids, lanes.ids(batch.blocks))]
                chunks = boxes.view(UNITS[CHUNK]).reshape(batch.blocks // shared.rows, -1)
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
        access = copy.in_shared(batch, copy.shared_address(registers), lanes, tensor)
        finish = start_reading(batch, copy.shared_site, access, lanes)
        batch.queues[QUEUE].issue(copy.shared_site.instruction, lanes, finish)
        data = batch.shared.units(CHUNK).take(access.index, axis=1).view(np.uint8)
        copy.in_global(batch, registers, lanes, tensor, data.reshape(-1, tensor.box_bytes))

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
