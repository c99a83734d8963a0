"""Dynamic shapes: sizes that are whole numbers or symbols, and the constraints between them."""

import math
import numbers
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from nbops.ir.faults import TraceError, called_by_user, user_line

Dim = Any  # an int or a Sym
Shape = tuple[Dim, ...]
Sizes = Mapping[str, Dim]


def _algebra() -> ModuleType:
    from nbops.ir import expressions  # it loads SymPy

    return expressions


def _term(dim: Dim) -> Any:
    return dim.expression if type(dim) is Sym else dim


def _dim(term: Any) -> Dim:
    return Sym(term) if _algebra().is_symbolic(term) else term


def _compute(operation: Callable[..., Any], *operands: Dim) -> Dim:
    return _dim(_algebra().compute(operation, *map(_term, operands)))


def _arithmetic(operation: Callable[[Any, Any], Any], reflected: bool = False) -> Callable:
    def method(self: "Sym", other: Any) -> Dim:
        if isinstance(other, int | np.integer | np.bool_):
            other = int(other)
        elif not isinstance(other, Sym | float | np.floating):
            return NotImplemented
        left, right = (other, self) if reflected else (self, other)
        is_division = operation in (operator.floordiv, operator.mod)
        if is_division and type(right) is Sym and called_by_user():  # it may cancel
            require(right, "differs from", 0, f"the division at {user_line()}")
        return _compute(operation, left, right)

    return method


def _comparison(relation: Callable[[Any, Any], Any]) -> Callable:
    def method(self: "Sym", other: Any) -> bool:
        if not isinstance(other, Sym | numbers.Real):
            return NotImplemented
        verdict = relation(self.expression, _term(other))
        return bool(verdict) if verdict.is_Atom else self._unknown()

    return method


class Sym:
    """A size, or arithmetic on sizes, that is known only when a program runs.

    Within nbops, ``==`` and ``hash`` are those of the expression. A user's code gets what Python
    gives for the number, or an error: a ``TraceError`` now, or a broken constraint later.
    """

    __slots__ = ("expression",)
    __array_priority__ = -1  # above NumPy's scalars alone, which would come as Python floats

    def __init__(self, expression: Any) -> None:
        self.expression = expression

    @property
    def name(self) -> str | None:
        """The symbol's name, or None for a compound expression."""
        is_plain = self.expression.is_Symbol and not self.expression.is_Dummy
        return self.expression.name if is_plain else None

    @property
    def is_integer(self) -> bool:
        return _algebra().is_integer(self.expression)

    def evaluate(self, sizes: Sizes) -> Any:
        """The value for these sizes of the symbols, which may be symbolic themselves."""
        if (name := self.name) is not None:
            return sizes[name]
        terms = {name: _term(size) for name, size in sizes.items()}
        return _dim(_algebra().evaluate(self.expression, terms))

    def __repr__(self) -> str:
        return self.name or str(self.expression)

    def __hash__(self) -> int:
        if _COLLECTED.get() is not None and called_by_user():  # a set would miss the number
            self._unknown()
        return hash(self.expression)

    def __eq__(self, other: object) -> bool:
        if type(other) is Sym:
            if self.expression == other.expression:
                return True
        elif type(other) is not int and not isinstance(other, numbers.Number | np.bool_):
            return NotImplemented
        # The user's code may branch on this answer, so the program must refuse to contradict it.
        if _COLLECTED.get() is not None and called_by_user():
            _record(Constraint("differs from", self, other, f"the comparison at {user_line()}"))
        return False

    def _unknown(self) -> NoReturn:
        raise TraceError.at_user_line(
            f"the symbolic size {self} is not known while tracing, so Python cannot branch on it, "
            "look it up or use it as a number; give that dimension a fixed size in its Spec"
        )

    def __neg__(self) -> Dim:
        return _compute(operator.neg, self)

    def __pow__(self, exponent: Any) -> Dim:
        """The exponent's sign decides whether the result is whole, so it must be known."""
        is_symbolic = type(exponent) is Sym
        is_whole = exponent.is_integer if is_symbolic else isinstance(exponent, int | np.integer)
        return _arithmetic(operator.pow if is_whole and exponent >= 0 else math.pow)(self, exponent)

    def sqrt(self) -> Dim:
        """What ``numpy.sqrt`` calls."""
        return _compute(math.sqrt, self)

    __bool__ = __index__ = __int__ = __float__ = __round__ = __trunc__ = _unknown
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__ = _arithmetic(operator.sub)
    __rsub__ = _arithmetic(operator.sub, reflected=True)
    __floordiv__ = _arithmetic(operator.floordiv)
    __rfloordiv__ = _arithmetic(operator.floordiv, reflected=True)
    __mod__ = _arithmetic(operator.mod)
    __rmod__ = _arithmetic(operator.mod, reflected=True)
    __truediv__ = _arithmetic(operator.truediv)
    __rtruediv__ = _arithmetic(operator.truediv, reflected=True)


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
    terms = [dim.expression for dim in dims if isinstance(dim, Sym)]
    return _algebra().sizes_of(*terms) if terms else []


def evaluate(dim: Dim, sizes: Sizes) -> Any:
    return dim.evaluate(sizes) if isinstance(dim, Sym) else dim


def larger(a: Dim, b: Dim) -> Dim:
    return max(a, b) if is_concrete((a, b)) else _compute(max, a, b)


def smaller(a: Dim, b: Dim) -> Dim:
    return min(a, b) if is_concrete((a, b)) else _compute(min, a, b)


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

    @property
    def key(self) -> tuple[Any, ...]:
        return self.relation, _term(self.left), _term(self.right)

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
        collected.setdefault(constraint.key, constraint)


def require(left: Dim, relation: str, right: Dim, reason: str) -> None:
    """Check a relation now if the sizes are numbers, else when the program runs."""
    if is_concrete((left, right)):
        if not RELATIONS[relation](left, right):
            raise ValueError(f"{reason} (it needs that {left} {relation} {right})")
    elif left != right or relation == "differs from":
        _record(Constraint(relation, left, right, reason))


def unify_shapes(a: Shape, b: Shape, reason: str) -> Shape:
    """Require two shapes to be equal, and return the better known of each pair of sizes."""
    if a == b:
        return a
    reason = f"{reason}: got shapes {a} and {b}"
    if len(a) != len(b):
        raise ValueError(reason)
    pairs = list(zip(a, b, strict=True))
    for x, y in pairs:
        require(x, "equals", y, reason)
    return tuple(y if type(x) is Sym and type(y) is not Sym else x for x, y in pairs)


def _broadcast_dims(a: Dim, b: Dim, reason: str) -> Dim:
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    require(a, "broadcasts with", b, reason)
    if isinstance(a, Sym) and isinstance(b, Sym):
        return _compute(_algebra().broadcast, a, b)
    return b if isinstance(a, Sym) else a


def broadcast_shapes(*shapes: Shape) -> Shape:
    """The shape that these broadcast to, by NumPy's rule. A symbolic size may turn out to be 1."""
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
