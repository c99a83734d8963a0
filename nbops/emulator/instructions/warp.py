"""Warp-level instructions: shfl, vote, match, redux, elect and bar.warp.sync."""

from collections.abc import Callable

import numpy as np

from nbops.emulator.faults import Violation
from nbops.emulator.instructions.decoder import Decoder, Registers, Step, instruction
from nbops.emulator.lanes import WARP, Lanes, Stall, spread
from nbops.emulator.ptx.types import TYPES, Array
from nbops.emulator.state import Group

ALL_LANES = np.full((1, 1), 0xFFFFFFFF, np.uint32)
REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_BITS = np.uint32(1) << np.arange(WARP, dtype=np.uint32)


def ballot(mask: Array) -> Array:
    """For each thread, its warp's mask as 32 bits."""
    words = np.packbits(mask, axis=1, bitorder="little").view(np.uint32)
    return np.repeat(words, WARP, axis=1)


def converge(group: Group, members: Array = ALL_LANES) -> None:
    """Wait until every named lane that has not exited is at this instruction."""
    lanes = group.lanes
    if lanes.whole_warps and members.size == 1 and members.item() == ALL_LANES.item():
        return
    unnamed = lanes.where(members & _own_bit(lanes) == 0)
    if unnamed is not None:
        message = "a thread runs a warp instruction whose member mask leaves it out"
        raise Violation("illegal", message, unnamed.ids(lanes.blocks))
    absent = members & ballot(group.batch.alive & ~lanes.mask)
    if (waiting := lanes.mask & (absent != 0)).any():
        raise Stall(waiting, "for other lanes of the warp")


def converge_whole(group: Group) -> None:
    """Wait for all 32 lanes, as .aligned matrix instructions must."""
    if not group.lanes.whole_warps:
        converge(group)
        raise Violation("illegal", "a matrix instruction in a warp with fewer than 32 live threads")


def _own_bit(lanes: Lanes) -> Array:
    return np.tile(_BITS, (1, lanes.width // WARP))


def _of_each_lane(value: Array, width: int) -> Array:
    """For each thread, the 32 values of its warp along a new last axis."""
    by_warp = spread(value, (len(value), width)).reshape(len(value), -1, WARP)
    return np.repeat(by_warp, WARP, axis=1)


class Shuffle:
    """The operands of a shfl."""

    def __init__(self, op: Decoder) -> None:
        self._mode = op.require("up", "down", "bfly", "idx")
        op.require("b32")
        op.expect_operands(5)
        self.value, self._b, self._c, self.members = (op.source(x, "b32") for x in op.operands[1:])

    def sources(self, registers: Registers, width: int) -> tuple[Array, Array]:
        """The thread that each reads, and whether that is in range rather than itself."""
        thread = np.arange(width)[None]
        lane, valid = _source_lane(
            self._mode, thread % WARP, registers[self._b], registers[self._c]
        )
        return thread - thread % WARP + lane, valid


def taken_from(value: Array, source: Array) -> Array:
    """For each thread, the value of its source thread."""
    if value.shape[1] == 1:
        return value
    if len(source) == 1:
        return value.take(source[0], axis=1)
    return np.take_along_axis(value, source, axis=1)


@instruction("shfl.sync")
def shuffle(op: Decoder) -> Step:
    given = Shuffle(op)
    result, in_range = (*op.vector(op.operands[0]), "_")[:2]
    d, p = op.target(result, "b32"), op.target(in_range, "pred")

    def step(registers: Registers, group: Group) -> None:
        converge(group, registers[given.members])
        source, valid = given.sources(registers, group.batch.width)
        registers[d], registers[p] = taken_from(registers[given.value], source), valid

    return step


def _source_lane(mode: str, lane: Array, b: Array, c: Array) -> tuple[Array, Array]:
    b, segment = b & 31, c >> 8 & 31
    first = lane & segment
    last = first | (c & 31 & ~segment)
    if mode == "up":
        source = lane - b
    elif mode == "down":
        source = lane + b
    else:
        source = lane ^ b if mode == "bfly" else first | (b & ~segment)
    valid = source >= last if mode == "up" else source <= last
    return np.where(valid, source, lane), valid


@instruction("vote.sync")
def vote(op: Decoder) -> Step:
    outcomes: dict[str, Callable[[Array, Array], Array]] = {
        "ballot": lambda votes, voters: votes,
        "any": lambda votes, voters: votes != 0,
        "all": lambda votes, voters: votes == voters,
        "uni": lambda votes, voters: (votes == 0) | (votes == voters),
    }
    outcome = outcomes[op.require(*outcomes)]
    d = op.target(op.operands[0], op.take_type())
    condition, members = op.predicate(op.operands[1]), op.source(op.operands[2], "b32")

    def step(registers: Registers, group: Group) -> None:
        converge(group, registers[members])
        voters = ballot(group.lanes.mask) & registers[members]
        registers[d] = outcome(ballot(group.lanes.mask & condition(registers)) & voters, voters)

    return step


@instruction("activemask")
def active_mask(op: Decoder) -> Step:
    d = op.target(op.operands[0], op.take_type())

    def step(registers: Registers, group: Group) -> None:
        registers[d] = ballot(group.lanes.mask)

    return step


@instruction("match")
def match(op: Decoder) -> Step:
    op.require("sync")
    needs_all, type_name = op.require("any", "all") == "all", op.take_type()
    result, agreed = (*op.vector(op.operands[0]), "_")[:2]
    d, p = op.target(result, "b32"), op.target(agreed, "pred")
    a, members = op.source(op.operands[1], type_name), op.source(op.operands[2], "b32")

    def step(registers: Registers, group: Group) -> None:
        converge(group, registers[members])
        present = ballot(group.lanes.mask) & registers[members]
        equal = _of_each_lane(registers[a], group.batch.width) == registers[a][..., None]
        same = np.packbits(equal, axis=2, bitorder="little").view(np.uint32)[..., 0] & present
        registers[p] = same == present
        registers[d] = same * (same == present) if needs_all else same

    return step


@instruction("redux.sync")
def reduce(op: Decoder) -> Step:
    op.needs(80)
    name, type_name = op.require(*REDUCTIONS), op.require("u32", "s32", "b32")
    dtype = TYPES[type_name]
    neutral = {"min": np.iinfo(dtype).max, "max": np.iinfo(dtype).min, "and": 0xFFFFFFFF}
    d = op.target(op.operands[0], type_name)
    a, members = (op.source(operand, "b32") for operand in op.operands[1:])

    def step(registers: Registers, group: Group) -> None:
        converge(group, registers[members])
        present = (ballot(group.lanes.mask) & registers[members])[..., None] & _BITS != 0
        values = _of_each_lane(registers[a].view(dtype), group.batch.width)
        values = np.where(present, values, dtype.type(neutral.get(name, 0)))
        registers[d] = REDUCTIONS[name].reduce(values, axis=2, dtype=dtype).view(np.uint32)

    return step


@instruction("elect.sync")
def elect(op: Decoder) -> Step:
    op.needs(90)
    leader, chosen = op.vector(op.operands[0])
    d, p = op.target(leader, "b32"), op.target(chosen, "pred")
    members = op.source(op.operands[1], "b32")

    def step(registers: Registers, group: Group) -> None:
        converge(group, registers[members])
        present = ballot(group.lanes.mask) & registers[members]
        lowest = present & np.negative(present)
        registers[d] = np.bitwise_count(lowest - 1).astype(np.uint32)
        registers[p] = lowest == _own_bit(group.lanes)

    return step


@instruction("bar.warp.sync")
def warp_barrier(op: Decoder) -> Step:
    slot = op.source(op.operands[0], "b32")

    def step(registers: Registers, group: Group) -> None:
        batch, lanes, members = group.batch, group.lanes, registers[slot]
        converge(group, members)
        batch.shared.note_sync(lanes.mask, members)
        whole = lanes.where(members != ALL_LANES) is None
        batch.clocks.sync_warps(lanes, None if whole else members)

    return step
