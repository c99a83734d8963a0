"""Loads and stores."""

import numpy as np

from nbops.emulator.checks.clocks import STRONG
from nbops.emulator.faults import Violation
from nbops.emulator.instructions.decoder import Decoder, Registers, Step, instruction, no_effect
from nbops.emulator.lanes import pack
from nbops.emulator.ptx.linker import MemoryOperand, Operand, Symbol
from nbops.emulator.ptx.types import TYPES, UNITS, Array, storage
from nbops.emulator.state import Group

SCOPES = ("cta", "cluster", "gpu", "sys")
# They steer the caches, and change no result.
_CACHE_HINTS = (
    *("ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc", "weak"),
    *(f"L1::{policy}" for policy in ("evict_normal", "evict_first", "evict_last", "no_allocate")),
    *("L1::evict_unchanged", "L2::evict_normal", "L2::evict_first", "L2::evict_last"),
    *("L2::64B", "L2::128B", "L2::256B"),
)


def take_cache_hints(op: Decoder) -> None:
    while op.take(*_CACHE_HINTS):
        pass
    if op.take("L2::cache_hint"):
        op.operands = op.operands[:-1]


def _take_ordering(op: Decoder) -> str | None:
    ordering = op.take("volatile", "relaxed", "acquire", "release")
    op.take(*SCOPES)
    return ordering


def _space(op: Decoder, address: Operand) -> str:
    space = op.take_space()
    base = address.base if isinstance(address, MemoryOperand) else None
    return base.space if space == "param" and isinstance(base, Symbol) else space


def _access_size(op: Decoder, type_name: str, values: Operand) -> int:
    count = int((op.take("v2", "v4") or "v1")[1:])
    size = count * TYPES[type_name].itemsize
    if len(op.vector(values)) != count or size not in UNITS:
        op.refuse()
    return size


@instruction("ld", "ldu")
def load(op: Decoder) -> Step:
    take_cache_hints(op)
    op.expect_operands(2)
    results, place = op.operands
    ordering, space, type_name = _take_ordering(op), _space(op, place), op.take_type()
    size, raw = _access_size(op, type_name, results), storage(type_name)
    targets = [op.extended(result, type_name) for result in op.vector(results)]

    def deliver(registers: Registers, value: Array) -> None:
        if len(targets) == 1:
            registers[targets[0][0]] = targets[0][1](value)
            return
        elements = value[..., None].view(raw)
        for position, (slot, extend) in enumerate(targets):
            registers[slot] = extend(elements[..., position])

    if space == "param" and isinstance(place, MemoryOperand) and isinstance(place.base, Symbol):
        symbol, offset = place.base, place.offset

        def load_parameter(registers: Registers, group: Group) -> None:
            if not 0 <= offset <= symbol.variable.size - size:
                raise Violation("out-of-bounds", f"a read outside {symbol.variable.name}")
            params = group.batch.launch.params.bytes
            deliver(registers, np.frombuffer(params, UNITS[size], 1, symbol.offset + offset)[None])

        return load_parameter
    address, site = op.address(place, space), op.site(place, space, False, STRONG * bool(ordering))
    if ordering:
        op.tables.polling.add(op.instruction)

    def step(registers: Registers, group: Group) -> None:
        batch, value = group.batch, None
        for memory, addresses, lanes in batch.route(site, address(registers), group.lanes):
            part = memory.load(batch.clocks, site, addresses, size, lanes)
            value = part if value is None else np.where(lanes.mask, part, value)
        assert value is not None
        deliver(registers, value)

    return step


@instruction("st")
def store(op: Decoder) -> Step:
    take_cache_hints(op)
    op.expect_operands(2)
    place, values = op.operands
    ordering, space, type_name = _take_ordering(op), _space(op, place), op.take_type()
    unit = UNITS[_access_size(op, type_name, values)]
    sources = [op.truncated(value, type_name) for value in op.vector(values)]
    address, site = op.address(place, space), op.site(place, space, True, STRONG * bool(ordering))
    if space in ("param", "const"):
        op.refuse()

    def step(registers: Registers, group: Group) -> None:
        batch = group.batch
        parts = [read(registers) for read in sources]
        value = parts[0] if len(parts) == 1 else pack(parts).view(unit)[..., 0]
        if ordering == "release":
            batch.clocks.fence(group.lanes.warps)
        for memory, addresses, lanes in batch.route(site, address(registers), group.lanes):
            memory.store(batch.clocks, site, addresses, value, lanes)

    return step


@instruction("prefetch", "prefetchu")
def prefetch(op: Decoder) -> Step:
    """Ignore a prefetch: no thread can see its effect, and a bad address does not fault."""
    op.take_space()
    op.require("L1", "L2", "L2::evict_last", "L2::evict_normal", "tensormap")
    return no_effect


@instruction("createpolicy.fractional")
def create_cache_policy(op: Decoder) -> Step:
    take_cache_hints(op)
    op.require("b64")
    d = op.target(op.operands[0], "b64")

    def step(registers: Registers, group: Group) -> None:
        registers[d] = np.zeros((1, 1), np.uint64)

    return step
