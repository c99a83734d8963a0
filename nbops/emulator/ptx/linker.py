"""Links a kernel into a flat listing: calls inlined, names resolved, variables placed."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from nbops.emulator.faults import Source, Unsupported
from nbops.emulator.ptx import parser
from nbops.emulator.ptx.parser import PtxFunction, PtxModule, Statement, Variable
from nbops.emulator.ptx.types import TYPES, integer_literal


@dataclass(eq=False)
class Register:
    type: str
    slot: int = -1  # its place in the register file, chosen by `flow.assign_slots`


@dataclass(eq=False)
class Symbol:
    """A variable. `offset` is its address in shared, local or parameter space."""

    variable: Variable
    space: str
    offset: int = 0


@dataclass(eq=False)
class Label:
    pc: int = -1
    targets: list["Label"] = field(default_factory=list)  # of a .branchtargets table


@dataclass(frozen=True)
class Negated:
    register: Register


@dataclass(frozen=True)
class MemoryOperand:
    base: "Operand"
    offset: int = 0
    coordinates: tuple["Operand", ...] = ()


# A string is a literal, a special register or the sink "_"; a tuple is a vector or "a|b".
Operand = Register | Symbol | Label | Negated | MemoryOperand | str | tuple[Any, ...]


def leaves(operands: Iterable[Operand | None]) -> list[Register | Symbol]:
    """The registers and variables that operands mention."""
    found: list[Register | Symbol] = []
    for operand in operands:
        if isinstance(operand, (Register, Symbol)):
            found.append(operand)
        elif isinstance(operand, tuple):
            found += leaves(operand)
        elif isinstance(operand, MemoryOperand):
            found += leaves((operand.base, *operand.coordinates))
        elif isinstance(operand, Negated):
            found.append(operand.register)
    return found


@dataclass(eq=False)
class Instruction:
    opcode: str
    operands: list[Operand]
    guard: Register | Negated | None
    line: int
    text: str
    source: Source | None

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    def __str__(self) -> str:
        text = self.text if len(self.text) <= 100 else self.text[:97] + "..."
        python = f"{self.source[0]}:{self.source[1]}, " if self.source else ""
        return f"{python}PTX line {self.line}: {text}"


@dataclass
class Listing:
    entry: PtxFunction
    target: str
    variables: dict[str, Variable]  # all of the module's
    instructions: list[Instruction] = field(default_factory=list)
    params: list[Symbol] = field(default_factory=list)
    symbols: list[Symbol] = field(default_factory=list)  # in global, constant and shared memory
    param_bytes: int = 0
    local_bytes: int = 0
    static_shared_bytes: int = 0
    dynamic_shared_offset: int = 0
    recursions: dict[Instruction, "Inlined"] = field(default_factory=dict)  # each with its callee
    frame_bytes: int = 0  # of local memory, for each level of recursion

    @property
    def ranks(self) -> int:
        """Blocks in a cluster."""
        return self.entry.directives.get("reqnctapercluster", (1,))[0]


@dataclass(eq=False)
class Inlined:
    """Where a call's body lies in the listing, and the variables of its results and arguments."""

    start: int
    end: Label
    variables: list[Operand]
    results: int  # how many of those are results


class _Scope:
    def __init__(self, parent: "_Scope | None" = None) -> None:
        self.parent = parent
        self.names: dict[str, Operand] = {}
        self.families: dict[str, str] = {}  # the type of each ".reg .b32 %r<9>"

    def find(self, name: str) -> Operand | None:
        scope: _Scope | None = self
        while scope is not None:
            if name in scope.names:
                return scope.names[name]
            if name[-1].isdigit() and (type_name := scope.families.get(name.rstrip("0123456789"))):
                return scope.names.setdefault(name, Register(type_name))
            scope = scope.parent
        return None


MOST_FRAMES = 128
_MOST_INSTRUCTIONS = 500_000  # nested calls can double them at each level
_OFFSET = re.compile(r"([^+-]+)(?:\+?(-?\w+))?")


def link(module: PtxModule, entry: str | None) -> Listing:
    entries = {name: item for name, item in module.functions.items() if item.is_entry}
    if entry is None and len(entries) == 1:
        (entry,) = entries
    if entry not in entries:
        raise ValueError(f"entry must be one of the PTX's kernels {list(entries)}, got {entry!r}")
    return _Linker(module, entries[entry]).listing


class _Linker:
    def __init__(self, module: PtxModule, entry: PtxFunction) -> None:
        self.module = module
        self.listing = Listing(entry, module.target, module.variables)
        self.globals: dict[str, Symbol] = {}
        self.active: dict[str, Inlined] = {}
        self.frame = Register("u64")  # how far recursion has moved local memory
        scope = _Scope()
        for variable in entry.params:
            offset = _round_up(self.listing.param_bytes, variable.align)
            self.listing.param_bytes = offset + variable.size
            scope.names[variable.name] = symbol = Symbol(variable, "param", offset)
            self.listing.params.append(symbol)
        self._expand(entry, scope, None, None)
        self._emit("exit", [], Statement("exit", [], 0, "the end of the kernel"), scope, None)
        self._place_shared()
        if self.listing.recursions:
            self._stack_frames()

    def _expand(
        self, function: PtxFunction, scope: _Scope, end: Label | None, caller: Source | None
    ) -> None:
        """Append a function's body. A `ret` jumps to `end`, or exits where that is None."""
        assert function.body is not None
        label = Label()
        for statement, inner in _with_scopes(function.body, scope):
            opcode = statement.opcode
            if opcode == ":":
                label = _label(inner.names[statement.operands[0]])
                label.pc = len(self.listing.instructions)
            elif opcode == ".branchtargets":
                label.targets = [_label(inner.find(name)) for name in statement.operands]
            elif opcode[0] == ".":
                self._declare(statement, inner)
            elif opcode in ("ret", "ret.uni"):
                self._emit("bra" if end else "exit", [end] if end else [], statement, inner, caller)
            elif opcode in ("call", "call.uni"):
                self._call(statement, inner, caller)
            else:
                operands = [self._operand(text, inner) for text in statement.operands]
                self._emit(opcode, operands, statement, inner, caller)

    def _emit(
        self,
        opcode: str,
        operands: list[Operand],
        statement: Statement,
        scope: _Scope,
        caller: Source | None,
    ) -> None:
        guard = self._operand(statement.guard, scope) if statement.guard else None
        if not (guard is None or isinstance(guard, Register | Negated)):
            raise Unsupported(f"PTX line {statement.line}: {guard} is not a declared predicate")
        if len(self.listing.instructions) >= _MOST_INSTRUCTIONS:
            size = f"over {_MOST_INSTRUCTIONS:,} instructions"
            raise Unsupported(f"with its calls inlined, the kernel has {size}")
        source = statement.source or caller
        instruction = Instruction(opcode, operands, guard, statement.line, statement.text, source)
        self.listing.instructions.append(instruction)

    def _call(self, statement: Statement, scope: _Scope, caller: Source | None) -> None:
        operands = list(statement.operands)
        results = parser.split_operands(operands.pop(0)[1:-1]) if operands[0][0] == "(" else []
        arguments = parser.split_operands(operands[1][1:-1]) if len(operands) > 1 else []
        callee = self.module.functions.get(operands[0])
        given = [self._operand(name, scope) for name in results + arguments]
        if (
            callee is None
            or callee.body is None
            or (statement.guard and callee.name not in self.active)
        ):
            # Left in place: a system call, or an error for a thread that gets there.
            self._emit("call", [operands[0], *given], statement, scope, caller)
        elif callee.name in self.active:
            self._emit("nbops.recurse", [self.frame, *given], statement, scope, caller)
            self.listing.recursions[self.listing.instructions[-1]] = self.active[callee.name]
        else:
            inner, end = _Scope(), Label()
            for formal, actual in zip(callee.results + callee.params, given, strict=True):
                inner.names[formal.name] = actual
            self.active[callee.name] = Inlined(
                len(self.listing.instructions), end, given, len(results)
            )
            self._expand(callee, inner, end, statement.source or caller)
            del self.active[callee.name]
            end.pc = len(self.listing.instructions)

    def _stack_frames(self) -> None:
        """Give each level of recursion local variables of its own."""
        listing = self.listing
        for item in listing.instructions:
            taken = item.operands[1] if item.name == "mov" else None
            if isinstance(taken, Symbol) and taken.variable.space == "local":
                item.opcode = "add.u64"
                item.operands.append(self.frame)
        listing.frame_bytes = _round_up(listing.local_bytes + 1, 16)
        listing.local_bytes = listing.frame_bytes * MOST_FRAMES

    def _declare(self, statement: Statement, scope: _Scope) -> None:
        if statement.opcode == ".reg":
            match = re.fullmatch(r"\.reg\s*\.(\w+)\s*([^.]+)", statement.text)
            if match is None or match[1] not in TYPES:
                raise Unsupported(f"PTX line {statement.line}: '{statement.text}' is not modelled")
            for name in parser.split_operands(match[2]):
                if "<" in name:
                    scope.families[name.partition("<")[0]] = match[1]
                else:
                    scope.names[name] = Register(match[1])
        elif statement.opcode in (".local", ".param"):
            # A call's parameters are per thread, so they live in local memory too.
            variable = parser.parse_variable(statement.text)
            offset = _round_up(self.listing.local_bytes, variable.align)
            self.listing.local_bytes = offset + variable.size
            scope.names[variable.name] = Symbol(variable, "local", offset)
        elif statement.opcode == ".shared":
            variable = parser.parse_variable(statement.text)
            scope.names[variable.name] = self._global(variable, f"line {statement.line}")
        elif statement.opcode not in (".pragma", ".callprototype"):
            raise Unsupported(f"PTX line {statement.line}: '{statement.text}' is not modelled")

    def _global(self, variable: Variable, key: str) -> Symbol:
        if key not in self.globals:
            self.globals[key] = Symbol(variable, variable.space)
            self.listing.symbols.append(self.globals[key])
        return self.globals[key]

    def _operand(self, text: str, scope: _Scope) -> Operand:
        first = text[0]
        if first == "{":
            return tuple(self._operand(item, scope) for item in text[1:-1].split(","))
        if first == "[":
            place, *rest = parser.split_operands(text[1:-1])
            coordinates = rest[0][1:-1].split(",") if rest else []
            return self._address(place, scope, [self._operand(c, scope) for c in coordinates])
        if first.isdigit() or first == "-":
            return text
        if "|" in text:
            return tuple(self._operand(item, scope) for item in text.split("|"))
        if "+" in text:
            return self._address(text, scope, [])
        found = scope.find(text.lstrip("!"))
        if first == "!" and isinstance(found, Register):
            return Negated(found)
        if found is None and text in self.module.variables:
            return self._global(self.module.variables[text], text)
        return found or text

    def _address(self, text: str, scope: _Scope, coordinates: list[Operand]) -> MemoryOperand:
        match = _OFFSET.fullmatch(text)
        if match is None:
            raise Unsupported(f"the address '{text}' is not modelled")
        offset = integer_literal(match[2]) if match[2] else 0
        return MemoryOperand(self._operand(match[1], scope), offset, tuple(coordinates))

    def _place_shared(self) -> None:
        listing = self.listing
        shared = [symbol for symbol in listing.symbols if symbol.space == "shared"]
        for symbol in shared:
            if symbol.variable.size:
                symbol.offset = _round_up(listing.static_shared_bytes, symbol.variable.align)
                listing.static_shared_bytes = symbol.offset + symbol.variable.size
        dynamic = [symbol for symbol in shared if not symbol.variable.size]
        align = max([16] + [symbol.variable.align for symbol in dynamic])
        listing.dynamic_shared_offset = _round_up(listing.static_shared_bytes, align)
        for symbol in dynamic:
            symbol.offset = listing.dynamic_shared_offset


def _with_scopes(body: list[Statement], scope: _Scope) -> list[tuple[Statement, _Scope]]:
    """Pair statements with their scopes, declaring labels first so that jumps can go forward."""
    paired = []
    for statement in body:
        if statement.opcode == "{":
            scope = _Scope(scope)
        elif statement.opcode == "}":
            assert scope.parent is not None
            scope = scope.parent
        else:
            if statement.opcode == ":":
                scope.names[statement.operands[0]] = Label()
            paired.append((statement, scope))
    return paired


def _label(operand: Operand | None) -> Label:
    if not isinstance(operand, Label):
        raise Unsupported("a branch table names something that is not a label")
    return operand


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
