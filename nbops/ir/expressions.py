"""The SymPy side of symbolic dimensions, imported when the first symbol is made.

SymPy sees only small polynomials with whole coefficients, where its algebra is exact. Any other
step is a ``Derived`` symbol, which Python computes as it was written. So floats round as Python's
do, and no step costs more for the number of steps before it.
"""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import sympy

Term = Any  # a number, or a SymPy expression that is not one
Operation = Callable[..., Any]

_LARGEST_POLYNOMIAL = 32  # nodes
_MOST_BROADCAST = 8
_LONGEST_NAME = 100


class Derived(sympy.Dummy):
    """``operation(*operands)``."""

    operation: Operation
    operands: tuple[Term, ...]
    #: The names of the sizes that it depends on, however indirectly.
    sizes: list[str]
    #: Its latest value and the sizes that gave it, so a chain is not walked again for each link.
    latest: tuple[Any, Term] = (None, None)

    def _sympystr(self, printer: Any) -> str:
        return self.name


def symbol(name: str) -> Any:
    return sympy.Symbol(name, integer=True, nonnegative=True)


def is_symbolic(term: Term) -> bool:
    return isinstance(term, sympy.Expr)


def sizes_of(*terms: Term) -> list[str]:
    found = (getattr(each, "sizes", [each.name]) for each in _symbols(*terms))
    return sorted(set().union(*found))


def _symbols(*terms: Term) -> Iterator[Any]:
    return (each for term in terms if is_symbolic(term) for each in term.free_symbols)


# These two look only at the parts, as SymPy's own reasoning takes milliseconds for each question.


def is_integer(term: Term) -> bool:
    if not is_symbolic(term):
        return isinstance(term, int)
    if term.is_Atom:
        return bool(term.is_integer)
    return all(map(is_integer, term.args)) and not (term.is_Pow and term.exp.is_negative)


def _is_nonnegative(term: Term) -> bool:
    if not is_symbolic(term):
        return 0 <= term < math.inf
    return bool(term.is_nonnegative) if term.is_Atom else all(map(_is_nonnegative, term.args))


def _is(term: Term, operation: Operation) -> bool:
    return isinstance(term, Derived) and term.operation is operation


def broadcast(*sizes: int) -> int:
    """As a ``Derived``, the size that results when it is not known which operands are 1."""
    return np.broadcast_shapes(*sizes)[0]


def compute(operation: Operation, *operands: Term) -> Term:
    """What ``operation`` gives, now if the operands are numbers."""
    if not any(map(is_symbolic, operands)):
        return operation(*operands)
    if operation in _EXACT and all(map(is_integer, operands)):
        return _tidied(_EXACT[operation](*operands))
    return _derived(operation, *operands)


_MADE: dict[Any, Derived] = {}  # so that equal steps give equal sizes


def _derived(operation: Operation, *operands: Term) -> Derived:
    key = operation, *[x if is_symbolic(x) else repr(x) for x in operands]  # 1 is not 1.0
    if key not in _MADE:
        signs = list(map(_is_nonnegative, operands))
        keeps_sign = all(signs) and operation not in (operator.sub, operator.neg)
        facts = {
            "real": True,
            "integer": operation not in _FRACTIONAL and all(map(is_integer, operands)),
            "nonnegative": any(signs) if operation is max else keeps_sign,
        }
        name = f"{operation.__name__}({', '.join(map(str, operands))})"
        if len(name) > _LONGEST_NAME:
            name = f"{operation.__name__}(... {', '.join(sizes_of(*operands))} ...)"
        made = Derived(name, **{fact: True for fact, is_known in facts.items() if is_known})
        made.operation, made.operands, made.sizes = operation, operands, sizes_of(*operands)
        _MADE.setdefault(key, made)
    return _MADE[key]


def _tidied(term: Term) -> Term:
    if not is_symbolic(term) or term.is_Integer:
        return int(term)
    is_large = sum(1 for _ in sympy.preorder_traversal(term)) > _LARGEST_POLYNOMIAL
    return _derived(operator.pos, term) if is_large else term


def _add(a: Term, b: Term) -> Term:
    """``min(n, k) + max(n - k, 0)`` is ``n``: the two parts of a cut add up to the whole."""
    total = a + b
    terms = sympy.Add.make_args(total)
    for low in (term for term in terms if _is(term, min)):
        for high in (term for term in terms if _is(term, max)):
            p, q = low.operands
            for r, s in (high.operands, high.operands[::-1]):
                if r - s == p - q:
                    return total - low - high + p + s
    return total


def _floor_divide(dividend: Term, divisor: Term) -> Term:
    if divisor == 0:
        raise ZeroDivisionError("integer division or modulo by zero")
    if divisor == 1:
        return dividend
    quotient = sympy.expand(dividend / divisor)
    if not is_integer(quotient) and is_symbolic(divisor):
        quotient = sympy.cancel(quotient)
    return quotient if is_integer(quotient) else _derived(operator.floordiv, dividend, divisor)


def _power(base: Term, exponent: Term) -> Term:
    return _derived(operator.pow, base, exponent) if is_symbolic(exponent) else base**exponent


def _is_at_least(a: Term, b: Term) -> bool:
    below_a = [a, *a.operands] if _is(a, max) else [a]
    above_b = [b, *b.operands] if _is(b, min) else [b]
    return any(_is_nonnegative(x - y) for x in below_a for y in above_b)


def _larger(a: Term, b: Term) -> Term:
    if _is_at_least(a, b):
        return a
    if _is_at_least(b, a):
        return b
    for high in sympy.Add.make_args(-a):  # the length of x[-k:], n - max(n - k, 0), is min(k, n)
        if _is(high, max):
            cases = [_tidied(a + high - operand) for operand in high.operands]
            if all(_is_nonnegative(case - b) for case in cases):
                return _smaller(*cases)
    return _derived(max, *sympy.ordered([a, b]))


def _smaller(a: Term, b: Term) -> Term:
    if _is_at_least(a, b):
        return b
    return a if _is_at_least(b, a) else _derived(min, *sympy.ordered([a, b]))


def _broadcast(*sizes: Term) -> Term:
    """Flat and sorted, so that every order of broadcasting gives one expression."""
    parts = {part for x in sizes for part in (x.operands if _is(x, broadcast) else [x])} - {1}
    known = [part for part in parts if not is_symbolic(part)]
    if known or len(parts) < 2:
        return (known or [*parts])[0]
    return _derived(broadcast, *sympy.ordered(parts if len(parts) <= _MOST_BROADCAST else sizes))


_FRACTIONAL = (operator.truediv, math.pow, math.sqrt)
#: For whole numbers.
_EXACT: dict[Operation, Operation] = {
    **{each: each for each in (operator.sub, operator.mul, operator.neg, operator.pos)},
    operator.add: _add,
    operator.floordiv: _floor_divide,
    operator.mod: lambda a, b: a - b * _floor_divide(a, b),
    operator.pow: _power,
    max: _larger,
    min: _smaller,
    broadcast: _broadcast,
}


def evaluate(expression: Any, sizes: Mapping[str, Term]) -> Term:
    """The value for these sizes, which may be symbolic themselves. No text is executed."""
    values: dict[Any, Term] = {}
    waiting = list(_symbols(expression))
    while waiting:
        each = waiting.pop()
        if not isinstance(each, Derived):
            values[each] = sizes[each.name]
            continue
        given = [sizes[name] for name in each.sizes]
        earlier, value = each.latest
        if earlier != given:
            if missing := [part for part in _symbols(*each.operands) if part not in values]:
                waiting += [each, *missing]
                continue
            value = compute(each.operation, *[_polynomial(x, values) for x in each.operands])
            each.latest = given, value
        values[each] = value
    return _polynomial(expression, values)


def _polynomial(term: Term, values: Mapping[Any, Term]) -> Term:
    if not is_symbolic(term):
        return term
    if term.is_Atom:
        return int(term) if term.is_Integer else values[term]
    parts = [_polynomial(part, values) for part in term.args]
    return _tidied(sum(parts) if term.is_Add else math.prod(parts) if term.is_Mul else pow(*parts))
