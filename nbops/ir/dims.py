"""Dimensions, which are whole numbers or symbols, and the constraints between them."""

import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from nbops.ir.faults import TraceError, in_package, user_line

Dim = Any  # an int or a Sym
Shape = tuple[Dim, ...]
Sizes = Mapping[str, Dim]


def _algebra() -> ModuleType:
    from nbops.ir import expressions

    return expressions


def _expression(dim: Dim) -> Any:
    return dim.expression if isinstance(dim, Sym) else _algebra().number(dim)


def _dim(expression: Any) -> Dim:
    if expression.is_number:
        return int(expression) if expression.is_Integer else float(expression)
    return Sym(expression)


def _arithmetic(operation: Callable[[Any, Any], Any], reflected: bool = False) -> Callable:
    def method(self: "Sym", other: Any) -> Dim:
        if isinstance(other, np.generic):
            other = other.item()
        if not isinstance(other, int | float | Sym):
            return NotImplemented
        left, right = (other, self) if reflected else (self, other)
        return _dim(operation(_expression(left), _expression(right)))

    return method


def _floor_divide(dividend: Any, divisor: Any) -> Any:
    return _algebra().floor_divide(dividend, divisor)


def _modulo(dividend: Any, divisor: Any) -> Any:
    return dividend - divisor * _floor_divide(dividend, divisor)


class Sym:
    """A size, or arithmetic on sizes, that is known only when a program runs.

    ``==`` compares the expressions. Code that needs the number itself gets a ``TraceError``.
    """

    __slots__ = ("_evaluator", "expression")

    def __init__(self, expression: Any) -> None:
        self.expression = expression
        self._evaluator: Callable[[Sizes], Any] | None = None

    @property
    def name(self) -> str | None:
        """The symbol's name, or None for a compound expression."""
        return self.expression.name if self.expression.is_Symbol else None

    @property
    def symbols(self) -> list[str]:
        return sorted(free.name for free in self.expression.free_symbols)

    @property
    def is_integer(self) -> bool:
        return bool(self.expression.is_integer)

    def evaluate(self, sizes: Sizes) -> Any:
        """The value for these sizes of the symbols, which may be symbolic themselves."""
        if not is_concrete(sizes.values()):
            given = {name: _expression(size) for name, size in sizes.items()}
            return _dim(_algebra().substitute(self.expression, given))
        if self._evaluator is None:
            self._evaluator = _algebra().evaluator(self.expression)
        return self._evaluator(sizes)

    def __repr__(self) -> str:
        return str(self.expression)

    def __hash__(self) -> int:
        return hash(self.expression)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Sym) and self.expression == other.expression:
            return True
        # The user's code may branch on this answer, so the program must refuse to contradict it.
        if isinstance(other, int | Sym) and not in_package(sys._getframe(1), "nbops"):
            _record(Constraint("differs from", self, other, f"the comparison at {user_line()}"))
        return False

    def _compare(self, other: Any, relation: Callable[[Any, Any], Any]) -> bool:
        if not isinstance(other, int | float | Sym):
            return NotImplemented
        verdict = relation(self.expression, _expression(other))
        return bool(verdict) if verdict.is_Atom else self._unknown()

    def _unknown(self) -> NoReturn:
        raise TraceError.at_user_line(
            f"the symbolic size {self} is not known while tracing, so Python cannot branch on it "
            "or use it as a number; give that dimension a fixed size in its Spec"
        )

    def __lt__(self, other: Any) -> bool:
        return self._compare(other, operator.lt)

    def __le__(self, other: Any) -> bool:
        return self._compare(other, operator.le)

    def __gt__(self, other: Any) -> bool:
        return self._compare(other, operator.gt)

    def __ge__(self, other: Any) -> bool:
        return self._compare(other, operator.ge)

    def __neg__(self) -> Dim:
        return _dim(-self.expression)

    def sqrt(self) -> Dim:
        """What ``numpy.sqrt`` calls."""
        return self**0.5

    __bool__ = __index__ = __int__ = __float__ = _unknown
    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__ = _arithmetic(operator.sub)
    __rsub__ = _arithmetic(operator.sub, reflected=True)
    __floordiv__ = _arithmetic(_floor_divide)
    __rfloordiv__ = _arithmetic(_floor_divide, reflected=True)
    __mod__ = _arithmetic(_modulo)
    __truediv__ = _arithmetic(operator.truediv)
    __rtruediv__ = _arithmetic(operator.truediv, reflected=True)
    __pow__ = _arithmetic(operator.pow)


def symbol(name: str) -> Sym:
    """The size called ``name``. The same name is the same size."""
    if not name:
        raise ValueError("a symbolic dimension needs a name")
    return Sym(_algebra().symbol(name))


def as_dim(given: Any) -> Dim:
    """A whole number or a symbolic size, as ``operator.index`` would check it."""
    if isinstance(given, Sym) and given.is_integer:
        return given
    return operator.index(given)


def is_concrete(dims: Iterable[Dim]) -> bool:
    return Sym not in map(type, dims)


def symbols_of(dims: Iterable[Dim]) -> list[str]:
    return sorted({name for dim in dims if isinstance(dim, Sym) for name in dim.symbols})


def evaluate(dim: Dim, sizes: Sizes) -> Any:
    return dim.evaluate(sizes) if isinstance(dim, Sym) else dim


def larger(a: Dim, b: Dim) -> Dim:
    if is_concrete((a, b)):
        return max(a, b)
    return _dim(_algebra().sympy.Max(_expression(a), _expression(b)))


def smaller(a: Dim, b: Dim) -> Dim:
    if is_concrete((a, b)):
        return min(a, b)
    return _dim(_algebra().sympy.Min(_expression(a), _expression(b)))


RELATIONS: dict[str, Callable[[int, int], bool]] = {
    "equals": operator.eq,
    "differs from": operator.ne,
    "is at least": operator.ge,
    "broadcasts with": lambda a, b: a == b or a == 1 or b == 1,
    "broadcasts to": lambda a, b: a == b or a == 1,
}


class Constraint(NamedTuple):
    """``left <relation> right`` must hold when the program runs. ``reason`` says who asks."""

    relation: str
    left: Dim
    right: Dim
    reason: str

    def __str__(self) -> str:
        return f"{self.left} {self.relation} {self.right}"


_COLLECTED: ContextVar[dict[Any, Constraint] | None] = ContextVar("constraints", default=None)


@contextmanager
def collecting(constraints: dict[Any, Constraint]) -> Iterator[None]:
    """Add the constraints that shape rules meet to ``constraints``, once each and in order."""
    token = _COLLECTED.set(constraints)
    try:
        yield
    finally:
        _COLLECTED.reset(token)


def _record(constraint: Constraint) -> None:
    collected = _COLLECTED.get()
    if collected is not None:
        collected.setdefault(constraint[:3], constraint)


def require(left: Dim, relation: str, right: Dim, reason: str) -> None:
    """Check a relation now if the sizes are numbers, else when the program runs."""
    if is_concrete((left, right)):
        if not RELATIONS[relation](left, right):
            raise ValueError(f"{reason} (it needs that {left} {relation} {right})")
    elif left != right or relation == "differs from":
        _record(Constraint(relation, left, right, reason))


def unify(a: Dim, b: Dim, reason: str) -> Dim:
    """Require two sizes to be equal, and return the better known."""
    require(a, "equals", b, reason)
    return b if isinstance(a, Sym) and not isinstance(b, Sym) else a


def unify_shapes(a: Shape, b: Shape, reason: str) -> Shape:
    if a == b:
        return a
    reason = f"{reason}: got shapes {a} and {b}"
    if len(a) != len(b):
        raise ValueError(reason)
    return tuple(unify(x, y, reason) for x, y in zip(a, b, strict=True))


def _broadcast_dims(a: Dim, b: Dim, reason: str) -> Dim:
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    require(a, "broadcasts with", b, reason)
    if isinstance(a, Sym) and isinstance(b, Sym):
        return _dim(_algebra().broadcast(a.expression, b.expression))
    return b if isinstance(a, Sym) else a


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's rule. A symbolic size may turn out to be 1."""
    result: Shape = ()
    for shape in shapes:
        if not result or shape == result:
            result = shape
        elif shape:
            reason = f"shapes {result} and {shape} do not broadcast"
            rank = max(len(result), len(shape))
            pairs = zip(_lengthened(result, rank), _lengthened(shape, rank), strict=True)
            result = tuple(_broadcast_dims(a, b, reason) for a, b in pairs)
    return result


def require_broadcastable(shape: Shape, target: Shape) -> None:
    """Require that ``shape`` broadcasts to ``target`` and no further."""
    reason = f"shape {shape} does not broadcast to {target}"
    if len(shape) > len(target):
        raise ValueError(reason)
    for size, goal in zip(_lengthened(shape, len(target)), target, strict=True):
        if size != 1:
            require(size, "broadcasts to", goal, reason)


def _lengthened(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def may_equal(a: Shape, b: Shape) -> bool:
    """Whether two shapes agree in rank and wherever both are numbers."""
    return len(a) == len(b) and all(
        x == y or not is_concrete((x, y)) for x, y in zip(a, b, strict=True)
    )
