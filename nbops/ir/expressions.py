"""The SymPy side of symbolic dimensions, imported when the first symbol is made."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import sympy

Evaluator = Callable[[Mapping[str, int]], Any]


class Broadcast(sympy.Function):
    """The size that broadcasting gives, when it is not known which operands are 1."""

    is_integer = True
    is_nonnegative = True


class FloorDiv(sympy.Function):
    """Python's ``//``, where the quotient does not cancel."""

    is_integer = True

    def _eval_is_nonnegative(self) -> bool | None:
        return True if all(part.is_nonnegative for part in self.args) else None


def symbol(name: str) -> Any:
    return sympy.Symbol(name, integer=True, nonnegative=True)


def number(value: Any) -> Any:
    return sympy.Float(value) if isinstance(value, float) else sympy.Integer(value)


def broadcast(*sizes: Any) -> Any:
    """Flat and sorted, so that every order of broadcasting gives one expression."""
    parts: set[Any] = set()
    for size in sizes:
        parts.update(size.args if isinstance(size, Broadcast) else (size,))
    parts.discard(sympy.Integer(1))
    known = [part for part in parts if part.is_number]
    if known or len(parts) < 2:
        return (known or [*parts, sympy.Integer(1)])[0]
    return Broadcast(*sympy.ordered(parts))


def floor_divide(dividend: Any, divisor: Any) -> Any:
    if dividend.is_number and divisor.is_number:
        return dividend // divisor
    quotient = sympy.expand(dividend / divisor)
    if not quotient.is_integer:
        quotient = sympy.cancel(quotient)
    return quotient if quotient.is_integer else FloorDiv(dividend, divisor)


def substitute(expression: Any, sizes: Mapping[str, Any]) -> Any:
    if expression.is_Symbol:
        return sizes[expression.name]
    if expression.is_number:
        return expression
    build = {Broadcast: broadcast, FloorDiv: floor_divide}.get(expression.func, expression.func)
    return build(*[substitute(part, sizes) for part in expression.args])


def _power(base: Any, exponent: Any) -> Any:
    if base == 0 and exponent < 0:
        return math.inf  # 1 / n for an empty batch, where it scales no element
    return base**exponent


_OPERATIONS: dict[Any, Callable[..., Any]] = {
    sympy.Add: lambda *terms: sum(terms),
    sympy.Mul: lambda *factors: math.prod(factors),
    sympy.Pow: _power,
    sympy.Max: max,
    sympy.Min: min,
    FloorDiv: operator.floordiv,
    Broadcast: lambda *sizes: np.broadcast_shapes(*sizes)[0],
}


def evaluator(expression: Any) -> Evaluator:
    """A function from the symbols' sizes to the expression's value. No text is executed."""
    if expression.is_Symbol:
        return operator.itemgetter(expression.name)
    if expression.is_number:
        constant = int(expression) if expression.is_Integer else float(expression)
        return lambda sizes: constant
    operation = _OPERATIONS[expression.func]
    parts = [evaluator(part) for part in expression.args]
    return lambda sizes: operation(*[part(sizes) for part in parts])
