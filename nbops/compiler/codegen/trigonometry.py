"""sin and cos of float32 vectors, for any argument and with no float64, which libdevice's use."""

import functools
import math
from collections.abc import Callable

from llvmlite import ir

from nbops.llvm.instructions import assemble, choose
from nbops.llvm.scalars import LONG, SINGLE, WORD
from nbops.llvm.vectors import Vector, where

Fma = Callable[..., Vector]

_HALF_PI = (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15)  # as a sum
_LARGE = 2.0**16  # from here on three parts are too few
# With 288 bits after the point.
_TWO_OVER_PI = 0xA2F9836E4E441529FC2757D1F534DDC0DB6295993C439041FE5163ABDEBBC561B7246E3A
_WORD_MASK = 2**32 - 1


def _reduced_exactly(size: Vector) -> tuple[Vector, Vector]:
    """Payne and Hanek's method: of 2 / pi, only 96 bits matter for a given exponent."""
    bits = size.bits().converted("zext", LONG)
    mantissa, shift = (bits & 0x7FFFFF) | 0x800000, 344 - (bits >> 23)

    def word(position: int) -> Vector:
        pair = shift.like(0)
        for first in range(2, 7):
            held = (_TWO_OVER_PI >> 32 * (first + position)) % 2**63
            pair = where((shift >> 5).equals(first), held, pair)
        return (pair >> (shift & 31)) & _WORD_MASK

    # Quarter turns modulo 4, with 62 bits after the point.
    turns = ((mantissa * word(2)) << 32) + mantissa * word(1) + ((mantissa * word(0)) >> 32)
    whole = (turns + (1 << 61)) >> 62
    rest = (turns - (whole << 62)).converted("sitofp", SINGLE) * (math.pi / 2 / 2**62)
    return whole.converted("trunc", WORD), where(size < math.inf, rest, math.nan)


def _reduced(size: Vector, fma: Fma) -> tuple[Vector, Vector]:
    """The nearest number of quarter turns, in its low bits, and the angle that is left."""
    rounder = 3 << 22
    shifted = fma(size, 2 / math.pi, rounder)
    rest = size
    for part in _HALF_PI:
        rest = fma(shifted - rounder, -part, rest)
    is_large = size >= _LARGE

    def joined(turns: Vector, angle: Vector) -> ir.Value:
        return assemble(size.builder, [*turns.scalars(), *angle.bits().scalars()])

    def with_large() -> ir.Value:
        turns, angle = _reduced_exactly(size)
        return joined(where(is_large, turns, shifted.bits()), where(is_large, angle, rest))

    any_large = functools.reduce(size.builder.or_, is_large.scalars())
    chosen = choose(size.builder, any_large, with_large, lambda: joined(shifted.bits(), rest))
    both = size.holding(chosen)
    return both.picked(range(size.lanes)), both.picked(range(size.lanes, both.lanes)).as_float()


def _sine(turns: Vector, angle: Vector, fma: Fma) -> Vector:
    square = angle * angle

    def series(first: int) -> Vector:
        terms = [(-1) ** (k // 2) / math.factorial(k) for k in range(first + 8, first - 1, -2)]
        return functools.reduce(lambda x, c: fma(x, square, c), terms[1:], square.like(terms[0]))

    sine, cosine = fma(angle * square, series(3), angle), fma(square, series(2), 1)
    value = where((turns & 1).equals(0), sine, cosine)
    return (value.bits() ^ ((turns >> 1) << 31)).as_float()


def functions(fma: Fma, for_float64: dict[str, Callable[..., Vector]]) -> dict[str, Callable]:
    def sin(x: Vector) -> Vector:
        if x.element != SINGLE:
            return for_float64["sin"](x)
        value = _sine(*_reduced(abs(x), fma), fma)
        return (value.bits() ^ (x.bits() & x.sign_bit)).as_float()

    def cos(x: Vector) -> Vector:
        if x.element != SINGLE:
            return for_float64["cos"](x)
        turns, angle = _reduced(abs(x), fma)
        return _sine(turns + 1, angle, fma)

    return {"sin": sin, "cos": cos}
