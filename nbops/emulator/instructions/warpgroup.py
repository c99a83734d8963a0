"""Warpgroup instructions, which four warps run together: wgmma and setmaxnreg."""

import operator
import re
from dataclasses import dataclass

import numpy as np

from nbops.emulator.checks.races import Access
from nbops.emulator.faults import Unsupported, Violation
from nbops.emulator.instructions.async_proxy import CHUNK, start_reading, swizzled
from nbops.emulator.instructions.cluster import in_rank
from nbops.emulator.instructions.decoder import Decoder, Reader, Registers, Step, instruction
from nbops.emulator.instructions.matrix import ELEMENT_BYTES, a_fragment, elements
from nbops.emulator.lanes import IN_BLOCK, WARP, Lanes, Stall
from nbops.emulator.ptx.linker import Instruction, Operand
from nbops.emulator.ptx.types import Array
from nbops.emulator.state import Batch, Group

QUEUE = "wgmma"
WARPGROUP = 4 * WARP
SWIZZLE_WIDTHS = np.array([0, 128, 64, 32])  # by a descriptor's top two bits
REGISTER_FILE = 65536


class Warpgroups:
    def __init__(self, batch: Batch) -> None:
        self.fenced = np.zeros((batch.blocks, batch.width // WARP), bool)
        # Results not yet waited for, by the identity of the array that their registers view.
        self.in_flight: dict[int, tuple[Array, Lanes, Instruction]] = {}
        self.recent: dict[int, tuple[list[Array], Array]] = {}
        directives = batch.launch.listing.entry.directives
        width = batch.geometry.rank_width
        (initial,) = directives.get("maxnreg", (min(REGISTER_FILE // width // 8 * 8, 256),))
        self.register_counts = np.full(self.fenced.shape, initial)
        self.register_budget = initial * width // WARP


def _converge(group: Group) -> None:
    lanes = group.lanes
    if (width := group.batch.geometry.rank_width) % WARPGROUP:
        raise Violation("illegal", f"a warpgroup instruction in a block of {width} threads")
    if not lanes.full:
        whole = lanes.mask.reshape(len(lanes.mask), -1, WARPGROUP).all(axis=2)
        if (waiting := lanes.mask & ~np.repeat(whole, WARPGROUP, axis=1)).any():
            raise Stall(waiting, "for the rest of the warpgroup")


def _needs_hopper(op: Decoder) -> None:
    op.needs(90)
    if op.tables.listing.target != "sm_90a":
        op.refuse(f"{op.instruction.name} for {op.tables.listing.target}, not sm_90a,")


def k_major_offsets(extent: int, leading: Array, stride: Array, width: Array) -> Array:
    """Chunk offsets in the order (row of M or N, half of K)."""
    row, half = np.divmod(np.arange(2 * extent), 2)
    return row // 8 * stride + row % 8 * width + half * CHUNK


def mn_major_offsets(extent: int, leading: Array, stride: Array, width: Array) -> Array:
    """Chunk offsets in the order (k, eight rows of M or N)."""
    k, chunk = np.divmod(np.arange(2 * extent), extent // 8)
    panel, within = np.divmod(chunk * CHUNK, width)
    return panel * leading + within + k // 8 * stride + k % 8 * width


def chunk_addresses(descriptors: Array, extent: int, mn_major: bool) -> Array:
    """For each descriptor, where the 16-byte chunks of its `extent` x 32-byte operand are."""
    if (descriptors >> 49 & 7).any() or not (descriptors >> 62).all():
        raise Unsupported("a matrix descriptor with a base offset or no swizzle is not modelled")
    fields = descriptors.view(np.int64)[:, None]
    start, leading, stride = ((fields >> bit & 0x3FFF) * CHUNK for bit in (0, 16, 32))
    width = SWIZZLE_WIDTHS[fields >> 62 & 3]
    offsets = mn_major_offsets if mn_major else k_major_offsets
    return swizzled(start + offsets(extent, leading, stride, width), width)


class _SharedOperand:
    def __init__(
        self, op: Decoder, operand: Operand, type_name: str, extent: int, mn_major: bool, is_a: bool
    ) -> None:
        self.slot, self.site = op.source(operand, "b64"), op.site("_", "shared", False)
        self.type_name, self.extent, self.mn_major, self.is_a = type_name, extent, mn_major, is_a

    def read(self, registers: Registers, group: Group) -> Array:
        """The operand of each active warpgroup, as (warpgroups, M or N, K)."""
        batch, lanes, chunks = group.batch, group.lanes, 2 * self.extent

        def locate(descriptors: Array, rows: int) -> tuple[Access, int]:
            given = lanes.pick(descriptors, rows).reshape(-1, WARPGROUP)
            if (given != given[:, :1]).any():
                raise Violation("illegal", "threads of a warpgroup give different descriptors")
            addresses = chunk_addresses(given[:, 0].copy(), self.extent, self.mn_major)
            readers: Array = lanes.ids(rows)[::WARP].reshape(-1, 4)
            if self.is_a:  # each warp reads its 16 rows, and all of B
                row = np.arange(chunks) % 8 * 8 if self.mn_major else np.arange(chunks) // 2
                readers = readers[:, row // 16]
            else:
                addresses, readers = np.tile(addresses, 4), np.repeat(readers, chunks)
            ranks = batch.geometry.rank[0, readers.ravel() & IN_BLOCK]
            flat = in_rank(addresses.ravel(), ranks).astype(np.uint32)
            return batch.shared.checked_access(self.site, flat, CHUNK, readers.ravel()), 0

        form = (self.extent, self.mn_major, self.is_a)
        access = batch.shared.pattern(self.site, registers[self.slot], lanes, form, locate)
        finish = start_reading(batch, self.site, access, lanes)
        batch.queues[QUEUE].issue(self.site.instruction, lanes, finish)
        index = access.index if self.is_a else access.index.reshape(-1, 4, chunks)[:, 0].ravel()
        values = elements(batch.shared.units(CHUNK).take(index, axis=1), self.type_name)
        if self.mn_major:
            return values.reshape(-1, 16, self.extent).transpose(0, 2, 1)
        return values.reshape(-1, self.extent, 32 // ELEMENT_BYTES[self.type_name])


@dataclass
class _RegisterOperand:
    slots: list[int]
    type_name: str

    def read(self, registers: Registers, group: Group) -> Array:
        batch, parts = group.batch, [registers[slot] for slot in self.slots]
        halves = a_fragment(parts, (batch.blocks, batch.width), self.type_name)
        rows = halves.transpose(1, 0, 2, 3).reshape(-1, 64, halves.shape[-1])
        return rows[_active(group.lanes)]


def _active(lanes: Lanes) -> Array | slice:
    return slice(None) if lanes.full else lanes.positions(lanes.blocks)[::WARPGROUP] // WARPGROUP


def accumulator_registers(product: Array) -> Array:
    """wgmma's D, (warpgroups, 64, N), as (pairs of registers, warpgroups, 128 threads, 2).

    In warp w, register 4j + 2h + e of lane 4g + q is row 16w + 8h + g, column 8j + 2q + e.
    """
    eights = product.view("V32").reshape(len(product), 4, 2, 8, -1)  # 8 columns move as one
    by_register = np.ascontiguousarray(eights.transpose(4, 2, 0, 1, 3))
    return by_register.view(np.float32).reshape(-1, len(product), WARPGROUP, 2)


def _kept(old: Array, keep: Array) -> Array:
    """The accumulator as scale-d leaves it."""
    return old if keep.all() else np.where(keep[..., None], old, 0)


@instruction("wgmma.mma_async.sync.aligned")
def multiply(op: Decoder) -> Step:
    _needs_hopper(op)
    shape = re.fullmatch(r"m64n(\d+)k(\d+)", op.modifiers.pop(0)) or op.refuse()
    columns, saturates = int(shape[1]), op.take("satfinite")
    result, a_type, b_type = (op.require("f32", "s32", *ELEMENT_BYTES) for _ in range(3))
    size, is_integer = ELEMENT_BYTES.get(a_type, 0), a_type in ("s8", "u8")
    sums, left, right, scale, *immediates = op.operands
    d = [op.target(item, "b32") for item in op.vector(sums)]
    in_registers = isinstance(left, tuple)
    if (
        (int(shape[2]) * size, result) != (32, "s32" if is_integer else "f32")
        or (len(d) * 2, columns % 8) != (columns, 0)
        or len(immediates) != {1: 0 if is_integer else 2, 2: 4 - in_registers, 4: 2}[size]
    ):
        op.refuse()
    numbers = [op.integer(item) for item in immediates]
    if set(numbers[:2]) - {1}:
        op.refuse("a negated operand")
    a: _RegisterOperand | _SharedOperand
    if in_registers:
        a = _RegisterOperand([op.source(item, "b32") for item in op.vector(left)], a_type)
    else:
        a = _SharedOperand(op, left, a_type, 64, size == 2 and numbers[2] == 1, True)
    b = _SharedOperand(op, right, b_type, columns, size == 2 and numbers[-1] == 1, False)
    accumulator = _Accumulator(op.instruction, d, op.predicate(scale), result, bool(saturates))

    def step(registers: Registers, group: Group) -> None:
        _converge(group)
        if (group.lanes.warps & ~group.batch.unit(Warpgroups).fenced).any():
            message = (
                "a wgmma with no wgmma.fence since the start, or since its sums were last used"
            )
            raise Violation("missing-fence", message)
        product = a.read(registers, group) @ b.read(registers, group).transpose(0, 2, 1)
        accumulator.add(registers, group, accumulator_registers(product))

    return step


@dataclass
class _Accumulator:
    instruction: Instruction
    slots: list[int]
    keep: Reader
    type_name: str
    saturates: bool

    def add(self, registers: Registers, group: Group, product: Array) -> None:
        batch, lanes = group.batch, group.lanes
        state, active = batch.unit(Warpgroups), _active(lanes)
        old = _kept(self._gather(registers, state, batch), self.keep(registers))
        old = old.reshape(len(old), -1, WARPGROUP, 2)[:, active]
        total: Array
        if self.type_name == "f32":
            total = np.add(product, old.view(np.float32), out=product).view(np.uint32)
        else:
            total = product.astype(np.int64) + old.view(np.int32)
            total = total.clip(-(2**31), 2**31 - 1) if self.saturates else total
        sums = np.zeros((len(old), batch.blocks, batch.width, 2), np.uint32)
        sums.reshape(len(old), -1, WARPGROUP, 2)[:, active] = total
        views = [pair[..., half] for pair in sums for half in (0, 1)]
        for slot, view in zip(self.slots, views, strict=True):
            registers[slot] = view
        if len(state.recent) >= 8:
            del state.recent[next(iter(state.recent))]
        state.recent[id(views[0])] = (views, sums)
        state.in_flight[id(sums)] = (sums, lanes, self.instruction)

        def finish(done: Lanes, actor: int | None) -> None:
            if (rest := state.in_flight.pop(id(sums))[1].where(~done.mask)) is not None:
                state.in_flight[id(sums)] = (sums, rest, self.instruction)

        batch.queues[QUEUE].issue(self.instruction, lanes, finish)

    def _gather(self, registers: Registers, state: Warpgroups, batch: Batch) -> Array:
        """The registers as one array, which costs nothing if a recent wgmma made them."""
        values = [registers[slot] for slot in self.slots]
        views, sums = state.recent.pop(id(values[0]), ([], None))
        if len(views) == len(values) and all(map(operator.is_, views, values)):
            assert sums is not None
            return sums
        sums = np.empty((len(values) // 2, batch.blocks, batch.width, 2), np.uint32)
        for position, value in enumerate(values):
            sums[position // 2, ..., position % 2] = value
        return sums


def guard_accumulators(step: Step, slots: list[int]) -> Step:
    """Make an ordinary instruction fault if it reads an accumulator of a wgmma in flight."""

    def guarded(registers: Registers, group: Group) -> None:
        state = group.batch.unit(Warpgroups)
        for slot in slots if state.in_flight else ():
            _, lanes, producer = state.in_flight.get(id(registers[slot].base), (None, None, None))
            if lanes is not None and (lanes.mask & group.lanes.mask).any():
                message = f"a use of sums that have not been waited for\n  issued at {producer}"
                raise Violation("missing-wait", message)
        state.fenced &= ~group.lanes.warps
        step(registers, group)

    return guarded


@instruction("wgmma.fence.sync.aligned", "wgmma.commit_group.sync.aligned")
@instruction("wgmma.wait_group.sync.aligned")
def order(op: Decoder) -> Step:
    _needs_hopper(op)
    kind = op.name.split(".")[1]
    newest = op.integer(op.operands[0]) if kind == "wait_group" else 0

    def step(registers: Registers, group: Group) -> None:
        _converge(group)
        if kind == "fence":
            group.batch.unit(Warpgroups).fenced |= group.lanes.warps
        elif kind == "commit_group":
            group.batch.queues[QUEUE].commit(group.lanes)
        else:
            group.batch.queues[QUEUE].wait(group.lanes, newest)

    return step


@instruction("setmaxnreg")
def set_register_count(op: Decoder) -> Step:
    """setmaxnreg. An increase waits until other warps have given up enough registers."""
    _needs_hopper(op)
    grows = op.require("inc", "dec") == "inc"
    for modifier in ("sync", "aligned", "u32"):
        op.require(modifier)
    count = op.integer(op.operands[0])

    def step(registers: Registers, group: Group) -> None:
        _converge(group)
        state, warps = group.batch.unit(Warpgroups), group.lanes.warps
        if count % 8 or not 24 <= count <= 256:
            raise Violation("illegal", "a register count must be a multiple of 8 from 24 to 256")
        wrong_way = state.register_counts > count if grows else state.register_counts < count
        if (wrong_way & warps).any():
            held = state.register_counts[wrong_way & warps][0]
            raise Violation("illegal", f"setmaxnreg goes the wrong way, from {held} to {count}")
        wanted = np.where(warps, count, state.register_counts)
        geometry = group.batch.geometry
        totals = wanted.reshape(len(wanted), geometry.ranks, -1).sum(axis=2)
        if (over := totals[:, geometry.rank[0]] > state.register_budget).any():
            budget = state.register_budget * WARP
            raise Stall(over, f"for registers: the block has only {budget}")
        state.register_counts = wanted

    return step
