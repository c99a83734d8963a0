"""The instruction decoder, which turns each instruction into a closure, its step, once."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from nbops.emulator.checks.site import Site
from nbops.emulator.faults import Unsupported
from nbops.emulator.instructions.special import SPECIAL_REGISTERS
from nbops.emulator.instructions.tables import KernelTables
from nbops.emulator.ptx.linker import Instruction, MemoryOperand, Negated, Operand, Register, Symbol
from nbops.emulator.ptx.types import TYPES, Array, DType, integer_literal, literal_bits, storage
from nbops.emulator.state import Group

Registers = list[Array]
Step = Callable[[Registers, Group], None]
Reader = Callable[[Registers], Array]
Builder = Callable[["Decoder"], Step]

_SPACES = {
    "global": "global",
    "shared": "shared",
    "shared::cta": "shared",
    "shared::cluster": "shared",
    "local": "local",
    "const": "const",
    "param": "param",
    "param::entry": "param",
    "param::func": "param",
}

# By the opcode's first words. The longest match wins.
INSTRUCTIONS: dict[str, Builder] = {}


def instruction(*names: str) -> Callable[[Builder], Builder]:
    def register(builder: Builder) -> Builder:
        INSTRUCTIONS.update(dict.fromkeys(names, builder))
        return builder

    return register


def no_effect(registers: Registers, group: Group) -> None:
    """The step of an instruction that does nothing here, such as a prefetch."""


class Decoder:
    """Decodes one instruction. A modifier that its builder does not take is unsupported."""

    def __init__(self, tables: KernelTables, item: Instruction) -> None:
        self.tables = tables
        self.instruction = item
        self.operands = item.operands
        words = item.opcode.split(".")
        length = min(len(words), 4)
        while length and ".".join(words[:length]) not in INSTRUCTIONS:
            length -= 1
        self.name = ".".join(words[:length])
        self.modifiers = words[length:]

    def build(self) -> Step:
        if not self.name:
            self.refuse(f"the instruction {self.instruction.name}")
        try:
            step = INSTRUCTIONS[self.name](self)
        except (LookupError, ValueError) as error:  # operands that the builder does not expect
            raise Unsupported(f"this form is not modelled, at {self.instruction}") from error
        if self.modifiers:
            self.refuse(f"the modifier .{self.modifiers[0]}")
        return step

    def refuse(self, what: str = "this form") -> NoReturn:
        raise Unsupported(f"{what} is not modelled, at {self.instruction}")

    def needs(self, capability: int) -> None:
        """Note the oldest GPU that has this instruction."""
        self.tables.requirements.setdefault(capability, self.instruction)

    def take(self, *options: str) -> str | None:
        for modifier in self.modifiers:
            if modifier in options:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def require(self, *options: str) -> str:
        return self.take(*options) or self.refuse()

    def take_type(self) -> str:
        type_name = self.require(*TYPES)
        if type_name.startswith("bf16"):
            self.needs(80)
        return type_name

    def take_space(self) -> str:
        return _SPACES.get(self.take(*_SPACES) or "", "generic")

    def expect_operands(self, *counts: int) -> None:
        if len(self.operands) not in counts:
            self.refuse(f"a form with {len(self.operands)} operands")

    def source(self, operand: Operand, type_name: str) -> int:
        """The slot that holds an operand of exactly this type's width."""
        dtype = storage(type_name)
        if isinstance(operand, tuple) and len(operand) == 1:
            operand = operand[0]
        if isinstance(operand, Register):
            if storage(operand.type) != dtype:
                self.refuse(f"a .{operand.type} register used as .{type_name}")
            return operand.slot
        if isinstance(operand, Symbol) and operand.space not in ("global", "const"):
            self.tables.addressed.add(operand)
            if operand.space == "shared" and self.tables.listing.ranks > 1:
                return self.tables.launch_value(operand, dtype)
            return self.tables.constant(operand.offset, dtype)
        if isinstance(operand, Symbol) or operand in SPECIAL_REGISTERS:
            assert isinstance(operand, Symbol | str)
            return self.tables.launch_value(operand, dtype)
        if not (isinstance(operand, str) and operand.lstrip("-")[0].isdigit()):
            self.refuse(f"the operand {operand}")
        return self.tables.constant(literal_bits(operand, type_name), dtype)

    def target(self, operand: Operand, type_name: str) -> int:
        if operand == "_":
            return self.tables.sink
        if not isinstance(operand, Register | tuple):
            self.refuse(f"the destination {operand}")
        return self.source(operand, type_name)

    def vector(self, operand: Operand) -> tuple[Operand, ...]:
        return operand if isinstance(operand, tuple) else (operand,)

    def integer(self, operand: Operand) -> int:
        if not (isinstance(operand, str) and operand.lstrip("-")[0].isdigit()):
            self.refuse("a register in place of a constant")
        return integer_literal(operand)

    def predicate(self, operand: Operand) -> Reader:
        if isinstance(operand, Negated):
            negated = operand.register.slot
            return lambda registers: ~registers[negated]
        return operator.itemgetter(self.source(operand, "pred"))

    def truncated(self, operand: Operand, type_name: str) -> Reader:
        """Read an operand that, as ld, st and cvt allow, may be in a wider register."""
        dtype = storage(type_name)
        if isinstance(operand, Register) and TYPES[operand.type].itemsize > dtype.itemsize:
            wide = operand.slot
            return lambda registers: registers[wide].astype(dtype)
        return operator.itemgetter(self.source(operand, type_name))

    def extended(self, operand: Operand, type_name: str) -> tuple[int, Callable[[Array], Array]]:
        """The slot of a destination that may be wider than its type, and how to fill it."""
        dtype = TYPES[type_name]
        if isinstance(operand, Register) and TYPES[operand.type].itemsize > dtype.itemsize:
            narrow = dtype if dtype.kind == "i" else storage(type_name)
            wide = storage(operand.type)
            return operand.slot, lambda value: value.view(narrow).astype(wide)
        return self.target(operand, type_name), lambda value: value

    def address(self, operand: Operand, space: str) -> Reader:
        """Read an address: 32 bits wide in shared memory, else 64."""
        if not isinstance(operand, MemoryOperand):
            self.refuse("an address without brackets")
        dtype = np.dtype(np.uint32 if space == "shared" else np.uint64)
        base = operand.base
        if isinstance(base, Symbol) and space == "generic" and base.space in ("shared", "local"):
            self.refuse("a variable used as a generic address")
        slot = self.source(base, base.type if isinstance(base, Register) else "u64")
        offset = np.array(operand.offset % (1 << 8 * dtype.itemsize), dtype)
        if self.tables.registers[slot].dtype != dtype:
            return lambda registers: registers[slot].astype(dtype) + offset
        if operand.offset == 0:
            return operator.itemgetter(slot)
        return lambda registers: registers[slot] + offset

    def site(self, operand: Operand, space: str, writes: bool, flags: int = 0) -> Site:
        base = operand.base if isinstance(operand, MemoryOperand) else operand
        site = Site(self.instruction, space, self.tables.origins_of(base), writes, flags)
        self.tables.sites.append(site)
        return site

    def compute(self, function: Callable[..., Array], result: str, *inputs: str) -> Step:
        """The step `d = function(a, b, ...)` on the registers' raw bits."""
        return self._applying(function, result, inputs, None)

    def compute_typed(self, function: Callable[..., Array], result: str, *inputs: str) -> Step:
        """Like `compute`, for a function on values of the operands' types."""
        return self._applying(function, result, inputs, [TYPES[name] for name in inputs])

    def literal(self, operand: Operand, type_name: str) -> Array | None:
        """An operand's value if it is one, with no axes: NumPy is quickest to broadcast that."""
        if isinstance(operand, str) and operand.lstrip("-")[0].isdigit():
            return np.array(literal_bits(operand, type_name), storage(type_name))
        return None

    def _applying(
        self,
        function: Callable[..., Array],
        result: str,
        inputs: Sequence[str],
        views: list[DType] | None,
    ) -> Step:
        """On few threads a step's time is that of its calls, so the common forms make no others."""
        self.expect_operands(1 + len(inputs))
        d, raw = self.target(self.operands[0], result), storage(result)
        slots = [self.source(*pair) for pair in zip(self.operands[1:], inputs, strict=True)]
        if result == "pred" and views == [storage(name) for name in inputs]:
            views = None
        literal = self.literal(self.operands[-1], inputs[-1])
        if len(slots) == 2 and literal is not None and isinstance(function, np.ufunc):
            return _with_literal(function, d, slots[0], literal, views and views[0], raw)
        return _on_values(function, d, slots, views, raw) if views else _on_bits(function, d, slots)


def _with_literal(function: np.ufunc, d: int, a: int, b: Array, view: Any, raw: DType) -> Step:
    value = b if view is None else b.view(view)

    def on_bits(registers: Registers, group: Group) -> None:
        registers[d] = function(registers[a], value)

    def on_values(registers: Registers, group: Group) -> None:
        registers[d] = function(registers[a].view(view), value).view(raw)

    return on_bits if view is None else on_values


def _on_bits(function: Callable[..., Array], d: int, slots: list[int]) -> Step:
    a, b, c = (*slots, 0, 0)[:3]

    def unary(registers: Registers, group: Group) -> None:
        registers[d] = function(registers[a])

    def binary(registers: Registers, group: Group) -> None:
        registers[d] = function(registers[a], registers[b])

    def ternary(registers: Registers, group: Group) -> None:
        registers[d] = function(registers[a], registers[b], registers[c])

    def general(registers: Registers, group: Group) -> None:
        registers[d] = function(*[registers[slot] for slot in slots])

    return {1: unary, 2: binary, 3: ternary}.get(len(slots), general)


def _on_values(
    function: Callable[..., Array], d: int, slots: list[int], views: list[DType], raw: DType
) -> Step:
    (a, first), (b, last) = (slots[0], views[0]), (slots[-1], views[-1])
    typed = list(zip(slots, views, strict=True))

    def binary(registers: Registers, group: Group) -> None:
        registers[d] = function(registers[a].view(first), registers[b].view(last)).view(raw)

    def general(registers: Registers, group: Group) -> None:
        registers[d] = function(*[registers[slot].view(view) for slot, view in typed]).view(raw)

    return binary if len(slots) == 2 else general
