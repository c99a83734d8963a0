"""A 32-bit index in the making, with operators, so that the kernels' own layouts can place it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from nbops.errors import TileError
from nbops.kernels.isa.operators import arithmetic
from nbops.llvm.instructions import Builder, convert
from nbops.llvm.scalars import WORD, word


def _operator(name: str, reflected: bool = False) -> Callable[..., "Word"]:
    def method(self: "Word", other: Any) -> "Word":
        operands = (other, self) if reflected else (self, other)
        return Word(self.builder, arithmetic(name, self.builder, *map(raw, operands)))

    return method


@dataclass(frozen=True)
class Word:
    builder: Builder
    value: ir.Value

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __floordiv__, __mod__ = _operator("sub"), _operator("floordiv"), _operator("mod")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __rshift__ = _operator("rshift")


Index = Any  # a Word or an int: the layouts, annotated for int, serve both


def raw(index: Index) -> ir.Value:
    return index.value if isinstance(index, Word) else word(index)


def as_word(builder: Builder, given: Any, name: str) -> Word:
    if not (isinstance(given, int) or isinstance(getattr(given, "type", None), ir.IntType)):
        raise TileError(f"{name} must be an integer")
    return Word(builder, convert(builder, word(given), WORD))
